"""pandas' values, taken apart into arrays and put together by pandas' public constructors.

Arrow's own conversion changes labels, mixed columns and `freq`, and acts on metadata that the sender wrote.
"""

import contextlib
import datetime as dt
import itertools
import math
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from . import arrays, arrow, times
from .nodes import Allowance, Nested, Step, UnfitError, expect, library, node

_MASKED = {"b": "BooleanArray", "i": "IntegerArray", "u": "IntegerArray", "f": "FloatingArray"}
_MANY_ROWS = 10_000
_MOST_BLOCKS = 50  # pandas warns of a frame in more than 100


def encode(value: Any, writer: Nested) -> Any:
    pandas = library("pandas")
    if type(value) is pandas.DataFrame:
        labels = _axis(value, "index", writer), _axis(value, "columns", writer)
        return node("frame", list(_blocks(value, writer)), *labels, *_extras(value, writer))
    if type(value) is pandas.Series:
        with _at(writer, Step(".name")):
            name = writer.exact(value.name)
        return node("series", _column(value, writer), _axis(value, "index", writer), name, *_extras(value, writer))
    if isinstance(value, pandas.DataFrame | pandas.Series):
        raise UnfitError(f"of type {type(value).__name__}", "make a plain pandas DataFrame or Series of it")
    if isinstance(value, pandas.Index):
        return _index(value, writer)
    if isinstance(value, pandas.api.extensions.ExtensionArray):
        if type(value) is pandas.arrays.NumpyExtensionArray:
            return node("pandas array", arrays.encode(value.to_numpy(), writer))
        return node("pandas array", _column(pandas.Series(value, copy=False), writer))
    if value is pandas.NA or value is pandas.NaT:
        return node("NA" if value is pandas.NA else "NaT")
    if type(value) is pandas.Interval:
        return node("Interval", writer.exact(value.left), writer.exact(value.right), value.closed)
    if type(value) in (pandas.Timestamp, pandas.Timedelta, pandas.Period):
        return _scalar(value, pandas)
    raise UnfitError(f"of type {type(value).__name__}", "make a DataFrame, a Series or a list of it")


@contextlib.contextmanager
def _at(writer: Nested, step: Any) -> Iterator[None]:
    """After a refusal the place stays, for its message."""
    writer.place.append(step)
    yield
    writer.place.pop()


def _extras(table: Any, writer: Nested) -> tuple[Any, bool]:
    with _at(writer, Step(".attrs")):
        return writer.exact(table.attrs), table.flags.allows_duplicate_labels


def _scalar(value: Any, pandas: Any) -> Any:
    if type(value) is pandas.Period:
        return node("Period", value.ordinal, value.freqstr)
    ticks = int(value.asm8.view("i8"))
    if type(value) is pandas.Timedelta:
        return node("Timedelta", ticks, value.unit)
    return node("Timestamp", ticks, value.unit, times.zone(value.tzinfo))


def _blocks(frame: Any, writer: Nested) -> Iterator[Any]:
    """Neighbours of one numpy dtype go as one array, so that a wide frame costs no more than a long one."""
    numpy, start = library("numpy"), 0
    for dtype, run in itertools.groupby(frame.dtypes, lambda one: isinstance(one, numpy.dtype) and one.str):
        places = range(start, start := start + len(list(run)))
        if not dtype or dtype == "|O":
            for at in places:
                with _at(writer, frame.columns[at]):
                    yield _column(frame.iloc[:, at], writer)
            continue
        if len(frame) >= _MANY_ROWS and frame.iloc[:, places[0]].to_numpy().flags.contiguous:
            columns = [frame.iloc[:, at].to_numpy() for at in places]  # none is copied
            yield arrays.npy(columns[0].dtype, (len(frame), len(places)), columns, fortran=True)
        else:
            yield arrays.encode(frame.iloc[:, places.start : places.stop].to_numpy(), writer)


def _column(holder: Any, writer: Nested) -> Any:
    """The values of a Series or an Index."""
    pandas, dtype, array = library("pandas"), holder.dtype, holder.array
    if isinstance(dtype, library("numpy").dtype):
        return _objects(holder.to_numpy(), writer) if dtype.kind == "O" else arrays.encode(holder.to_numpy(), writer)
    if type(dtype) is pandas.StringDtype:
        is_arrow = dtype.storage != "python"
        texts = arrow.encode(array.__arrow_array__()) if is_arrow else array.to_numpy(object, na_value=None).tolist()
        return node("strings", texts, dtype.na_value is pandas.NA)
    if type(dtype) is pandas.ArrowDtype:
        return node("arrow column", arrow.encode(array.__arrow_array__()))
    if type(dtype) is pandas.CategoricalDtype:
        with _at(writer, Step(".categories")):
            categories = _index(dtype.categories, writer)
        return node("categorical", arrays.encode(array.codes, writer), categories, bool(dtype.ordered))
    if type(dtype) is pandas.DatetimeTZDtype:
        return node("zoned", arrays.encode(array.tz_convert(None).to_numpy(), writer), times.zone(dtype.tz))
    if type(dtype) is pandas.PeriodDtype:
        return node("periods", arrays.encode(array.asi8, writer), dtype.name)
    if type(dtype) is pandas.IntervalDtype:
        return node("intervals", _column(array.left, writer), _column(array.right, writer), array.closed)
    if type(dtype) is pandas.SparseDtype:
        dense = arrays.encode(array.to_dense(), writer)
        return node("sparse", dense, writer.exact(dtype.fill_value), array.kind)
    if type(array) is getattr(pandas.arrays, _MASKED.get(dtype.kind, ""), None):
        numbers = array.to_numpy(dtype.numpy_dtype, na_value=dtype.numpy_dtype.type(0))
        return node("masked", arrays.encode(numbers, writer), arrays.encode(array.isna(), writer))
    raise UnfitError(f"of dtype {dtype}", "use .astype() with one of pandas' own dtypes")


def _objects(array: Any, writer: Nested) -> Any:
    if len(array) >= _MANY_ROWS and library("pandas").api.types.infer_dtype(array, skipna=False) == "string":
        with contextlib.suppress(UnicodeError, ImportError):  # Arrow has no lone surrogates
            return node("texts", arrow.encode(library("pyarrow").array(array, "large_string")))
    return arrays.encode(array, writer)


def _axis(table: Any, name: str, writer: Nested) -> Any:
    with _at(writer, Step(f".{name}")):
        return _index(getattr(table, name), writer)


def _index(index: Any, writer: Nested) -> Any:
    pandas, names = library("pandas"), [writer.exact(name) for name in index.names]
    if type(index) is pandas.RangeIndex:
        return node("range", int(index.start), int(index.stop), int(index.step), *names)
    if type(index) is pandas.MultiIndex:
        codes = [arrays.encode(level, writer) for level in index.codes]
        return node("levels", [_index(level, writer) for level in index.levels], codes, names)
    has_freq = isinstance(index, pandas.DatetimeIndex | pandas.TimedeltaIndex) and index.freq is not None
    return node("index", _column(index, writer), *names, _freq(index, writer) if has_freq else None)


def _freq(index: Any, writer: Nested) -> Any:
    """By its fields, since its name leaves out holidays and hours."""
    freq = index.freq
    fields = {name: field for name, field in freq.kwds.items() if name != "calendar"}
    with contextlib.suppress(ValueError, TypeError, AttributeError):
        if _offset(type(freq).__name__, freq.n, freq.normalize, fields) == freq:
            # Slicing can leave a freq that pandas would not accept for these dates.
            _plain_index(type(index)(index, freq=None, copy=True).array, freq=freq)
            return node("freq", type(freq).__name__, int(freq.n), freq.normalize, writer.exact(fields))
    raise UnfitError(f"an index with the freq {freq!r}", "set its .freq to None")


def _offset(name: str, count: int, normalize: bool, fields: dict[str, Any]) -> Any:
    offsets = library("pandas").offsets
    expect(name in offsets.__all__, "an index has an unknown freq")
    return getattr(offsets, name)(count, normalize, **fields)


def _values(array: Any) -> Any:
    """pandas takes nearly anything as data, and would repeat a scalar or walk a range."""
    if not isinstance(array, library("pandas").api.extensions.ExtensionArray):
        expect(arrays.checked(array, "biufcmMOSV").ndim == 1, "a column is not flat")
    return array


def _labels(index: Any) -> Any:
    expect(isinstance(index, library("pandas").Index), "labels are not an index")
    return index


def _bare_series(array: Any) -> Any:
    return library("pandas").Series(_values(array), dtype=array.dtype, copy=False)


def _with_extras(table: Any, attrs: dict[Any, Any], duplicates: bool) -> Any:
    table.attrs, table.flags.allows_duplicate_labels = attrs, duplicates
    return table


def _frame(blocks: list[Any], index: Any, columns: Any, *extras: Any) -> Any:
    pandas, rows = library("pandas"), len(_labels(index))
    expect(all(len(block) == rows for block in blocks), "a frame's columns differ in length")
    expect(sum(math.prod(block.shape[1:]) for block in blocks) == len(columns), "a frame's columns lack labels")
    parts = [
        pandas.DataFrame(arrays.checked(block), copy=False) if block.ndim == 2 else _bare_series(block).to_frame()
        for block in blocks
    ]
    frame = pandas.concat(parts, axis=1, ignore_index=True) if parts else pandas.DataFrame(index=range(rows))
    frame = frame.copy() if len(parts) > _MOST_BLOCKS else frame
    frame.index, frame.columns = index, _labels(columns)
    return _with_extras(frame, *extras)


def _series(array: Any, index: Any, name: Any, *extras: Any) -> Any:
    series = _bare_series(array)
    series.index, series.name = _labels(index), name
    return _with_extras(series, *extras)


def _plain_index(array: Any, name: Any = None, freq: Any = None) -> Any:
    index = library("pandas").Index(_values(array), dtype=array.dtype, name=name, copy=False, tupleize_cols=False)
    if freq is not None:
        with warnings.catch_warnings(action="ignore"):  # that checking it is not vectorised
            index.freq = freq
    return index


def _levels(levels: list[Any], codes: list[Any], names: list[Any]) -> Any:
    numbers = [arrays.checked(level, "i") for level in codes]
    return library("pandas").MultiIndex(list(map(_labels, levels)), numbers, names=names, verify_integrity=True)


def _arrow_texts(column: Any) -> Any:
    expect(isinstance(column, library("pyarrow").ChunkedArray), "a column is not Arrow")
    expect(str(column.type) in ("string", "large_string"), "a column of text holds something else")
    return column


def _strings(texts: Any, with_na: bool) -> Any:
    pandas, is_list = library("pandas"), type(texts) is list
    dtype = pandas.StringDtype("python" if is_list else "pyarrow", pandas.NA if with_na else float("nan"))
    if is_list:
        expect(set(map(type, texts)) <= {str, type(None)}, "a column of text holds something else")
        return pandas.array(texts, dtype)
    return dtype.__from_arrow__(_arrow_texts(texts))


def _zoned(moments: Any, zone: Any) -> Any:
    """`moments` are in UTC."""
    expect(isinstance(zone, dt.tzinfo), "a time zone is none")  # pandas would open a file that a text names
    return library("pandas").array(arrays.checked(moments, "M"), copy=False).tz_localize("UTC").tz_convert(zone)


def _timestamp(ticks: int, unit: str, zone: Any) -> Any:
    expect(zone is None or isinstance(zone, dt.tzinfo), "a time zone is none")
    moment = library("pandas").Timestamp(library("numpy").datetime64(ticks, unit))
    return moment if zone is None else moment.tz_localize("UTC").tz_convert(zone)


def _sparse(dense: Any, fill: Any, kind: str) -> Any:
    pandas = library("pandas")
    return pandas.arrays.SparseArray(_values(dense), kind=kind, dtype=pandas.SparseDtype(dense.dtype, fill))


def _masked(numbers: Any, mask: Any) -> Any:
    kind = getattr(library("pandas").arrays, _MASKED[_values(numbers).dtype.kind])
    return kind(arrays.checked(numbers), arrays.checked(mask, "b"))


def decoders(allowance: Allowance) -> dict[str, Callable[..., Any]]:
    pandas = library("pandas")

    def ranged(start: int, stop: int, step: int, name: Any) -> Any:
        allowance.spend(len(range(start, stop, step)))
        return pandas.RangeIndex(start, stop, step, name=name)

    return {
        "frame": _frame,
        "series": _series,
        "index": _plain_index,
        "range": ranged,
        "levels": _levels,
        "freq": _offset,
        "arrow": lambda part: arrow.decode(allowance, part),
        "arrow column": pandas.arrays.ArrowExtensionArray,
        "strings": _strings,
        "texts": lambda column: _arrow_texts(column).to_numpy().copy(),
        "categorical": lambda codes, categories, ordered: pandas.Categorical.from_codes(
            _values(arrays.checked(codes, "i")), _labels(categories), ordered
        ),
        "zoned": _zoned,
        "periods": lambda ordinals, name: pandas.arrays.PeriodArray(
            _values(arrays.checked(ordinals, "i")), dtype=pandas.PeriodDtype(name)
        ),
        "intervals": lambda left, right, closed: pandas.arrays.IntervalArray.from_arrays(
            _plain_index(left), _plain_index(right), closed
        ),
        "sparse": _sparse,
        "masked": _masked,
        "pandas array": lambda array: pandas.array(_values(array), array.dtype, copy=False),
        "NA": lambda: pandas.NA,
        "NaT": lambda: pandas.NaT,
        "Interval": pandas.Interval,
        "Period": lambda ordinal, freq: pandas.Period(ordinal=ordinal, freq=freq),
        "Timedelta": lambda ticks, unit: pandas.Timedelta(library("numpy").timedelta64(ticks, unit)),
        "Timestamp": _timestamp,
    }
