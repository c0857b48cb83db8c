"""An agent's `context` as bytes, so that the host can keep and hand it on without understanding it."""

import codecs
import pickle
from collections.abc import Awaitable, Callable, Iterator
from pathlib import Path
from typing import Any, Literal

from . import packets, previews, values
from .previews import is_dataframe
from .text import without_surrogates

Kind = Literal["text", "bytes", "json", "dataframe"]
PIECE = 4 << 20
UNKNOWN = "this session has no context with that handle"


def from_file(data: bytes, name: object) -> str | bytes:
    """A file as a context: its text, with line ends untouched, or its bytes if it is binary."""
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError:
        if b"\0" in data and not data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            return data
        # As bytes, text in another encoding would give quietly wrong counts and matches.
        raise ValueError(f"{name} is not UTF-8 text; save it as UTF-8, or pass its bytes or decoded text") from None


def with_files_read(value: Any) -> Any:
    """A Path, or a dict that holds some, with the content in place of each."""
    if isinstance(value, dict) and any(isinstance(item, Path) for item in value.values()):
        return {key: with_files_read(item) if isinstance(item, Path) else item for key, item in value.items()}
    return from_file(value.read_bytes(), value) if isinstance(value, Path) else value


def pieces(value: Any) -> Iterator[dict[str, Any]]:
    """The payloads of `context.put`. In pieces, no process holds a second copy of a large text."""
    value = with_files_read(value)
    kind, whole = _encode(value)
    shown = previews.of(value, len(whole))
    facts = {
        "kind": kind,
        "description": without_surrogates(shown.description),
        "preview": without_surrogates(shown.preview),
        "whole": shown.whole,
    }
    for at in range(0, len(whole) or 1, PIECE):
        part = whole[at : at + PIECE]
        data = part.encode("utf-8", "surrogatepass") if isinstance(part, str) else part
        yield {**facts, "data": data, "more": at + PIECE < len(whole)}


async def upload(request: Callable[[str, dict[str, Any]], Awaitable[Any]], value: Any) -> str:
    """Send a context with `context.put`, and return its handle."""
    name = None
    for piece in pieces(value):
        name = await request("context.put", {**piece, "upload": name})
    return str(name)


def _encode(value: Any) -> tuple[Kind, str | bytes]:
    if isinstance(value, str):
        return "text", value
    if isinstance(value, bytes | bytearray):
        return "bytes", bytes(value)
    if is_dataframe(value) or (isinstance(value, dict) and any(map(is_dataframe, value.values()))):
        return "dataframe", pickle.dumps(value, protocol=5)
    return "json", packets.encode(0, 0, *values.pack({"context": value}))


def decode(kind: Kind, data: bytearray) -> Any:
    """Only an agent's own runtime calls this, on what its parent sent: a parent never has less authority."""
    if kind == "text":
        return data.decode("utf-8", "surrogatepass")
    if kind == "bytes":
        return bytes(data)
    if kind == "dataframe":
        return pickle.loads(data)
    packet = packets.decode(bytes(data))
    return values.unpack(packet.text, packet.buffers)["context"]
