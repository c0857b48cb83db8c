"""Whether an agent's context is still as it came. The host has that already, so then it is not saved again."""

import math
import pickle
import re
from collections.abc import Callable
from typing import Any

from . import arrays
from .pieces import NoRoom, Outbox, Writer

_SMALL = 1 << 16
_READS = re.compile(r"\b(?:original_)?context\b")
_CHANGES = re.compile(
    r"\bdel +context\b|\bcontext[.\[][^\n=]*(?:[\]\w] *[-+*/|]?=(?!=)[^\n)]*$|inplace *= *True)"
    r"|\bcontext\b\S*\.(?:add|append|clear|extend|insert|pop|remove|reverse|setdefault|sort|update)\(",
    re.MULTILINE,
)


class _Small(bytearray):
    def write(self, data: Any) -> None:
        self.expect(memoryview(data).nbytes)
        self += data.raw() if hasattr(data, "raw") else data

    def expect(self, size: int) -> None:
        if len(self) + size > _SMALL:
            raise NoRoom


class _Pickler(pickle.Pickler):
    def __init__(self, file: Any) -> None:
        super().__init__(file, 5)
        self.fast = True  # no note of which objects are shared: that differs between equal values
        self._file = file

    def reducer_override(self, value: Any) -> Any:
        return arrays.reduced(value, self._file)


def _pickle(value: Any, file: Any) -> None:
    _Pickler(file).dump(value)


def _if_small(value: Any) -> bytes | None:
    try:
        _pickle(value, file := _Small())
    except (Exception, NoRoom):
        return None
    return bytes(file)


class Original:
    """A small one is compared after each cell. A large one is fetched again for that, once, and only for a save."""

    def __init__(self, value: Any = None, handle: str | None = None) -> None:
        self.value = value
        self.handle = handle
        self.seems_changed = False  # by the look of the cells
        self._can_change = not isinstance(value, str | bytes | int | float | None)
        self._read = False
        self._small = _if_small(value) if self._can_change else None
        self._pieces: list[str] | None = None

    def note(self, source: str) -> None:
        if self._can_change and _READS.search(source):
            self._read = True
            self.seems_changed = self.seems_changed or bool(_CHANGES.search(source))

    def surely_intact(self) -> bool:
        return not self._read or (self._small is not None and _if_small(self.value) == self._small)

    def intact(self, outbox: Outbox, room: int, fetch: Callable[[str], Any]) -> bool | None:
        """None if it is too large to save, and so not worth the comparison."""
        if self.surely_intact():
            return True
        if self._small is not None or self.handle is None:
            return False
        try:
            _pickle(self.value, now := Writer(outbox, room, sending=False))
            if self._pieces is None:
                _pickle(fetch(self.handle), first := Writer(outbox, math.inf, sending=False))
                self._pieces = first.finish()
            return now.finish() == self._pieces
        except NoRoom:
            return None
        except Exception:
            return False
