"""Bounds a confined process together with all that it starts: their number, memory and scratch folder.

A resource limit covers one process or one file, and none binds root's forks. So the sums are sampled, from threads
that a busy loop cannot hold up: twice a second, and at once when the machine's own counters show a burst.
"""

import collections
import contextlib
import os
import stat
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import psutil

from ..config import MB
from ..util.files import TooDeepError, free_bytes, walk
from .confinement import Policy
from .template import ChildProcess

_MOST_PROCESSES = 128
_MOST_THREADS = 2048
_GLANCE_S, _SURVEY_S = 0.02, 0.5
_BURST_TASKS = 32
_ENTRY_BYTES = 4096  # the least that a file counts for, which bounds their number too
_OWN_BYTES = MB  # beside a file of the largest size, there is room for what IPython and matplotlib keep


class Watch:
    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._watched: dict[ChildProcess, Path | None] = {}
        self._free_mb: dict[ChildProcess, int] = {}
        self._running: set[Callable[[], Iterator[None]]] = set()
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def over(self, child: ChildProcess, scratch: Path | None = None, free_mb: int = 0) -> Iterator[None]:
        """Past a limit, the child's group is killed for a reason that names it. `free_mb` count against none."""
        with self._lock:
            self._watched[child], self._free_mb[child] = scratch, free_mb
            # A thread for each, so that walking a large folder delays no count of processes.
            for checks in {self._check_tasks, self._check_sizes} - self._running:
                threading.Thread(target=self._repeat, args=(checks,), name="hostbridge-watch", daemon=True).start()
                self._running.add(checks)
        try:
            yield
        finally:
            del self._watched[child], self._free_mb[child]

    def _repeat(self, checks: Callable[[], Iterator[None]]) -> None:
        steps = checks()
        while True:
            time.sleep(_GLANCE_S)
            with self._lock:
                if not self._watched:
                    self._running.remove(checks)
                    return
            try:
                next(steps)
            except OSError:  # such as no descriptor to spare
                steps = checks()

    def _check_tasks(self) -> Iterator[None]:
        counted_pid, due = _newest_pid(), 0.0
        while True:
            if abs((newest := _newest_pid()) - counted_pid) >= _BURST_TASKS or time.monotonic() > due:
                counted_pid, due, groups = newest, time.monotonic() + _SURVEY_S, _groups()
                for child in list(self._watched):
                    if len(groups[child.pid]) > _MOST_PROCESSES:
                        child.kill_for(f"it started more than {_MOST_PROCESSES} processes")
                    elif _threads(groups[child.pid]) > _MOST_THREADS:
                        child.kill_for(f"it started more than {_MOST_THREADS:,} threads")
            yield

    def _check_sizes(self) -> Iterator[None]:
        due, free, room = time.monotonic() + _SURVEY_S, self._free(), 0.0
        while True:
            before, free = free, self._free()
            room -= max(0, before - free)  # as if all that is written on this disk were the fullest folder's
            if room < 0 or time.monotonic() > due:
                began, groups = time.thread_time(), _groups()
                self._limit_memory(groups)
                room = self._limit_scratch(groups, free)
                due = time.monotonic() + max(_SURVEY_S, 4 * (time.thread_time() - began))
            yield

    def _free(self) -> int:
        """The children of one template share a disk."""
        scratch = next(filter(None, list(self._watched.values())), None)
        return free_bytes(scratch.parents[1]) if scratch else 0

    def _limit_memory(self, groups: dict[int, list[int]]) -> None:
        for child, free_mb in list(self._free_mb.items()):
            limit = (self._policy.memory_mb + free_mb) * MB
            if _memory(groups[child.pid], exact=False) > limit and _memory(groups[child.pid], exact=True) > limit:
                child.kill_for(f"it used more than {self._policy.memory_mb:,} MB of memory")

    def _limit_scratch(self, groups: dict[int, list[int]], free: int) -> float:
        """Returns how much more can be written before a limit might be passed."""
        limit = self._policy.scratch_mb * MB + _OWN_BYTES
        sizes = {}
        for child, scratch in list(self._watched.items()):
            try:
                sizes[child] = _size(scratch, limit) + _deleted_size(groups[child.pid]) if scratch else 0
            except TooDeepError as error:
                child.kill_for(f"in its scratch folder, {error}")
        for child, size in sorted(sizes.items(), key=lambda item: -item[1]):
            if size > limit:
                child.kill_for(f"its scratch folder held more than {self._policy.scratch_mb:,g} MB (agents.scratch_mb)")
            elif size > max(free, _OWN_BYTES):
                child.kill_for(f"its scratch folder held {size // MB:,} MB, more than was left free on the disk")
            else:
                return max(min(limit - size, (free - size) / 2), _OWN_BYTES)
            free += size
        return 0


def _newest_pid() -> int:
    with open("/proc/loadavg", "rb", buffering=0) as file:
        return int(file.read(256).split()[-1])


def _groups() -> dict[int, list[int]]:
    """Confinement lets no process leave its group."""
    groups = collections.defaultdict(list)
    for pid in psutil.pids():
        with contextlib.suppress(OSError):
            groups[os.getpgid(pid)].append(pid)
    return groups


def _threads(pids: list[int]) -> int:
    total = 0
    for pid in pids:
        with contextlib.suppress(OSError):
            total += os.stat(f"/proc/{pid}/task").st_nlink - 2
    return total


def _memory(pids: list[int], exact: bool) -> int:
    """The cheap figure counts shared pages once per process, so it can only be too high."""
    total = 0
    for pid in pids:
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(pid)
            try:
                total += process.memory_full_info().pss if exact else process.memory_info().rss
            except psutil.AccessDenied:
                total += process.memory_info().rss
    return total


def _size(folder: Path, enough: float) -> int:
    total = 0
    with contextlib.suppress(FileNotFoundError, PermissionError):
        for _, status, _ in walk(folder, live=True, ignoring=(PermissionError,)):
            total += max(status.st_blocks * 512, _ENTRY_BYTES)
            if total > enough:
                break
    return total


def _deleted_size(pids: list[int]) -> int:
    """Of the files that are open but have no name, as `tempfile.TemporaryFile` makes them."""
    sizes = {}
    for pid in pids:
        with contextlib.suppress(OSError), os.scandir(f"/proc/{pid}/fd") as entries:
            for entry in entries:
                with contextlib.suppress(OSError):
                    if stat.S_ISREG((status := entry.stat()).st_mode) and status.st_nlink == 0:
                        sizes[status.st_dev, status.st_ino] = status.st_blocks * 512
    return sum(sizes.values())
