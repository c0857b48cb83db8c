"""Recorded replies, for the model layer."""

from ..records.rows import Recorded
from .store import Store


class StoredReplies:
    def __init__(self, store: Store) -> None:
        self._store = store

    async def by_key(self, key: str) -> Recorded | None:
        return await self._store.read(lambda history: history.recorded("request_key = ?", "rowid DESC", 0, key))

    async def of_agent(self, agent_id: str, digest: str, before: float, skip: int) -> Recorded | None:
        where = "agent_id = ? AND request_key BETWEEN ? || '-' AND ? || '.' AND started < ?"
        facts = agent_id, digest, digest, before
        return await self._store.read(lambda history: history.recorded(where, "rowid", skip, *facts))
