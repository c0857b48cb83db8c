"""A time limit that stands still while its owner waits for a person or a child."""

import asyncio
import contextlib
from collections.abc import Callable, Iterator


class Clock:
    """Pausing a clock pauses its parent too: a cell waits while a call that it made waits."""

    __slots__ = ("_left", "_on_expiry", "_parent", "_pauses", "_timer")

    def __init__(self, parent: "Clock | None" = None) -> None:
        self._parent = parent
        self._pauses = 0
        self._left: float | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._on_expiry: Callable[[], object] | None = None

    def start(self, seconds: float, on_expiry: Callable[[], object]) -> None:
        self.stop()
        self._left, self._on_expiry = seconds, on_expiry
        self._tick()

    def stop(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._left = self._timer = self._on_expiry = None

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        self._pauses += 1
        if self._timer:
            self._left = self._timer.when() - asyncio.get_running_loop().time()
            self._timer.cancel()
            self._timer = None
        try:
            with self._parent.paused() if self._parent else contextlib.nullcontext():
                yield
        finally:
            self._pauses -= 1
            self._tick()

    def _tick(self) -> None:
        if self._on_expiry and self._left is not None and not self._pauses:
            self._timer = asyncio.get_running_loop().call_later(self._left, self._expire)

    def _expire(self) -> None:
        on_expiry = self._on_expiry
        self.stop()
        if on_expiry:
            on_expiry()
