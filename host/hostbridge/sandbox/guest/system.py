"""Mends the places where CPython on WASI differs from the CPython that people write for."""

import asyncio
import os
import random
import sys
import tempfile
import zoneinfo
from collections.abc import Callable
from pathlib import Path

from . import clocks, hashing
from .loop import GuestLoop
from .transport import GuestTransport

_NEEDS = {
    "a C library that the sandbox's CPython was built without": "_bz2 _lzma _zstd _ssl _hashlib _dbm _gdbm _uuid",
    "native code, which the sandbox cannot load": "_ctypes",
    "processes or threads, which the sandbox does not have": (
        "_multiprocessing _posixshmem _posixsubprocess _interpreters _interpqueues _interpchannels"
    ),
    "a terminal or a screen, which the sandbox does not have": "_curses _curses_panel _tkinter readline termios",
    "an operating system, which the sandbox does not have": "fcntl grp mmap pwd resource syslog",
}
_REASONS = {name: reason for reason, names in _NEEDS.items() for name in names.split()}
_chdir = os.chdir
RENEWALS: list[Callable[[], None]] = []  # of what the packages in an image have seeded


class _Unavailable:
    """The last finder of all: it turns a bare "No module named" into the reason."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        # `importlib.util.find_spec` asks whether a module exists, and must be told no, not raised at.
        if sys._getframe(2).f_code.co_name == "find_spec":
            return
        if name in _REASONS:
            why = f"it needs {_REASONS[name]}"
        elif name in sys.stdlib_module_names:
            why = "this part of the standard library does not exist on WebAssembly"
        elif name in _extensions():
            why = "it is a native extension, which the sandbox cannot load; a kernel agent or a native Run can"
        elif path is None:
            why = "the sandbox has the standard library, and the pure-Python packages in sandbox.packages"
        else:
            return
        raise ModuleNotFoundError(f"No module named {name!r}: {why}", name=name)


def _extensions() -> list[str]:
    """Those that the build left out of `sandbox.packages`."""
    listing = Path("/packages/.extensions")
    return listing.read_text().split() if listing.exists() else []


def chdir(path: str | os.PathLike[str]) -> None:
    """The C library would keep the path as it is spelled, with its links and each `..`."""
    _chdir(os.path.realpath(path, strict=True))


def adapt(transport: GuestTransport) -> None:
    def new_event_loop() -> GuestLoop:
        return GuestLoop(transport)

    sys.meta_path.append(_Unavailable())
    tempfile.tempdir = "/tmp"
    zoneinfo.reset_tzpath([])
    # Packages ask for the user as they are imported. Every file has the owner 0.
    vars(os).update(dict.fromkeys(("getuid", "geteuid", "getgid", "getegid"), lambda: 0), chdir=chdir)
    vars(os).update(dict.fromkeys(("chown", "lchown"), lambda *arguments, **options: None))  # it has one user
    clocks.install(transport)
    hashing.install()
    for module in (asyncio, asyncio.events):
        vars(module)["new_event_loop"] = new_event_loop


def renew(folder: str) -> None:
    """Replace what the snapshot, or a prepared image, would otherwise share between guests."""
    clocks.renew()
    random.seed(int.from_bytes(os.urandom(32)))
    for renewal in RENEWALS:
        renewal()
    if os.getcwd() != folder:  # wasmtime looks at a folder on another thread, and waking that is slow
        _chdir(folder)
