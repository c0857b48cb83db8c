"""A live session's way to the store. Writes wait in a queue, and reach the disk together and in order.

Whatever could wait, for a lock or for the disk, is done in a thread.
"""

import asyncio
import logging
import os
import time
from collections.abc import Callable
from functools import partial
from typing import IO, Any, TypeVar

from hostbridge_protocol.errors import HostError

from ..util import threads
from . import locks
from .blobs import BlobWriter
from .database import Database, Statement
from .history import History

T = TypeVar("T")
_FLUSH_AFTER_S = 0.05
_Job = tuple[Callable[[History], Any], asyncio.Future[Any]]

_log = logging.getLogger("hostbridge")


def new_session_id() -> str:
    return f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(4).hex()}"


def _nothing(history: History) -> None:
    """The job of one who only waits for a commit."""


class Store:
    def __init__(self, session_id: str) -> None:
        self.session_id = session_id
        self.folder = locks.session_folder(session_id)
        self._queue: list[Statement] = []
        self._latest: dict[str, Statement] = {}
        self._jobs: list[_Job] = []
        self._timer: asyncio.Handle | None = None
        self._working = False
        self._failing = False
        # The rest belongs to the thread while one is at work.
        self._database = Database()
        self._blobs = BlobWriter(session_id)
        self._unwritten: list[Statement] = []  # kept for the next attempt, if one fails
        self._lock: IO[bytes] | None = None
        self.path = self._database.path

    def write(self, statement: Statement) -> None:
        """Parameters in a list may be `Json` or `Long`."""
        self._queue.append(statement)
        if self._timer is None and not self._failing:
            self._timer = asyncio.get_running_loop().call_later(_FLUSH_AFTER_S, self._start)

    def write_latest(self, statement: Statement) -> None:
        """For a running total that follows a `write`: a commit ends with only the last of those with this SQL."""
        self._latest[statement[0]] = statement

    def committed(self) -> asyncio.Future[None]:
        """Resolves once all that is queued would survive a SIGKILL. Callers of one turn share a commit."""
        return self.read(_nothing)

    def read(self, job: Callable[[History], T]) -> asyncio.Future[T]:
        """Run `job` in the store's thread, after all that is queued."""
        loop = asyncio.get_running_loop()
        self._jobs.append((job, future := loop.create_future()))
        if len(self._jobs) == 1:
            if self._timer:
                self._timer.cancel()
            self._timer = loop.call_soon(self._start)
        return future

    async def claim(self) -> None:
        """Become the one host of this session. Its first record does that too."""
        if self._lock is None:
            await self.read(lambda history: self._claim())

    async def close(self) -> None:
        try:
            await self.committed()
        except HostError as error:
            _log.warning("%s", error)
        finally:
            if not self._working:
                self._release()

    def _start(self) -> None:
        self._timer = None
        if self._working:
            return
        jobs, self._jobs = self._jobs, []
        self._unwritten += self._blobs.encode([*self._queue, *self._latest.values()])
        self._queue, self._latest = [], {}
        if not self._unwritten or (self._lock and self._database.commit_at_once(self._unwritten)):
            self._unwritten, self._failing = [], False
            for job, future in jobs:
                if job is _nothing and not future.done():
                    future.set_result(None)
            if not (jobs := [job for job in jobs if not job[1].done()]):
                return
        self._working = True
        threads.start(partial(self._work, jobs)).add_done_callback(partial(self._finish, jobs))

    def _finish(self, jobs: list[_Job], work: asyncio.Future[threads.Outcome[list[threads.Outcome[Any]]]]) -> None:
        outcomes, failure = work.result()
        if failure and not self._failing and not jobs:
            _log.warning("%s", failure)
        self._working, self._failing = False, failure is not None
        for (_, future), (result, error) in zip(jobs, outcomes or [(None, failure)] * len(jobs), strict=True):
            if not future.done():
                future.set_exception(error) if error else future.set_result(result)
        if self._timer is None and (self._jobs or (self._queue and not failure)):
            self._timer = work.get_loop().call_later(0 if self._jobs else _FLUSH_AFTER_S, self._start)

    def _work(self, jobs: list[_Job]) -> list[threads.Outcome[Any]]:
        if self._unwritten:
            self._claim()
            self._database.commit(self._unwritten)
            self._unwritten = []
        history = History(self._database)
        return [threads.attempt(partial(job, history)) for job, _ in jobs]

    def _claim(self) -> None:
        self._lock = self._lock or locks.claim(self.session_id)

    def _release(self) -> None:
        self._database.close()
        if self._lock:
            self._lock.close()
