"""Bounded and harmless views of text that someone else wrote."""

import re
from collections import deque

MAX_STREAM_CHARS = 4 << 20  # of one stream of one cell

_ESCAPES = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]|\x1b\][^\x07\x1b]*(?:\x07|\x1b\\)")
_SURROGATE = re.compile(r"[\ud800-\udfff]")
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


class HeadAndTail:
    """Keeps the first and the last `limit // 2` characters of a stream, in flat memory."""

    def __init__(self, limit: int) -> None:
        self._half = self._room = limit // 2
        self._tail: deque[str] = deque()
        self._held = 0
        self._cut = 0

    def feed(self, text: str) -> str:
        """Take more text, and return the part of it that belongs to the head."""
        if len(text) <= self._room:
            self._room -= len(text)
            return text
        head = text[: self._room]
        kept = text[max(self._room, len(text) - self._half) :]
        self._cut += len(text) - len(head) - len(kept)
        self._room = 0
        self._tail.append(kept)
        self._held += len(kept)
        while len(self._tail) > 1 and self._held - len(self._tail[0]) >= self._half:
            dropped = len(self._tail.popleft())
            self._held -= dropped
            self._cut += dropped
        return head

    @property
    def truncated(self) -> bool:
        return self._cut > 0 or self._held > self._half

    def tail(self) -> str:
        """What follows the head, with a mark where text was cut."""
        text = "".join(self._tail)
        extra = max(0, len(text) - self._half)
        return f"\n[... {self._cut + extra:,} characters cut ...]\n{text[extra:]}" if self.truncated else text


def clip(text: str, limit: int) -> str:
    keeper = HeadAndTail(limit)
    return keeper.feed(text) + keeper.tail()


def plain(text: str) -> str:
    """`text` without colour codes, and with control characters spelled out so no terminal obeys them."""
    return spelled_out(_ESCAPES.sub("", text))


def spelled_out(text: str) -> str:
    """As `plain`, with nothing left out: for text that someone is to approve."""
    text = text.replace("\r\n", "\n")
    return _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], text)


def without_surrogates(text: str) -> str:
    """Halves that a stream split are joined. The rest stand for undecodable bytes, and are spelled as Python spells
    them, so that a model can still name a file whose name is not UTF-8."""
    if text.isascii() or not _SURROGATE.search(text):
        return text
    joined = text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "surrogatepass")
    return joined.encode(errors="backslashreplace").decode()


def one_line(text: str, limit: int) -> str:
    line = " ".join(plain(text[: limit * 4]).split())
    return line if len(line) <= limit else line[: limit - 1] + "…"
