"""Instantiates a core module as wasmtime would, but into objects that can be rewritten."""

from collections.abc import Callable, Iterator
from typing import Any

from . import binary, instructions
from .binary import FUNCTION, GLOBAL, MEMORY, TABLE, NotUnderstoodError, Reader, entries
from .instructions import CALL, CALL_INDIRECT, END, GLOBAL_GET, GLOBAL_SET, I32, I32_ADD, I32_CONST, Instruction
from .program import Canonical, Function, Global, Memo, Memory, Signature, Table

PAGE_BYTES = 1 << 16
FUNCTION_TYPE, FUNCTION_REFERENCE = 0x60, 0x70
KINDS = (FUNCTION, TABLE, MEMORY, GLOBAL)
_ONLY_INFORMATIVE = ("name", "producers", "target_features", "dylink.0")


class Instance:
    def __init__(self, module: bytes, find: Callable[[str, str], Any]) -> None:
        """`find` gives what the module imports, by its two names."""
        self.exports: dict[str, Any] = {}
        self.functions: list[Function] = []  # its own
        self.memories: list[Memory] = []
        self._find = find
        self._types: list[Signature] = []
        self._items: dict[int, list[Any]] = {kind: [] for kind in KINDS}
        self._linked = Memo(self._link)
        parts = list(binary.sections(module, binary.MODULE))
        self._names = binary.names(parts)[1]
        readers: dict[int, Callable[[Reader], None]] = {
            binary.TYPES: self._type,
            binary.IMPORTS: self._import,
            binary.FUNCTIONS: self._function,
            binary.TABLES: self._table,
            binary.MEMORIES: self._memory,
            binary.GLOBALS: self._global,
            binary.EXPORTS: self._export,
            binary.ELEMENTS: self._elements,
            binary.CODE: self._body,
            binary.DATA: self._data,
        }
        self._bodiless: Iterator[Function] = iter(self.functions)
        for kind, data in parts:
            if kind in readers:
                for entry in entries(data):
                    readers[kind](entry)
            elif kind != binary.CUSTOM or Reader(data).name() not in _ONLY_INFORMATIVE:
                raise NotUnderstoodError(f"a module has a section of the kind {kind}")

    def _type(self, entry: Reader) -> None:
        entry.one_of([FUNCTION_TYPE], "a type")
        self._types.append(signature := Signature(entry.sized(), entry.sized()))
        if b"".join(signature).strip(instructions.VALUE_TYPES) or len(signature.results) > 1:
            raise NotUnderstoodError("a function has several results, or values that are no numbers")

    def _import(self, entry: Reader) -> None:
        item = self._find(module := entry.name(), name := entry.name())
        kind = entry.one_of(KINDS, "an import")
        if kind == FUNCTION:
            signature = self._types[entry.number()]
            if isinstance(item, Canonical):
                item.function = item.function or Function(f"{module}#{name}", signature)
                item = item.function
            if item.signature != signature:
                raise NotUnderstoodError(f"{name} is imported with another type than its own")
        elif kind == GLOBAL:
            _global_type(entry)
        elif kind == TABLE:
            _table_size(entry)
        else:
            _memory_size(entry)
        self._items[kind].append(item)

    def _function(self, entry: Reader) -> None:
        index = len(self._items[FUNCTION])
        self.functions.append(function := Function(self._names.get(index, "unnamed"), self._types[entry.number()]))
        self._items[FUNCTION].append(function)

    def _table(self, entry: Reader) -> None:
        self._items[TABLE].append(Table([None] * _table_size(entry)))

    def _memory(self, entry: Reader) -> None:
        self.memories.append(memory := Memory(bytearray(_memory_size(entry))))
        self._items[MEMORY].append(memory)

    def _global(self, entry: Reader) -> None:
        _global_type(entry)
        self._items[GLOBAL].append(Global(self._constant(entry)))

    def _export(self, entry: Reader) -> None:
        name = entry.name()
        self.exports[name] = self._items[entry.one_of(KINDS, "an export")][entry.number()]

    def _elements(self, entry: Reader) -> None:
        names_table = entry.one_of((0, 2), "an element segment")
        table = self._items[TABLE][entry.number() if names_table else 0]
        start = self._constant(entry)
        if names_table:
            entry.one_of([FUNCTION], "an element")
        _place(table.slots, start, [self._items[FUNCTION][index] for index in entry.vector(entry.number)])

    def _data(self, entry: Reader) -> None:
        entry.one_of([0], "a data segment")
        _place(self._items[MEMORY][0].contents, self._constant(entry), entry.sized())

    def _body(self, entry: Reader) -> None:
        function, body = next(self._bodiless), Reader(entry.sized())
        groups = body.vector(lambda: body.number() * bytes([body.one_of(instructions.VALUE_TYPES, "a local")]))
        function.locals = b"".join(groups)
        function.code = list(map(self._linked.__getitem__, instructions.split(body.rest())))

    def _link(self, piece: bytes) -> Instruction:
        opcode, argument = instructions.decode(piece)
        if opcode == CALL:
            return opcode, self._items[FUNCTION][argument]
        if opcode == CALL_INDIRECT:
            return opcode, (self._types[argument[0]], self._items[TABLE][argument[1]])
        if opcode in (GLOBAL_GET, GLOBAL_SET):
            return opcode, self._items[GLOBAL][argument]
        return opcode, argument

    def _constant(self, entry: Reader) -> int:
        """With no operator but addition, the value is the sum of the terms."""
        total = 0
        while (opcode := entry.one_of((I32_CONST, GLOBAL_GET, I32_ADD, END), "a constant expression")) != END:
            if opcode == I32_CONST:
                total += entry.number(signed=True)
            elif opcode == GLOBAL_GET:
                total += self._items[GLOBAL][entry.number()].value
        return instructions.wrapped(total)


def _global_type(entry: Reader) -> None:
    entry.one_of([I32], "a global")
    entry.one_of((0, 1), "a global")  # whether it may change; what counts is whether any code changes it


def _table_size(entry: Reader) -> int:
    entry.one_of([FUNCTION_REFERENCE], "a table")
    bounded, size = entry.one_of((0, 1), "a table"), entry.number()
    if bounded:
        entry.number()
    return size


def _memory_size(entry: Reader) -> int:
    entry.one_of([0], "a memory")  # 32 bits, unshared, with no maximum
    return entry.number() * PAGE_BYTES


def _place(whole: Any, start: int, part: Any) -> None:
    if not 0 <= start <= len(whole) - len(part):
        raise NotUnderstoodError("a segment lies outside its table or memory")
    whole[start : start + len(part)] = part
