"""A time limit that stands still while its owner waits for a person or a child."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Iterator

_ARMED_WITHIN_S = 0.05


class Winder:
    """Gives long limits their timers a moment later, all at once. Most calls have ended by then, and need none."""

    def __init__(self) -> None:
        self.clocks: set[Clock] = set()
        self._due = False

    def add(self, clock: "Clock") -> None:
        self.clocks.add(clock)
        if not self._due:
            self._due = True
            asyncio.get_running_loop().call_later(_ARMED_WITHIN_S, self._arm)

    def _arm(self) -> None:
        self._due = False
        while self.clocks:
            self.clocks.pop().arm()


class Clock:
    """Pausing a clock pauses its parent too: a cell waits while a call that it made waits."""

    __slots__ = ("_deadline", "_left", "_on_expiry", "_parent", "_pauses", "_timer", "_winder")

    def __init__(self, parent: "Clock | None" = None, winder: Winder | None = None) -> None:
        self._parent = parent
        self._winder = winder
        self._pauses = 0
        self._left = 0.0
        self._deadline: float | None = None  # while it runs
        self._timer: asyncio.TimerHandle | None = None
        self._on_expiry: Callable[[], object] | None = None

    def start(self, seconds: float, on_expiry: Callable[[], object]) -> None:
        if self._deadline is not None:
            self._halt()
        self._left, self._on_expiry = seconds, on_expiry
        self._tick()

    def stop(self) -> None:
        self._halt()
        self._on_expiry = None

    def arm(self) -> None:
        assert self._deadline is not None
        self._timer = asyncio.get_running_loop().call_later(self._deadline - time.monotonic(), self._expire)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        self._pauses += 1
        if self._deadline is not None:
            self._left = self._deadline - time.monotonic()
            self._halt()
        try:
            with self._parent.paused() if self._parent else contextlib.nullcontext():
                yield
        finally:
            self._pauses -= 1
            self._tick()

    def _tick(self) -> None:
        if self._on_expiry and not self._pauses:
            self._deadline = time.monotonic() + self._left
            if self._winder and self._left > _ARMED_WITHIN_S:
                self._winder.add(self)
            else:
                self.arm()

    def _halt(self) -> None:
        if self._timer:
            self._timer.cancel()
        elif self._winder:
            self._winder.clocks.discard(self)
        self._deadline = self._timer = None

    def _expire(self) -> None:
        on_expiry = self._on_expiry
        self.stop()
        if on_expiry:
            on_expiry()
