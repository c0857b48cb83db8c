"""An asyncio loop for a guest, which has no sockets or threads: it waits on the host alone."""

import asyncio
from collections.abc import Callable
from typing import Any

from .transport import GuestTransport

# Asking the host costs more than a turn of the loop, so a busy loop looks for replies only now and then.
_TURNS_PER_POLL = 16


class _Selector:
    def __init__(self, transport: GuestTransport) -> None:
        self._transport = transport
        self._turns = 0

    def select(self, timeout: float | None) -> tuple[()]:
        self._turns += 1
        if timeout != 0 or (self._turns >= _TURNS_PER_POLL and self._transport.pending):
            self._turns = 0
            self._transport.pump(timeout)
        return ()


class GuestLoop(asyncio.BaseEventLoop):
    def __init__(self, transport: GuestTransport) -> None:
        super().__init__()
        self._selector = _Selector(transport)

    def _process_events(self, events: object) -> None:
        """The transport has already resolved the futures."""

    def _write_to_self(self) -> None:
        """No other thread exists to wake the loop."""

    def run_in_executor(self, executor: Any, func: Callable[..., Any], *args: Any) -> asyncio.Future[Any]:  # type: ignore[override]
        """Run `func` in place, so that `asyncio.to_thread` works without threads."""

        async def call() -> Any:
            return func(*args)

        return self.create_task(call())
