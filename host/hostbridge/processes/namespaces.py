"""A private view of the file system, in which all but a few folders are read-only.

Landlock does not guard a file's mode or times; a read-only mount does. Not every system allows one.
This file also runs as a script, which tries it, and so imports nothing of ours.
"""

import ctypes
import os
import struct
import sys

_MOUNT_SETATTR = 442  # the same on every architecture
_NEW_USER_AND_MOUNTS = 0x10000000 | 0x00020000
_BIND_RECURSIVELY = 0x1000 | 0x4000
_AT_FDCWD, _AT_RECURSIVE = -100, 0x8000

_libc = ctypes.CDLL(None, use_errno=True)


def check(result: int) -> int:
    """The result of a C call, or its errno as an exception."""
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def enter(writable: list[str]) -> None:
    uid, gid = os.geteuid(), os.getegid()
    check(_libc.unshare(_NEW_USER_AND_MOUNTS))
    for name, text in (("setgroups", "deny"), ("uid_map", f"{uid} {uid} 1"), ("gid_map", f"{gid} {gid} 1")):
        with open(f"/proc/self/{name}", "wb", buffering=0) as file:
            file.write(text.encode())
    for path in map(os.fsencode, writable):
        check(_libc.mount(path, path, None, ctypes.c_ulong(_BIND_RECURSIVELY), None))
    _set_read_only("/", True)
    for folder in writable:
        _set_read_only(folder, False)
    # multiprocessing keeps its semaphores here, so the process gets one of its own.
    check(_libc.mount(b"tmpfs", b"/dev/shm", b"tmpfs", ctypes.c_ulong(0), b"size=256m,nr_inodes=16k"))


def _set_read_only(path: str, on: bool) -> None:
    attributes = struct.pack("4Q", on, not on, 0, 0)
    size = ctypes.c_size_t(len(attributes))
    check(_libc.syscall(_MOUNT_SETATTR, _AT_FDCWD, os.fsencode(path), _AT_RECURSIVE * on, attributes, size))


if __name__ == "__main__":
    enter(sys.argv[1:])
