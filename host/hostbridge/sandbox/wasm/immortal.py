"""Marks the objects in the guest's snapshot as immortal, as CPython marks its own constants.

Using an object writes its reference count, and each page that a fresh guest writes costs a fault and a copy.
An immortal object's count is never written. Python cannot set one, so the image is patched.
"""

import array
import struct

_IMMORTAL = 5 << 28  # _Py_IMMORTAL_INITIAL_REFCNT where pointers have 32 bits
_LEAST_IMMORTAL = 1 << 30
_HEAD = struct.Struct("<II")  # a PyObject: its reference count and its type


def make_immortal(image: bytearray, census: bytes) -> None:
    """`census` is each object's address, and that of its type."""
    numbers = array.array("I", census)
    for address, kind in zip(numbers[::2], numbers[1::2], strict=True):
        count, found = _HEAD.unpack_from(image, address)
        if found != kind or not count:
            raise RuntimeError(f"the guest's memory image has no object at {address:#x}")
        if count < _LEAST_IMMORTAL:
            _HEAD.pack_into(image, address, _IMMORTAL, kind)
