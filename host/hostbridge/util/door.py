"""The one way into an event loop from another thread."""

import asyncio
import concurrent.futures
import contextlib
import threading
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, TypeVar, TypeVarTuple

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")


class Door:
    """Made on the loop, and usable from anywhere."""

    __slots__ = ("_thread", "loop")

    def __init__(self) -> None:
        self.loop = asyncio.get_running_loop()
        self._thread = threading.get_ident()

    def post(self, function: Callable[[*Arguments], object], *arguments: *Arguments) -> None:
        """Call it in a later turn of the loop. Once the loop has closed, nobody is left to hear, and it is dropped."""
        with contextlib.suppress(RuntimeError):
            self.loop.call_soon_threadsafe(function, *arguments)

    def call(self, function: Callable[[*Arguments], object], *arguments: *Arguments) -> None:
        """As `post`, but at once for a caller that is on the loop."""
        if threading.get_ident() == self._thread:
            function(*arguments)
        else:
            self.post(function, *arguments)

    def run(self, work: Coroutine[Any, Any, T]) -> Awaitable[T]:
        """Run it on the loop, for a caller on any loop. Cancelling the wait cancels it."""
        if asyncio.get_running_loop() is self.loop:
            return work
        return asyncio.wrap_future(self.submit(work))

    def submit(self, work: Coroutine[Any, Any, T]) -> concurrent.futures.Future[T]:
        """Run it on the loop, for a caller in another thread."""
        if threading.get_ident() == self._thread:
            work.close()
            raise RuntimeError("a blocking call would stop the loop that has to serve it; await the async form")
        return asyncio.run_coroutine_threadsafe(work, self.loop)
