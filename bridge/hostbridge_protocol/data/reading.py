"""From a blob to its value. The blob chooses among the decoders here, and can name no code of its own."""

import collections
import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..errors import HostError, describe
from ..text import one_line
from . import arrays, files, frames, times, trees
from .nodes import TAG, Allowance, expect, library
from .writing import ALIGNMENT, HEADER, MAGIC

_MOST_COLLISIONS = 256


def _distinct(keys: list[Any]) -> list[Any]:
    """Numbers can be chosen to share a hash, and a set of those takes quadratic time to build."""
    expect(type(keys) is list, "a collection has no items")
    if len(keys) > _MOST_COLLISIONS:
        expect(max(collections.Counter(map(hash, keys)).values()) <= _MOST_COLLISIONS, "too many keys share a hash")
    return keys


_DECODERS: dict[str, Callable[..., Any]] = {
    "int": lambda text: int(text, 16),
    "float": float,
    "complex": lambda real, imaginary: complex(float(real), float(imaginary)),
    "decimal": lambda text: library("decimal").Decimal(str.strip(text)),
    "uuid": lambda text: library("uuid").UUID(str.strip(text)),
    "tuple": lambda items: tuple(list.copy(items)),
    "set": lambda members: set(_distinct(members)),
    "frozenset": lambda members: frozenset(_distinct(members)),
    "dict": lambda keys, items: dict(zip(_distinct(keys), items, strict=True)),
    **times.DECODERS,
    **arrays.DECODERS,
}


class _Reader:
    """Parts are handed out in order and once each, so that no byte of a blob is used twice."""

    def __init__(self, body: memoryview, folder: Path | None) -> None:
        self.at = 0
        self._body = body
        self._folder = folder
        self._files = 0
        self._allowance = Allowance(len(body))
        self._decoders = _DECODERS.copy()
        self._decoders.update(part=self._part, bytes=self._bytes, file=self._file, tree=self._tree)

    def hook(self, found: dict[str, Any]) -> Any:
        if TAG not in found:
            return found
        tag, *fields = list.copy(found[TAG])
        if tag not in self._decoders and "frame" not in self._decoders:
            self._decoders |= frames.decoders(self._allowance)
        expect(tag in self._decoders, "it holds a type that this version does not know")
        value = self._decoders[tag](*fields)
        if tag in ("npy", "objects") and not value.size:
            self._allowance.spend(math.prod(filter(None, value.shape)))
        return value

    def _part(self, size: int) -> memoryview:
        start = self.at + (-self.at % ALIGNMENT if size >= ALIGNMENT else 0)
        self.at = start + size
        expect(size >= 0 and self.at <= len(self._body), "it is cut short")
        return self._body[start : self.at]

    def _bytes(self, size: int) -> bytes:
        return bytes(self._part(size))

    def _tree(self, names: list[str], contents: list[memoryview]) -> list[Path]:
        self._files += 1 + trees.entries(names)
        expect(self._files <= files.MOST_FILES, "it holds too many files")
        return trees.keep(self._folder, names, contents)

    def _file(self, name: str, data: memoryview) -> Path:
        self._files += 1
        files.check_name(name)
        expect(type(data) is memoryview and self._files <= files.MOST_FILES, "it holds too many files, or a false one")
        if self._folder is None:
            raise ValueError("it holds a file, which only an answer can")
        try:
            return files.keep(self._folder, name, data)
        except OSError as error:
            raise HostError(f"cannot write a file to {self._folder}: {error.strerror}", "store_failed") from None


def decode(blob: memoryview, folder: Path | None = None, most_tree_bytes: int | None = None) -> Any:
    """Arrays share the blob's memory. Files are written below `folder`."""
    try:
        magic, length = HEADER.unpack_from(blob)
        expect(magic == MAGIC, "it is not in a format that this version knows")
        expect(length <= min(most_tree_bytes or length, len(blob) - HEADER.size), "it is cut short, or too large")
        reader = _Reader(body := blob[HEADER.size + length :], folder)
        text = str(blob[HEADER.size : HEADER.size + length], "utf-8", "surrogatepass")
        value = json.loads(text, object_hook=reader.hook)
        expect(reader.at == len(body), "it has bytes that belong to nothing")
        return value
    except (HostError, MemoryError):
        raise
    except ImportError as error:
        raise HostError(f"the value needs {error.name or error}, which this runtime lacks", "invalid_result") from None
    except Exception as error:
        problem = one_line(str(error) if type(error) is ValueError else describe(error), 300)
        raise HostError(f"the value is damaged, and cannot be read: {problem}", "invalid_result") from None
