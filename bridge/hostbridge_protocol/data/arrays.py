"""numpy's arrays, as npy. An array of objects goes item by item, and so never as a pickle."""

import datetime as dt
import io
import math
import struct
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from .nodes import Nested, Part, UnfitError, expect, library, node

_MAGIC = b"\x93NUMPY\x02\x00"
_MOST_HEADER_BYTES = 1 << 16


def as_python(scalar: Any) -> Any:
    """A numpy scalar as Python's, or itself where Python has none that equals it."""
    if scalar.dtype.char in "gGV":
        return scalar
    item = scalar.item()
    return scalar if scalar.dtype.kind in "mM" and not isinstance(item, dt.date | dt.timedelta) else item


def encode(value: Any, writer: Nested) -> Any:
    numpy = library("numpy")
    if isinstance(value, numpy.generic):
        return node("numpy scalar", encode(numpy.asarray(value), writer))
    if type(value) not in (numpy.ndarray, numpy.memmap):
        hint = "use .filled()" if hasattr(value, "filled") else "use numpy.asarray() of it"
        raise UnfitError(f"of type {type(value).__name__}", hint)
    if value.dtype.kind == "O":
        return node("objects", list(value.shape), writer.cells(value.ravel().tolist()))
    if value.dtype.kind == "T":
        options = {name: getattr(value.dtype, name) for name in ("na_object", "coerce") if hasattr(value.dtype, name)}
        return node("numpy strings", encode(value.astype(object), writer), writer.exact(options))
    fortran = value.flags.f_contiguous and not value.flags.c_contiguous
    return npy(value.dtype, value.shape, [value.T if fortran else value], fortran)


def npy(dtype: Any, shape: tuple[int, ...], runs: Sequence[Any], fortran: bool = False) -> Any:
    """`runs` are arrays that hold its items, one after the other."""
    numpy, formats = library("numpy"), library("numpy.lib.format")
    try:
        with warnings.catch_warnings(action="ignore"):
            described = formats.dtype_to_descr(dtype)
        fits = dtype.itemsize and not (dtype.hasobject or dtype.metadata) and formats.descr_to_dtype(described) == dtype
    except (TypeError, ValueError):
        fits = False
    if not fits or len(text := ascii({"descr": described, "fortran_order": fortran, "shape": shape})) > 65_000:
        raise UnfitError(f"an array of dtype {str(dtype)[:60]}", "use .tolist(), or .astype() with a plain dtype")
    text += " " * (-(len(_MAGIC) + 5 + len(text)) % 64) + "\n"
    data = [memoryview(numpy.ascontiguousarray(run).reshape(-1).view("u1")) for run in runs if run.size]
    return node("npy", Part([_MAGIC + struct.pack("<I", len(text)) + text.encode(), *data]))


def _from_npy(part: memoryview) -> Any:
    expect(part[: len(_MAGIC)] == _MAGIC, "an array is not npy")
    start = len(_MAGIC) + 4 + struct.unpack_from("<I", part, len(_MAGIC))[0]
    expect(start <= _MOST_HEADER_BYTES, "an array's header is too long")
    header = io.BytesIO(part[len(_MAGIC) : start])
    shape, fortran, dtype = library("numpy.lib.format").read_array_header_2_0(header, _MOST_HEADER_BYTES)
    expect(dtype.itemsize and not dtype.hasobject, "an array holds pickles, or items of no size")
    expect(min(shape, default=0) >= 0, "an array's shape is negative")
    expect(math.prod(shape) * dtype.itemsize == len(part) - start, "an array's shape does not match its bytes")
    array = library("numpy").frombuffer(part[start:], dtype).reshape(shape, order="F" if fortran else "C")
    if dtype.kind == "U" and array.size:
        codes = array.ravel("K").view(f"{dtype.byteorder}u4")
        expect(codes.max() <= 0x10FFFF, "an array's text is not Unicode")
    return array


def _objects(shape: list[int], items: list[Any]) -> Any:
    expect(type(items) is list, "an array has no items")
    return library("numpy").fromiter(items, object, len(items)).reshape(shape)


def _strings(objects: Any, options: dict[str, Any]) -> Any:
    return checked(objects, "O").astype(library("numpy.dtypes").StringDType(**options))


def checked(array: Any, kinds: str = "biufcmMOSUVT") -> Any:
    expect(type(array) is library("numpy").ndarray and array.dtype.kind in kinds, "an array is of the wrong kind")
    return array


DECODERS: dict[str, Callable[..., Any]] = {
    "npy": _from_npy,
    "objects": _objects,
    "numpy strings": _strings,
    "numpy scalar": lambda array: checked(array)[()],
}
