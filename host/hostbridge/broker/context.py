"""What a handler may know about the call that it serves."""

import asyncio
import os
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

from hostbridge_protocol import envelopes, values
from hostbridge_protocol.errors import HostError

from ..util.clock import Clock

if TYPE_CHECKING:
    from .broker import Broker


class Context:
    """A handler receives this in a parameter annotated `Context`."""

    __slots__ = ("_loop", "_send", "_thread", "broker", "cell", "clock")

    def __init__(
        self,
        broker: "Broker",
        cell: envelopes.CellRef | None,
        clock: Clock,
        send: Callable[[values.Packed], None],
    ) -> None:
        self.broker = broker
        self.cell = cell
        self.clock = clock
        self._send = send
        self._loop = asyncio.get_running_loop()
        self._thread = threading.get_ident()

    @property
    def agent_id(self) -> str | None:
        """The agent that called, or whose Run did. None in a `Sandbox` that has no session."""
        return self.broker.agent_id

    @property
    def run_id(self) -> str | None:
        """The sandboxed Run that called, if one did."""
        return self.broker.run_id

    @property
    def cell_id(self) -> str | None:
        return self.cell and self.cell.id

    @property
    def cell_source(self) -> str | None:
        """The code of the calling cell or Run, as the caller reports it."""
        return self.cell and self.cell.source

    def emit(self, kind: str = "progress", /, **fields: Any) -> None:
        """Send the caller an event before the reply. A sync handler may call this too."""
        packed = values.pack(envelopes.event(kind, fields))
        if threading.get_ident() == self._thread:
            self._send(packed)
        else:
            self._loop.call_soon_threadsafe(self._send, packed)

    async def request(self, type: str, payload: dict[str, Any] | None = None) -> Any:
        """Call another handler with the caller's own authority: its Plan, budgets and approvals all apply."""
        heard: asyncio.Queue[values.Packed] = asyncio.Queue()
        call_id = os.urandom(8).hex()
        request = {"type": type, "payload": payload, "cell": self.cell and self.cell._asdict()}
        self.broker.submit(call_id, request, lambda _, packed: heard.put_nowait(packed))
        try:
            while (data := values.unpack(*(packed := await heard.get())))["status"] == "event":
                self._send(packed)
        finally:
            self.broker.cancel(call_id)
        if isinstance(outcome := envelopes.outcome(data), HostError):
            raise outcome
        return outcome

    def waiting(self) -> AbstractContextManager[None]:
        """In an async handler: time inside this block counts against neither it nor its caller."""
        return self.clock.paused()
