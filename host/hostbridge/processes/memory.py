"""Bounds the memory of a confined process together with all that it starts.

A resource limit covers one process's private memory only. This adds the rest, twice a second.
"""

import asyncio
import collections
import contextlib
import os
from collections.abc import Iterator

import psutil

from .template import Child

_TICK_S = 0.5
_MOST_PROCESSES = 128


class MemoryWatch:
    def __init__(self, memory_mb: int) -> None:
        self._memory_mb = memory_mb
        self._children: dict[int, Child] = {}
        self._timer: asyncio.TimerHandle | None = None

    @contextlib.contextmanager
    def over(self, child: Child) -> Iterator[None]:
        self._children[child.pid] = child
        self._schedule()
        try:
            yield
        finally:
            del self._children[child.pid]

    def _schedule(self) -> None:
        if self._timer is None and self._children:
            self._timer = asyncio.get_running_loop().call_later(_TICK_S, self._check)

    def _check(self) -> None:
        self._timer = None
        self._schedule()
        groups = collections.defaultdict(list)  # confinement lets no process leave its group
        for pid in psutil.pids():
            with contextlib.suppress(OSError):
                groups[os.getpgid(pid)].append(pid)
        limit = self._memory_mb << 20
        for group, child in self._children.items():
            if len(groups[group]) > _MOST_PROCESSES:
                child.kill_for(f"it started more than {_MOST_PROCESSES} processes")
            elif _total(groups[group], exact=False) > limit and _total(groups[group], exact=True) > limit:
                child.kill_for(f"it used more than {self._memory_mb:,} MB of memory")


def _total(pids: list[int], exact: bool) -> int:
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
