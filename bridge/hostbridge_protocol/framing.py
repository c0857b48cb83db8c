"""Signed Jupyter messages, without the date parsing and trait lookups of `jupyter_client.Session`."""

import hmac
import itertools
import os
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from . import values
from .errors import HostError

DELIMITER = b"<IDS|MSG>"
# How `Framer.frame` begins the header of a request and of a reply, which then need no decoding.
_USUAL = {f'{{"msg_type":"{kind}"'.encode(): kind for kind in ("comm_open", "comm_msg")}


class Message(NamedTuple):
    """A verified message. The parent header and content stay encoded until someone needs them."""

    idents: list[bytes]
    type: str
    header: bytes
    parent: bytes
    content: bytes
    buffers: list[bytes]


class Framer:
    """Signs and verifies the messages of one connection."""

    def __init__(self, key: bytes, scheme: str = "hmac-sha256") -> None:
        # An empty key switches signing off, as the Jupyter protocol has it.
        self._mac = hmac.new(key, digestmod=scheme.removeprefix("hmac-")) if key else None
        self._session = os.urandom(8).hex()
        self._count = itertools.count()
        self._second = 0
        self._date = ""

    def new_id(self) -> str:
        return f"{self._session}_{next(self._count)}"

    def frame(
        self,
        msg_type: str,
        content: bytes,
        buffers: Sequence[bytes] = (),
        *,
        parent: bytes = b"{}",
        msg_id: str | None = None,
    ) -> list[bytes]:
        if (second := int(time.time())) != self._second:
            self._second, self._date = second, time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(second))
        header = (
            f'{{"msg_type":"{msg_type}","msg_id":"{msg_id or self.new_id()}","session":"{self._session}",'
            f'"username":"hostbridge","date":"{self._date}","version":"5.3"}}'
        ).encode()
        return [
            DELIMITER,
            self._sign(header, parent, b"{}", content),
            header,
            parent,
            b"{}",
            content,
            *buffers,
        ]

    def parse(self, frames: list[bytes]) -> Message:
        try:
            start = frames.index(DELIMITER)
            signature, header, parent, metadata, content, *buffers = frames[start + 1 :]
        except ValueError:
            raise HostError("the frames are not a Jupyter message", "protocol_error") from None
        if self._mac and not hmac.compare_digest(signature, self._sign(header, parent, metadata, content)):
            raise HostError("the message's signature is wrong", "protocol_error")
        kind = _USUAL.get(header.partition(b",")[0]) or str(values.loads(header).get("msg_type"))
        return Message(frames[:start], kind, header, parent, content, buffers)

    def _sign(self, header: bytes, parent: bytes, metadata: bytes, content: bytes) -> bytes:
        if self._mac is None:
            return b""
        mac = self._mac.copy()
        mac.update(header + parent + metadata)
        mac.update(content)
        return mac.hexdigest().encode()


def comm_content(comm_id: bytes, data: bytes, extra: bytes = b"") -> bytes:
    """The content of a comm message, around a JSON-encoded id and an already packed envelope."""
    return b'{"comm_id":%b,%b"data":%b}' % (comm_id, extra, data)


def read_comm(message: Message) -> tuple[str, dict[str, Any]]:
    """A comm message's id and its whole content."""
    content = values.loads(message.content)
    comm_id = content.get("comm_id")
    if type(comm_id) is not str or len(comm_id) > 256 or type(content.setdefault("data", {})) is not dict:
        raise HostError("a comm message needs a short `comm_id` and an object as `data`", "protocol_error")
    return comm_id, content


# ZeroMQ's flags as plain ints: its enums cost more than the send itself.
_DONT_WAIT = 1
_SEND_MORE = 2
_COPY_BELOW = 1 << 16


def send_frames(send: Callable[..., object], frames: Sequence[bytes]) -> None:
    """One multipart message through a ZeroMQ socket's `send`."""
    for frame in frames[:-1]:
        send(frame, _SEND_MORE, len(frame) < _COPY_BELOW)
    send(frames[-1], 0, len(frames[-1]) < _COPY_BELOW)


def receive_frames(recv: Callable[..., Any]) -> list[bytes]:
    """One multipart message through a ZeroMQ socket's `recv`, which raises if none is waiting."""
    frame = recv(_DONT_WAIT, False)
    frames = [frame.bytes]
    while frame.more:
        frame = recv(_DONT_WAIT, False)
        frames.append(frame.bytes)
    return frames
