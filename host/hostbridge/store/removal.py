"""Deleting sessions, and giving their space back."""

from ..util.files import remove_tree
from . import locks
from .database import Database

_OF_ITS_AGENTS = ("messages", "cells", "state", "sources", "failures")
_ITS_OWN = ("receipts", "model_calls", "blobs", "batches", "agents")


def delete(database: Database, session_id: str) -> None:
    """HostError if it is live. Its files go after its rows, so that a crash leaves no record without its contexts."""
    agents = "SELECT id FROM agents WHERE session_id = ?"
    statements = [
        *(f"DELETE FROM {table} WHERE agent_id IN ({agents})" for table in _OF_ITS_AGENTS),
        "DELETE FROM prompts WHERE call_id IN (SELECT id FROM model_calls WHERE session_id = ?)",
        "DELETE FROM batch_items WHERE batch_id IN (SELECT id FROM batches WHERE session_id = ?)",
        *(f"DELETE FROM {table} WHERE session_id = ?" for table in _ITS_OWN),
        "DELETE FROM notes WHERE scope = ?",
        "DELETE FROM sessions WHERE id = ?",
    ]
    with locks.claim(session_id):
        database.commit([(sql, (session_id,)) for sql in statements])
        remove_tree(locks.session_folder(session_id))


def unused_since(database: Database, moment: float) -> list[str]:
    """The sessions in which nothing has happened since then, however long ago they began."""
    recent = (
        "SELECT 1 FROM receipts WHERE session_id = sessions.id AND time >= ?1",
        "SELECT 1 FROM model_calls WHERE session_id = sessions.id AND started >= ?1",
        "SELECT 1 FROM agents a JOIN cells c ON agent_id = a.id WHERE session_id = sessions.id AND c.started >= ?1",
    )
    sql = f"SELECT id FROM sessions WHERE created < ?1 AND {' AND '.join(f'NOT EXISTS ({one})' for one in recent)}"
    return [row["id"] for row in database.query(f"{sql} ORDER BY created", moment)]
