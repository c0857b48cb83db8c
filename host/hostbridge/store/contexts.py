"""Contexts and answers' blobs, kept once per session however many agents get them. A handle is the content's hash."""

import asyncio
import collections
import contextlib
import hashlib
import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, cast

from hostbridge_protocol import contexts, previews
from hostbridge_protocol.errors import HostError
from hostbridge_protocol.text import one_line, plain

from ..records.agents import ContextRef
from ..records.events import AgentChanged, Events
from ..util import paths
from ..util.files import staged
from ..util.threads import in_thread
from . import locks
from .loans import Loans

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
        self._needs: dict[str, str] = {}  # what in a blob only a kernel can hold
        self._loans = Loans(folder / "loans")
        events.listen(AgentChanged, self._note_use)

    async def request(self, type: str, payload: dict[str, Any]) -> Any:
        """`context.put` and `context.read` with a person's authority, for code in the host's own process."""
        return await (self.take(**payload) if type == "context.put" else self.piece(**payload, for_person=True))

    async def put(self, value: Any) -> ContextRef:
        return self.find(await contexts.upload(self.request, value))

    async def take(
        self,
        kind: contexts.Kind,
        data: bytes,
        description: str,
        preview: str = "",
        whole: bool = False,
        more: bool = False,
        upload: str | None = None,
        needs: str = "",
        sender: str | None = None,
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
        if sender:
            self._loans.note_upload(sender, handle)
        if needs:
            self._needs[handle] = one_line(needs, 300)
        if handle not in self._known or not self._known[handle].preview:  # an answer has none
            self._room -= current.size * (handle not in self._known)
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
        if handle in self._known:
            return self._known[handle]
        if match := contexts.HANDLE.fullmatch(handle):
            with contextlib.suppress(OSError):  # from before a resume
                size, kind = (self._folder / handle).stat().st_size, cast(contexts.Kind, match[1])
                return ContextRef(handle=handle, kind=kind, size=size, description=f"a value of {size:,} bytes")
        raise HostError(contexts.UNKNOWN, "invalid_arguments")

    def check_fits(self, handle: str, runtime: str) -> None:
        """Refuse, before any work, a value that the runtime could not hold."""
        needs = "the context is a DataFrame" if handle.startswith("dataframe-") else self._needs.get(handle)
        if needs and runtime == "sandbox":
            hint = 'use runtime="kernel", or plain values such as frame.to_dict("list") or array.tolist()'
            raise HostError(f"{needs}, and the sandbox runtime has no numpy or pandas; {hint}", "invalid_arguments")

    def holds(self, agent_id: str, handle: str) -> bool:
        """Whether it is that agent's context, was sent by it, or was lent to it."""
        return self._loans.holds(agent_id, handle)

    def was_answered(self, agent_id: str, handle: str) -> bool:
        return self._loans.was_answered(agent_id, handle)

    def lend(self, agent_id: str | None, handle: str, as_reply: bool = False) -> None:
        """Keep the blob, and let that agent read it, also after a resume."""
        self.find(handle)
        self._unused.discard(handle)
        if agent_id:
            with _explained("record who may read a value"):
                self._loans.lend(agent_id, handle, as_reply)

    def lend_reply(self, agent_id: str | None, reply: Any) -> None:
        """`lend`, if the reply is a marker. For an agent, it must name a blob that one of its children holds."""
        if found := contexts.marker(reply):
            if agent_id and not self._loans.may_be_answered(agent_id, found.handle):
                raise HostError("the answer names a value that is not its sender's", "invalid_result")
            self.lend(agent_id, found.handle, as_reply=True)

    async def adopt(self, session_id: str, reference: ContextRef | str) -> ContextRef:
        """Make another session's blob, given by its reference or its handle, one of this session's."""
        handle = reference if isinstance(reference, str) else reference.handle
        with _explained(f"take over a value of the session {session_id}"):
            await in_thread(partial(share, handle, session_id, self._folder.parent.name))
        self._unused.discard(handle)
        if isinstance(reference, ContextRef):
            self._known.setdefault(handle, reference)
        return self.find(handle)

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

    async def piece(
        self, handle: str, offset: int, for_person: bool = False, reference: ContextRef | None = None
    ) -> dict[str, Any]:
        """The reply to `context.read`."""
        reference = reference or self.find(handle)
        reading = partial(self._read, reference, offset)
        data = reading() if reference.size < _SMALL_BYTES else await in_thread(reading)
        piece = {"kind": reference.kind, "size": reference.size, "data": data}
        return piece | {"folder": str(self._folder.with_name("files"))} if for_person else piece

    async def close(self) -> None:
        for upload in self._uploads.values():
            if upload.expiry:
                upload.expiry.cancel()
            upload.close()
        for handle in list(self._unused):
            self._drop_if_unused(handle)

    def _note_use(self, event: AgentChanged) -> None:
        self._loans.note_agent(event.agent)
        if event.agent.spec and event.agent.spec.context:
            self._unused.discard(event.agent.spec.context.handle)

    def _drop_if_unused(self, handle: str) -> None:
        if handle in self._unused:
            self._unused.remove(handle)
            self._needs.pop(handle, None)
            self._room += self._known.pop(handle).size
            with contextlib.suppress(OSError):
                (self._folder / handle).unlink()

    def _read(self, reference: ContextRef, offset: int) -> bytes:
        with _explained("read the stored context"), (self._folder / reference.handle).open("rb") as file:
            if file.seek(0, os.SEEK_END) != reference.size:
                raise OSError(0, "it is incomplete")
            file.seek(min(offset, reference.size))
            return file.read(min(contexts.PIECE, reference.size))


def share(handle: str, source_id: str, target_id: str) -> None:
    """Give a second session a blob of the first, so that it stays when the first is deleted. This blocks."""
    if not contexts.HANDLE.fullmatch(handle):
        raise FileNotFoundError(0, "there is no such value")
    source = locks.session_folder(source_id) / "contexts" / handle
    folder = paths.private_folder(*locks.session_folder(target_id).relative_to(paths.home()).parts, "contexts")
    with contextlib.suppress(FileExistsError):
        try:
            os.link(source, folder / handle)
        except OSError:
            if not (folder / handle).exists():
                with source.open("rb") as original, staged(folder, sync=False) as (copy, publish):
                    shutil.copyfileobj(original, copy)
                    publish(handle)


@contextlib.contextmanager
def _explained(what: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise HostError(f"cannot {what}: {error.strerror}", "store_failed") from None
