"""What a handler may know about the call that it serves."""

import asyncio
import os
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any

from hostbridge_protocol import envelopes, values
from hostbridge_protocol.errors import HostError

from ..util.clock import Clock
from ..util.door import Door
from .caller import Caller
from .port import Origin, Requests


class Context:
    """A handler receives this in a parameter annotated `Context`."""

    __slots__ = ("_broker", "_door", "_origin", "_send", "caller", "clock", "handlers", "kernel_pid")

    def __init__(
        self,
        broker: Requests,
        caller: Caller,
        handlers: Mapping[str, Any],
        origin: Origin,
        clock: Clock,
        send: Callable[[values.Packed], None],
        door: Door,
    ) -> None:
        self.caller = caller
        self.handlers = handlers  # those of the caller's Plan
        self.clock = clock
        self.kernel_pid: int | None = None  # if the caller is a kernel that this host has started
        self._broker = broker
        self._origin = origin
        self._send = send
        self._door = door

    @property
    def agent_id(self) -> str | None:
        """The agent that called, or whose Run did. None in a `Sandbox` that has no session."""
        return self.caller.agent_id

    @property
    def run_id(self) -> str | None:
        """The sandboxed Run that called, if one did."""
        return self.caller.run_id

    @property
    def cell_id(self) -> str | None:
        """The id of the calling cell, as the caller reports it."""
        return self._origin.cell and self._origin.cell.id

    @property
    def cell_source(self) -> str | None:
        """The code of the calling cell or Run, as the caller reports it."""
        return self._origin.cell and self._origin.cell.source

    @property
    def payer(self) -> str | None:
        """If a tool makes the call, the agent that has called the tool, as the caller reports it."""
        return self._origin.payer

    def emit(self, kind: str = "progress", /, **fields: Any) -> None:
        """Send the caller an event before the reply. A sync handler may call this too."""
        self._door.call(self._send, values.pack(envelopes.event(kind, fields)))

    async def request(self, type: str, payload: dict[str, Any] | None = None) -> Any:
        """Call another handler with the caller's own authority: its Plan, budgets and approvals all apply."""
        heard: asyncio.Queue[values.Packed] = asyncio.Queue()
        call_id = os.urandom(8).hex()
        request = {"type": type, "payload": payload}
        self._broker.submit(call_id, request, lambda _, packed: heard.put_nowait(packed), self._origin)
        try:
            while (data := values.unpack(*(packed := await heard.get())))["status"] == "event":
                self._send(packed)
        finally:
            self._broker.cancel(call_id)
        if isinstance(outcome := envelopes.outcome(data), HostError):
            raise outcome
        return outcome

    def waiting(self) -> AbstractContextManager[None]:
        """In an async handler: time inside this block counts against neither it nor its caller."""
        return self.clock.paused()
