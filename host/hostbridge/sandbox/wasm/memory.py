"""A guest's linear memory, which the component API does not expose. Linux shows where it is."""

import ctypes
import mmap
import os
from pathlib import Path

from ...processes.system import libc
from .artifact import COMPILED, IMAGES

_MAP_FIXED = 0x10
_FILES = (COMPILED, *IMAGES.values())


def locate() -> tuple[int, int]:
    """The address and size of this process's one guest memory.

    wasmtime maps the artifact's memory image privately, and puts guard pages on both sides of the memory.
    """
    start = end = 0
    found = False
    for line in Path("/proc/self/maps").read_text().splitlines():
        span, mode, _ = line.split(" ", 2)
        low, high = (int(address, 16) for address in span.split("-"))
        if mode != "rw-p" or low != end:
            if found:
                return start, end - start
            start = low if mode == "rw-p" else high
        end = high
        found = found or (mode == "rw-p" and any(f"/{name}" in line for name in _FILES))
    raise OSError("cannot find the guest's memory")


def contents() -> memoryview:
    start, size = locate()
    return memoryview((ctypes.c_char * size).from_address(start)).cast("B")


def overlay(path: str) -> None:
    """Make the memory a private copy-on-write view of a saved one. It must be at least as large."""
    start, size = locate()
    with open(path, "rb") as file:
        length = os.fstat(file.fileno()).st_size
        assert length <= size
        libc.mmap.restype = ctypes.c_void_p
        access, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | _MAP_FIXED
        if (
            libc.mmap(ctypes.c_void_p(start), ctypes.c_size_t(length), access, flags, file.fileno(), ctypes.c_long(0))
            != start
        ):
            raise OSError(ctypes.get_errno(), "cannot map the prepared image")
