"""Contexts and answers' blobs, kept once per session however many agents get them. A handle is the content's hash."""

import asyncio
import collections
import contextlib
import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, cast

from hostbridge_protocol import contexts, previews
from hostbridge_protocol.data import transfer
from hostbridge_protocol.errors import HostError
from hostbridge_protocol.text import one_line, plain

from ..processes import pipes
from ..records.agents import ContextRef
from ..records.events import AgentChanged, Events
from ..util import paths, threads
from ..util.files import staged
from ..util.threads import in_thread
from . import locks
from .loans import Loans
from .uploads import SMALL_BYTES, Upload

MAX_SESSION_BYTES = 64 << 30
_MOST_UPLOADS = 1024
_ABANDONED_S = 120
_PIPES_OF_A_KERNEL = 2
_FIRST_BYTES = 1 << 16


class Contexts:
    def __init__(self, folder: Path, events: Events) -> None:
        self._folder = folder / "contexts"
        self._unused: set[str] = set()  # no agent has been started with these
        self._offers: collections.Counter[str] = collections.Counter()
        self._known: dict[str, ContextRef] = {}
        self._uploads: dict[str, Upload] = {}
        self._piping: collections.Counter[int] = collections.Counter()
        self._room = MAX_SESSION_BYTES
        self._needs: dict[str, str] = {}  # what in a blob only a kernel can hold
        self._loans = Loans(folder / "loans")
        events.listen(AgentChanged, self._note_use)

    async def request(self, type: str, payload: dict[str, Any]) -> Any:
        """`context.*` with a person's authority, for code in the host's own process."""
        if type == "context.folder":
            return str(self.folder())
        if type == "context.place":
            self.place(**payload)
            return None
        return await (self.take(**payload) if type == "context.put" else self.piece(**payload, for_person=True))

    def folder(self) -> Path:
        with _explained("store the context"):
            return paths.private_folder(*self._folder.relative_to(paths.home()).parts)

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
            current = self._uploads.pop(upload) if upload else Upload(self.folder(), kind)
            exits.callback(current.close)
            if current.expiry:
                current.expiry.cancel()
            self._check_room(current.size + len(data))
            await current.add(data)
            if more:
                exits.pop_all()
                return self._keep_open(current)
            handle, is_new = await current.finish()
        if sender:
            self._loans.note_upload(sender, handle)
        self._note(handle, current.size, is_new, description, preview, whole, needs)
        return handle

    def pipe_in(self, pid: int, descriptor: int, size: int, shared: bool) -> str | None:
        """Begin an upload whose bytes come through a pipe of that process. None if they must come in pieces."""
        self._check_room(size)
        if len(self._uploads) >= _MOST_UPLOADS or (pipe := self._pipe(pid, descriptor, writing=False)) is None:
            return None
        try:
            upload = Upload(self.folder(), "data")
            self._while(pid, upload.drain(pipe, size, shared))
        except (OSError, HostError):
            os.close(pipe)
            return None
        return self._keep_open(upload)

    def pipe_out(self, pid: int, descriptor: int, handle: str, offset: int) -> bool:
        """Send the rest of a blob through a pipe of that process. If that breaks off, it asks for pieces."""
        size = self.find(handle).size
        if (pipe := self._pipe(pid, descriptor, writing=True)) is None:
            return False

        def work() -> None:
            with open(pipe, "wb", 0), (self._folder / handle).open("rb") as file:
                pipes.pour(file, offset, size, pipe)

        self._while(pid, threads.start(work))
        return True

    def place(
        self, handle: str, draft: str, description: str, preview: str = "", whole: bool = False, needs: str = ""
    ) -> None:
        """Take in a blob that a person has hashed, and written to the file `draft` in this folder."""
        if not contexts.HANDLE.fullmatch(handle) or not draft.startswith(transfer.DRAFT) or "/" in draft:
            raise HostError("that is no handle, or no draft", "invalid_arguments")
        with _explained("store the context"):
            size = (self._folder / draft).stat().st_size
            if is_new := not (self._folder / handle).exists():
                self._check_room(size)
                os.link(self._folder / draft, self._folder / handle)
        self._note(handle, size, is_new, description, preview, whole, needs)

    def find(self, handle: str) -> ContextRef:
        if handle in self._known:
            return self._known[handle]
        if contexts.HANDLE.fullmatch(handle):
            with contextlib.suppress(OSError):  # from before a resume
                size, kind = (self._folder / handle).stat().st_size, _kind(handle)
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
        data = reading() if reference.size < SMALL_BYTES else await in_thread(reading)
        piece = {"kind": reference.kind, "size": reference.size, "data": data}
        places = {"path": str(self._folder / handle), "folder": str(self._folder.with_name("files"))}
        return piece | places if for_person else piece

    def keep_only(self, handles: Iterable[str]) -> None:
        """For a session that nobody will resume, at a time when no agent needs any other."""
        for handle in self._known.keys() - handles:
            self._unused.add(handle)
            self._drop_if_unused(handle)

    def leave_no_trace(self) -> None:
        """After `close`. Files that a caller has received stay."""
        self.keep_only(())
        with contextlib.suppress(OSError):
            self._folder.with_name("loans").unlink(missing_ok=True)
            self._folder.rmdir()
            self._folder.parent.rmdir()

    async def close(self) -> None:
        for upload in self._uploads.values():
            if upload.expiry:
                upload.expiry.cancel()
            upload.close()
        for handle in list(self._unused):
            self._drop_if_unused(handle)

    def _keep_open(self, upload: Upload) -> str:
        self._uploads[name := os.urandom(16).hex()] = upload
        upload.expiry = asyncio.get_running_loop().call_later(_ABANDONED_S, lambda: self._uploads.pop(name).close())
        return name

    def _pipe(self, pid: int, descriptor: int, writing: bool) -> int | None:
        """Each takes a thread, which a kernel can stall."""
        return pipes.other_end(pid, descriptor, writing) if self._piping[pid] < _PIPES_OF_A_KERNEL else None

    def _while(self, pid: int, work: asyncio.Future[Any]) -> None:
        self._piping[pid] += 1
        work.add_done_callback(lambda _: self._piping.subtract([pid]))

    def _check_room(self, size: int) -> None:
        if size > self._room:
            raise HostError(f"a session's contexts and answers may take {MAX_SESSION_BYTES >> 30} GB", "too_large")

    def _note(
        self, handle: str, size: int, is_new: bool, description: str, preview: str, whole: bool, needs: str
    ) -> None:
        if is_new:
            self._unused.add(handle)
        if needs:
            self._needs[handle] = one_line(needs, 300)
        if handle not in self._known:
            self._room -= size
        if handle not in self._known or not self._known[handle].preview:  # an answer has none
            self._known[handle] = ContextRef(
                handle=handle,
                kind=_kind(handle),
                size=size,
                description=one_line(description, previews.WHOLE_CHARS),
                preview=plain(preview[: previews.WHOLE_CHARS]),
                whole=whole and len(preview) <= previews.WHOLE_CHARS,
            )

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
            is_start = not offset and reference.kind == "data" and reference.size > contexts.PIECE
            # The rest may go a quicker way.
            return file.read(_FIRST_BYTES if is_start else min(contexts.PIECE, reference.size))


def _kind(handle: str) -> contexts.Kind:
    return cast(contexts.Kind, handle.partition("-")[0])


def share_answer(reply: Any, source_id: str | None, target_id: str) -> bool:
    """False if the reply names a blob that is gone. This blocks."""
    try:
        if (found := contexts.marker(reply)) and source_id:
            share(found.handle, source_id, target_id)
    except OSError:
        return False
    return True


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
