"""The kernel's end of the bridge: comms on the control channel, which is free while a cell runs.

Only the control thread touches the socket. Other threads leave messages in the outbox and wake it.
"""

import asyncio
import collections
import concurrent.futures
import contextlib
import json
import os
import queue
import socket
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import zmq
from ipykernel.ipkernel import IPythonKernel

from hostbridge_protocol import envelopes, framing, values
from hostbridge_protocol.client.requests import Pending, deliver
from hostbridge_protocol.envelopes import Envelope
from hostbridge_protocol.errors import HostError

from .cells import Cells, RunningCell

_ATTACH_S = 10
_ATTACH_WITH_LIFELINE_S = 120  # that host is known to be alive, and may be importing large handlers
_TARGET = f'"target_name":"{envelopes.TARGET}",'.encode()
_MESSAGES_PER_TURN = 512
_NUDGE: Envelope = {}

_Batches = dict[asyncio.AbstractEventLoop, list[tuple[Pending, Envelope]]]


class _Listener(NamedTuple):
    put: Callable[[Envelope], None]


class KernelTransport:
    def __init__(self, kernel: IPythonKernel, cells: Cells) -> None:
        assert kernel.session and kernel.control_stream
        self.lifeline: socket.socket | None = None
        self.on_attach: Callable[[dict[str, Any]], None] = lambda content: None
        self.on_event: Callable[[Pending, Envelope], None] = lambda pending, event: None
        self.on_question: Callable[[str, Envelope], None] = lambda comm_id, event: None
        self.on_loss: Callable[[], None] = lambda: None
        self.while_blocked: Callable[[str], None] | None = None  # given the type that the main thread waits for
        self.pending: dict[str, Pending] = {}
        self.cancelled_at = 0.0  # when a request was last given up
        self._kernel = kernel
        self._cells = cells
        self._framer = framing.Framer(kernel.session.key, kernel.session.signature_scheme)
        self._stream = kernel.control_stream
        self._send = super(zmq.Socket, self._stream.socket).send
        self._loop: asyncio.AbstractEventLoop = kernel.control_thread.io_loop.asyncio_loop
        self._pid = os.getpid()
        self._outbox: collections.deque[tuple[str, Pending | None, values.Packed]] = collections.deque()
        self._awake = False
        self._host: bytes | None = None
        self._gone: str | None = None
        self._started: concurrent.futures.Future[None] = concurrent.futures.Future()
        self._started.set_running_or_notify_cancel()  # so that no waiter can cancel it
        self._blocking_main: Pending | None = None

    # What cells call, from any thread.

    def cell(self) -> dict[str, str] | None:
        cell = self._cells.current()
        return cell.reference if cell else None

    def open(self, pending: Pending) -> None:
        if os.getpid() != self._pid:
            raise HostError("a forked process has no host; make the request in the kernel itself", "host_gone")
        if pending.future is None:
            if threading.current_thread() is self._kernel.control_thread:
                raise HostError("the control thread carries the reply, so it cannot wait for one", "host_gone")
            pending.state = pending.state or queue.SimpleQueue()
        else:
            pending.state = self._cells.current()
        if pending.type.startswith(("rlm.", "chat.")) and (cell := self._cells.current()):
            cell.used_models = True
        pending.id = comm_id = self._framer.new_id()
        self.pending[comm_id] = pending
        text, buffers = pending.packed
        pending.packed = b"", []
        self._outbox.append(
            ("comm_open", pending, (framing.comm_content(f'"{comm_id}"'.encode(), text, _TARGET), buffers))
        )
        if not self._awake:
            self._wake()

    def listen(self, type: str, payload: dict[str, Any], hear: Callable[[Envelope], None] = lambda data: None) -> None:
        """Make a request that nobody waits for. Its events and its reply are heard on the control thread."""
        pending = Pending(type, values.pack({"type": type, "payload": payload, "cell": self.cell()}), None)
        if values.size(pending.packed) > values.MAX_MESSAGE_BYTES:
            raise HostError(f"a message may take {values.MAX_MESSAGE_BYTES:,} bytes", "too_large", "settled")
        pending.state = _Listener(hear)
        self.open(pending)

    def cancel(self, pending: Pending) -> None:
        if self.pending.pop(pending.id, None):
            self.cancelled_at = time.monotonic()
            self.post("comm_close", pending.id, {})

    def cancel_model_requests(self, cell: RunningCell) -> None:
        """Those that tasks of the cell still await."""
        for pending in list(self.pending.values()):
            if pending.future and pending.state is cell and pending.type.startswith("rlm."):
                self.cancel(pending)
                with contextlib.suppress(RuntimeError):  # its loop has closed
                    pending.future.get_loop().call_soon_threadsafe(pending.future.cancel)

    def post(self, msg_type: str, comm_id: str, data: Envelope) -> None:
        content = framing.comm_content(json.dumps(comm_id).encode(), json.dumps(data).encode())
        self._outbox.append((msg_type, None, (content, [])))
        self._wake()  # always: a KeyboardInterrupt in `open` may have left the flag set and nobody woken

    def wait(self, pending: Pending, timeout: float | None) -> Envelope | None:
        on_main = threading.current_thread() is threading.main_thread()
        outer = self._blocking_main  # of a cell, if this is of a tool that runs meanwhile
        data: Envelope | None = _NUDGE
        try:
            if on_main:
                self._blocking_main = pending
            while data is _NUDGE:
                if on_main and self.while_blocked:
                    self.while_blocked(pending.type)
                data = pending.state.get(timeout=timeout)
        except queue.Empty:
            return None
        finally:
            if on_main:
                self._blocking_main = outer
        if data is None:
            raise asyncio.CancelledError
        return data

    def nudge(self) -> None:
        """Have `while_blocked` called again."""
        if blocking := self._blocking_main:
            blocking.state.put(_NUDGE)

    def interrupt_blocking_call(self) -> None:
        if self._blocking_main:
            self._blocking_main.state.put(None)

    def show(self, pending: Pending, event: Envelope) -> None:
        self.on_event(pending, event)

    def interrupted(self) -> bool:
        cell = self._cells.current()
        return bool(cell and cell.interrupted and not cell.ended)

    async def host_started(self) -> None:
        if self.lifeline and not self._started.done():
            await asyncio.wait([asyncio.wrap_future(self._started)], timeout=_ATTACH_S)

    def _wake(self) -> None:
        self._awake = True
        self._loop.call_soon_threadsafe(self._flush)

    # The control thread.

    def start(self) -> None:
        self._loop.call_soon_threadsafe(self._watch_for_host)

    def _watch_for_host(self) -> None:
        seconds = _ATTACH_WITH_LIFELINE_S if self.lifeline else _ATTACH_S
        absent = f"no host attached to this kernel within {seconds} s; start it from the hostbridge kernelspec"
        self._loop.call_later(seconds, lambda: None if self._host or self._gone else self._lose_host(absent))
        if self.lifeline:
            self._loop.add_reader(self.lifeline, self._lifeline_closed, self.lifeline)

    def _lifeline_closed(self, lifeline: socket.socket) -> None:
        self._loop.remove_reader(lifeline)
        self.drain()
        self._lose_host("the host process has ended; restart the kernel to get a new one")

    def _lose_host(self, reason: str) -> None:
        self._gone, self._host = reason, None
        self.on_loss()
        self._flush()
        self._fail(list(self.pending), HostError(reason, "host_gone", "ambiguous"))

    def _fail(self, comm_ids: list[str], error: HostError) -> None:
        batches: _Batches = {}
        for comm_id in comm_ids:
            self._route(comm_id, envelopes.failure(error), batches)
        self._hand_over(batches)

    def _flush(self) -> None:
        self._awake = False
        if not self._started.done() and (self._host or self._gone):
            self._started.set_result(None)
        outbox = self._outbox
        if self._gone:
            unsent = [outbox.popleft()[1] for _ in range(len(outbox))]
            self._fail([pending.id for pending in unsent if pending], HostError(self._gone, "host_gone"))
        elif self._host and outbox:
            while outbox:
                msg_type, pending, (content, buffers) = outbox.popleft()
                if pending is None or pending.id in self.pending:
                    framing.send_frames(self._send, [self._host, *self._framer.frame(msg_type, content, buffers)])
            self.drain()  # the descriptor is edge-triggered, and a send can consume the edge

    def drain(self, frames: list[bytes] | None = None) -> None:
        batches: _Batches = {}
        recv = self._stream.socket.recv
        try:
            if frames:
                self._hear(frames, batches)
            for _ in range(_MESSAGES_PER_TURN):
                self._hear(framing.receive_frames(recv), batches)
            self._loop.call_soon(self.drain)
        except zmq.Again:
            pass
        finally:
            self._hand_over(batches)

    def _hear(self, frames: list[bytes], batches: _Batches) -> None:
        try:
            message = self._framer.parse(frames)
            if message.type == "host_attach":
                self._attach(message)
            elif message.type not in ("comm_msg", "comm_close"):
                stock = [zmq.Frame(frame) for frame in frames]
                self._kernel.control_thread.io_loop.add_callback(IPythonKernel.dispatch_control, self._kernel, stock)
            elif message.idents == [self._host]:
                comm_id, content = framing.read_comm(message)
                self._route(comm_id, _envelope(message, content), batches)
        except HostError as error:
            self._kernel.log.error("Dropped a control message: %s", error)

    def _attach(self, message: framing.Message) -> None:
        content = values.loads(message.content)
        reply: dict[str, Any] = {"status": "error", "version": envelopes.VERSION}
        if content.get("version") != envelopes.VERSION:
            reply["error"] = f"this kernel speaks version {envelopes.VERSION} of the bridge"
        elif self._host and content.get("if_vacant"):
            reply["error"] = "another host is attached"
        else:
            if self._host not in (None, message.idents[0]):
                self._lose_host("another host has taken over this kernel")
            self._host, self._gone, reply["status"] = message.idents[0], None, "ok"
            self.on_attach(content)
            self._loop.call_soon(self._flush)
        frames = self._framer.frame("host_attach_reply", json.dumps(reply).encode(), parent=message.header)
        framing.send_frames(self._send, [*message.idents, *frames])

    def _route(self, comm_id: str, data: Envelope, batches: _Batches) -> None:
        if data.get("status") != "event":
            pending = self.pending.pop(comm_id, None)
        elif comm_id == envelopes.SESSION and data.get("kind") == "greeting":
            self.on_attach(data)
            return
        elif comm_id == envelopes.SESSION or data.get("kind") == "approval":
            self.on_question(comm_id, data)
            return
        else:
            pending = self.pending.get(comm_id)
        if pending is None:
            return
        if pending.future is None:
            pending.state.put(data)
        else:
            batches.setdefault(pending.future.get_loop(), []).append((pending, data))

    def _hand_over(self, batches: _Batches) -> None:
        for loop, batch in batches.items():
            if not loop.is_closed():
                loop.call_soon_threadsafe(self._deliver, batch)

    def _deliver(self, batch: list[tuple[Pending, Envelope]]) -> None:
        for pending, data in batch:
            deliver(self, pending, data)


def _envelope(message: framing.Message, content: dict[str, Any]) -> Envelope:
    try:
        if message.type == "comm_close":
            raise HostError("the host closed the request without a reply", "cancelled")
        return values.restore(content["data"], message.buffers)
    except HostError as error:
        return envelopes.failure(HostError(str(error), error.code, "ambiguous"))
