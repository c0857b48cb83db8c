"""Recorded replies, for the model layer."""

from ..records.rows import Recorded
from .store import Store


class StoredReplies:
    def __init__(self, store: Store) -> None:
        self._store = store

    async def by_key(self, key: str) -> Recorded | None:
        return await self._store.read(lambda history: history.recorded("request_key = ?", "rowid DESC", 0, key))

    async def of_agent(self, agent_id: str, digest: str, before: float, skip: int) -> Recorded | None:
        since = "SELECT ifnull(max(value + 0), 0) FROM state WHERE agent_id = ? AND key = 'Since'"
        where = f"agent_id = ? AND request_key BETWEEN ? || '-' AND ? || '.' AND started < ? AND started >= ({since})"
        facts = agent_id, digest, digest, before, agent_id
        return await self._store.read(lambda history: history.recorded(where, "rowid", skip, *facts))
