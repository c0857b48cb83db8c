"""The numbers, names, vectors and sections that WebAssembly's binary formats are made of."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")

MODULE = b"\0asm\x01\0\0\0"
COMPONENT = b"\0asm\x0d\0\x01\0"
CUSTOM = 0  # a section of both
TYPES, IMPORTS, FUNCTIONS, TABLES, MEMORIES, GLOBALS, EXPORTS, START, ELEMENTS, CODE, DATA = range(1, 12)
CORE_MODULE = 1  # a section of a component
FUNCTION, TABLE, MEMORY, GLOBAL = range(4)  # what a module can import and export
NAMES = b"\x04name"  # how the custom section of names begins
MODULE_NAME, FUNCTION_NAMES = 0, 1  # its parts


class NotUnderstoodError(RuntimeError):
    def __init__(self, why: str) -> None:
        super().__init__(f"cannot adapt this componentize-py's CPython ({why}); install componentize-py 0.25.1")


class Reader:
    def __init__(self, data: bytes) -> None:
        self._data = data
        self._at = 0

    def __bool__(self) -> bool:
        return self._at < len(self._data)

    def take(self, count: int) -> bytes:
        start, self._at = self._at, self._at + count
        if self._at > len(self._data):
            raise NotUnderstoodError("it is cut short")
        return self._data[start : self._at]

    def rest(self) -> bytes:
        return self.take(len(self._data) - self._at)

    def byte(self) -> int:
        return self.take(1)[0]

    def one_of(self, known: Iterable[int], what: str) -> int:
        if (found := self.byte()) not in known:
            raise NotUnderstoodError(f"it has {what} of the kind {found:#x}")
        return found

    def number(self, signed: bool = False) -> int:
        """LEB128."""
        value = shift = 0
        while True:
            byte = self.byte()
            value |= (byte & 0x7F) << shift
            shift += 7
            if byte < 0x80:
                return value - (1 << shift) if signed and byte & 0x40 else value

    def sized(self) -> bytes:
        return self.take(self.number())

    def name(self) -> str:
        return self.sized().decode()

    def vector(self, read: Callable[[], T]) -> list[T]:
        return [read() for _ in range(self.number())]


def entries(section: bytes) -> Iterator[Reader]:
    """One turn for each entry of a section. Together they must read all of it."""
    reader = Reader(section)
    for _ in range(reader.number()):
        yield reader
    if reader:
        raise NotUnderstoodError("a section goes on after its last entry")


def sections(data: bytes, header: bytes = b"") -> Iterator[tuple[int, bytes]]:
    reader = Reader(data)
    if reader.take(len(header)) != header:
        raise NotUnderstoodError("it has another version of the format")
    while reader:
        yield reader.byte(), reader.sized()


def names(module: Iterable[tuple[int, bytes]]) -> tuple[str, dict[int, str]]:
    """The module's own name and those of its functions, as far as it has them."""
    found = (data for kind, data in module if kind == CUSTOM and data.startswith(NAMES))
    parts = dict(sections(next(found, NAMES), NAMES))
    functions = {entry.number(): entry.name() for entry in entries(parts.get(FUNCTION_NAMES, b"\0"))}
    return Reader(parts.get(MODULE_NAME, b"\0")).name(), functions


def number(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + number(value >> 7)


def signed(value: int) -> bytes:
    return bytes([value & 0x7F]) if -0x40 <= value < 0x40 else bytes([value & 0x7F | 0x80]) + signed(value >> 7)


def sized(data: bytes) -> bytes:
    return number(len(data)) + data


def name(text: str) -> bytes:
    return sized(text.encode())


def vector(items: Iterable[bytes]) -> bytes:
    items = list(items)
    return number(len(items)) + b"".join(items)


def join(header: bytes, parts: Iterable[tuple[int, bytes]]) -> bytes:
    return header + b"".join(bytes([kind]) + sized(data) for kind, data in parts)
