"""Contexts, kept once per session however many children get them. A handle is the content's hash."""

import asyncio
import collections
import contextlib
import hashlib
import os
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from hostbridge_protocol import contexts, previews
from hostbridge_protocol.errors import HostError
from hostbridge_protocol.text import one_line, plain

from ..records.agents import ContextRef
from ..records.events import AgentChanged, Events
from ..util import paths
from ..util.files import staged
from ..util.threads import in_thread

MAX_SESSION_BYTES = 64 << 30
_MOST_UPLOADS = 1024
_ABANDONED_S = 120
_SMALL_BYTES = 1 << 18


class _Upload:
    """Each piece is hashed and written while the next is on its way."""

    def __init__(self, folder: Path) -> None:
        paths.private_folder(*folder.relative_to(paths.home()).parts)
        self.size = 0
        self.expiry: asyncio.TimerHandle | None = None
        self._exits = contextlib.ExitStack()
        self._file, self._publish = self._exits.enter_context(staged(folder, sync=False))
        self._digest = hashlib.sha256()
        self._working: asyncio.Future[Any] | None = None

    async def add(self, data: bytes) -> None:
        await self._settle()
        self.size += len(data)
        if len(data) < _SMALL_BYTES:
            self._digest.update(data)
            self._file.write(data)
        else:
            self._working = asyncio.gather(
                *(in_thread(partial(take, data)) for take in (self._digest.update, self._file.write))
            )

    async def finish(self, kind: contexts.Kind) -> tuple[str, bool]:
        """Its handle, and whether it is new."""
        await self._settle()
        handle = f"{kind}-{self._digest.hexdigest()}"
        with contextlib.suppress(FileExistsError):
            self._publish(handle)
            return handle, True
        return handle, False

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._exits.close()

    async def _settle(self) -> None:
        if self._working:
            await self._working


class Contexts:
    def __init__(self, folder: Path, events: Events) -> None:
        self._folder = folder / "contexts"
        self._unused: set[str] = set()  # no agent has been started with these
        self._offers: collections.Counter[str] = collections.Counter()
        self._known: dict[str, ContextRef] = {}
        self._uploads: dict[str, _Upload] = {}
        self._room = MAX_SESSION_BYTES
        events.listen(AgentChanged, self._note_use)

    async def put(self, value: Any) -> ContextRef:
        return self.find(await contexts.upload(lambda _, piece: self.take(**piece), value))

    async def take(
        self,
        kind: contexts.Kind,
        data: bytes,
        description: str,
        preview: str,
        whole: bool,
        more: bool,
        upload: str | None,
    ) -> str:
        """Add a piece. Returns the name for the next piece's `upload`, or after the last one the handle."""
        if upload is None and len(self._uploads) >= _MOST_UPLOADS:
            raise HostError(f"{_MOST_UPLOADS:,} contexts are on their way; await some first", "overloaded")
        if upload is not None and upload not in self._uploads:
            raise HostError("there is no such upload", "invalid_arguments")
        with _explained("store the context"), contextlib.ExitStack() as exits:
            current = self._uploads.pop(upload) if upload else _Upload(self._folder)
            exits.callback(current.close)
            if current.expiry:
                current.expiry.cancel()
            if current.size + len(data) > self._room:
                raise HostError(f"a session's contexts may take {MAX_SESSION_BYTES >> 30} GB", "too_large")
            await current.add(data)
            if more:
                exits.pop_all()
                self._uploads[name := os.urandom(16).hex()] = current
                current.expiry = asyncio.get_running_loop().call_later(
                    _ABANDONED_S, lambda: self._uploads.pop(name).close()
                )
                return name
            handle, is_new = await current.finish(kind)
        if is_new:
            self._unused.add(handle)
        if handle not in self._known:
            self._room -= current.size
            self._known[handle] = ContextRef(
                handle=handle,
                kind=kind,
                size=current.size,
                description=one_line(description, previews.WHOLE_CHARS),
                preview=plain(preview[: previews.WHOLE_CHARS]),
                whole=whole and len(preview) <= previews.WHOLE_CHARS,
            )
        return handle

    def find(self, handle: str) -> ContextRef:
        if handle not in self._known:
            raise HostError(contexts.UNKNOWN, "invalid_arguments")
        return self._known[handle]

    @contextlib.contextmanager
    def offered(self, handles: Iterable[str | None]) -> Iterator[Callable[[str], None]]:
        """Around the start of agents. The contexts that were sent for it, and that none of them took, are not kept.

        It gives a function that adds one.
        """
        self._offers.update(offered := list(filter(None, handles)))

        def offer(handle: str) -> None:
            offered.append(handle)
            self._offers[handle] += 1

        try:
            yield offer
        finally:
            for handle in offered:
                self._offers[handle] -= 1
                if not self._offers[handle]:
                    del self._offers[handle]
                    self._drop_if_unused(handle)

    async def read(self, reference: ContextRef, offset: int) -> bytes:
        reading = partial(self._read, reference, offset)
        return reading() if reference.size < _SMALL_BYTES else await in_thread(reading)

    async def close(self) -> None:
        for upload in self._uploads.values():
            if upload.expiry:
                upload.expiry.cancel()
            upload.close()
        for handle in list(self._unused):
            self._drop_if_unused(handle)

    def _note_use(self, event: AgentChanged) -> None:
        if event.agent.spec and event.agent.spec.context:
            self._unused.discard(event.agent.spec.context.handle)

    def _drop_if_unused(self, handle: str) -> None:
        if handle in self._unused:
            self._unused.remove(handle)
            self._room += self._known.pop(handle).size
            with contextlib.suppress(OSError):
                (self._folder / handle).unlink()

    def _read(self, reference: ContextRef, offset: int) -> bytes:
        with _explained("read the stored context"), (self._folder / reference.handle).open("rb") as file:
            if file.seek(0, os.SEEK_END) != reference.size:
                raise OSError(0, "it is incomplete")
            file.seek(min(offset, reference.size))
            return file.read(min(contexts.PIECE, reference.size))


@contextlib.contextmanager
def _explained(what: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise HostError(f"cannot {what}: {error.strerror}", "store_failed") from None
