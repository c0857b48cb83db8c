"""From a value to a blob: a header, a JSON tree with tagged nodes, and the binary parts that the tree names."""

import datetime as dt
import json
import math
import struct
import sys
from pathlib import Path, PurePath
from typing import Any

from ..text import one_line
from ..values import MAX_DEPTH, UnsendableError
from . import arrays, files, folders, frames, times
from .nodes import TAG, Chunk, Part, Step, UnfitError, node

HEADER = struct.Struct("<8sQ")  # the magic, and the bytes in the tree
MAGIC = b"hbdata\x00\x01"
ALIGNMENT = 64  # of each part that is at least this long
MAX_ANSWER_BYTES = 2 << 30
MAX_TREE_BYTES = 256 << 20

_MAX_INT = 10**4300
_AS_THEY_ARE = frozenset({str, bool, type(None)})
_TIMES = (dt.date, dt.datetime, dt.time, dt.timedelta)


class Writer:
    """Going `up`, a Path is sent as a file. Going down, it is replaced by its content."""

    def __init__(self, value: Any, name: str, up: bool) -> None:
        self.place: list[Any] = [Step(name)]
        self.is_plain = True  # then `tree` is the value in strict JSON plus bytes
        self.needs = ""  # the first thing in it that only numpy or pandas can hold
        self.contents: dict[Path, Any] = {}
        self._up = up
        self._exact = False
        self._files = self._file_bytes = 0
        try:
            self.tree = self._walk(value)
        except UnfitError as error:
            raise self._refusal(error) from None
        except RecursionError:
            del self.place[5:]
            raise self._refusal(UnfitError("circular or nested too deeply", "flatten it")) from None

    def chunks(self) -> list[Chunk]:
        body: list[Chunk] = []
        size = 0

        def lift(data: Part | bytes) -> Any:
            nonlocal size
            part = data if isinstance(data, Part) else Part([data])
            padding = -size % ALIGNMENT if part.size >= ALIGNMENT else 0
            body.extend([bytes(padding), *part.chunks])
            size += padding + part.size
            return node("part" if part is data else "bytes", part.size)

        text = json.dumps(self.tree, default=lift, ensure_ascii=False, check_circular=False, separators=(",", ":"))
        tree = text.encode("utf-8", "surrogatepass")
        tree += b" " * (-(HEADER.size + len(tree)) % ALIGNMENT)
        if self._up and len(tree) > MAX_TREE_BYTES:
            what = f"more than {MAX_TREE_BYTES >> 20} MB of Python objects"
            raise self._refusal(UnfitError(what, "give arrays, a DataFrame or a file"))
        if self._up and (total := HEADER.size + len(tree) + size) > MAX_ANSWER_BYTES:
            raise self._refusal(
                UnfitError(f"{total:,} bytes, past the limit of {MAX_ANSWER_BYTES >> 30} GB", "give less")
            )
        return [HEADER.pack(MAGIC, len(tree)), tree, *body]

    def exact(self, value: Any) -> Any:
        before, self._exact = self._exact, True
        tree = self._walk(value)
        self._exact = before
        return tree

    def cells(self, items: list[Any]) -> list[Any]:
        return list(self.exact(items))

    def _where(self) -> str:
        steps = (step if isinstance(step, Step) else f"[{one_line(repr(step), 60)}]" for step in self.place)
        return "".join(steps)

    def _refusal(self, error: UnfitError) -> UnsendableError:
        what = one_line(error.what, 300)
        return UnsendableError(f"{self._where()} is {what}, which cannot cross the bridge; {error.hint}")

    def _node(self, tag: str, *fields: Any) -> Any:
        self.is_plain = False
        return node(tag, *fields)

    def _below(self, step: Any, value: Any) -> Any:
        if type(value) in _AS_THEY_ARE:
            return value
        self.place.append(step)
        if len(self.place) > MAX_DEPTH:
            raise RecursionError
        tree = self._walk(value)
        self.place.pop()
        return tree

    def _walk(self, value: Any) -> Any:
        if value is None or isinstance(value, str | bool):
            return value
        if isinstance(value, int):
            return value if abs(value) < _MAX_INT else self._node("int", hex(value))
        if isinstance(value, float):
            return value if math.isfinite(value) else self._node("float", repr(float(value)))
        if isinstance(value, bytes | bytearray | memoryview):
            return bytes(value)
        if isinstance(value, list | tuple):
            items = [self._below(at, item) for at, item in enumerate(value)]
            return self._node("tuple", items) if self._exact and isinstance(value, tuple) else items
        if isinstance(value, dict):
            if TAG not in value and all(isinstance(key, str) for key in value):
                return {key: self._below(key, item) for key, item in value.items()}
            pairs = [(self._member(".keys()", key), self._below(key, item)) for key, item in value.items()]
            return self._node("dict", [key for key, _ in pairs], [item for _, item in pairs])
        if isinstance(value, set | frozenset):
            # Sorted, so that the same set is the same blob in every process.
            members = sorted((self._member("{…}", member) for member in value), key=repr)
            return self._node("frozenset" if isinstance(value, frozenset) else "set", members)
        return self._other(value)

    def _member(self, step: str, value: Any) -> Any:
        self.place.append(Step(step))
        tree = self.exact(value)
        self.place.pop()
        return tree

    def _other(self, value: Any) -> Any:
        kind = type(value)
        if kind in _TIMES or isinstance(value, dt.tzinfo):
            self.is_plain = False
            return times.encode(value)
        if kind is complex:
            return self._node("complex", repr(value.real), repr(value.imag))
        if (decimal := sys.modules.get("decimal")) and isinstance(value, decimal.Decimal):
            return self._node("decimal", str(value))
        if (uuid := sys.modules.get("uuid")) and isinstance(value, uuid.UUID):
            return self._node("uuid", value.hex)
        if isinstance(value, Path) and not self._exact:
            return self._path(value)
        if (numpy := sys.modules.get("numpy")) and isinstance(value, numpy.generic | numpy.ndarray):
            if isinstance(value, numpy.generic) and (item := arrays.as_python(value)) is not value:
                return self._walk(item)
            self._note_need(f"a numpy {'array' if isinstance(value, numpy.ndarray) else kind.__name__}")
            return arrays.encode(value, self)
        if any(base.__module__.partition(".")[0] == "pandas" for base in kind.__mro__):
            self._note_need(f"a pandas {kind.__name__}")
            return frames.encode(value, self)
        if hasattr(kind, "__host_value__"):
            return self._walk(value.__host_value__())
        if hasattr(kind, "model_dump"):
            return self._walk(value.model_dump(mode="json"))
        if not self._exact and (image := files.drawn(value)):
            return self._file("figure.png", image) if self._up else image
        raise UnfitError(f"of type {kind.__name__}", _hint(value))

    def _note_need(self, what: str) -> None:
        self.is_plain = False
        self.needs = self.needs or f"{self._where()} is {what}"

    def _path(self, path: Path) -> Any:
        if self._up:
            return self._file(path.name, files.read(path, MAX_ANSWER_BYTES - self._file_bytes))
        if path not in self.contents:
            self.contents[path] = folders.content(path)
        return self._walk(self.contents[path])

    def _file(self, name: str, data: bytes) -> Any:
        self._files, self._file_bytes = self._files + 1, self._file_bytes + len(data)
        if self._files > files.MOST_FILES:
            raise UnfitError(f"a file past the limit of {files.MOST_FILES:,}", "give an archive of them")
        return self._node("file", name, Part([data]))


def _hint(value: Any) -> str:
    if isinstance(value, PurePath):
        return "use str() of it; a file is sent only for a Path that is no key, set member or cell"
    if hasattr(value, "__dataclass_fields__"):
        return "use dataclasses.asdict() of it"
    if hasattr(type(value), "to_pandas"):
        return "use .to_pandas()"
    if hasattr(type(value), "__iter__"):
        return "use list() of it"
    return "use plain values, dates, Decimals, sets, arrays, DataFrames or Paths"
