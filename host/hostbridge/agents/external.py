"""An agent whose model is somebody else's: it has a runtime and an agent's authority, and is handed each cell."""

import asyncio
from collections.abc import Mapping
from typing import Any

from hostbridge_protocol import contexts, previews
from hostbridge_protocol.errors import HostError
from hostbridge_protocol.text import one_line

from ..broker.broker import Broker
from ..config import AgentsConfig
from ..records.agents import ContextRef
from ..records.cells import Cell, ImageBytes
from ..runtimes.runner import CellRunner
from ..store.contexts import Contexts
from ..util.tasks import despite_cancellation
from .agent import Agent
from .execution import interrupted
from .keeping import Keeper
from .lives import end_its_work
from .screen import pictures, screen


class ExternalAgent:
    """Its caller uses it for one thing at a time."""

    wants_json = False

    def __init__(
        self, agent: Agent, broker: Broker, runner: CellRunner, keeper: Keeper, stored: Contexts, limits: AgentsConfig
    ) -> None:
        self.broker = broker
        self.tools: dict[str, dict[str, Any]] = {}  # the `Tool.facts` of each
        self.files: dict[str, str] = {}  # the handles of those that every runtime begins with
        self.stopped: Cell | None = None
        self._agent = agent
        self._runner = runner
        self._keeper = keeper
        self._contexts = stored
        self._timeout_s = limits.cell_timeout_s
        self._most_chars = limits.max_output_chars
        self._furnished = False
        self._answers: list[Any] = []
        agent.broker, agent.answering = broker, self
        agent.move("start")
        agent.move("begin")

    async def ready(self) -> None:
        if not self._furnished:
            await self._runner.ready()
            if self.tools:
                await self._operate("define", tools=self.tools)
            if self.files:
                await self._operate("write", handles=self.files)
            self._furnished = True

    async def run(self, code: str, variables: Mapping[str, Any], timeout_s: float | None) -> Cell:
        """Cancelling this interrupts the cell, and `stopped` then has it."""
        runner, timeout_s = self._runner, timeout_s or self._timeout_s
        self._answers, self.stopped = [], None
        if self._furnished and not runner.alive:
            cell = Cell(lost_state=True)
            cell.fail("died", "RuntimeLost", "this cell was not run: the runtime and its variables were gone before it")
        else:
            await self.ready()
            if variables:
                copies = {name: await self.put(name, value) for name, value in variables.items()}
                await self._keeper.give(self._agent, runner, copies)
            running = asyncio.create_task(runner.execute(code, timeout_s))
            try:
                cell = await asyncio.shield(running)
            except asyncio.CancelledError:
                self.stopped = await despite_cancellation(interrupted(runner, running))
                raise
        if cell.lost_state:
            await self.reset()
        if self._answers:
            cell.finished, cell.answer = True, await contexts.received(self._contexts.request, self._answers[0])
        cell.images, cell.report = [ImageBytes(image.data) for image in pictures(cell)], self._report(cell, timeout_s)
        return cell

    async def finish(self, value: Any) -> None:
        self._answers.append(value)
        self._runner.hurry()

    async def get(self, name: str) -> Any:
        await self._check()
        return await contexts.received(self._contexts.request, await self._keeper.get(self._agent, self._runner, name))

    async def read(self, name: str) -> bytes:
        await self._check()
        if not isinstance(data := await self._operate("read", name=name), bytes):
            raise HostError("the runtime's reply is not a file's bytes", "protocol_error")
        return data

    async def write(self, name: str, data: bytes) -> None:
        await self._check()
        await self._operate("write", handles={name: (await self.put(name, data)).handle})

    async def put(self, name: str, value: Any) -> ContextRef:
        reference = self._contexts.find(await contexts.upload(self._contexts.request, value, name))
        self._contexts.lend(self._agent.id, reference.handle)
        return reference

    async def reset(self) -> None:
        """The next use gets a new runtime."""
        self._furnished = False
        await self._runner.close()
        self._runner.loss = None

    async def close(self) -> None:
        self._agent.move("end")
        try:
            await end_its_work(self._agent)
            await self._runner.close()
        finally:
            self._agent.move("completed")

    def _report(self, cell: Cell, timeout_s: float) -> str:
        lines = [screen(cell, self._most_chars)]
        if cell.finished:
            lines.append(f"[The cell finished with: {one_line(previews.line(cell.answer), 300)}]")
        if cell.status == "timeout" and not cell.finished:
            lines.append(
                f"[The cell was stopped after {timeout_s:g} s.{' Your variables are kept.' * (not cell.lost_state)}]"
            )
        if cell.lost_state:
            lines.append("[The next cell gets a new runtime, without your variables and the files that you made.]")
        if cell.error and cell.error.message.startswith('"rlm.') and "rlm.llm" not in self.broker.plan.handlers:
            lines.append("[`rlm` needs a model and a budget in tokens or dollars, which only your user can set.]")
        if cell.files:
            lines.append(f"[Files made or changed: {one_line(', '.join(cell.files), 1000)}]")
        return "\n".join(filter(None, lines)) or "(nothing was printed)"

    async def _check(self) -> None:
        if self._furnished and not self._runner.alive:
            # It is the next cell that replaces it, so that the model hears of it.
            raise HostError("the runtime has ended with its variables and files; `reset` or run a cell", "worker_lost")
        await self.ready()

    async def _operate(self, operation: str, **arguments: Any) -> Any:
        async with self._runner.reserved():
            return await self._runner.operate(operation, self._timeout_s, **arguments)
