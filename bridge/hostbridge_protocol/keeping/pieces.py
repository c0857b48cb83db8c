"""A save's bytes, cut into pieces that are named by their hash, so that only new ones travel."""

import hashlib
import io
import time
from collections.abc import Callable, Iterable
from typing import Any

from . import PIECE

TOO_SLOW = "saving it took too long"

_STEP_S = 0.004  # the longest that it works without asking whether a cell is waiting
_LARGE = 1 << 16
_WITH_THE_REPORT = 1 << 18

Step = Callable[[dict[str, Any]], Any]


class GiveWay(BaseException):
    """The host wants the runtime for something else."""


class NoRoom(BaseException):
    """No `except Exception` in an object's own pickling code may take this for a failure of its own."""


def _digest(data: bytes | bytearray | memoryview) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


class Outbox:
    """`known` are the pieces that the host has. What is `unsent` at the end goes with the report.

    After `most_s` of CPU time nothing more is written, since a guest that used up its time would be ended.
    """

    def __init__(self, step: Step, known: Iterable[str], most_s: float) -> None:
        self.is_late = False
        self._deadline = time.process_time() + most_s
        self.unsent: dict[str, bytes] = {}
        self.known = set(known)
        self._step = step
        self._dropped: list[str] = []
        self._unsent_bytes = 0
        self._due = time.monotonic() + _STEP_S

    def add(self, digest: str, data: bytearray | memoryview) -> bool:
        """True if it is new."""
        if digest in self.known:
            return False
        self.known.add(digest)
        self.unsent[digest] = bytes(data)
        self._unsent_bytes += len(data)
        return True

    def drop(self, digests: list[str]) -> None:
        self.known.difference_update(digests)
        self._dropped += [digest for digest in digests if self.unsent.pop(digest, None) is None]

    def pause(self) -> None:
        if self._unsent_bytes > _WITH_THE_REPORT or self._dropped or time.monotonic() > self._due:
            sent, self.unsent, self._unsent_bytes = {"pieces": self.unsent, "dropped": self._dropped}, {}, 0
            self._dropped = []
            if not self._step(sent):
                raise GiveWay
            self.is_late = time.process_time() > self._deadline
            self._due = time.monotonic() + _STEP_S


class Writer:
    """A file for one variable's pickle or one file's content. Without `sending`, it only takes the hashes."""

    def __init__(self, outbox: Outbox, room: float, sending: bool = True) -> None:
        self.size = 0
        self._outbox = outbox
        self._room = room
        self._sending = sending
        self._pending = bytearray()
        self._digests: list[str] = []
        self._new: list[str] = []

    def write(self, data: Any) -> None:
        view = data.raw() if hasattr(data, "raw") else memoryview(data)  # an array's memory, in whichever order
        self.expect(len(view))
        self.size += len(view)
        # An array begins a piece of its own, so that a change to one column moves no other.
        if len(view) >= 2 * _LARGE or len(self._pending) + len(view) > PIECE:
            self._flush()
        if len(view) < 2 * _LARGE:
            self._pending += view
            self._outbox.pause()
            return
        for at in range(0, len(view), PIECE):
            self._piece(view[at : at + PIECE])

    def expect(self, size: int) -> None:
        if self.size + size > self._room:
            raise NoRoom

    def finish(self) -> list[str]:
        self._flush()
        return self._digests

    def discard(self) -> None:
        self._outbox.drop(self._new)

    def _flush(self) -> None:
        if self._pending:
            pending, self._pending = self._pending, bytearray()
            self._piece(pending)

    def _piece(self, data: bytearray | memoryview) -> None:
        if self._outbox.is_late and self.size > _LARGE:
            raise TimeoutError(TOO_SLOW)
        self._digests.append(digest := _digest(data))
        if self._sending and self._outbox.add(digest, data):
            self._new.append(digest)
        self._outbox.pause()


class Reader(io.RawIOBase):
    """The same bytes again, a piece at a time. `at_hand` are those that came with the request."""

    def __init__(self, step: Step, digests: list[str], at_hand: dict[str, bytes]) -> None:
        self._step = step
        self._digests = iter(digests)
        self._at_hand = at_hand
        self._left = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if not self._left and (digest := next(self._digests, None)):
            data = self._at_hand.get(digest) or self._step({"piece": digest})
            if _digest(data) != digest:
                raise OSError("its stored copy is damaged")
            self._left = memoryview(data)
        count = min(len(buffer), len(self._left))
        buffer[:count], self._left = self._left[:count], self._left[count:]
        return count
