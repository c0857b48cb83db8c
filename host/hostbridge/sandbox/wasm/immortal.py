"""Marks the objects in the guest's snapshot as immortal, as CPython marks its own constants.

Using an object writes its reference count, and each page that a fresh guest writes costs a fault and a copy.
An immortal object's count is never written. Python cannot set one, so the compiled image is patched.
"""

import array
import struct

_IMMORTAL = 5 << 28  # _Py_IMMORTAL_INITIAL_REFCNT where pointers have 32 bits
_LEAST_IMMORTAL = 1 << 30
_HEAD = struct.Struct("<II")  # a PyObject: its reference count and its type


def make_immortal(compiled: bytearray, census: bytes) -> None:
    """`census` is half a marker, the marker's address, and then each object's address and that of its type."""
    marker, numbers = census[:16] * 2, array.array("I", census[16:])
    if compiled.count(marker) != 1:
        raise RuntimeError("the guest's memory image is not in the compiled artifact exactly once")
    origin = compiled.index(marker) - numbers[0]
    for address, kind in zip(numbers[1::2], numbers[2::2], strict=True):
        count, found = _HEAD.unpack_from(compiled, origin + address)
        if found != kind or not count:
            raise RuntimeError(f"the guest's memory image has no object at {address:#x}")
        if count < _LEAST_IMMORTAL:
            _HEAD.pack_into(compiled, origin + address, _IMMORTAL, kind)
