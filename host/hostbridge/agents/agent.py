"""One node of the tree. The person at the keyboard is one too, with no task and no model.

queued -> running -> completed | failed | cancelled
"""

import asyncio
import os
import time
from collections.abc import Iterator
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

from hostbridge_protocol.contexts import Kind
from hostbridge_protocol.errors import HostError

from ..broker.broker import Broker
from ..config import RuntimeName
from ..models.base import Thinking, Usage

Status = Literal["queued", "running", "completed", "failed", "cancelled"]


class ContextRef(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)

    handle: str
    kind: Kind
    size: int
    description: str
    preview: str = ""  # its start as text, or with `whole` all of it
    whole: bool = False


class Task(BaseModel):
    """What an agent was started with. It never changes, and a resume starts from it."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    prompt: str
    model: str
    runtime: RuntimeName
    thinking: Thinking | None = None
    output_schema: Any = None
    context: ContextRef | None = None
    image: str | None = None
    cell_id: str | None = None
    cell_source: str | None = None
    ceiling: list[str] | None = None  # the Plan of the Run that started it, if one did


class Agent:
    broker: Broker  # while it has not ended

    def __init__(
        self, name: str | None, parent: "Agent | None", task: Task | None, agent_id: str | None = None
    ) -> None:
        self.id = agent_id or f"agent-{os.urandom(6).hex()}"
        self.name = name or self.id
        self.parent = parent
        self.task = task
        self.depth: int = parent.depth + 1 if parent else 0
        self.root: Agent = parent.root if parent else self
        self.children: dict[str, Agent] = {}  # by name
        self.status: Status = "queued" if task else "running"
        self.deleted = False
        self.started = time.time()
        self.ended: float | None = None
        self.error: HostError | None = None
        self.usage = Usage()
        self.tree_usage = Usage()  # with all below it
        self.step = ""  # what it is doing, and the last of what it wrote, for live views
        self.text = ""
        self.state: dict[str, str] = {}  # each family's, as JSON
        self.life: asyncio.Task[None] | None = None
        self.closing = False  # it will hear and start nothing more

    def charge(self, spent: Usage) -> None:
        self.usage += spent
        agent: Agent | None = self
        while agent:
            agent.tree_usage += spent
            agent = agent.parent

    def subtree(self) -> Iterator["Agent"]:
        yield self
        for child in self.children.values():
            yield from child.subtree()

    def working_children(self) -> list[asyncio.Task[None]]:
        return [child.life for child in self.children.values() if child.life]

    def cancel(self, reason: str) -> None:
        if self.life and not self.closing:
            self.closing, self.error = (
                True,
                HostError(f"the agent {self.name} was cancelled: {reason}", "cancelled"),
            )
            # A task that is cancelled before its first step would skip its own cleanup.
            self.life.get_loop().call_soon(self.life.cancel)

    async def wait(self) -> None:
        """Until it has ended and released its runtime. Cancelling this leaves the agent alone."""
        if self.life:
            await asyncio.wait([self.life])
