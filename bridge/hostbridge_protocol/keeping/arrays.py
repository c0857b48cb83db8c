"""Large arrays, which pickle would copy or walk in one go while a cell is waiting."""

import itertools
import pickle
from collections.abc import Iterator
from typing import Any

from ..data.nodes import library
from .pieces import Writer

_MODULES = ("numpy", "pandas.arrays", "pandas.core.arrays")
_PLAIN = frozenset({type(None), bool, int, float, str})
_ITEMS = 8192


def reduced(value: Any, writer: Writer, folder: str = "\0") -> Any:
    """As `reducer_override`. An array that cannot fit is refused before anything copies it."""
    kind = type(value)
    if not (str(kind.__module__).startswith(_MODULES) and hasattr(kind, "nbytes")):
        return NotImplemented
    if value.dtype.kind != "O" or hasattr(value, "_pa_array"):
        writer.expect(value.nbytes)
    elif kind.__name__ == "ndarray" and value.size > _ITEMS:
        return _of_objects, (value.shape, _Batches(value, folder))
    return NotImplemented


class _Batches:
    """A column of plain values is pickled a batch at a time, with no Python call and no memory for each value."""

    def __init__(self, array: Any, folder: str) -> None:
        self._array = array
        self._folder = folder.encode(errors="surrogatepass")

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (), None, self._batches()

    def _batches(self) -> Iterator[Any]:
        for at in range(0, self._array.size, _ITEMS):
            items = self._array.flat[at : at + _ITEMS].tolist()
            batch = pickle.dumps(items, 5) if _PLAIN.issuperset(map(type, items)) else None
            yield items if batch is None or self._folder in batch else batch


def _of_objects(shape: tuple[int, ...], batches: list[Any]) -> Any:
    items = (pickle.loads(batch) if isinstance(batch, bytes) else batch for batch in batches)
    return library("numpy").fromiter(itertools.chain.from_iterable(items), object).reshape(shape)
