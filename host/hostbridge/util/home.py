"""One event loop in a thread of its own, for callers that have none or cannot give theirs a turn."""

import asyncio
import concurrent.futures
import os
import queue
import threading
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from .door import Door

T = TypeVar("T")
# What the loop wants done in the thread that waits for it. None ends the wait.
Errands = queue.SimpleQueue[Callable[[], object] | None]

_doors: list[Door] = []
_lock = threading.Lock()
os.register_at_fork(after_in_child=_doors.clear)


def door() -> Door:
    with _lock:
        if not _doors:
            made: concurrent.futures.Future[Door] = concurrent.futures.Future()
            loop = asyncio.new_event_loop()
            loop.call_soon(lambda: made.set_result(Door()))
            threading.Thread(target=loop.run_forever, name="hostbridge", daemon=True).start()
            _doors.append(made.result())
        return _doors[0]


def block(work: Coroutine[Any, Any, T], through: Door | None = None, errands: Errands | None = None) -> T:
    """Run it on that door's loop, by default this one, and wait. Ctrl-C cancels it."""
    future, inbox = (through or door()).submit(work), errands or Errands()
    future.add_done_callback(lambda _: inbox.put(None))
    try:
        while errand := inbox.get():
            errand()
    finally:
        future.cancel()
    return future.result()


async def errand(errands: Errands, function: Callable[[], T]) -> T:
    """On the loop: call it in the thread that is blocked on these errands. Ctrl-C there goes to that thread."""
    outcome: concurrent.futures.Future[T] = concurrent.futures.Future()

    def run() -> None:
        if outcome.set_running_or_notify_cancel():
            try:
                outcome.set_result(function())
            except (Exception, SystemExit) as error:
                outcome.set_exception(error if isinstance(error, Exception) else RuntimeError(repr(error)))

    errands.put(run)
    return await asyncio.wrap_future(outcome)
