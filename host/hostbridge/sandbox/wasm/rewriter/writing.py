"""Writes a program as a component with one module of code. Its memory is left empty, for the host to supply."""

import itertools
from collections.abc import Iterator

from . import binary, components, instructions
from .binary import FUNCTION, MEMORY, TABLE, name, number, vector
from .components import CORE_INSTANCE_SORT, CORE_SORT, FUNCTION_SORT, GATHER, INSTANTIATE, OF_CORE_INSTANCE
from .instructions import CALL, CALL_INDIRECT, END, GLOBAL_GET, GLOBAL_SET, HINT, I32, I32_CONST, Instruction
from .modules import FUNCTION_REFERENCE, FUNCTION_TYPE
from .program import Canonical, Function, Memo, Program, Signature, Table

_HINTS = "metadata.code.branch_hint"


def write(program: Program) -> bytes:
    """The program's module is instantiated first. A second one then puts the host's functions in its table."""
    canonicals = [*program.imports, *program.exports.values()]
    needed = [function for each in canonicals for function in each.functions()]
    needed += [each.function for each in program.exports.values() if each.function]
    shown = {function: index for index, function in enumerate(dict.fromkeys(needed))}

    def canonical(each: Canonical, function: bytes = b"") -> bytes:
        if each.head[0] == components.DROP_RESOURCE:
            return each.head
        options = (
            bytes([kind]) + (b"" if value is None else number(shown.get(value, 0))) for kind, value in each.options
        )
        return each.head + function + vector(options) + each.tail

    items = [(MEMORY, "memory"), (TABLE, "table"), *((FUNCTION, str(index)) for index in shown.values())]
    aliases = (bytes([CORE_SORT, kind, OF_CORE_INSTANCE, 0]) + name(text) for kind, text in items)
    hosts = [_item(str(slot), FUNCTION, len(shown) + slot) for slot in range(len(program.imports))]
    gathered = bytes([GATHER]) + vector([_item("table", TABLE, 0), *hosts])
    filling = bytes([INSTANTIATE, 1]) + vector([_item("", CORE_INSTANCE_SORT, 1)])
    lifts = (canonical(each, number(shown[each.function])) for each in program.exports.values() if each.function)
    exports = enumerate(program.exports, program.function_count)
    parts = [
        *program.declarations,
        (binary.CORE_MODULE, _Module(program).write(list(shown))),
        (binary.CORE_MODULE, _filler(program.host_table)),
        (components.CORE_INSTANCES, vector([bytes([INSTANTIATE, 0]) + vector([])])),
        (components.ALIASES, vector(aliases)),
        (components.CANONICALS, vector(map(canonical, program.imports))),
        (components.CORE_INSTANCES, vector([gathered, filling])),
        (components.CANONICALS, vector(lifts)),
        (components.EXPORTS, vector(b"\0" + _item(text, FUNCTION_SORT, index) + b"\0" for index, text in exports)),
    ]
    return binary.join(binary.COMPONENT, parts)


class _Module:
    def __init__(self, program: Program) -> None:
        self._program = program
        self._functions = {function: index for index, function in enumerate(program.functions)}
        self._tables = [program.table, program.host_table]
        self._types: Memo[Signature, int] = Memo(lambda _: len(self._types))
        self._encoded = Memo(self._encode)

    def write(self, shown: list[Function]) -> bytes:
        program = self._program
        bodies, hints = zip(*map(self._body, program.functions), strict=True)
        declared = vector(number(self._types[function.signature]) for function in program.functions)
        exports = [_item(str(at), FUNCTION, self._functions[function]) for at, function in enumerate(shown)]
        names = vector(number(index) + name(function.name) for function, index in self._functions.items())
        hinted = vector(number(index) + vector(notes) for index, notes in enumerate(hints) if notes)
        parts = [
            (binary.TYPES, vector(map(_signature, self._types))),
            (binary.FUNCTIONS, declared),
            (binary.TABLES, vector(map(_table_type, self._tables))),
            (binary.MEMORIES, vector([b"\0\0"])),
            (binary.GLOBALS, vector(bytes([I32, 1]) + _constant(each.value) for each in program.globals)),
            (binary.EXPORTS, vector([_item("memory", MEMORY, 0), _item("table", TABLE, 1), *exports])),
            (binary.ELEMENTS, vector(self._segments())),
            (binary.CUSTOM, name(_HINTS) + hinted),
            (binary.CODE, vector(bodies)),
            (binary.CUSTOM, binary.join(binary.NAMES, [(binary.FUNCTION_NAMES, names)])),
        ]
        return binary.join(binary.MODULE, parts)

    def _segments(self) -> Iterator[bytes]:
        start = 0
        for filled, group in itertools.groupby(self._program.table.slots, bool):
            slots = list(group)
            if filled:
                yield _segment(start, [self._functions[function] for function in filter(None, slots)])
            start += len(slots)

    def _body(self, function: Function) -> tuple[bytes, list[bytes]]:
        groups = itertools.groupby(function.locals)
        head = vector(number(len(list(group))) + bytes([kind]) for kind, group in groups)
        pieces = list(map(self._encoded.__getitem__, function.code))
        hints = []
        if not all(pieces):
            places = itertools.accumulate(map(len, pieces), initial=len(head))
            noted = zip(function.code, places, strict=False)
            hints = [number(place) + bytes([1, likely]) for (opcode, likely), place in noted if opcode == HINT]
        return binary.sized(head + b"".join(pieces)), hints

    def _encode(self, instruction: Instruction) -> bytes:
        opcode, argument = instruction
        if opcode == HINT:
            return b""
        if opcode == CALL:
            argument = self._functions[argument]
        elif opcode == CALL_INDIRECT:
            argument = self._types[argument[0]], self._tables.index(argument[1])
        elif opcode in (GLOBAL_GET, GLOBAL_SET):
            argument = self._program.globals.index(argument)
        return instructions.encode(opcode, argument)


def _filler(table: Table) -> bytes:
    stubs = list(filter(None, table.slots))
    imports = [name("") + _item(str(slot), FUNCTION, slot) for slot in range(len(stubs))]
    parts = [
        (binary.TYPES, vector(_signature(stub.signature) for stub in stubs)),
        (binary.IMPORTS, vector([*imports, name("") + name("table") + bytes([TABLE]) + _table_type(table)])),
        (binary.ELEMENTS, vector([_segment(0, list(range(len(stubs))))])),
    ]
    return binary.join(binary.MODULE, parts)


def _item(text: str, kind: int, index: int) -> bytes:
    return name(text) + bytes([kind]) + number(index)


def _signature(signature: Signature) -> bytes:
    return bytes([FUNCTION_TYPE]) + binary.sized(signature.parameters) + binary.sized(signature.results)


def _table_type(table: Table) -> bytes:
    return bytes([FUNCTION_REFERENCE, 1]) + number(len(table.slots)) * 2


def _segment(start: int, functions: list[int]) -> bytes:
    return b"\0" + _constant(start) + vector(map(number, functions))


def _constant(value: int) -> bytes:
    return instructions.encode(I32_CONST, value) + bytes([END])
