"""Bounds what the host holds for a runtime that asks for replies and does not read them."""

import asyncio
from collections.abc import Callable

from hostbridge_protocol import values

PAUSE_BYTES = 64 << 20
MAX_BYTES = 512 << 20
_POLL_S = 0.005  # ZeroMQ has no event for a queue that has emptied

Send = Callable[[str, values.Packed], None]


class Backlog:
    """A `Send` that knows how many of its bytes are still `unread`.

    Past PAUSE_BYTES the broker starts no handler for this runtime. Those that have started still reply, and
    requests still arrive, so past MAX_BYTES `end` is called with the reason. A person's kernel has no `end`.
    """

    def __init__(self, send: Send, unread: Callable[[], int], end: Callable[[str], None] | None) -> None:
        self.pid: int | None = None  # of a kernel that this host has started
        self._send = send
        self._unread = unread
        self._end = end
        self._ended = False
        self._waiting_bytes = 0
        self._largest = 0  # not counted, since one reply may be larger than the whole bound
        self._turn = asyncio.Lock()

    def __call__(self, call_id: str, packed: values.Packed) -> None:
        size = values.size(packed)
        if self.full:
            self._largest = max(self._largest, size)
            self._enforce(size)
        else:
            self._largest = size
        if not self._ended:
            self._send(call_id, packed)

    @property
    def full(self) -> bool:
        return self._unread() > PAUSE_BYTES

    async def wait(self, request_bytes: int) -> None:
        """Until the runtime has caught up. Waiters go on one at a time, so each sees the last one's reply."""
        self._waiting_bytes += request_bytes
        try:
            self._enforce(0)
            async with self._turn:
                while self.full:
                    await asyncio.sleep(_POLL_S)
        finally:
            self._waiting_bytes -= request_bytes

    def _enforce(self, coming: int) -> None:
        held = self._unread() + coming + self._waiting_bytes - self._largest
        if held > MAX_BYTES and self._end and not self._ended:
            self._ended = True
            self._end(f"it left more than {MAX_BYTES >> 20} MiB of replies unread; await requests in smaller batches")
