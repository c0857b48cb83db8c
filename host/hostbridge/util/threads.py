"""Runs blocking functions beside the loop, in threads that a hung one cannot keep the process alive with."""

import asyncio
import contextlib
import os
import queue
import threading
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from .door import Door

T = TypeVar("T")
_IDLE_S = 30
Outcome = tuple[T, BaseException | None]
_Job = tuple[Callable[[], Any], asyncio.Future[Any], Door]

_idle: list[queue.SimpleQueue[_Job]] = []
os.register_at_fork(after_in_child=_idle.clear)


async def in_thread(function: Callable[[], T]) -> T:
    """Cancelling this abandons the function: it runs on, and its outcome is dropped."""
    return await _outcome(start(function))


class ThreadLimit:
    """Bounds the threads of some functions. An abandoned one keeps its place until it has really returned."""

    def __init__(self, count: int, within: "ThreadLimit | None" = None) -> None:
        self._places: list[asyncio.Semaphore] = [asyncio.Semaphore(count), *(within._places if within else ())]

    async def run(self, function: Callable[[], T], before: Callable[[], Awaitable[None]]) -> T:
        """`before` is awaited once there is a place, and the function starts in the turn in which it returns."""
        with contextlib.ExitStack() as taken:
            for place in self._places:
                await place.acquire()
                taken.callback(place.release)
            await before()
            running = start(function)
            held = taken.pop_all()
        running.add_done_callback(lambda _: held.close())
        return await _outcome(asyncio.shield(running))


def attempt(function: Callable[[], T]) -> Outcome[Any]:
    try:
        return function(), None
    except BaseException as error:
        return None, error


def start(function: Callable[[], T]) -> asyncio.Future[Outcome[T]]:
    future = asyncio.get_running_loop().create_future()
    try:
        inbox = _idle.pop()
    except IndexError:
        inbox = queue.SimpleQueue()
        threading.Thread(target=_work, args=(inbox,), name="hostbridge-worker", daemon=True).start()
    inbox.put((function, future, Door()))
    return future


async def _outcome(future: asyncio.Future[Outcome[T]]) -> T:
    result, error = await future
    if error:
        raise error
    return result


async def to_the_end(function: Callable[[], T]) -> T:
    """For work that must not be left half done: a cancellation takes effect once it has finished."""
    work = asyncio.ensure_future(in_thread(function))
    try:
        return await asyncio.shield(work)
    except asyncio.CancelledError:
        await asyncio.gather(work, return_exceptions=True)
        raise


def _work(inbox: queue.SimpleQueue[_Job]) -> None:
    while True:
        try:
            _run(*inbox.get(timeout=_IDLE_S), inbox)
        except queue.Empty:
            with contextlib.suppress(ValueError):  # else a job is just being handed over
                _idle.remove(inbox)
                return


def _run(function: Callable[[], Any], future: asyncio.Future[Any], door: Door, inbox: queue.SimpleQueue[_Job]) -> None:
    outcome = attempt(function)
    _idle.append(inbox)
    door.post(lambda: None if future.done() else future.set_result(outcome))
