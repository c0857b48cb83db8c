"""Variables as pickles, one to each, which refer to one another for whatever they share.

cloudpickle takes apart the classes of cells. Their functions are taken apart here, since it would give each a copy of
the globals.
"""

import contextlib
import functools
import importlib
import io
import linecache
import marshal
import os
import pathlib
import pickle
import sys
import types
import typing
import zlib
from collections.abc import Callable
from typing import Any

import cloudpickle

from . import arrays
from .pieces import Writer

_EARLIER_CELL = "<cell before the restart"
_MOST_PARTS = 20_000  # of one variable that a later one can share; an object with a name of its own always can be
_LONG = 1024
_NO_ITEMS = ()
_ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes})
_FUNCTION_FIELDS = ("__defaults__", "__kwdefaults__", "__qualname__", "__module__", "__doc__", "__type_params__")
_CACHED: Any = type(functools.cache(len))
_DISPATCH = typing.cast(Any, functools.singledispatch(len)).__code__
# Nobody can tell these from their copies, and sharing them would only tie the fates of two variables together.
_VALUES = (tuple, frozenset, types.CodeType, types.ModuleType, types.BuiltinFunctionType, pickle.PickleBuffer)
_MODULES_OF_VALUES = ("datetime", "decimal", "pyarrow", "numpy.dtypes", "pandas._libs", "zoneinfo")
# They hold a descriptor as a bare number, which would be some other file's in the next process.
_MODULES_OF_HANDLES = ("multiprocessing.connection", "selectors")

Place = tuple[Any, ...]


class Shared:
    """What all the pickles of one save have in common. `given` is what each runtime has its own of, by name."""

    def __init__(self, namespace: dict[str, Any], given: dict[str, Any], named: list[Any], folder: str) -> None:
        self.namespace = namespace
        self.folder = folder
        self.places: dict[int, Place] = {id(value): ("given", name) for name, value in given.items() if _counts(value)}
        self.named = {id(value) for value in named if _counts(value)}
        self._parts: list[object] = []  # kept alive, so that no other object gets the id of one

    def refer_to(self, module: str) -> None:
        """What a cell imported from it stays the module's own, such as `rcParams`, and does not become a copy."""
        found = getattr(sys.modules.get(module), "__dict__", {})
        if module != "__main__" and not str(found.get("__file__")).startswith(f"{self.folder}/"):
            for name, value in list(found.items()):
                if id(value) in self.named and not name.startswith("_"):
                    self.places.setdefault(id(value), ("imported", module, name))

    def dump(self, name: str, value: Any, file: Writer) -> Callable[[], None]:
        """Returns a function to call if the pickle is kept. Later ones may then refer to it."""
        pickler = _Pickler(file, self)
        pickler.dump(value)
        parts = list(pickler.parts.values())
        pickler.room = 0
        pickler.dump(parts)  # only references, since the pickler remembers them all

        def keep() -> None:
            self._parts += parts
            self.places.update((id(part), ("part", name, at)) for at, part in enumerate(parts))

        return keep


def _counts(value: Any) -> bool:
    """Whether it matters that two references are to this one object."""
    if isinstance(value, type | types.FunctionType):
        return value.__module__ == "__main__" or "<locals>" in value.__qualname__
    if type(value) in _ATOMS:
        return isinstance(value, str | bytes) and len(value) >= _LONG
    if isinstance(value, types.BuiltinFunctionType):
        return not isinstance(value.__self__, types.ModuleType | type | None)
    return not isinstance(value, types.ModuleType) and value is not _NO_ITEMS


@functools.lru_cache(1024)
def _is_value(kind: Any) -> bool:
    return issubclass(kind, _VALUES) or str(kind.__module__).startswith(_MODULES_OF_VALUES)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: Writer, shared: Shared) -> None:
        self._writer = file
        self.parts: dict[int, object] = {}
        self.room = _MOST_PARTS
        self._places, self._named, self._folder = shared.places, shared.named, shared.folder
        self._namespace = shared.namespace
        super().__init__(file, protocol=5)

    def persistent_id(self, value: Any) -> Place | None:
        kind: Any = type(value)
        if kind is str:
            if value.startswith(self._folder) and value[len(self._folder) :][:1] in ("", "/"):
                return "text", os.fsencode(value[len(self._folder) :])
            if len(value) < _LONG:
                return None
        elif kind in _ATOMS and kind is not bytes:
            return None
        if place := self._places.get(key := id(value)):
            return place
        if key in self._named or (self.room and kind not in _ATOMS and not _is_value(kind) and _counts(value)):
            self.parts[key] = value
            self.room = max(self.room - 1, 0)
        return None

    def reducer_override(self, value: Any) -> Any:
        kind: Any = type(value)
        if kind is types.FunctionType and value.__globals__ is self._namespace:
            return _take_apart(value)
        if kind is types.CellType:
            try:
                return _new_cell, (), (value.cell_contents,), None, None, _fill_cell
            except ValueError:
                return _new_cell, ()
        if kind is _CACHED and value.__module__ == "__main__":
            return _cached, (value.__wrapped__, value.cache_parameters())
        if kind is types.FunctionType and value.__code__ is _DISPATCH and value.__module__ == "__main__":
            return _dispatcher, (dict(value.registry),)
        if kind is typing.NewType and value.__module__ == "__main__":
            return kind, (value.__name__, value.__supertype__), vars(value)
        if kind is functools.cached_property:  # it holds a lock before Python 3.12
            return kind, (value.func,), {"attrname": value.attrname}
        if issubclass(kind, pathlib.PurePath):
            return kind, (str(value),)  # as one text, which follows the working folder
        if issubclass(kind, types.ModuleType) and sys.modules.get(name := value.__name__) is value:
            return importlib.import_module, (name,)
        if issubclass(kind, io.IOBase) and not issubclass(kind, io.StringIO | io.BytesIO):
            raise TypeError("a file handle is never reopened")
        if kind.__module__ in _MODULES_OF_HANDLES:
            raise TypeError("a connection is never reopened")
        if (parts := arrays.reduced(value, self._writer, self._folder)) is not NotImplemented:
            return parts
        return super().reducer_override(value)


class Unpickler(pickle.Unpickler):
    """`parts` holds those of each variable that has been loaded."""

    def __init__(self, file: Any, given: dict[str, Any], parts: dict[str, list[Any]], folder: str) -> None:
        super().__init__(file)
        self._given, self._parts, self._folder = given, parts, folder

    def persistent_load(self, place: Place) -> Any:
        kind, name, *at = place
        if kind == "text":
            return self._folder + os.fsdecode(name)
        if kind == "imported":
            return getattr(importlib.import_module(name), at[0])
        if name not in (self._given if kind == "given" else self._parts):
            raise pickle.UnpicklingError(f"it needs `{name}`, which is gone")
        return self._given[name] if kind == "given" else self._parts[name][at[0]]


def _take_apart(function: types.FunctionType) -> tuple[Any, ...]:
    fields = {name: getattr(function, name) for name in _FUNCTION_FIELDS if hasattr(function, name)}
    fields["__dict__"] = vars(function)
    with contextlib.suppress(Exception):  # from Python 3.14 they are computed when they are read
        fields["__annotations__"] = function.__annotations__
    code = function.__code__
    source = "".join(linecache.getlines(code.co_filename))
    # Version 2 of the format leaves out what varies with reference counts, so the same code has the same bytes.
    parts = marshal.dumps(code, 2), source, function.__globals__, function.__name__, function.__closure__
    return _new_function, parts, fields, None, None, _set_fields


def _new_function(code: bytes, source: str, namespace: dict[str, Any], name: str, closure: Any) -> Any:
    """Its source gets a name that no cell of this runtime will have, for tracebacks and `inspect`."""
    loaded = marshal.loads(code)
    if source:
        file = f"{_EARLIER_CELL} {zlib.crc32(source.encode(errors='replace')):08x}>"
        linecache.cache[file] = (0, None, source.splitlines(keepends=True), file)
        loaded = _moved(loaded, file)
    return types.FunctionType(loaded, namespace, name, None, closure)


def _moved(code: types.CodeType, file: str) -> types.CodeType:
    constants = tuple(_moved(one, file) if isinstance(one, types.CodeType) else one for one in code.co_consts)
    return code.replace(co_filename=file, co_consts=constants)


def _set_fields(function: Any, fields: dict[str, Any]) -> None:
    for name, value in fields.items():
        setattr(function, name, value)


def _new_cell() -> types.CellType:
    return types.CellType()


def _fill_cell(cell: types.CellType, contents: tuple[Any]) -> None:
    (cell.cell_contents,) = contents


def _cached(function: Callable[..., Any], options: dict[str, Any]) -> Any:
    return functools.lru_cache(**options)(function)


def _dispatcher(registry: dict[type, Callable[..., Any]]) -> Any:
    function = functools.singledispatch(registry.pop(object))
    for kind, variant in registry.items():
        function.register(kind, variant)
    return function
