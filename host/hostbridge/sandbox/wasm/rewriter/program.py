"""Code that is linked: its instructions name functions, globals and tables as objects, and no longer by index."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from .instructions import LOCAL_GET, Instruction

K = TypeVar("K")
V = TypeVar("V")


class Signature(NamedTuple):
    parameters: bytes  # a type to a byte
    results: bytes

    def forwarding(self) -> list[Instruction]:
        return [(LOCAL_GET, index) for index in range(len(self.parameters))]


@dataclass(eq=False, repr=False)
class Function:
    name: str
    signature: Signature
    locals: bytes = b""
    code: list[Instruction] = field(default_factory=list)

    def add_locals(self, types: bytes) -> int:
        """The index of the first."""
        first = len(self.signature.parameters) + len(self.locals)
        self.locals += types
        return first


@dataclass(eq=False)
class Global:
    value: int  # all are i32


@dataclass(eq=False, repr=False)
class Table:
    slots: list[Function | None]


@dataclass(eq=False, repr=False)
class Memory:
    contents: bytearray


@dataclass(eq=False, repr=False)
class Canonical:
    """What a component makes of a function on either side of its boundary, by `canon lift`, `lower` or the like."""

    head: bytes
    options: list[tuple[int, Any]]  # some name a Function or the Memory
    function: Function | None = None  # what is lifted; or, once something imports it, what stands for the host's
    tail: bytes = b""

    def functions(self) -> list[Function]:
        return [value for _, value in self.options if isinstance(value, Function)]


@dataclass(repr=False)
class Program:
    functions: list[Function]  # each has a name of its own
    globals: list[Global]  # those that change
    table: Table
    host_table: Table  # filled after instantiation, since the host's functions need this program's memory
    imports: list[Canonical]  # one for each slot of that
    exports: dict[str, Canonical]
    declarations: list[tuple[int, bytes]]  # the component's sections of types and imports
    function_count: int  # of the component, after those


class Memo(dict[K, V]):
    """Faster to `map` over than a cached function."""

    def __init__(self, make: Callable[[K], V]) -> None:
        self._make = make

    def __missing__(self, key: K) -> V:
        self[key] = value = self._make(key)
        return value
