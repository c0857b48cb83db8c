"""Processes that are kept ready, and given back when nobody has wanted them for a while."""

import asyncio
import collections
import time
from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")

KEPT_S = 30.0


class Spares(Generic[T]):
    def __init__(self, give_back: Callable[[T], object]) -> None:
        self._give_back = give_back
        self._kept: collections.deque[tuple[float, T]] = collections.deque()  # oldest first
        self._timer: asyncio.TimerHandle | None = None

    def __len__(self) -> int:
        return len(self._kept)

    def add(self, spare: T) -> None:
        self._kept.append((time.monotonic(), spare))
        self._timer = self._timer or asyncio.get_running_loop().call_later(KEPT_S, self._expire)

    def take(self, newest: bool = True) -> T:
        return (self._kept.pop() if newest else self._kept.popleft())[1]

    def clear(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = None
        while self._kept:
            self._give_back(self.take())

    def _expire(self) -> None:
        self._timer = None
        while self._kept:
            if (left_s := self._kept[0][0] + KEPT_S - time.monotonic()) > 0:
                self._timer = asyncio.get_running_loop().call_later(left_s, self._expire)
                return
            self._give_back(self.take(newest=False))
