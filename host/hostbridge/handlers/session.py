"""`host.status` and `host.reload`: the session itself, for the person who runs it."""

from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from ..agents.agent import Agent
from ..agents.family import Family
from ..broker.context import Context
from ..broker.handler import handler
from ..skills.catalog import Skills

Status = Callable[[], dict[str, Any]]
Reload = Callable[[], Awaitable[list[str]]]


class Housekeeping(Family):
    def __init__(self, agents: Mapping[str, Agent], skills: Skills, status: Status, reload: Reload) -> None:
        super().__init__(agents)
        self._skills = skills
        self._status = status
        self._reload = reload

    @handler("host.status", effect="pure", audience="person")
    async def status(self) -> dict[str, Any]:
        """The session's id, model, runtime, usage, budget, skills, and whatever is wrong with its set-up."""
        return self._status()

    @handler("host.cut_writes", effect="pure", audience="person")
    async def cut_writes(self, seconds: float, ctx: Context) -> list[str]:
        """The writing handlers that were cancelled midway in the last `seconds`. The kernel asks after a Stop."""
        broker = self.caller(ctx).broker
        assert broker is not None
        return await broker.cut_writes(seconds)

    @handler("host.reload", effect="workspace_read", audience="person")
    async def reload(self) -> dict[str, Any]:
        """Read the skills, the handler files and the files of MCP servers again. `%reload_skills` calls this."""
        left, status = await self._reload(), self._status()
        skills = self._skills.index(with_folders=True)
        return {"skills": skills, "handlers": status["own_handlers"], "problems": status["problems"] + left}
