"""The guest's end of the bridge: packets through the two functions that the worker lends it."""

import collections
import itertools
import time
from typing import Any

import wit_world

from hostbridge_protocol import packets, values
from hostbridge_protocol.client.requests import Pending, deliver
from hostbridge_protocol.envelopes import Envelope

from . import displays


class GuestTransport:
    def __init__(self) -> None:
        self.pending: dict[int, Pending] = {}
        self._numbers = itertools.count(1)

    def cell(self) -> None:
        """The host knows which cell is running, since a guest runs one at a time."""

    def open(self, pending: Pending) -> None:
        pending.id = number = next(self._numbers)
        self.pending[number] = pending
        if pending.future is None:
            pending.state = collections.deque()
        wit_world.send(packets.encode(packets.CALL, number, *pending.packed).decode("latin-1"))
        if pending.future is not None and len(self.pending) == 1:
            # With nothing else to run, waiting here is the same as two turns of the loop, and cheaper.
            loop: Any = pending.future.get_loop()
            while not (loop._ready or loop._scheduled or pending.future.done()):
                self.pump(None)

    def cancel(self, pending: Pending) -> None:
        if self.pending.pop(pending.id, None):
            wit_world.send(packets.encode(packets.CANCEL, pending.id).decode("latin-1"))

    def wait(self, pending: Pending, timeout: float | None) -> Envelope | None:
        inbox: collections.deque[Envelope] = pending.state
        deadline = None if timeout is None else time.monotonic() + timeout
        while not inbox:
            if not self.pump(None if deadline is None else max(0.0, deadline - time.monotonic())):
                return None
        return inbox.popleft()

    def show(self, pending: Pending, event: Envelope) -> None:
        """Nobody watches a guest, and it may not answer for a person. An agent's model sees images."""
        displays.show_event(event)

    def interrupted(self) -> bool:
        return False

    def sleep(self, seconds: float) -> None:
        if not seconds >= 0:
            raise ValueError("sleep length must be non-negative")
        deadline = time.monotonic() + seconds
        while (left := deadline - time.monotonic()) > 0:
            self.pump(left)

    def pump(self, timeout: float | None) -> bool:
        """Yield to the host until it sends a packet; False if `timeout` passed first."""
        packet = wit_world.receive(-1.0 if timeout is None else float(timeout))
        if not packet:
            return False
        _, number, text, buffers = packets.decode(packet.encode("latin-1"))
        if pending := self.pending.get(number):
            data = values.unpack(text, buffers)
            if data["status"] != "event":
                del self.pending[number]
            if pending.future is None:
                pending.state.append(data)
            elif not pending.future.get_loop().is_closed():
                deliver(self, pending, data)
        return True
