"""Reading the store: for a resume, for `hostbridge sessions`, and for views of an agent."""

import collections
import json
from typing import Any

from hostbridge_protocol import packets, values
from hostbridge_protocol.errors import HostError
from hostbridge_protocol.text import clip

from ..models.base import Message, Reply, Usage
from .database import Database
from .recorder import lock_session

Record = dict[str, Any]
UNFINISHED = ("queued", "running")


class History:
    def __init__(self, database: Database) -> None:
        self._read = database.read

    def find(self, name: str) -> str:
        """A session's id from itself, a unique start or end of it, or `last`."""
        if name == "last":
            rows = self._read("SELECT id FROM sessions ORDER BY created DESC LIMIT 1")
        else:
            rows = self._read("SELECT id FROM sessions WHERE id = ?", name) or self._read(
                "SELECT id FROM sessions WHERE ?1 IN (substr(id, 1, length(?1)), substr(id, -length(?1))) LIMIT 2",
                name,
            )
        if len(rows) != 1:
            problem = "several sessions match" if rows else "no session matches"
            raise HostError(f"{problem} {name!r}; see `hostbridge sessions list`", "not_found")
        return str(rows[0]["id"])

    def sessions(self, limit: int) -> list[Record]:
        return [
            self.session(row["id"])
            for row in self._read("SELECT id FROM sessions ORDER BY created DESC LIMIT ?", limit)
        ]

    def session(self, session_id: str) -> Record:
        (row,) = self._read("SELECT * FROM sessions WHERE id = ?", session_id)
        agents = self._read(
            "SELECT parent_id, status, substr(json_extract(task, '$.prompt'), 1, 200) AS prompt FROM agents "
            "WHERE session_id = ? AND task IS NOT NULL ORDER BY rowid",
            session_id,
        )
        status = next((agent["status"] for agent in reversed(agents) if agent["parent_id"] is None), "notebook")
        if any(agent["status"] in UNFINISHED for agent in agents):
            status = "running"
            if lock := lock_session(session_id):
                lock.close()
                status = "interrupted"
        return {
            "id": session_id,
            "created": row["created"],
            "status": status,
            "prompt": agents[0]["prompt"] if agents else "",
            "agent_count": len(agents),
            "usage": vars(sum(self.usage_by_agent(session_id).values(), Usage())),
            "seconds": row["seconds"],
            "settings": json.loads(row["settings"]),
        }

    def usage_by_agent(self, session_id: str) -> dict[str, Usage]:
        usage: dict[str, Usage] = collections.defaultdict(Usage)
        for row in self._read("SELECT agent_id, usage FROM model_calls WHERE session_id = ?", session_id):
            usage[row["agent_id"]] += Usage(**json.loads(row["usage"]))
        return usage

    def agents(self, session_id: str) -> list[Record]:
        """Parents come before their children."""
        usage = self.usage_by_agent(session_id)
        columns = "id, parent_id, name, task, status, deleted, started, ended, error"
        rows = self._read(f"SELECT {columns} FROM agents WHERE session_id = ? ORDER BY rowid", session_id)
        return [{**_decoded(row, "task", "error"), "usage": vars(usage[row["id"]])} for row in rows]

    def answer(self, agent_id: str) -> Any:
        (row,) = self._read("SELECT answer FROM agents WHERE id = ?", agent_id)
        packet = packets.decode(row["answer"]) if row["answer"] else None
        return packet and values.unpack(packet.text, packet.buffers)["answer"]

    def messages(self, agent_id: str, last: int = -1) -> list[Message]:
        rows = self._read("SELECT body FROM messages WHERE agent_id = ? ORDER BY rowid DESC LIMIT ?", agent_id, last)
        return [Message.from_dict(json.loads(row["body"])) for row in reversed(rows)]

    def cells(self, agent_id: str, last: int = -1) -> list[Record]:
        rows = self._read("SELECT * FROM cells WHERE agent_id = ? ORDER BY number DESC LIMIT ?", agent_id, last)
        return [_decoded(row, "outputs") for row in reversed(rows)]

    def state(self, agent_id: str) -> dict[str, str]:
        rows = self._read("SELECT key, value FROM state WHERE agent_id = ? ORDER BY rowid", agent_id)
        return {row["key"]: row["value"] for row in rows}

    def receipts(self, session_id: str) -> list[Record]:
        """The last word on each call."""
        latest: dict[tuple[Any, ...], Record] = {}
        for number, row in enumerate(
            self._read("SELECT * FROM receipts WHERE session_id = ? ORDER BY rowid", session_id)
        ):
            key = (row["agent_id"], row["run_id"], row["call_id"], row["arguments_sha256"])
            earlier = latest.get(key)
            if earlier and (earlier["outcome"] != "ambiguous" or earlier["code"]):
                latest[number,] = earlier  # another call under the same ids
            latest[key] = {**dict(row), "dispatched": bool(row["dispatched"])}
        return sorted(latest.values(), key=lambda receipt: receipt["time"])

    def model_calls(self, session_id: str) -> list[Record]:
        sql = "SELECT agent_id, model, started, ended, usage FROM model_calls WHERE session_id = ? ORDER BY rowid"
        return [_decoded(row, "usage") for row in self._read(sql, session_id)]

    def recorded_reply(self, key: str, session_id: str | None) -> Reply | None:
        """From that session, or with None from any."""
        sql = "SELECT reply FROM model_calls WHERE request_key = ? AND reply NOTNULL AND ifnull(session_id = ?, 1)"
        rows = self._read(f"{sql} ORDER BY rowid DESC LIMIT 1", key, session_id)
        return Reply.from_dict(json.loads(rows[0]["reply"])) if rows else None

    def view(self, agent: Record, last_cells: int = -1) -> Record:
        """One of `agents`, as the displays take it."""
        task = agent["task"] or {}
        outcome = agent["error"]["message"] if agent["error"] else ""
        if agent["status"] == "completed":
            answer = self.answer(agent["id"])
            outcome = answer if isinstance(answer, str) else values.printable(answer)
        return {
            **{key: agent[key] for key in ("id", "name", "status", "usage")},
            "model": task.get("model", "no model"),
            "prompt": task.get("prompt", ""),
            "cells": self.cells(agent["id"], last_cells),
            "outcome": clip(outcome, 20_000),
        }


def _decoded(row: Any, *json_columns: str) -> Record:
    return {**dict(row), **{column: row[column] and json.loads(row[column]) for column in json_columns}}
