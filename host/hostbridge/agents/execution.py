"""A conversation's cells in its runtime: how one is stopped, and what the model is told when the runtime is lost."""

import asyncio
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ..config import AgentsConfig
from ..records.cells import Cell
from ..records.messages import Message, ToolCall
from ..runtimes.runner import CellRunner
from ..util.tasks import despite_cancellation
from .code import assigned_names
from .prompting import Prompts
from .screen import screen
from .transcript import Transcript

_INTERRUPT_EVERY_S = 0.05


class Recovered(NamedTuple):
    """What a new runtime has been given of the last one's variables."""

    kept: Sequence[str] = ()
    as_given: Sequence[str] = ()  # as the caller first sent them
    lost: Mapping[str, str] = {}  # and why
    after_cell: int = 0  # they are as this cell left them


class Execution:
    """With `stops_gently`, a cancellation interrupts a running cell and waits for it, so that the runtime lasts."""

    def __init__(
        self, runner: CellRunner, transcript: Transcript, prompts: Prompts, limits: AgentsConfig, stops_gently: bool
    ) -> None:
        self.left_a_cell = False  # running, when it was cancelled
        self._runner = runner
        self._transcript = transcript
        self._prompts = prompts
        self._limits = limits
        self._stops_gently = stops_gently

    async def run(self, code: str, call: ToolCall, fenced: bool, here: bool) -> Cell:
        """`here` says that the runtime is the person's own kernel."""
        runner, transcript = self._runner, self._transcript
        await runner.ready()
        transcript.cell_count = number = runner.count + 1
        if not here:
            transcript.sources[number] = code
        work = runner.execute(code, None if here else self._limits.cell_timeout_s, call.id)
        if not self._stops_gently:
            self.left_a_cell = True
            cell, self.left_a_cell = await work, False
        else:
            running = asyncio.create_task(work)
            try:
                cell = await asyncio.shield(running)
            except asyncio.CancelledError:
                cell = await despite_cancellation(interrupted(runner, running))
                notice = "not_run" if cell.error and cell.error.type == "Declined" else "stopped_cell"
                text = self._prompts.notice(notice, output=screen(cell, self._limits.max_output_chars))
                transcript.add(Message("tool", text, call_id=call.id, fenced=fenced, ran=True))
                transcript.leave_unrun(self._prompts.notice("not_run"))
                raise
        transcript.sight.note(code, cell.outputs)
        return cell

    def loss_notice(self, recovered: Recovered, cause: str, children: list[str]) -> str:
        """What became of the variables. Empty if there were none."""
        transcript, sources = self._transcript, self._transcript.sources
        transcript.sources = {number: code for number, code in sources.items() if number <= recovered.after_cell}
        undone = [code for number, code in sources.items() if number > recovered.after_cell]
        known = {*recovered.kept, *recovered.as_given, *recovered.lost}
        if not sources and not known:
            return ""
        names = [name for name in assigned_names(undone) if name not in known]
        facts = {"names": names, "undone": len(undone), "children": children}
        return self._prompts.notice("lost", cause=cause, **facts, **recovered._asdict())


async def interrupted(runner: CellRunner, running: asyncio.Task[Cell]) -> Cell:
    while not running.done():  # it may not have begun yet
        await runner.interrupt()
        await asyncio.wait([running], timeout=_INTERRUPT_EVERY_S)
    return Cell("interrupted") if running.cancelled() or running.exception() else running.result()
