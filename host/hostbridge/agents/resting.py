"""Agents between two turns. Each keeps its runtime, until there are too many or someone closes it."""

import asyncio
import logging
from typing import NamedTuple

from hostbridge_protocol.errors import HostError

from ..util.tasks import Tasks
from .agent import Agent
from .transcript import Transcript
from .variables import Variables

# The answer goes out first, and a message that follows at once finds the runtime free.
_SAVE_AFTER_S = 0.05
_ROOT_SAVE_AFTER_S = 1  # in a loop of asks, no root but the last can ever go on

_log = logging.getLogger("hostbridge")


class Belongings(NamedTuple):
    variables: Variables
    transcript: Transcript | None  # None if it has to be read from the store


class Resting:
    def __init__(self, most: int, saved_bytes: int) -> None:
        self._most = most
        self._saved_bytes = saved_bytes
        self._agents: dict[Agent, Belongings] = {}  # the one that has rested longest first
        self._closing: dict[Agent, asyncio.Task[None]] = {}
        self._tasks = Tasks()

    def configure(self, most: int, saved_bytes: int) -> None:
        self._most, self._saved_bytes = most, saved_bytes

    def add(self, agent: Agent, belongings: Belongings) -> None:
        self.dismiss(agent, save=False)
        self._agents[agent] = belongings
        belongings.variables.save_soon(self._saved_bytes, _SAVE_AFTER_S if agent.converses else _ROOT_SAVE_AFTER_S)
        if len(self._agents) > self._most:
            self.dismiss(next(iter(self._agents)))

    async def take(self, agent: Agent) -> Belongings | None:
        await self.closed(agent)
        return self._agents.pop(agent, None)

    def dismiss(self, agent: Agent, save: bool = True) -> None:
        """Begin to end its runtime, if it has one."""
        if belongings := self._agents.pop(agent, None):
            self._closing[agent] = self._tasks.spawn(self._close(agent, belongings.variables, save))

    async def saved(self, agent: Agent) -> None:
        await self.closed(agent)
        if belongings := self._agents.get(agent):
            await belongings.variables.saved(self._saved_bytes)

    async def closed(self, agent: Agent) -> None:
        if closing := self._closing.get(agent):
            await asyncio.wait([closing])

    async def close(self) -> None:
        for agent in list(self._agents):
            self.dismiss(agent)
        await self._tasks.wait()

    async def _close(self, agent: Agent, variables: Variables, save: bool) -> None:
        try:
            await variables.close(self._saved_bytes if save else None)
        except (OSError, HostError) as error:
            _log.warning("the runtime of %s was not cleaned up: %s", agent.name, error)
        finally:
            del self._closing[agent]
        for child in agent.children.values():
            self.dismiss(child, save)
