"""Whether a function is still the one that work was paid for: a hash of what it does, the same in every kernel.

Compiled code stands for the source, which not every function has, and which comments would change.
"""

import collections
import dis
import functools
import hashlib
import itertools
import re
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

_ADDRESS = re.compile(r" at 0x[0-9a-f]+")
_FUNCTIONS = types.FunctionType, types.MethodType, functools.partial
_REBINDS = {"STORE_GLOBAL", "STORE_DEREF"}
_STORES = {"STORE_SUBSCR", "STORE_SLICE", "STORE_ATTR", "DELETE_SUBSCR"}
_CHANGES = {"append", "appendleft", "add", "extend", "insert", "update", "setdefault"}
_CHANGES |= {"pop", "popleft", "popitem", "remove", "discard", "clear"}


def digest(function: Callable[..., Any], most_values: int | None = None) -> str:
    """Of its code, its author's functions and classes that it uses, and the first values in their variables.

    A variable that this code changes, such as a log or a cache, is left out.
    """
    makeup = _Makeup()
    makeup.follow("", function)
    read = []
    for name, value in makeup.data:  # it grows where data holds functions, and so does `changed`
        if name not in makeup.changed:
            read.append((name, list(itertools.islice(makeup.values(value), most_values))))
    unchanged = [values for name, values in read if name not in makeup.changed]
    return hashlib.sha256(ascii([makeup.parts, unchanged]).encode()).hexdigest()


def without_addresses(value: Any) -> str:
    return _ADDRESS.sub("", repr(value))


@functools.cache
def _is_own(module: str) -> bool:
    """Not a library's, whose variables are its own affair."""
    file = getattr(sys.modules.get(module), "__file__", None) or ""
    is_library = module.partition(".")[0] in sys.stdlib_module_names or re.search(r"/(site|dist)-packages/", file)
    return module == "__main__" or not (is_library or _is_ours(module))


def _is_ours(module: str) -> bool:
    return module.partition(".")[0] in ("hostbridge", "hostbridge_kernel", "hostbridge_protocol")


class _Makeup:
    def __init__(self) -> None:
        self.parts: list[Any] = []
        self.data: list[tuple[str, Any]] = []
        self.changed: set[str] = set()
        self._seen: dict[int, Any] = {}

    def follow(self, name: str, thing: Any) -> None:
        if callable(thing):
            self._enter(thing)
            return
        self.data.append((name, thing))
        if _is_own(type(thing).__module__):
            self._enter(type(thing))

    def _enter(self, thing: Any) -> None:
        if id(thing) not in self._seen:
            self._seen[id(thing)] = thing
            for used in self._uses(thing):
                self.follow(*used)

    def values(self, data: Any) -> Iterator[Any]:
        left, seen = [iter([data])], set[int]()
        while left:
            if (value := next(left[-1], left)) is left:
                left.pop()
            elif value is None or type(value) in (bool, int, float):
                yield hex(value) if type(value) is int else value  # a long one has no decimal text
            elif isinstance(value, str | bytes):
                yield hashlib.sha256(ascii(value).encode()).digest() if len(value) > 1000 else value
            elif isinstance(value, set | frozenset):
                yield from sorted(map(without_addresses, value))
            elif isinstance(value, Iterator | collections.defaultdict) or id(value) in seen:  # reading changes them
                yield type(value).__name__
            elif isinstance(value, dict | list | tuple):
                seen.update([] if isinstance(value, tuple) else [id(value)])  # equal tuples may or may not be one
                yield type(value).__name__, len(value)
                left.append(itertools.chain.from_iterable(value.items()) if isinstance(value, dict) else iter(value))
            elif isinstance(value, _FUNCTIONS) or _is_own(type(value).__module__):
                self._enter(value)
                yield type(value).__name__
            elif isinstance(value, types.ModuleType):
                yield value.__name__
            else:  # the text of one of ours, such as `host`, depends on the session
                yield type(value).__name__ if _is_ours(type(value).__module__) else without_addresses(value)

    def _uses(self, thing: Any) -> Iterator[tuple[str, Any]]:
        if isinstance(thing, functools.partial):
            yield from [("", thing.func), ("", thing.args), *thing.keywords.items()]
        elif isinstance(thing, types.FunctionType):
            code, names = thing.__code__, dict.fromkeys(self._read(thing.__code__))
            if _is_own(thing.__globals__.get("__name__", "")):
                yield from ((name, thing.__globals__[name]) for name in names if name in thing.__globals__)
            cells = zip(code.co_freevars, thing.__closure__ or (), strict=True)
            yield from ((name, cell.cell_contents) for name, cell in cells if cell != types.CellType())
            yield from zip(code.co_varnames[: code.co_argcount][::-1], (thing.__defaults__ or ())[::-1], strict=False)
            yield from (thing.__kwdefaults__ or {}).items()
        elif isinstance(thing, type):
            self.parts.append(thing.__qualname__)
            members = (getattr(one, "__func__", one) for one in vars(thing).values() if _is_own(thing.__module__))
            yield from (("", one) for one in members if isinstance(one, types.FunctionType))
        elif isinstance(thing, types.MethodType):
            yield from [("", thing.__func__), *self._state(thing.__self__)]
        elif wrapped := getattr(thing, "__dict__", {}).get("__wrapped__"):
            yield "", wrapped
        else:
            yield from self._state(thing)

    def _state(self, instance: Any) -> Iterator[tuple[str, Any]]:
        if _is_own(type(instance).__module__):
            yield "", type(instance)
            yield "self", getattr(instance, "__dict__", None) or without_addresses(instance)
        else:
            yield from [("", type(instance)), ("self", [instance])]

    def _read(self, code: types.CodeType) -> Iterator[str]:
        """The global names in it. An expression such as `log[key].append` begins where its variable does."""
        self.parts.append((code.co_code, code.co_names, code.co_exceptiontable))
        loaded: dict[Any, str] = {}
        given = () if code.co_name == "__init__" else code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        for step in dis.get_instructions(code):
            start = step.positions and (step.positions.lineno, step.positions.col_offset)
            if step.opname in ("LOAD_GLOBAL", "LOAD_DEREF") or (step.opname == "LOAD_FAST" and step.argval in given):
                loaded[start] = step.argval
                yield from [step.argval] * (step.opname == "LOAD_GLOBAL")
            elif step.opname in _REBINDS and step.argval not in code.co_cellvars:
                self.changed.add(step.argval)
            elif start in loaded and (
                step.opname in _STORES or (step.opcode in dis.hasname and step.argval in _CHANGES)
            ):
                self.changed.add(loaded[start])
        for constant in code.co_consts:
            if isinstance(constant, types.CodeType):
                yield from self._read(constant)
            else:
                self.parts.append(list(self.values(constant)))
