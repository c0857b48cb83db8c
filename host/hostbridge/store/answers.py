"""An answer as the store keeps it: a packet, since it may hold bytes."""

from typing import Any

from hostbridge_protocol import packets, values


def pack(answer: Any) -> bytes:
    return packets.encode(0, 0, *values.pack({"answer": answer}))


def unpack(data: bytes) -> Any:
    packet = packets.decode(data)
    return values.unpack(packet.text, packet.buffers)["answer"]
