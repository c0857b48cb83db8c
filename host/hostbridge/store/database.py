"""The SQLite file: opening it, bringing it to this version's format, and transactions. Most of it may block."""

import contextlib
import itertools
import logging
import os
import sqlite3
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from hostbridge_protocol.errors import HostError
from hostbridge_protocol.text import without_surrogates

from ..util import paths
from ..util.disks import is_remote

VERSION = 3
BUSY_S = 30
_SIZED = {str, bytes}
_MERGED_ROWS = 50
_LOG_BYTES, _PAGES_BYTES = 4 << 20, 16 << 10  # between checkpoints; and about what any commit adds

Statement = tuple[str, Sequence[Any]]

_log = logging.getLogger("hostbridge")


class Database:
    """One thread at a time may use it."""

    def __init__(self) -> None:
        self.path = paths.home() / "store.sqlite"
        self._connection: sqlite3.Connection | None = None
        self._remote = False
        self._waits = True
        self._unchecked = 0  # about how much has gone into the log since a commit that could checkpoint it

    def query(self, sql: str, *parameters: Any) -> list[sqlite3.Row]:
        with _explained():
            return self._connect().execute(sql, _storable(parameters)).fetchall()

    def pages(self, table: str, where: str, *parameters: Any, size: int = 500) -> Iterator[sqlite3.Row]:
        """Rows in the order of their writing, in flat memory, and with no lock held while the reader is busy."""
        sql, last = f"SELECT rowid AS place, * FROM {table} WHERE {where} AND rowid > ? ORDER BY rowid LIMIT {size}", 0
        while rows := self.query(sql, *parameters, last):
            yield from rows
            last = rows[-1]["place"]

    def commit(self, statements: Sequence[Statement]) -> None:
        """All of them or, if the disk or another writer is in the way, none."""
        with _explained():
            connection, self._unchecked = self._connect(), 0
            try:
                with _transaction(connection):
                    for sql, parameters in _merged(statements):
                        connection.execute(sql, parameters)
            except (UnicodeEncodeError, OverflowError, sqlite3.IntegrityError, sqlite3.DataError):
                # One caller's row must not block everyone's records for good.
                with _transaction(connection):
                    for sql, parameters in statements:
                        try:
                            connection.execute(sql, _storable(parameters))
                        except (OverflowError, sqlite3.IntegrityError, sqlite3.DataError) as error:
                            _log.warning("a record could not be stored: %s", error)

    def commit_at_once(self, statements: Sequence[Statement]) -> bool:
        """Commit only if that takes no wait, for a lock or for the disk: a short append to a local write-ahead log."""
        connection = self._connection
        if connection is None or self._remote:
            return False
        size = sum([len(item) for _, parameters in statements for item in parameters if type(item) in _SIZED])
        if self._unchecked + size + _PAGES_BYTES > _LOG_BYTES:
            return False
        try:
            self._wait(False)
            with _transaction(connection):
                for sql, parameters in _merged(statements) if len(statements) >= _MERGED_ROWS else statements:
                    connection.execute(sql, parameters)
        except (sqlite3.Error, UnicodeEncodeError, OverflowError):
            return False
        self._unchecked += size + _PAGES_BYTES
        return True

    def shrink(self) -> None:
        """Give the space of deleted rows back to the disk."""
        self.query("VACUUM")
        self.query("PRAGMA wal_checkpoint(TRUNCATE)")

    def close(self) -> None:
        if self._connection:
            self._connection.close()
            self._connection = None

    def _connect(self) -> sqlite3.Connection:
        if self._connection is None:
            self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            # SQLite gives its side files the database's mode. Never opened if it exists: closing any
            # descriptor of the file would drop the locks of this process's other connections.
            with contextlib.suppress(FileExistsError):
                os.close(os.open(self.path, os.O_CREAT | os.O_EXCL, 0o600))
            connection = sqlite3.connect(self.path, timeout=BUSY_S, isolation_level=None, check_same_thread=False)
            connection.row_factory = sqlite3.Row
            try:
                self._remote, self._waits = is_remote(self.path), True
                _prepare(connection, self._remote)
            except BaseException:
                connection.close()
                raise
            self._connection = connection
        self._wait(True)
        return self._connection

    def _wait(self, waits: bool) -> None:
        """Whether statements may wait for a lock, and a commit for the disk while it checkpoints the log."""
        if self._connection and waits != self._waits:
            self._waits = waits
            self._connection.execute(f"PRAGMA busy_timeout = {round(BUSY_S * 1000) * waits}")
            self._connection.execute(f"PRAGMA wal_autocheckpoint = {1000 * waits}")


def _prepare(connection: sqlite3.Connection, remote: bool) -> None:
    def version() -> int:
        found = int(connection.execute("PRAGMA user_version").fetchone()[0])
        if found > VERSION:
            raise HostError(f"the store has format version {found}; upgrade hostbridge to open it", "store_failed")
        return found

    outdated = version() < VERSION
    # A write-ahead log needs memory that all its users share, which hosts on different machines do not have.
    _set_journal(connection, "DELETE" if remote else "WAL")
    connection.execute(f"PRAGMA synchronous = {'FULL' if remote else 'NORMAL'}")
    if outdated:
        with _transaction(connection):
            for step in range(version() + 1, VERSION + 1):  # another host may have got there first
                for statement in (Path(__file__).with_name("formats") / f"{step}.sql").read_text().split(";\n"):
                    connection.execute(statement)
            connection.execute(f"PRAGMA user_version = {VERSION}")


def _set_journal(connection: sqlite3.Connection, mode: str) -> None:
    """A change of mode fails at once, without the busy timeout, while another host has the file open."""
    for tries_left in reversed(range(100)):
        try:
            connection.execute(f"PRAGMA journal_mode = {mode}")
            return
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode != sqlite3.SQLITE_BUSY or not tries_left:
                raise
            time.sleep(0.02)


def _transaction(connection: sqlite3.Connection) -> sqlite3.Connection:
    """For a `with`, which commits it or rolls it back."""
    connection.execute("BEGIN IMMEDIATE")
    return connection


def _merged(statements: Iterable[Statement]) -> Iterator[Statement]:
    """Many equal inserts in a row become a few. After each statement a thread must win the GIL back from the loop."""
    for sql, run in itertools.groupby(statements, key=lambda statement: statement[0]):
        head, _, row = sql.partition(" VALUES ")
        while some := list(itertools.islice(run, _MERGED_ROWS)):
            if len(some) == _MERGED_ROWS and row.endswith("?)"):
                yield f"{head} VALUES {', '.join([row] * _MERGED_ROWS)}", [item for _, one in some for item in one]
            else:
                yield from some


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except (sqlite3.Error, OSError) as error:
        reason = getattr(error, "strerror", None) or error
        advice = {
            sqlite3.SQLITE_BUSY: "another program is holding it; end that one, or wait for it",
            sqlite3.SQLITE_CORRUPT: "it is damaged; move it aside, and a new one is made",
            sqlite3.SQLITE_NOTADB: "it is damaged; move it aside, and a new one is made",
        }.get(getattr(error, "sqlite_errorcode", 0) & 0xFF, "free some space, or point HOSTBRIDGE_HOME elsewhere")
        raise HostError(f"cannot use the store ({reason}); {advice}", "store_failed") from None


def _storable(parameters: Sequence[Any]) -> list[Any]:
    """SQLite takes no lone surrogates."""
    return [without_surrogates(item) if type(item) is str else item for item in parameters]
