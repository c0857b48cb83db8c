"""One of a kernel's ZeroMQ channels, drained straight from the loop's selector."""

import asyncio
import collections
import logging
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import zmq.backend

from hostbridge_protocol import framing, values
from hostbridge_protocol.errors import HostError

_MESSAGES_PER_TURN = 256
_QUEUED_OUTPUTS = 16
_READABLE = int(zmq.POLLIN)
_MARK_EVERY_BYTES = 1 << 20
_MESSAGE_OVERHEAD = 1024  # its header, its signature, and ZeroMQ's record of each frame

_log = logging.getLogger("hostbridge")


def framer_for(info: Mapping[str, Any]) -> framing.Framer:
    return framing.Framer(info["key"].encode(), info["signature_scheme"])


class Channel:
    """`on_message` sees only messages with a right signature; anything malformed is dropped."""

    def __init__(self, info: Mapping[str, Any], name: str, on_message: Callable[[framing.Message], None]) -> None:
        self.framer = framer_for(info)
        self._on_message = on_message
        self._loop = asyncio.get_running_loop()
        self._draining_soon = False
        self._outbox: list[list[Any]] = []
        self._queued_bytes = self._marked_bytes = self._left_bytes = 0  # running totals
        self._marks: collections.deque[tuple[zmq.MessageTracker, int]] = collections.deque()
        self._socket: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.SUB if name == "iopub" else zmq.DEALER)
        sock: Any = self._socket
        # No limit on what we send, which would drop replies. The limit on what we receive stays:
        # it pushes back on a flooding kernel, whose own queue has none and so loses nothing.
        sock.sndhwm = 0
        sock.maxmsgsize = values.MAX_MESSAGE_BYTES + (1 << 20)
        sock.linger = 200
        if info.get("curve_publickey"):
            sock.curve_serverkey = sock.curve_publickey = info["curve_publickey"].encode()
            sock.curve_secretkey = info["curve_secretkey"].encode()
        if name == "iopub":
            sock.rcvhwm = _QUEUED_OUTPUTS  # it counts messages, and each may be a large display
            sock.subscribe(b"")
        ip, port = info["ip"], info[f"{name}_port"]
        sock.connect(
            f"ipc://{ip}-{port}" if info["transport"] == "ipc" else f"tcp://{ip.replace('*', '0.0.0.0')}:{port}"
        )
        self._send = partial(zmq.backend.Socket.send, sock)  # past pyzmq's Python wrapper
        self._events: Callable[[], Any] = partial(sock.get, zmq.EVENTS)
        self._fd = sock.fileno()
        self._loop.add_reader(self._fd, self.drain)
        self._drain_soon()

    def send(self, msg_type: str, content: bytes, buffers: Sequence[bytes] = (), msg_id: str | None = None) -> None:
        """The first message of a turn of the loop leaves at once. The rest leave together, and wake the kernel once."""
        frames: list[Any] = self.framer.frame(msg_type, content, buffers, msg_id=msg_id)
        self._queued_bytes += len(content) + sum(map(len, buffers)) + _MESSAGE_OVERHEAD
        if self._queued_bytes - self._marked_bytes >= _MARK_EVERY_BYTES:
            # Tracking a frame is slow. They leave in order, so one now and then tells of all before it.
            frames[-1] = zmq.Frame(frames[-1], track=True, copy=False)
            self._marks.append((frames[-1].tracker, self._queued_bytes))
            self._marked_bytes = self._queued_bytes
        self._outbox.append(frames)
        if not self._draining_soon:
            self._flush()
        self._drain_soon()

    def unsent_bytes(self) -> int:
        """What this process still holds for the kernel, overstated by up to a mebibyte."""
        while self._marks and self._marks[0][0].done:
            self._left_bytes = self._marks.popleft()[1]
        return self._queued_bytes - self._left_bytes

    def drain(self) -> None:
        self._flush()
        self._receive()
        self._flush()

    def _flush(self) -> None:
        outbox, self._outbox = self._outbox, []
        for frames in outbox if self._fd >= 0 else ():
            framing.send_frames(self._send, frames)

    def _receive(self) -> None:
        """Runs after every send: the descriptor is edge-triggered, and a send can consume the edge."""
        self._draining_soon = False
        if self._fd < 0 or not self._events() & _READABLE:  # as after most sends; `recv` takes longer to say so
            return
        for _ in range(_MESSAGES_PER_TURN):
            if self._fd < 0:
                return
            try:
                self._on_message(self.framer.parse(framing.receive_frames(self._socket.recv)))
            except zmq.Again:
                return
            except (HostError, LookupError, TypeError, AttributeError) as error:
                _log.debug("dropped a kernel's message: %r", error)
        self._drain_soon()

    def close(self, linger: bool = False) -> None:
        self._flush()
        if self._fd >= 0:
            self._loop.remove_reader(self._fd)
            self._fd = -1
            self._socket.close(None if linger else 0)

    def _drain_soon(self) -> None:
        if not self._draining_soon:
            self._draining_soon = True
            self._loop.call_soon(self.drain)
