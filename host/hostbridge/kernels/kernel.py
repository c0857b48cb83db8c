"""One kernel that the host owns, from its start to its end. It runs one cell at a time."""

import asyncio
import contextlib
import json
import signal
from collections.abc import Mapping, Sequence
from typing import Any

from hostbridge_protocol import framing, keeping, packets, values
from hostbridge_protocol.envelopes import Envelope
from hostbridge_protocol.errors import HostError
from hostbridge_protocol.text import clip, plain

from ..broker.port import Port
from ..processes.template import ChildProcess, ForkTemplate
from ..records.cells import Cell, CellError, CellStatus, Collector
from .bridge import Bridge
from .channel import Channel
from .manager import START_S, KernelManager

# Each signal goes to the whole process group, and the cell gets this long to end before the next.
ESCALATION = ((signal.SIGINT, 2.0), (signal.SIGTERM, 1.0), (signal.SIGKILL, 5.0))
_STRAGGLER_S = 3.0
_LARGEST_OUTPUT = 64 << 20
_NUDGES, _NUDGE_S = 5, 2


class _Execution:
    def __init__(self, msg_id: str, outputs: Collector) -> None:
        self.marker = msg_id.encode()
        self.outputs = outputs
        self.began = asyncio.Event()
        self.ended = asyncio.Event()
        self.reply: dict[str, Any] | None = None
        self.idle = False
        self.stopped_as: CellStatus | None = None
        self.patience: asyncio.TimerHandle | None = None


class Kernel:
    def __init__(self, template: ForkTemplate, setup: dict[str, Any]) -> None:
        self.holds_anything = False  # to save, as an agent's kernel says after each cell
        self.manager = KernelManager(template, setup)
        self._bridge: Bridge | None = None
        self._channels: dict[str, Channel] = {}
        self._subscribed = asyncio.Event()
        self._execution: _Execution | None = None

    @property
    def alive(self) -> bool:
        return self.manager.has_kernel

    @property
    def child(self) -> ChildProcess:
        assert self.manager.provisioner.child is not None
        return self.manager.provisioner.child

    async def launch(self) -> None:
        """Start the process. This can be done ahead, since it needs to know nothing of its user."""
        await self.manager.start_kernel()
        provisioner = self.manager.provisioner
        self.child.exited.add_done_callback(self._on_exit)
        self._channels["shell"] = Channel(provisioner.info, "shell", self._on_shell)
        self._channels["iopub"] = Channel(provisioner.info, "iopub", self._on_iopub)
        for _ in range(_NUDGES):
            await _within(self._subscribed, _NUDGE_S)
            if self._subscribed.is_set() or not self.alive:
                break
            self._channels["shell"].send("kernel_info_request", b"{}")  # its status stands in for a missed welcome
        await self._until(self._subscribed)

    async def attach(self, port: Port, greeting: Mapping[str, Any]) -> None:
        provisioner = self.manager.provisioner
        end = self.child.kill_for if provisioner.setup.get("policy") else None  # a person's kernel is never ended
        self._bridge = Bridge(provisioner.info, port, greeting, end, self.child.pid)
        await self._until(self._bridge.attached)

    async def execute(self, code: str, outputs: Collector | None = None, *, silent: bool = False) -> Cell:
        request = {"code": code, "silent": silent, "allow_stdin": False, "stop_on_error": False}
        execution = await self._ask("execute_request", json.dumps(request).encode(), [], outputs or Collector())
        self.holds_anything = bool((execution.reply or {}).get("holds_anything", True))
        (cell := self._outcome(execution)).note_files((execution.reply or {}).get("files"))
        return cell

    async def operate(self, request: Envelope) -> Envelope:
        """Of an agent's kernel: an operation on its variables. `stop_cell` ends one too."""
        execution = await self._ask(keeping.REQUEST, b"{}", [packets.encode(0, 0, *values.pack(request))], Collector())
        if execution.reply is not None:
            return execution.reply
        if self.alive:
            raise HostError("the kernel was interrupted before it could reply", "timeout")
        cause = self.manager.provisioner.cause_of_death()
        if execution.stopped_as:
            cause = "an operation on them would not stop, so it was killed"
        raise HostError(f"the kernel and its variables are gone: {cause}", "worker_lost")

    async def stop_cell(self, status: CellStatus) -> None:
        """Interrupt the running cell, and end the kernel if it will not stop."""
        execution = self._execution
        if execution is None:
            return
        if execution.stopped_as is None:
            execution.stopped_as = status
            await _within(execution.began, _STRAGGLER_S)  # until then the kernel ignores SIGINT
            for number, seconds in ESCALATION:
                if not execution.ended.is_set():
                    await self.manager.provisioner.send_signal(number)
                    await _within(execution.ended, seconds)
        await execution.ended.wait()

    async def close(self, graceful: bool = False) -> None:
        """With `graceful`, the kernel first gets to flush its files and run its exit handlers."""
        provisioner = self.manager.provisioner
        if self._bridge:
            self._bridge.close()
        try:
            if graceful and self.alive:
                await self.stop_cell("interrupted")
                await self.manager.request_shutdown()
                await asyncio.wait([self.child.exited], timeout=self.manager.shutdown_wait_time)
        finally:
            for channel in self._channels.values():
                channel.close()
            await provisioner.kill()
            await self.manager.cleanup_resources()

    def note_death(self, cell: Cell, stopped_as: CellStatus | None) -> None:
        """The kernel has ended during that cell."""
        cause = "the cell would not stop, so it was killed" if stopped_as else self.manager.provisioner.cause_of_death()
        cell.fail(stopped_as or "died", "KernelDied", f"the kernel and its variables are gone: {cause}")
        cell.lost_state = True

    async def _ask(self, kind: str, content: bytes, buffers: Sequence[bytes], outputs: Collector) -> _Execution:
        shell = self._channels["shell"]
        self._execution = execution = _Execution(msg_id := shell.framer.new_id(), outputs)
        if kind == keeping.REQUEST:
            execution.began.set()
        try:
            if self.alive:
                shell.send(kind, content, buffers, msg_id)
                await execution.ended.wait()
        finally:
            self._execution = None
            execution.ended.set()
            if execution.patience:
                execution.patience.cancel()
        return execution

    async def _until(self, step: asyncio.Event) -> None:
        if self.alive:
            await _within(step, START_S)
        if not self.alive or not step.is_set():
            await self.child.end()
            raise HostError(f"the kernel did not start: {self.manager.provisioner.cause_of_death()}", "start_failed")

    def _outcome(self, execution: _Execution) -> Cell:
        cell, reply = Cell(outputs=execution.outputs.finish()), execution.reply or {}
        if not self.alive and execution.reply is None:
            self.note_death(cell, execution.stopped_as)
        elif reply.get("status") != "ok":
            shown = [output for output in cell.outputs if output["output_type"] == "error"]
            traceback = plain("\n".join(shown[-1]["traceback"])) if shown else ""
            kind, message = (clip(str(reply.get(key, "")), 1 << 20) for key in ("ename", "evalue"))
            cell.status, cell.error = (
                execution.stopped_as or "error",
                CellError(kind or "Interrupted", message, traceback),
            )
        elif execution.stopped_as == "timeout":
            cell.status = "timeout"  # it caught the interrupt, but was still cut short
        return cell

    def _on_shell(self, message: framing.Message) -> None:
        if (execution := self._concerned(message)) and message.type == "execute_reply":
            execution.reply = values.loads(message.content)
            self._advance(execution)
        elif execution and message.type == keeping.REPLY:
            execution.reply = values.unpack(*packets.decode(message.buffers[0])[2:])
            execution.ended.set()  # it has no outputs to wait for

    def _on_iopub(self, message: framing.Message) -> None:
        self._subscribed.set()  # the first message is the kernel's welcome
        if (execution := self._concerned(message)) is None:
            return
        size = len(message.content)
        if size > _LARGEST_OUTPUT:
            execution.outputs.stream("stderr", f"[... an output of {size:,} bytes cut ...]\n")
        elif message.type == "status":
            execution.idle = values.loads(message.content).get("execution_state") == "idle"
        elif message.type == "execute_input":
            execution.began.set()
        else:
            execution.outputs.message(message.type, values.loads(message.content), size)
        self._advance(execution)

    def _concerned(self, message: framing.Message) -> _Execution | None:
        execution = self._execution
        return execution if execution and b'"%b"' % execution.marker in message.parent else None

    def _advance(self, execution: _Execution) -> None:
        """A cell ends with its reply and its idle status. An interrupt inside ipykernel can lose either."""
        if execution.patience:
            execution.patience.cancel()
        if execution.idle and execution.reply is not None:
            execution.ended.set()
        elif execution.idle or execution.reply is not None:
            seconds = 0.25 if execution.idle and execution.stopped_as else _STRAGGLER_S
            execution.patience = asyncio.get_running_loop().call_later(seconds, execution.ended.set)

    def _on_exit(self, exited: object) -> None:
        for channel in self._channels.values():
            channel.drain()
        self._subscribed.set()
        if self._bridge:
            self._bridge.attached.set()
            self._bridge.close()
        if self._execution:
            self._execution.began.set()
            self._execution.ended.set()


async def _within(event: asyncio.Event, seconds: float) -> None:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
