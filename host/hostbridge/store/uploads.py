"""A blob on its way into the store. It gets its name only when it is whole."""

import asyncio
import contextlib
import hashlib
import os
from functools import partial
from pathlib import Path
from typing import Any

from hostbridge_protocol import contexts
from hostbridge_protocol.data import transfer

from ..processes import pipes
from ..util.files import staged
from ..util.threads import in_thread

SMALL_BYTES = 1 << 18  # not worth a thread


class Upload:
    """Each piece is hashed and written while the next is on its way."""

    def __init__(self, folder: Path, kind: contexts.Kind) -> None:
        self.kind = kind
        self.size = 0
        self.expiry: asyncio.TimerHandle | None = None
        self._exits = contextlib.ExitStack()
        self._file, self._publish = self._exits.enter_context(staged(folder, sync=False))
        self._digest = transfer.hasher(kind)
        self._working: asyncio.Future[Any] | None = None

    async def add(self, data: bytes) -> None:
        await self._settle()
        self.size += len(data)
        if len(data) < SMALL_BYTES:
            self._digest.update(data)
            self._file.write(data)
        else:
            self._working = asyncio.gather(
                *(in_thread(partial(take, data)) for take in (self._digest.update, self._file.write))
            )

    def drain(self, pipe: int, size: int, shared: bool) -> asyncio.Future[Any]:
        """Take `size` bytes from the pipe meanwhile, and close it. An answer is not `shared`, and needs no hash."""
        own = os.dup(self._file.fileno())  # the thread may outlive this upload

        def work() -> None:
            with open(pipe, "rb", 0), open(own, "wb") as file:
                pipes.drain(pipe, size, file, self._digest if shared else None)

        if not shared:
            self._digest = hashlib.sha256(os.urandom(32))
        self.size, self._working = size, asyncio.ensure_future(in_thread(work))
        self._working.add_done_callback(lambda done: done.cancelled() or done.exception())  # nobody may come to ask
        return self._working

    async def finish(self) -> tuple[str, bool]:
        """Its handle, and whether it is new."""
        await self._settle()
        handle = f"{self.kind}-{self._digest.hexdigest()}"
        with contextlib.suppress(FileExistsError):
            self._publish(handle)
            return handle, True
        return handle, False

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._exits.close()

    async def _settle(self) -> None:
        if self._working:
            await asyncio.shield(self._working)
