"""Reads a component, and instantiates its core modules in turn."""

from collections.abc import Callable
from typing import Any

from . import binary
from .binary import FUNCTION, MEMORY, NotUnderstoodError, Reader, entries
from .modules import KINDS, Instance
from .program import Canonical, Function, Memory

CORE_INSTANCES, NESTED, INSTANCES, ALIASES, TYPES, CANONICALS, IMPORTS, EXPORTS = 2, 4, 5, 6, 7, 8, 10, 11  # sections
CORE_SORT, FUNCTION_SORT, TYPE_SORT, INSTANCE_SORT, CORE_INSTANCE_SORT = 0, 1, 3, 5, 0x12
INSTANTIATE, GATHER = 0, 1  # the two ways to make a core instance
OF_INSTANCE, OF_CORE_INSTANCE = 0, 1  # what an alias is of
LIFT, LOWER, DROP_RESOURCE = 0, 1, 3
UTF8, MEMORY_OPTION, REALLOC, POST_RETURN = 0, 3, 4, 5


class Component:
    """Its imports and types stay as they are. Of its exports only the functions are kept."""

    def __init__(self, data: bytes) -> None:
        self.declarations: list[tuple[int, bytes]] = []
        self.function_count = self.type_count = 0  # in those
        self.functions: list[Function] = []
        self.memories: list[Memory] = []
        self.imports: list[Canonical] = []
        self.exports: dict[str, Canonical] = {}
        self._modules: list[bytes] = []
        self._instances: list[dict[str, Any]] = []
        self._items: dict[int, list[Any]] = {kind: [] for kind in KINDS}
        self._lifted: list[Canonical] = []  # the functions after those that are declared
        self._declaring = True
        readers: dict[int, Callable[[Reader], None]] = {
            CORE_INSTANCES: self._core_instance,
            ALIASES: self._alias,
            CANONICALS: self._canonical,
            IMPORTS: self._import,
            EXPORTS: self._export,
        }
        for kind, section in binary.sections(data, binary.COMPONENT):
            if kind in readers:
                for entry in entries(section):
                    readers[kind](entry)
            elif kind == binary.CORE_MODULE:
                self._modules.append(section)
            elif kind == TYPES:
                self.declarations.append((kind, section))
                self.type_count += Reader(section).number()
            elif kind in (NESTED, INSTANCES):
                self._bundle(kind, section)
            elif kind != binary.CUSTOM:
                raise NotUnderstoodError(f"it has a section of the kind {kind}")

    def _bundle(self, kind: int, section: bytes) -> None:
        """An exported interface is an instance of a nested component, which only gives names to functions."""
        self._declaring = False
        if kind == NESTED and {part for part, _ in binary.sections(section, binary.COMPONENT)} - {
            TYPES,
            IMPORTS,
            EXPORTS,
        }:
            raise NotUnderstoodError("it has a component inside it")

    def _declare(self, kind: int, sort: int, entry: bytes) -> None:
        if not self._declaring:  # what is left out from there on would shift its index
            raise NotUnderstoodError("it declares something among its exports")
        self.declarations.append((kind, binary.vector([entry])))
        self.function_count += sort == FUNCTION_SORT
        self.type_count += sort == TYPE_SORT

    def _import(self, entry: Reader) -> None:
        name, sort = _plain_name(entry), entry.one_of((FUNCTION_SORT, INSTANCE_SORT), "an import")
        self._declare(IMPORTS, sort, b"\0" + binary.name(name) + bytes([sort]) + binary.number(entry.number()))

    def _alias(self, entry: Reader) -> None:
        sort = entry.one_of((CORE_SORT, FUNCTION_SORT, TYPE_SORT), "an alias")
        if sort == CORE_SORT:
            items = self._items[entry.one_of(KINDS, "an alias")]
            entry.one_of([OF_CORE_INSTANCE], "an alias")
            items.append(self._instances[entry.number()][entry.name()])
        else:
            head = bytes([sort, entry.one_of([OF_INSTANCE], "an alias")])
            self._declare(ALIASES, sort, head + binary.number(entry.number()) + binary.name(entry.name()))

    def _core_instance(self, entry: Reader) -> None:
        def item() -> tuple[str, Any]:
            return entry.name(), self._items[entry.one_of(KINDS, "an export")][entry.number()]

        def argument() -> tuple[str, dict[str, Any]]:
            name, _ = entry.name(), entry.one_of([CORE_INSTANCE_SORT], "an argument")
            return name, self._instances[entry.number()]

        if entry.one_of((INSTANTIATE, GATHER), "an instance") == GATHER:
            self._instances.append(dict(entry.vector(item)))
            return
        module, arguments = self._modules[entry.number()], dict(entry.vector(argument))
        instance = Instance(module, lambda source, name: arguments[source][name])
        self._instances.append(instance.exports)
        self.functions += instance.functions
        self.memories += instance.memories

    def _canonical(self, entry: Reader) -> None:
        def option() -> tuple[int, Any]:
            kind = entry.one_of((UTF8, MEMORY_OPTION, REALLOC, POST_RETURN), "an option")
            if kind == UTF8:
                return kind, None
            return kind, self._items[MEMORY][entry.number()] if kind == MEMORY_OPTION else self._own_function(entry)

        kind = entry.one_of((LIFT, LOWER, DROP_RESOURCE), "a canonical function")
        head = bytes([kind] if kind == DROP_RESOURCE else [kind, entry.one_of([0], "a canonical function")])
        if kind == LIFT:
            self._declaring = False
            function, options = self._own_function(entry), entry.vector(option)
            self._lifted.append(Canonical(head, options, function, binary.number(entry.number())))
            return
        if (index := entry.number()) >= self.function_count and kind == LOWER:
            raise NotUnderstoodError("it calls its own export")
        self.imports.append(Canonical(head + binary.number(index), entry.vector(option) if kind == LOWER else []))
        self._items[FUNCTION].append(self.imports[-1])

    def _own_function(self, entry: Reader) -> Function:
        if not isinstance(function := self._items[FUNCTION][entry.number()], Function):
            raise NotUnderstoodError("it hands the host's function back to the host")
        return function

    def _export(self, entry: Reader) -> None:
        self._declaring = False
        name, sort, index = (
            _plain_name(entry),
            entry.one_of((FUNCTION_SORT, INSTANCE_SORT), "an export"),
            entry.number(),
        )
        entry.one_of([0], "an export")  # with no type of its own
        if sort == FUNCTION_SORT:
            if index < self.function_count:
                raise NotUnderstoodError("it exports what it imports")
            self.exports[name] = self._lifted[index - self.function_count]
            self._lifted.append(self.exports[name])


def _plain_name(entry: Reader) -> str:
    entry.one_of([0], "a name")
    return entry.name()
