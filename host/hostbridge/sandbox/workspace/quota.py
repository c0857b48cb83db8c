"""Bounds on what a guest writes and computes, kept from outside it by the worker that it runs in.

A preopened folder has no quota. So each file is capped by the kernel, the sum is checked after every
20 ms of CPU time (writing costs CPU, and an idle guest costs nothing), and exactly when the guest returns.
"""

import contextlib
import errno
import os
import resource
import signal
import stat
import time
from collections.abc import Sequence
from typing import NoReturn

from ...processes import system
from ...util.files import StrPath, walk

EXIT_DISK = 71
EXIT_CPU = 72
_TICK_S = 0.02
_MAX_OPEN_FILES = 256


class Quota:
    def __init__(self, folders: Sequence[str], max_bytes: int, max_files: int) -> None:
        self._folders = folders
        self._max_bytes = max_bytes
        self._max_files = max_files
        self.cpu_deadline = float("inf")
        system.lower_limit(resource.RLIMIT_FSIZE, max_bytes)
        system.lower_limit(resource.RLIMIT_NOFILE, _MAX_OPEN_FILES)
        system.lower_limit(resource.RLIMIT_CORE, 0)
        # Threads inherit the mask, so this comes before any is started.
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGPROF])

    def allow_cpu(self, seconds: float) -> None:
        """The host's clock stands still while a person is asked; this one keeps a guest from spinning then."""
        self.cpu_deadline = time.process_time() + seconds

    def watch(self) -> NoReturn:
        while True:
            signal.setitimer(signal.ITIMER_PROF, _TICK_S)
            signal.sigwait([signal.SIGPROF])
            if time.process_time() > self.cpu_deadline:
                os._exit(EXIT_CPU)
            self.enforce(_unlinked_sizes())

    def enforce(self, sizes: Sequence[int] = ()) -> None:
        if exceeds(self._folders, self._max_bytes - sum(sizes), self._max_files - len(sizes)):
            os._exit(EXIT_DISK)


def exceeds(folders: Sequence[StrPath], max_bytes: int, max_files: int) -> bool:
    """Sparse files count in full: they would take that much once exported."""
    total = count = 0
    try:
        for folder in folders:
            with contextlib.suppress(FileNotFoundError):
                for _, status, _ in walk(folder, live=True):
                    count += 1
                    total += status.st_size * stat.S_ISREG(status.st_mode)
                    if count > max_files or total > max_bytes:
                        return True
    except OSError as error:
        # Code that holds every descriptor, or hides a folder, could otherwise write unseen.
        return error.errno != errno.ELOOP
    return total > max_bytes


def _unlinked_sizes() -> list[int]:
    """Files that are deleted but still open take space, and no walk finds them."""
    sizes = []
    with contextlib.suppress(OSError):
        for fd in os.listdir("/dev/fd"):
            with contextlib.suppress(OSError):
                status = os.fstat(int(fd))
                if stat.S_ISREG(status.st_mode) and status.st_nlink == 0:
                    sizes.append(status.st_size)
    return sizes
