"""A guest's linear memory. It is ours and not wasmtime's, so that it can be put back and given to the next guest.

    | guard | the image, mapped privately | what the guest has grown | no access, up to 4 GiB | guard |

Compiled code does not check an address. It relies on a fault anywhere outside the two parts in the middle.
"""

import ctypes
import functools
import mmap
import os
import re
from collections.abc import Callable
from typing import Any

import wasmtime
from wasmtime import _ffi as ffi

RESERVED_BYTES = 1 << 32
GUARD_BYTES = 32 << 20

_PAGEMAP = "/proc/self/pagemap"
_ENTRY_BYTES = 8
_PRESENT, _SWAPPED, _OF_FILE = 0x80, 0x40, 0x20  # in the last byte of an entry there
_IS_COPY = bytes(bool(flags & (_PRESENT | _SWAPPED)) and not flags & _OF_FILE for flags in range(256))
_COPIES = re.compile(b"\x01\x01*")  # which is searched for faster than with a plus
# A page that has been copied stays ours, and has to be restored after every later guest. Past this, all are let go.
_MOST_KEPT_BYTES = 4 << 20

_NO_ACCESS, _WRITABLE = 0, mmap.PROT_READ | mmap.PROT_WRITE
_MAP_FIXED = 0x10
_ADDRESS, _SIZE, _INT = ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.argtypes, _libc.mmap.restype = (_ADDRESS, _SIZE, _INT, _INT, _INT, ctypes.c_long), ctypes.c_ssize_t
_libc.mprotect.argtypes = _ADDRESS, _SIZE, _INT


class Memory:
    """It is lent to one guest at a time, and only straight after `renew`."""

    def __init__(self) -> None:
        self.start = _map(0, GUARD_BYTES + RESERVED_BYTES + GUARD_BYTES, _NO_ACCESS) + GUARD_BYTES
        self.size = 0
        self._original = _map(0, RESERVED_BYTES, _NO_ACCESS)  # where the image can be read as it is on disk
        self._image = ""
        self._image_bytes = 0
        self._renewed = self._lent = False
        self._creator = ffi.wasmtime_memory_creator_t(
            new_memory=ffi.wasmtime_new_memory_callback_t(_reporting(self._lend))
        )
        self._callbacks = ffi.wasmtime_linear_memory_t(
            get_memory=ffi.wasmtime_memory_get_callback_t(self._describe),
            grow_memory=ffi.wasmtime_memory_grow_callback_t(_reporting(self._grow)),
            finalizer=ctypes.CFUNCTYPE(None, ctypes.c_void_p)(self._take_back),
        )

    def install(self, config: wasmtime.Config) -> None:
        ffi.wasmtime_config_host_memory_creator_set(config.ptr(), ctypes.byref(self._creator))

    def contents(self) -> memoryview:
        return _view(self.start, self.size)

    def renew(self, image: str) -> bool:
        """Make it equal to that file. True if the pages that the last guest wrote are ready to be written again."""
        if self._lent:
            raise RuntimeError("the last guest still has the memory")
        self._renewed = False
        if self.size > self._image_bytes:
            _map(self.start + self._image_bytes, self.size - self._image_bytes, _NO_ACCESS)
            self.size = self._image_bytes
        restored = image == self._image and self._restore()
        if not restored:
            self._map_afresh(image)
        self._renewed = True
        return restored

    def _map_afresh(self, image: str) -> None:
        self._image = ""
        _map(self.start, RESERVED_BYTES, _NO_ACCESS)
        self.size = self._image_bytes = 0
        with open(image, "rb", buffering=0) as file:
            size = os.fstat(file.fileno()).st_size
            if not 0 < size <= RESERVED_BYTES or size % mmap.PAGESIZE:
                raise OSError(f"{image} is not the image of a memory")
            _map(self.start, size, _WRITABLE, file.fileno())
            _map(self._original, size, mmap.PROT_READ, file.fileno())
        self._image, self.size, self._image_bytes = image, size, size

    def _restore(self) -> bool:
        """Overwrite each page that is no longer the file's own. A copy costs a tenth of the fault that it saves."""
        own, original = self.contents(), _view(self._original, self.size)
        own[0] = own[-1] = 0  # whatever tells us of the copies must know of these two
        pages = self._copied_pages()
        if len(pages) * mmap.PAGESIZE != self.size or not (pages[0] and pages[-1]):
            return False
        if pages.count(1) * mmap.PAGESIZE > _MOST_KEPT_BYTES:
            return False
        for span in _spans(pages):
            own[span] = original[span]
        return True

    def _copied_pages(self) -> bytes:
        """A byte for each page, which is 1 for a copy, in memory or in swap. Nothing where the system does not say."""
        first, count = self.start // mmap.PAGESIZE, self.size // mmap.PAGESIZE
        try:
            with open(_PAGEMAP, "rb", buffering=0) as pagemap:
                entries = os.pread(pagemap.fileno(), count * _ENTRY_BYTES, first * _ENTRY_BYTES)
        except OSError:
            return b""
        return entries[_ENTRY_BYTES - 1 :: _ENTRY_BYTES].translate(_IS_COPY)

    def _lend(self, _: int, requests: Any, answers: Any) -> None:
        request = requests[0]
        if not self._renewed:
            raise RuntimeError("the memory has been used")
        fits = request.reserved_size_in_bytes <= RESERVED_BYTES and request.guard_size_in_bytes <= GUARD_BYTES
        if not fits or request.minimum > self.size:
            raise RuntimeError("the guest asks for another memory than there is")
        answers[0] = self._callbacks
        self._renewed, self._lent = False, True

    def _describe(self, _: int, size: Any, capacity: Any) -> int:
        size[0], capacity[0] = self.size, RESERVED_BYTES
        return self.start

    def _grow(self, _: int, size: int) -> None:
        if not self.size <= size <= RESERVED_BYTES:
            raise RuntimeError(f"the memory cannot have {size} bytes")
        added = self.start + self.size, size - self.size
        if _libc.mprotect(*added, _WRITABLE):
            _libc.mprotect(*added, _NO_ACCESS)  # it may have got part of the way
            raise MemoryError("the system has no more memory for the guest")
        self.size = size

    def _take_back(self, _: int) -> None:
        self._lent = False


@functools.lru_cache(maxsize=1)  # copies stay, so one guest after another has the same
def _spans(pages: bytes) -> list[slice]:
    return [slice(copies.start() * mmap.PAGESIZE, copies.end() * mmap.PAGESIZE) for copies in _COPIES.finditer(pages)]


def _reporting(callback: Callable[..., None]) -> Callable[..., int]:
    """ctypes would swallow an exception, and leave wasmtime to read an unset result."""

    def call(*arguments: Any) -> int:
        try:
            callback(*arguments)
        except BaseException as error:
            return ctypes.addressof(ffi.wasmtime_error_new(str(error).encode()).contents)
        return 0

    return call


def _map(address: int, size: int, access: int, file: int = -1) -> int:
    """In place of whatever was at that address, in one step; or anywhere, for 0."""
    flags = mmap.MAP_PRIVATE | (mmap.MAP_ANONYMOUS if file < 0 else 0) | (_MAP_FIXED if address else 0)
    if (mapped := _libc.mmap(address, size, access, flags, file, 0)) == -1:
        raise OSError(ctypes.get_errno(), "cannot map the guest's memory")
    return int(mapped)


def _view(address: int, size: int) -> memoryview:
    return memoryview(_WHOLE.from_address(address)).cast("B")[:size]


_WHOLE = ctypes.c_char * RESERVED_BYTES
