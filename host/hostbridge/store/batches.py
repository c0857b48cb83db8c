"""What a batch or map has been paid for, until all of it has succeeded."""

import os
import time
from collections.abc import Sequence
from functools import partial
from typing import Any

from . import answers, locks
from .contexts import share_answer
from .history import History
from .store import Store

_BEGIN = "INSERT INTO batches VALUES (?, ?, ?, ?, 1)"
_FORGET = ["DELETE FROM batch_items WHERE batch_id = ?", "DELETE FROM batches WHERE id = ?"]


class Batch:
    def __init__(self, batches: "Batches", batch_id: str, kept: dict[int, Any], agents: dict[int, str]) -> None:
        self.id = batch_id
        self.answers = kept  # that an earlier run got, by position
        self.agents = agents  # who was set to work on each item, in a map
        self._batches = batches

    def answered(self, position: int, answer: Any) -> None:
        self._batches.answered(self.id, position, answer)

    def assigned(self, position: int, agent_id: str) -> None:
        """Its answer counts whenever that agent completes, even under a later host."""
        self._batches.put(self.id, position, agent_id, None)


class Interleaved(Batch):
    """Batches as one, whose items take turns. Each is kept under its own key, so a change to one costs no other."""

    def __init__(self, parts: Sequence[Batch]) -> None:
        self._parts = parts
        super().__init__(parts[0]._batches, parts[0].id, {}, {})
        for turn, part in enumerate(parts):
            self.answers |= {at * len(parts) + turn: answer for at, answer in part.answers.items()}
            self.agents |= {at * len(parts) + turn: agent for at, agent in part.agents.items()}

    def answered(self, position: int, answer: Any) -> None:
        at, turn = divmod(position, len(self._parts))
        self._parts[turn].answered(at, answer)

    def assigned(self, position: int, agent_id: str) -> None:
        at, turn = divmod(position, len(self._parts))
        self._parts[turn].assigned(at, agent_id)

    def forget(self) -> None:
        for part in self._parts:
            self._batches.end(part.id, complete=True)


class Batches:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._running: set[str] = set()

    async def open(self, key: str, fresh: bool) -> Batch:
        """Take over an unfinished batch with this key, unless it is `fresh` or someone is still at that one."""
        self._running.add(batch_id := os.urandom(12).hex())
        try:
            return await self._store.read(partial(self._open, key, batch_id, fresh))
        except BaseException:
            self.end(batch_id, complete=False)
            raise

    def put(self, batch_id: str, position: int, agent_id: str | None, answer: bytes | None) -> None:
        sql = "INSERT OR REPLACE INTO batch_items VALUES (?, ?, ?, ?)"
        self._store.write((sql, (batch_id, position, agent_id, answer)))

    def answered(self, batch_id: str, position: int, answer: Any) -> None:
        self.put(batch_id, position, None, answers.pack(answer))

    def reject(self, batch_id: str, position: int) -> None:
        self._store.write(("DELETE FROM batch_items WHERE batch_id = ? AND position = ?", (batch_id, position)))

    def end(self, batch_id: str, complete: bool) -> None:
        """One that is complete is forgotten, so that running it again gives new samples."""
        self._running.discard(batch_id)
        for sql in _FORGET if complete else ["UPDATE batches SET running = 0 WHERE id = ?"]:
            self._store.write((sql, (batch_id,)))

    def _open(self, key: str, batch_id: str, fresh: bool, history: History) -> Batch:
        database, own = history.database, self._store.session_id
        for row in database.query("SELECT * FROM batches WHERE key = ? ORDER BY rowid DESC", key):
            live = row["id"] in self._running if row["session_id"] == own else locks.is_live(row["session_id"])
            if row["running"] and live:
                continue
            if fresh:
                database.commit([(sql, (row["id"],)) for sql in _FORGET])
                continue
            # Under a new id, so that of two hosts that come at once only one gets the items.
            database.commit(
                [
                    ("UPDATE batch_items SET batch_id = ? WHERE batch_id = ?", (batch_id, row["id"])),
                    ("DELETE FROM batches WHERE id = ?", (row["id"],)),
                    (_BEGIN, (batch_id, key, own, time.time())),
                ]
            )
            return self._with_items(batch_id, history)
        database.commit([(_BEGIN, (batch_id, key, own, time.time()))])
        return Batch(self, batch_id, {}, {})

    def _with_items(self, batch_id: str, history: History) -> Batch:
        rows = history.database.query(
            "SELECT position, agent_id, session_id, ifnull(items.answer, agents.answer) packet FROM batch_items items "
            "LEFT JOIN agents ON agents.id = agent_id AND status = 'completed' WHERE batch_id = ?",
            batch_id,
        )
        kept = {row["position"]: answers.unpack(row["packet"]) for row in rows if row["packet"]}
        for row in rows:
            if not share_answer(kept.get(row["position"]), row["session_id"], self._store.session_id):
                del kept[row["position"]]
        return Batch(self, batch_id, kept, {row["position"]: row["agent_id"] for row in rows if row["agent_id"]})
