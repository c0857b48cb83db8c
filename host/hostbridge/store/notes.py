"""Versioned notes. A scope is `global` or a session's id, and its newest version that stands is in force."""

import time

from hostbridge_protocol.errors import HostError

from ..records.rows import Note
from .database import Database

GLOBAL = "global"


class Notes:
    def __init__(self, database: Database) -> None:
        self._query = database.query

    def current(self, scope: str) -> str:
        rows = self._query(
            "SELECT text FROM notes WHERE scope = ? AND NOT rolled_back ORDER BY version DESC LIMIT 1", scope
        )
        return str(rows[0]["text"]) if rows else ""

    def add(self, scope: str, text: str) -> int:
        self._query("INSERT INTO notes (scope, created, text) VALUES (?, ?, ?)", scope, time.time(), text)
        return int(self._query("SELECT last_insert_rowid()")[0][0])

    def versions(self, session_id: str | None = None) -> list[Note]:
        """The global ones and that session's; with None, every session's."""
        rows = self._query(
            "SELECT * FROM notes WHERE ?1 IS NULL OR scope IN (?1, ?2) ORDER BY version", session_id, GLOBAL
        )
        return [Note(**{**dict(row), "rolled_back": bool(row["rolled_back"])}) for row in rows]

    def roll_back(self, version: int) -> None:
        """Withdraw that version and the later ones of its scope, which were written on top of it."""
        rows = self._query("SELECT scope FROM notes WHERE version = ?", min(version, 1 << 62))
        if not rows:
            raise HostError(f"there is no version {version} of the notes", "not_found")
        self._query("UPDATE notes SET rolled_back = 1 WHERE scope = ? AND version >= ?", rows[0]["scope"], version)
