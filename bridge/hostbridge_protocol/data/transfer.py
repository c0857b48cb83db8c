"""A blob's way to the host's store and back.

Pieces on the bridge always work. A large blob is far quicker through a pipe, or for a person through its file.
"""

import contextlib
import hashlib
import io
import os
import sys
import tempfile
from collections.abc import Awaitable, Callable, Iterable, Iterator
from typing import Any, NamedTuple

from ..errors import HostError
from .nodes import Chunk, library

Request = Callable[[str, dict[str, Any]], Awaitable[Any]]
PIECE = 4 << 20
DRAFT = ".draft-"


class Fetched(NamedTuple):
    kind: Any
    data: memoryview
    folder: str | None  # for a person: where the files of an answer go


def hasher(kind: str) -> Any:
    """SHA-256 would take as long as all the rest of a large table's way."""
    if kind == "data":
        with contextlib.suppress(ImportError):
            return library("blake3").blake3()
    return hashlib.sha256()


def pieces(facts: dict[str, Any], chunks: Iterable[Chunk | str]) -> Iterator[dict[str, Any]]:
    """The payloads of `context.put`. In pieces, no process holds a second copy of a large text or array."""
    held: list[Chunk] = []
    room = PIECE
    for chunk in chunks:
        whole, at = chunk if isinstance(chunk, str) else memoryview(chunk), 0
        while at < len(whole):
            if not room:
                yield {**facts, "data": b"".join(held), "more": True}
                held, room = [], PIECE
            part = whole[at : at + room]
            held.append(part.encode("utf-8", "surrogatepass") if isinstance(part, str) else part)
            at, room = at + len(part), room - len(part)
    yield {**facts, "data": b"".join(held), "more": False}


async def put(request: Request, facts: dict[str, Any], chunks: list[Any], shared: bool = True) -> str:
    """Returns the handle. One that is not `shared` need not be its content's hash."""
    if (size := sum(map(len, chunks))) > PIECE:
        with contextlib.suppress(OSError):  # a kernel may not see the host's disk; of a full one the pieces will tell
            if folder := await request("context.folder", {}):
                return await _place(request, facts, chunks, folder)
            if facts["kind"] == "data" and (name := await _pour(request, chunks, size, shared)):
                return str(await request("context.put", {**facts, "data": b"", "upload": name}))
    name = None
    for payload in pieces(facts, chunks):
        name = await request("context.put", {**payload, "upload": name})
    return str(name)


def _pipe() -> tuple[io.BufferedReader, io.BufferedWriter]:
    if sys.platform != "linux":
        raise OSError("only Linux lets the host take up a pipe")
    reading, writing = os.pipe()
    return open(reading, "rb"), open(writing, "wb")


async def _pour(request: Request, chunks: list[Chunk], size: int, shared: bool) -> Any:
    reading, writing = _pipe()
    with reading, writing:
        if name := await request("context.pipe_in", {"descriptor": reading.fileno(), "size": size, "shared": shared}):
            reading.close()
            writing.writelines(chunks)
    return name


async def _tap(request: Request, handle: str, data: memoryview, at: int) -> int:
    reading, writing = _pipe()
    with reading, writing:
        if not await request("context.pipe_out", {"descriptor": writing.fileno(), "handle": handle, "offset": at}):
            return 0
        writing.close()
        return reading.readinto(data[at:])


async def _place(request: Request, facts: dict[str, Any], chunks: list[Any], folder: str) -> str:
    facts = dict(facts)
    state, hashing = hasher(kind := facts.pop("kind")), None
    with tempfile.NamedTemporaryFile(dir=folder, prefix=DRAFT) as file:
        with library("concurrent.futures").ThreadPoolExecutor(1) as thread:
            for part in _encoded(chunks):
                if hashing and kind == "text":  # or all of it would pile up, encoded
                    hashing.result()
                hashing = thread.submit(state.update, part)
                file.write(part)
            file.flush()
        handle = f"{kind}-{state.hexdigest()}"
        await request("context.place", facts | {"handle": handle, "draft": os.path.basename(file.name)})
    return handle


def _encoded(chunks: list[Any]) -> Iterator[Chunk]:
    for chunk in chunks:
        if isinstance(chunk, str):
            yield from (chunk[at : at + PIECE].encode("utf-8", "surrogatepass") for at in range(0, len(chunk), PIECE))
        else:
            yield chunk


async def fetch(request: Request, handle: str, limit: int | None = None) -> Fetched:
    piece = await request("context.read", {"handle": handle, "offset": 0})
    size, at = piece["size"], len(piece["data"])
    if limit and size > limit:
        raise HostError(f"the answer is {size:,} bytes, and the limit is {limit:,}", "too_large")
    data = memory(size)
    data[:at] = piece["data"]
    with contextlib.suppress(OSError):
        if at < size and "path" in piece:
            with open(piece["path"], "rb") as file:
                file.seek(at)
                at += file.readinto(data[at:])
        elif at < size:
            at += await _tap(request, handle, data, at)
    while at < size:
        more = (await request("context.read", {"handle": handle, "offset": at}))["data"]
        data[at : at + len(more)] = more
        at += len(more)
    return Fetched(piece["kind"], data, piece.get("folder"))


def memory(size: int) -> memoryview:
    """In huge pages where there are any: faulting in small ones takes four times as long as filling them."""
    if size > PIECE:
        with contextlib.suppress(ImportError, AttributeError, OSError):
            mmap = library("mmap")
            pages = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
            pages.madvise(mmap.MADV_HUGEPAGE)
            return memoryview(pages)
    return memoryview(bytearray(size))
