"""Messages on a byte stream, for guests and workers: a kind, a number, an envelope and its buffers."""

import struct
from collections.abc import Sequence
from typing import NamedTuple

from .errors import HostError

# From the host.
SETUP = 1  # what a new process needs to know; always its first packet
EXECUTE = 2  # run code in the guest; `number` is what the worker does afterwards
REPLY = 3  # an event or the reply for call `number`
# From the guest.
CALL = 4
CANCEL = 5
# From the worker around the guest, which refuses these kinds from the guest itself.
RETURNED = 6  # the guest has returned from EXECUTE and is no longer running
FAULT = 7  # the guest trapped, or the worker could not clean up after it
SNAPSHOT = 8  # the host asks for the guest's memory, which comes in pieces of this kind

# What follows an EXECUTE.
KEEP = 0  # the same guest takes the next one
REPLACE = 1  # the guest and its files are dropped, and a fresh one takes the next

HEADER = struct.Struct("!QBQI")  # bytes in the whole packet, kind, number, count of buffers


class Packet(NamedTuple):
    kind: int
    number: int
    text: bytes
    buffers: list[bytes]


def encode(kind: int, number: int = 0, text: bytes = b"{}", buffers: Sequence[bytes] = ()) -> bytes:
    if not buffers:
        return HEADER.pack(HEADER.size + len(text), kind, number, 0) + text
    sizes = [len(buffer) for buffer in buffers]
    total = HEADER.size + 8 * len(sizes) + sum(sizes) + len(text)
    table = struct.pack(f"!{len(sizes)}Q", *sizes)
    return b"".join([HEADER.pack(total, kind, number, len(sizes)), table, *buffers, text])


def decode(packet: bytes) -> Packet:
    try:
        total, kind, number, count = HEADER.unpack_from(packet)
        sizes = struct.unpack_from(f"!{count}Q", packet, HEADER.size) if count else ()
    except struct.error:
        raise HostError("the packet is cut short", "protocol_error") from None
    at = HEADER.size + 8 * count
    if total != len(packet) or at + sum(sizes) > total:
        raise HostError("the packet's lengths do not add up", "protocol_error")
    buffers = []
    for length in sizes:
        buffers.append(packet[at : at + length])
        at += length
    return Packet(kind, number, packet[at:], buffers)


class Splitter:
    """Cuts a byte stream into whole packets, and refuses an oversized one from its header alone."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._pending = bytearray()

    def feed(self, data: bytes | memoryview) -> list[bytes]:
        pending = self._pending
        pending += data
        whole = []
        while len(pending) >= HEADER.size:
            total = HEADER.unpack_from(pending)[0]
            if not HEADER.size <= total <= self._max_bytes:
                raise HostError(f"a packet of {total:,} bytes is past {self._max_bytes:,}", "too_large")
            if len(pending) < total:
                break
            whole.append(bytes(memoryview(pending)[:total]))
            del pending[:total]
        return whole


# A short program that leaves nothing behind. Running it ahead takes a fresh guest's first page faults.
REHEARSAL = encode(EXECUTE, KEEP, b'{"mode":"rehearsal","inputs":{"n":[1.5,"a"]},"code":"a = len(inputs)\\n[a + 1]"}')
