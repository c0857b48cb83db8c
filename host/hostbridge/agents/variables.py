"""An agent's runtime, and how its variables are brought back when that is replaced."""

import asyncio
import logging
from collections.abc import Mapping
from typing import Any

from hostbridge_protocol.errors import HostError

from ..records.agents import ContextRef
from ..runtimes.runner import CellRunner
from ..util.tasks import Tasks
from .agent import Agent, Fields
from .execution import Recovered
from .keeping import Keeper

_log = logging.getLogger("hostbridge")


class Given(Fields):
    """The last copy of each variable that the caller has sent, and all their arrivals, by the cells before each."""

    variables: dict[str, tuple[ContextRef, int]] = {}  # noqa: RUF012
    arrivals: list[tuple[str, int]] = []  # noqa: RUF012
    handles: list[str] = []  # noqa: RUF012  # of the arrivals; store format 2 has none


class Elsewhere(Fields):
    """The cells whose work its runtime does not hold: they were undone, or ran in the person's kernel."""

    cells: list[int] = []  # noqa: RUF012


class Variables:
    def __init__(self, agent: Agent, runner: CellRunner, keeper: Keeper, is_new: bool) -> None:
        self.runner = runner
        self._agent = agent
        self._keeper = keeper
        # Until a new runtime has been given what was saved, saving it would put nothing in the place of that.
        self._recovered = is_new
        self._saving = Tasks()

    @property
    def is_whole(self) -> bool:
        """Whether the runtime holds what the model takes it to hold."""
        return self._recovered and self.runner.alive

    async def check(self) -> bool:
        """`is_whole`, or it will be once it has started. What is left of a runtime that is not is ended."""
        if not (is_whole := self.is_whole or (self._recovered and self.runner.is_starting)):
            await self.close(None)
        return is_whole

    async def furnish(self) -> None:
        await self._keeper.furnish(self._agent, self.runner)

    async def give(self, variables: Mapping[str, ContextRef]) -> None:
        if variables:
            await self._keeper.give(self._agent, self.runner, variables)
            given = self._agent.load(Given)
            given.variables |= {name: (reference, self.runner.count) for name, reference in variables.items()}
            given.arrivals += [(name, self.runner.count) for name in variables]
            given.handles += [reference.handle for reference in variables.values()]
            self._agent.save(given)

    async def get(self, name: str) -> Any:
        lost = {} if self.is_whole else (await self.recover()).lost
        if name in lost:
            raise HostError(f"{name!r} was lost with the agent's earlier runtime: {lost[name]}", "not_found")
        return await self._keeper.get(self._agent, self.runner, name)

    async def recover(self) -> Recovered:
        """Into a new runtime: the last save, and whatever the caller has sent that it lacks."""
        self._recovered = False
        await self._saving.close()
        if (loaded := await self._keeper.load(self._agent, self.runner)) is None:
            await self.furnish()
        names, lost, after_cell = loaded or ([], {}, 0)
        lost, as_given = dict(lost), []
        self.write_off(after_cell, self.runner.count)
        for name, (reference, at_cell) in self._agent.load(Given).variables.items():
            if at_cell >= after_cell or name in lost:
                try:
                    await self._keeper.give(self._agent, self.runner, {name: reference})
                except HostError as error:
                    if not self.runner.alive:
                        return Recovered(lost={name: str(error)})
                    lost[name] = str(error)
                else:
                    as_given.append(name)
        self._recovered = True
        kept = [name for name in names if name not in as_given]
        return Recovered(kept, as_given, {name: why for name, why in lost.items() if name not in as_given}, after_cell)

    def write_off(self, after_cell: int, last_cell: int) -> None:
        if self._agent.converses and last_cell > after_cell:
            cells = {*self._agent.load(Elsewhere).cells, *range(after_cell + 1, last_cell + 1)}
            self._agent.save(Elsewhere(cells=sorted(cells)))

    async def saved(self, most_bytes: int) -> None:
        """Now, if that is still to be done."""
        if self._saving:
            await self._saving.close()
            self.save_soon(most_bytes, 0)
            await self._saving.wait()

    def save_soon(self, most_bytes: int, delay_s: float) -> None:
        async def save() -> None:
            await asyncio.sleep(delay_s)
            await self._save(most_bytes)

        self._saving.cancel()
        self._saving.spawn(save())

    async def close(self, most_bytes: int | None) -> None:
        """End the runtime, after a last save if `most_bytes` are given for that."""
        try:
            await self._saving.close()
            if most_bytes is not None:
                await self._save(most_bytes)
        finally:
            self._recovered = False
            await self.runner.close()

    async def _save(self, most_bytes: int) -> None:
        if self.is_whole:
            try:
                await self._keeper.save(self._agent, self.runner, most_bytes)
            except HostError as error:
                _log.warning("the variables of the agent %s were not saved: %s", self._agent.name, error)
