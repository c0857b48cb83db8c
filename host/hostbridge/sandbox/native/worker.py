"""The process of a native Run. It confines itself, then runs the same interpreter as a guest does."""

import contextlib
import io
import itertools
import math
import os
import queue
import resource
import socket
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from hostbridge_protocol import packets, values
from hostbridge_protocol.client.requests import Pending, deliver
from hostbridge_protocol.envelopes import Envelope

from ...processes import confinement, system
from ...processes.forkserver import ChildMain, read_packet
from ..guest.interpreter import Interpreter


class _Transport:
    """Native code has threads and loops of its own, so one more thread reads for them all."""

    def __init__(self, channel: socket.socket) -> None:
        self.orders: queue.SimpleQueue[Envelope] = queue.SimpleQueue()
        self._channel = channel
        self._sending = threading.Lock()
        self._numbers = itertools.count(1)
        self._pending: dict[int, Pending] = {}
        threading.Thread(target=self._read, daemon=True).start()

    def cell(self) -> None:
        """The host knows the Run's code."""

    def open(self, pending: Pending) -> None:
        pending.id, pending.state = next(self._numbers), queue.SimpleQueue()
        self._pending[pending.id] = pending
        self.send(packets.encode(packets.CALL, pending.id, *pending.packed))

    def cancel(self, pending: Pending) -> None:
        if self._pending.pop(pending.id, None):
            self.send(packets.encode(packets.CANCEL, pending.id))

    def wait(self, pending: Pending, timeout: float | None) -> Envelope | None:
        with contextlib.suppress(queue.Empty):
            return dict(pending.state.get(timeout=timeout))
        return None

    def show(self, pending: Pending, event: Envelope) -> None:
        """Nobody watches a Run's calls."""

    def interrupted(self) -> bool:
        return False

    def send(self, packet: bytes) -> None:
        with self._sending:
            self._channel.sendall(packet)

    def _read(self) -> None:
        try:
            while True:
                kind, number, text, buffers = packets.decode(read_packet(self._channel))
                data = values.unpack(text, buffers)
                if kind == packets.EXECUTE:
                    self.orders.put(data)
                elif pending := (self._pending.get if data["status"] == "event" else self._pending.pop)(number, None):
                    self._hand_over(pending, data)
        finally:
            os._exit(1)

    def _hand_over(self, pending: Pending, data: Envelope) -> None:
        if pending.future is None:
            pending.state.put(data)
        else:
            with contextlib.suppress(RuntimeError):  # its loop has closed
                pending.future.get_loop().call_soon_threadsafe(deliver, self, pending, data)


def preload(args: list[str], report: Callable[[str], None]) -> tuple[dict[str, Any], ChildMain]:
    confinement.preload()
    return {}, _main


def _main(channel: socket.socket, setup: dict[str, Any]) -> None:
    system.lower_limit(resource.RLIMIT_CPU, math.ceil(setup["cpu_s"] * (os.cpu_count() or 1)) + 1)
    confinement.confine(setup["policy"], Path(setup["scratch"]))
    for workspace in setup["policy"]["write"]:
        os.chdir(workspace)
    sys.argv[:], sys.dont_write_bytecode = ["<sandbox>"], True
    sys.path.append("")
    # Unbuffered, so that a timeout keeps all that was written.
    sys.stdout, sys.stderr = (
        io.TextIOWrapper(io.FileIO(fd, "w", closefd=False), "utf-8", "backslashreplace", write_through=True)
        for fd in (1, 2)
    )
    transport = _Transport(channel)
    interpreter = Interpreter(transport)
    while True:
        transport.send(packets.encode(packets.RETURNED, 0, *interpreter.execute(transport.orders.get())))
