"""One column as an Arrow IPC stream: uncompressed, with no extension type, and fully validated when it is read."""

import re
import struct
from collections.abc import Iterator
from typing import Any

from .nodes import Allowance, Chunk, Part, UnfitError, expect, library, node
from .times import ZONE_NAME

_OFFSET = re.compile(r"[+-]\d\d:\d\d")
# Arrow acts on metadata with such keys: it runs an extension type's own code, or decompresses.
_RESERVED = (b"ARROW:extension", b"ARROW:experimental")


class _Sink:
    """Collects the column's own buffers, where a real file would copy them."""

    closed = False

    def __init__(self) -> None:
        self.chunks: list[Chunk] = []

    def write(self, data: Any) -> None:
        self.chunks.append(memoryview(data).cast("B") if len(data) else b"")


def encode(column: Any) -> Any:
    arrow = library("pyarrow")
    table = arrow.table([column], names=[""])
    if any(mark in table.schema.serialize().to_pybytes() for mark in _RESERVED):
        raise UnfitError(f"of the Arrow extension type {column.type}", "use .astype() with a plain dtype")
    with arrow.ipc.new_stream(sink := _Sink(), table.schema) as writer:
        writer.write_table(table)
    return node("arrow", Part(sink.chunks))


def decode(allowance: Allowance, part: memoryview) -> Any:
    arrow = library("pyarrow")
    expect(type(part) is memoryview, "a column has no bytes")
    for message in arrow.ipc.MessageReader.open_stream(arrow.py_buffer(part)):
        _check(message.type, message.metadata.to_pybytes(), allowance)
    options = arrow.ipc.IpcReadOptions(ensure_native_endian=False, use_threads=False)
    table = arrow.ipc.open_stream(arrow.py_buffer(part), options=options).read_all()
    expect(table.num_columns == 1, "a column is not one column")
    for kind in _types(table.schema.types[0]):
        zone = getattr(kind, "tz", None)  # pandas would open a file that this names
        expect(not zone or ZONE_NAME.fullmatch(zone) or _OFFSET.fullmatch(zone), "a time zone has no proper name")
    table.validate()
    for chunk in table.column(0).chunks:
        _as_bytes_if_ascii(chunk).validate(full=True)
    return table.column(0)


def _as_bytes_if_ascii(chunk: Any) -> Any:
    """Any cut of ASCII is UTF-8, so only its offsets are left to check. Arrow would check each string in turn."""
    arrow = library("pyarrow")
    if chunk.type == arrow.large_string() and (text := chunk.buffers()[2]) is not None:
        is_ascii = library("numpy").frombuffer(text, "u1").max(initial=0) < 128
        return chunk.view(arrow.large_binary()) if is_ascii else chunk
    return chunk


def _types(kind: Any) -> Iterator[Any]:
    yield kind
    if library("pyarrow").types.is_dictionary(kind):
        yield from _types(kind.value_type)
    for at in range(kind.num_fields):
        yield from _types(kind.field(at).type)


def _check(kind: str, metadata: bytes, allowance: Allowance) -> None:
    """Before Arrow acts on a message. pyarrow shows none of these fields, whose numbers are from Message.fbs."""
    expect(not any(mark in metadata for mark in _RESERVED), "a column is of an Arrow extension type")
    if kind == "schema":
        return
    batch = _follow(metadata, _field(metadata, _follow(metadata, 0), 2))
    if kind == "dictionary":
        delta = _field(metadata, batch, 2)
        expect(not (delta and metadata[delta]), "a column's dictionary comes in deltas")
        batch = _follow(metadata, _field(metadata, batch, 1))
    expect(not _field(metadata, batch, 3), "a column is compressed")
    nodes = _follow(metadata, _field(metadata, batch, 1))
    for at in range(struct.unpack_from("<I", metadata, nodes)[0]):
        allowance.spend(struct.unpack_from("<q", metadata, nodes + 4 + 16 * at)[0])


def _field(data: bytes, table: int, number: int) -> int:
    """Where a field of a FlatBuffers table is, or 0 if it is absent."""
    layout = table - struct.unpack_from("<i", data, table)[0]
    if 4 + 2 * number >= struct.unpack_from("<H", data, layout)[0]:
        return 0
    offset: int = struct.unpack_from("<H", data, layout + 4 + 2 * number)[0]
    return offset and table + offset


def _follow(data: bytes, at: int) -> int:
    return at + int(struct.unpack_from("<I", data, at)[0])
