"""The connection: writes wait in a queue and reach the disk together, in order, in one transaction."""

import asyncio
import contextlib
import itertools
import logging
import os
import sqlite3
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from hostbridge_protocol.errors import HostError

from ..util import paths

VERSION = 1
_FLUSH_AFTER_S = 0.05
_BUSY_S = 30

_log = logging.getLogger("hostbridge")


class Database:
    def __init__(self) -> None:
        self.path = paths.home() / "store.sqlite"
        self._connection: sqlite3.Connection | None = None
        self._queue: list[tuple[str, Sequence[Any]]] = []
        self._timer: asyncio.Handle | None = None
        self._waiters: list[asyncio.Future[None]] = []
        self._failing = False

    def write(self, sql: str, *parameters: Any) -> None:
        self._queue.append((sql, parameters))
        if self._timer is None and not self._failing:
            self._timer = asyncio.get_running_loop().call_later(_FLUSH_AFTER_S, self._flush_on_loop)

    def committed(self) -> asyncio.Future[None]:
        """Resolves once all that is queued would survive a SIGKILL. Callers of one turn share a commit."""
        loop = asyncio.get_running_loop()
        self._waiters.append(waiter := loop.create_future())
        if len(self._waiters) == 1:
            if self._timer:
                self._timer.cancel()
            self._timer = loop.call_soon(self._flush_on_loop)
        return waiter

    def read(self, sql: str, *parameters: Any) -> list[sqlite3.Row]:
        """Run a statement now, after all that is queued."""
        self.flush()
        with self._explained():
            return self._connect().execute(sql, _storable(parameters)).fetchall()

    def flush(self) -> None:
        """If this fails, the queue is kept for the next attempt."""
        if not self._queue:
            return
        with self._explained():
            connection = self._connect()
            try:
                self._commit(connection)
            except UnicodeEncodeError:
                self._queue = [(sql, _storable(parameters)) for sql, parameters in self._queue]
                self._commit(connection)
        self._queue, self._failing = [], False

    def close(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._failing = False
        self._flush_on_loop()
        if self._connection:
            self._connection.close()
            self._connection = None

    def _commit(self, connection: sqlite3.Connection) -> None:
        connection.execute("BEGIN IMMEDIATE")
        with connection:
            for sql, rows in itertools.groupby(self._queue, key=lambda item: item[0]):
                connection.executemany(sql, [parameters for _, parameters in rows])

    def _flush_on_loop(self) -> None:
        waiters, self._waiters, self._timer = self._waiters, [], None
        failure = None
        try:
            self.flush()
        except HostError as error:
            if not self._failing and not waiters:
                _log.warning("%s", error)
            failure, self._failing = error, True
        for waiter in waiters:
            if not waiter.done():
                waiter.set_exception(failure) if failure else waiter.set_result(None)

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, OSError) as error:
            reason = getattr(error, "strerror", None) or error
            message = f"cannot use the store ({reason}); free some space, or point HOSTBRIDGE_HOME elsewhere"
            raise HostError(message, "store_failed") from None

    def _connect(self) -> sqlite3.Connection:
        if self._connection is None:
            self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            # SQLite gives its side files the database's mode. Never opened if it exists: closing any
            # descriptor of the file would drop the locks of this process's other connections.
            with contextlib.suppress(FileExistsError):
                os.close(os.open(self.path, os.O_CREAT | os.O_EXCL, 0o600))
            connection = sqlite3.connect(self.path, timeout=_BUSY_S, isolation_level=None)
            try:
                _prepare(connection)
            except BaseException:
                connection.close()
                raise
            self._connection = connection
        return self._connection


def _prepare(connection: sqlite3.Connection) -> None:
    def version() -> int:
        return int(connection.execute("PRAGMA user_version").fetchone()[0])

    connection.row_factory = sqlite3.Row
    connection.execute("PRAGMA synchronous = NORMAL")
    if version() == 0:
        _switch_to_wal(connection)
        connection.execute("BEGIN IMMEDIATE")
        with connection:
            if version() == 0:  # another host may have got there first
                for statement in Path(__file__).with_name("schema.sql").read_text().split(";\n"):
                    connection.execute(statement)
                connection.execute(f"PRAGMA user_version = {VERSION}")
    if version() != VERSION:
        raise HostError(f"the store has format version {version()}; upgrade hostbridge to open it", "store_failed")


def _switch_to_wal(connection: sqlite3.Connection) -> None:
    """This one statement fails at once, without the busy timeout, when two hosts race to run it."""
    for _ in range(100):
        try:
            connection.execute("PRAGMA journal_mode = WAL")
            return
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode != sqlite3.SQLITE_BUSY:
                raise
            time.sleep(0.02)


def _storable(parameters: Sequence[Any]) -> list[Any]:
    """SQLite takes no lone surrogates, and one caller's must not block everyone's records."""
    return [item.encode(errors="backslashreplace").decode() if type(item) is str else item for item in parameters]
