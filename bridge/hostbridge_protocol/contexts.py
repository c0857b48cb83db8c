"""Values between an agent and its caller, as blobs that the host keeps and hands on without understanding them.

`upload` and `download` take a value down to an agent, and `sendable` and `received` bring one up. None of them needs
a running loop, so a `request` may block where it would wait.
"""

import os
import pickle
import re
import tempfile
from pathlib import Path
from typing import Any, Literal, NamedTuple

from . import packets, previews, values
from .data import folders, reading, transfer
from .data.folders import from_file as from_file
from .data.transfer import PIECE as PIECE
from .data.transfer import Request as Request
from .data.writing import MAX_ANSWER_BYTES, MAX_TREE_BYTES, Writer
from .errors import HostError
from .text import one_line, without_surrogates

# `dataframe` is a pickle, which only version 0.1 wrote.
Kind = Literal["text", "bytes", "json", "dataframe", "data"]
UNKNOWN = "this session has no context with that handle"
HANDLE = re.compile(r"(text|bytes|json|dataframe|data)-[0-9a-f]{64}")
_MARK = "$data"


class Marker(NamedTuple):
    """What stands in a reply for a value that JSON cannot carry."""

    handle: str
    description: str

    def to_reply(self) -> dict[str, Any]:
        # The handle is bytes, so that no JSON that a model has written can be a marker.
        return {_MARK: self.handle.encode(), "description": self.description}


def marker(reply: Any) -> Marker | None:
    if not isinstance(reply, dict) or not isinstance(handle := reply.get(_MARK), bytes | bytearray | memoryview):
        return None
    return Marker(str(handle[:100], "latin-1"), one_line(str(reply.get("description")), 300))


async def upload(request: Request, value: Any, name: str = "context") -> str:
    """Send a value down, and return its handle. Paths in it go as their content. `name` is what refusals call it."""
    return await transfer.put(request, *encode(value, name))


async def download(request: Request, handle: str, own_context: bool = False) -> Any:
    """What this runtime's caller has sent. Only an agent's `own_context` may be a pickle: its parent wrote that."""
    kind, data, _ = await transfer.fetch(request, handle)
    return pickle.loads(data) if own_context and kind == "dataframe" else decode(kind, data)


async def sendable(request: Request, value: Any, name: str = "the answer") -> Any:
    """A value on its way up, as a reply can hold it: itself if strict JSON plus bytes is exact, and else a marker."""
    if is_json(value):
        return value
    writer = Writer(value, name, up=True)
    if writer.is_plain and not marker(writer.tree):
        return writer.tree
    description = one_line(previews.line(value), 300)
    facts = {"kind": "data", "description": description, "needs": writer.needs}
    return Marker(await transfer.put(request, facts, writer.chunks(), shared=False), description).to_reply()


async def received(request: Request, reply: Any) -> Any:
    """The inverse of `sendable`. Nothing in the blob is trusted."""
    if (found := marker(reply)) is None:
        return reply
    if not found.handle.startswith("data-"):
        raise HostError("the answer is not in a format that is safe to read", "invalid_result")
    _, data, folder = await transfer.fetch(request, found.handle, MAX_ANSWER_BYTES)
    return reading.decode(data, Path(folder) if folder else _own_folder(), MAX_TREE_BYTES)


def is_json(value: Any, convert: values.Convert | None = None) -> bool:
    """Whether the wire is exact for it. It says no where it cannot tell quickly, as of keys that look like numbers."""
    if value is None or type(value) in (str, bytes, bool):
        return True
    try:
        text, _ = values.pack({"value": value}, convert)
    except values.UnsendableError:
        return False
    return not values.may_have_changed_keys(text.decode()) and not marker(value)


def with_files_read(value: Any) -> Any:
    """A Path's content, or any other value as it is."""
    return folders.content(value) if isinstance(value, Path) else value


def encode(value: Any, name: str = "context") -> tuple[dict[str, Any], list[Any]]:
    """What the host is told of a value that goes down, and the chunks of its blob."""
    value, needs = with_files_read(value), ""
    kind: Kind
    chunks: list[Any]
    if isinstance(value, str):
        kind, chunks = "text", [value]
    elif isinstance(value, bytes | bytearray):
        kind, chunks = "bytes", [value]
    elif (text := values.exact_json({"context": value})) is not None:
        kind, chunks = "json", [packets.encode(0, 0, text.encode())]
    elif (writer := Writer(value, name, up=False)).is_plain:
        value = writer.tree
        kind, chunks = "json", [packets.encode(0, 0, *values.pack({"context": value}))]
    else:
        kind, chunks, needs = "data", writer.chunks(), writer.needs
        value = _replaced(value, writer.contents) if writer.contents else value
    shown = previews.of(value, sum(map(len, chunks)), has_arrays=bool(needs))
    facts = {
        "kind": kind,
        "description": without_surrogates(shown.description),
        "preview": without_surrogates(shown.preview),
        "whole": shown.whole,
    }
    return facts | {"needs": needs} if needs else facts, chunks


def decode(kind: Kind, data: bytearray | memoryview) -> Any:
    if kind == "text":
        return str(data, "utf-8", "surrogatepass")
    if kind == "bytes":
        return bytes(data)
    if kind == "json":
        packet = packets.decode(bytes(data))
        return values.unpack(packet.text, packet.buffers)["context"]
    return reading.decode(memoryview(data))


def _replaced(value: Any, contents: dict[Path, Any]) -> Any:
    if isinstance(value, dict):
        return {key: _replaced(item, contents) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_replaced(item, contents) for item in value]
    return contents[value] if isinstance(value, Path) else value


def _own_folder() -> Path:
    return Path(os.getcwd() if os.access(".", os.W_OK) else tempfile.gettempdir(), "received")
