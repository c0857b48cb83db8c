"""Background tasks with an owner. Unlike a TaskGroup, it outlives a block, and one task's failure ends no other."""

import asyncio
import contextlib
from collections.abc import Coroutine
from typing import Any, TypeVar

T = TypeVar("T")


class Tasks:
    def __init__(self) -> None:
        self._running: set[asyncio.Task[Any]] = set()

    def __len__(self) -> int:
        return len(self._running)

    def spawn(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """Its failure is for whoever awaits it, and is not logged if nobody does."""
        self._running.add(task := asyncio.create_task(work))
        task.add_done_callback(self._forget)
        return task

    async def wait(self) -> None:
        """Until all have ended, those that they start included."""
        while self._running:
            await asyncio.wait(self._running)

    def cancel(self) -> None:
        for task in self._running:
            task.cancel()

    async def close(self) -> None:
        self.cancel()
        await self.wait()

    def _forget(self, task: asyncio.Task[Any]) -> None:
        self._running.discard(task)
        if not task.cancelled():
            task.exception()


async def despite_cancellation(work: Coroutine[Any, Any, T]) -> T:
    """For a clean-up, which a cancellation that was already on its way must not cut short. That one is used up."""
    task = asyncio.create_task(work)
    while not task.done():
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.wait([task])
    return task.result()


async def close_all(*parts: Any) -> None:
    """In reverse, and each one even if another fails."""
    async with contextlib.AsyncExitStack() as exits:
        for part in parts:
            exits.push_async_callback(part.close)
