"""An agent's runtime over its whole life: started early, replaced when lost, and every cell recorded."""

import asyncio
from collections.abc import Callable
from typing import TYPE_CHECKING

from hostbridge_protocol.envelopes import CellRef
from hostbridge_protocol.errors import HostError, describe

from ..agents.agent import Agent, Task
from ..agents.code import assigned_names, uses
from ..records.cells import Cell, Output
from .runtime import Runtime, RuntimeSpec

if TYPE_CHECKING:
    from ..app.host import Host

_AFTER_FINISH_S = 5.0  # for `finally` blocks; a cell that has caught its own end may never stop


class Workbench:
    def __init__(self, host: "Host", agent: Agent, task: Task) -> None:
        self._host = host
        self._agent = agent
        self._task = task
        self._runtime: Runtime | None = None
        self._starting: asyncio.Task[Runtime] | None = None
        self.cells = 0
        self.sources: list[str] = []  # of the cells whose variables the runtime holds
        self.has_shown_context = False
        self._named_context = False
        self._stop: Callable[[], None] | None = None  # the running cell

    def start(self) -> asyncio.Task[Runtime]:
        """The runtime starts while the model writes its first reply."""
        if self._starting is None:
            self._starting = asyncio.create_task(self._start())
        return self._starting

    async def execute(self, code: str, call_id: str) -> Cell:
        agent, recorder = self._agent, self._host.recorder
        runtime = await self.start()
        self.cells += 1
        self.sources.append(code)
        agent.step, agent.text = f"cell {self.cells}", code[:400]
        agent.broker.cell = CellRef(call_id, code)
        # On disk first: a resume must know that this cell may have run.
        recorder.cell_started(agent.id, self.cells, call_id, code)
        cell = Cell("interrupted")
        stopping: list[asyncio.Task[None]] = []
        try:
            await recorder.database.committed()
            seconds = self._host.config.agents.cell_timeout_s
            self._stop = lambda: stopping.append(asyncio.create_task(runtime.time_out()))
            agent.broker.clock.start(seconds, self._stop)
            cell = await runtime.execute(code)
        finally:
            self._stop = None
            agent.broker.clock.stop()
            recorder.cell_ended(agent.id, self.cells, cell)
            await asyncio.gather(*stopping)
        self.take_note(code, cell.outputs)
        if cell.lost_state:
            await self.close()
        return cell

    def take_note(self, code: str, outputs: list[Output]) -> None:
        """The model has seen its context once a cell has used it, and that cell or a later one has shown something."""
        if not self.has_shown_context:
            self._named_context = self._named_context or uses(code, "context")
            self.has_shown_context = self._named_context and any(one["output_type"] != "error" for one in outputs)

    def hurry(self) -> None:
        """The answer is given, so the running cell has only to end."""
        if self._stop:
            self._agent.broker.clock.start(_AFTER_FINISH_S, self._stop)

    def loss_notice(self, cause: str) -> str:
        names, self.sources = assigned_names(self.sources), []
        children = [f"{child.name} ({child.status})" for child in self._agent.children.values()][-50:]
        return self._host.prompts.notice("lost", cause=cause, names=names, children=children)

    async def close(self) -> None:
        starting, self._starting = self._starting, None
        if starting:
            starting.cancel()
            await asyncio.gather(starting, return_exceptions=True)
        runtime, self._runtime = self._runtime, None
        self._agent.broker.cancel_all()
        if runtime:
            await runtime.close()

    async def _start(self) -> Runtime:
        self._runtime = runtime = self._host.runtimes.new(self._task.runtime)
        skills = self._host.skills.index() if "skills.files" in self._agent.broker.plan.handlers else []
        context = self._task.context
        try:
            await runtime.start(
                self._agent.broker, RuntimeSpec(context.handle if context else None, skills, self._task.image)
            )
        except OSError as error:
            raise HostError(f"the agent's runtime could not start: {describe(error)}", "start_failed") from None
        return runtime
