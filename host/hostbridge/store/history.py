"""Reading the store: for a resume, for `hostbridge sessions`, and for views of an agent. All of it blocks."""

import collections
import dataclasses
import itertools
import json
import sqlite3
from collections.abc import Iterator
from typing import Any

from hostbridge_protocol import contexts, values
from hostbridge_protocol.errors import HostError
from hostbridge_protocol.runs import Receipt
from hostbridge_protocol.text import clip

from ..records.agents import UNFINISHED, AgentSpec
from ..records.messages import Message, Reply
from ..records.rows import AgentRow, CellRow, FailedPrompt, Failure, ModelCallRow, ReceiptRow, Recorded, SessionRow
from ..records.usage import Usage
from . import answers, locks
from .blobs import BlobReader
from .database import Database
from .notes import Notes

_RECEIPT_FIELDS = [field.name for field in dataclasses.fields(Receipt)]


class History:
    def __init__(self, database: Database) -> None:
        self.notes = Notes(database)
        self.database = database
        self._query = database.query

    def find(self, name: str) -> str:
        """A session's id from itself, a unique start or end of it, or `last`."""
        if name == "last":
            rows = self._query("SELECT id FROM sessions ORDER BY created DESC LIMIT 1")
        else:
            rows = self._query("SELECT id FROM sessions WHERE id = ?", name) or self._query(
                "SELECT id FROM sessions WHERE ?1 IN (substr(id, 1, length(?1)), substr(id, -length(?1))) LIMIT 2",
                name,
            )
        if len(rows) != 1:
            problem = "several sessions match" if rows else "no session matches"
            raise HostError(f"{problem} {name!r}; see `hostbridge sessions list`", "not_found")
        return str(rows[0]["id"])

    def find_agent(self, session_id: str, name: str) -> str:
        """An agent's id from itself, its name, or a unique start or end of its id."""
        sql = "SELECT id FROM agents WHERE session_id = ?2 AND ?1 IN ({}) LIMIT 2"
        rows = self._query(sql.format("id, name"), name, session_id) or self._query(
            sql.format("substr(id, 1, length(?1)), substr(id, -length(?1))"), name, session_id
        )
        if len(rows) != 1:
            problem = "several agents match" if rows else "no agent matches"
            raise HostError(f"{problem} {name!r} in the session {session_id}; give its id", "not_found")
        return str(rows[0]["id"])

    def sessions(self, limit: int) -> list[SessionRow]:
        rows = self._query("SELECT id FROM sessions ORDER BY created DESC LIMIT ?", limit)
        return [self.session(row["id"]) for row in rows]

    def session(self, session_id: str) -> SessionRow:
        (row,) = self._query("SELECT * FROM sessions WHERE id = ?", session_id)
        theirs = "FROM agents WHERE session_id = ? AND task IS NOT NULL ORDER BY rowid"
        agents = self._query(f"SELECT parent_id, status {theirs}", session_id)
        status = next((agent["status"] for agent in reversed(agents) if agent["parent_id"] is None), "notebook")
        if any(agent["status"] in UNFINISHED for agent in agents):
            status = "running" if locks.is_live(session_id) else "interrupted"
        first = self._query(f"SELECT task {theirs} LIMIT 1", session_id)
        prompt = self._blobs(session_id).json(first[0]["task"])["prompt"][:200] if first else ""
        usage = sum(self._usage_by_agent(session_id).values(), Usage())
        settings = json.loads(row["settings"])
        return SessionRow(session_id, row["created"], status, prompt, len(agents), usage, row["seconds"], settings)

    def session_of(self, agent_id: str) -> str:
        rows = self._query("SELECT session_id FROM agents WHERE id = ?", agent_id)
        return str(rows[0]["session_id"]) if rows else ""

    def person_id(self, session_id: str) -> str | None:
        rows = self._query("SELECT id FROM agents WHERE session_id = ? AND task IS NULL LIMIT 1", session_id)
        return rows[0]["id"] if rows else None

    def settings(self, session_id: str) -> dict[str, Any]:
        return dict(json.loads(self._query("SELECT settings FROM sessions WHERE id = ?", session_id)[0][0]))

    def agents(self, session_id: str, top: str | None = None) -> list[AgentRow]:
        """Parents come before their children. With `top`, only that agent and those below it."""
        where, which = "session_id = ?", session_id
        if top:
            family = {top}
            for agent_id, parent_id in self._query(
                f"SELECT id, parent_id FROM agents WHERE {where} ORDER BY rowid", which
            ):
                if parent_id in family:
                    family.add(agent_id)
            where, which = "{} IN (SELECT value FROM json_each(?))", json.dumps(list(family))
        usage, blobs = self._usage_by_agent(which, where.format("agent_id")), self._blobs(session_id)
        columns = "id, parent_id, name, task, status, deleted, started, ended, error"
        return [
            AgentRow(
                id=row["id"],
                parent_id=row["parent_id"],
                name=row["name"],
                spec=row["task"] and AgentSpec.model_validate(blobs.json(row["task"])),
                status=row["status"],
                deleted=bool(row["deleted"]),
                started=row["started"],
                ended=row["ended"],
                error=row["error"] and Failure(**json.loads(row["error"])),
                usage=usage[row["id"]],
            )
            for row in self._query(f"SELECT {columns} FROM agents WHERE {where.format('id')} ORDER BY rowid", which)
        ]

    def answer(self, agent_id: str) -> Any:
        (row,) = self._query("SELECT answer FROM agents WHERE id = ?", agent_id)
        return answers.unpack(row["answer"]) if row["answer"] else None

    def messages(self, agent_id: str, last: int = -1) -> list[Message]:
        rows = self._query("SELECT body FROM messages WHERE agent_id = ? ORDER BY rowid DESC LIMIT ?", agent_id, last)
        blobs = self._blobs_of(agent_id)
        return [Message.from_dict(blobs.json(row["body"])) for row in reversed(rows)]

    def message_times(self, agent_id: str) -> list[float]:
        return [row[0] for row in self._query("SELECT time FROM messages WHERE agent_id = ? ORDER BY rowid", agent_id)]

    def cells(self, agent_id: str, last: int = -1) -> list[CellRow]:
        rows = self._query("SELECT * FROM cells WHERE agent_id = ? ORDER BY number DESC LIMIT ?", agent_id, last)
        blobs = self._blobs_of(agent_id)
        return [
            CellRow(**{**dict(row), "code": blobs.text(row["code"]), "outputs": blobs.json(row["outputs"])})
            for row in reversed(rows)
        ]

    def cell_count(self, agent_id: str) -> int:
        return int(self._query("SELECT ifnull(max(number), 0) FROM cells WHERE agent_id = ?", agent_id)[0][0])

    def state(self, agent_id: str) -> dict[str, str]:
        rows = self._query("SELECT key, value FROM state WHERE agent_id = ? ORDER BY rowid", agent_id)
        return {row["key"]: row["value"] for row in rows}

    def receipts(self, session_id: str) -> Iterator[ReceiptRow]:
        """The last word on each call. The row from before a dispatch counts only if no other followed it."""
        unsettled: dict[tuple[Any, ...], list[int]] = {}
        end = 0
        for row in self.database.pages("receipts", "session_id = ?", session_id):
            key, end = (row["agent_id"], row["run_id"], row["call_id"], row["arguments_sha256"]), row["place"]
            if _is_provisional(row):
                unsettled.setdefault(key, []).append(end)
            elif places := unsettled.get(key):
                places.pop() if len(places) > 1 else unsettled.pop(key)
        standing = {place for places in unsettled.values() for place in places}
        for row in self.database.pages("receipts", "session_id = ? AND rowid <= ?", session_id, end):
            if not _is_provisional(row) or row["place"] in standing:
                receipt = Receipt(*(row[name] for name in _RECEIPT_FIELDS))
                receipt.dispatched = bool(receipt.dispatched)
                yield ReceiptRow(session_id, row["agent_id"], row["run_id"], row["time"], receipt)

    def model_calls(self, session_id: str, agent_id: str | None = None) -> Iterator[ModelCallRow]:
        blobs, where = self._blobs(session_id), "agent_id = ?" if agent_id else "session_id = ?"
        for row in self.database.pages("model_calls", where, agent_id or session_id, size=50):
            prompts = self._query("SELECT body FROM prompts WHERE call_id = ?", row["id"])
            why = "SELECT body FROM failures WHERE agent_id = ? AND call_id = ?"
            errors = [] if row["reply"] else self._query(why, row["agent_id"], row["id"])
            yield ModelCallRow(
                **{name: row[name] for name in ("agent_id", "model", "started", "ended")},
                usage=Usage(**json.loads(row["usage"])),
                prompt=blobs.json(prompts[0]["body"]) if prompts else None,
                reply=row["reply"] and Reply.from_dict(blobs.json(row["reply"])),
                error=Failure(**blobs.json(errors[0]["body"])) if errors else None,
            )

    def failed_prompts(self, agent_id: str) -> Iterator[FailedPrompt]:
        blobs = self._blobs_of(agent_id)
        for row in self.database.pages("failures", "agent_id = ? AND call_id ISNULL", agent_id, size=50):
            yield FailedPrompt(row["time"], **blobs.json(row["body"]))

    def sources(self, agent_id: str) -> list[dict[str, Any]]:
        """Its `options` and the hashes of its `templates` when it began, and again whenever it went on with others."""
        rows = self._query("SELECT body FROM sources WHERE agent_id = ? ORDER BY rowid", agent_id)
        changes = (body for body, _ in itertools.groupby(row["body"] for row in rows))
        return [json.loads(self._blobs_of(agent_id).text(body)) for body in changes]

    def recorded(self, where: str, order: str, skip: int, *parameters: Any) -> Recorded | None:
        """A reply that can stand for a new one. One that was cut off cannot: there may be more room now."""
        whole = "reply NOTNULL AND json_extract(reply, '$.message.truncated') ISNULL"
        sql = f"SELECT session_id, reply, usage FROM model_calls WHERE {where} AND {whole} ORDER BY {order} LIMIT ?, 1"
        for row in self._query(sql, *parameters, skip):
            reply = Reply.from_dict(self._blobs(row["session_id"]).json(row["reply"]))
            return Recorded(reply, json.loads(row["usage"])["usd"])
        return None

    def system_prompt(self, agent_id: str) -> tuple[str, bool] | None:
        """That of the agent's last step, and whether it offered the tool."""
        sql = (
            "SELECT session_id, body FROM model_calls JOIN prompts ON call_id = id WHERE agent_id = ? "
            "AND json_extract(body, '$.message_count') NOTNULL ORDER BY model_calls.rowid DESC LIMIT 1"
        )
        for row in self._query(sql, agent_id):
            body = self._blobs(row["session_id"]).json(row["body"])
            return body["system"], body["with_tool"]
        return None

    def view(self, agent: AgentRow, last_cells: int = -1) -> dict[str, Any]:
        """An agent as the protocol's `views` take it."""
        outcome = agent.error.message if agent.error else ""
        if agent.status == "completed":
            answer = self.answer(agent.id)
            answer = found.description if (found := contexts.marker(answer)) else answer
            outcome = answer if isinstance(answer, str) else values.printable(answer)
        return {
            "id": agent.id,
            "name": agent.name,
            "status": agent.status,
            "usage": agent.usage.to_dict(),
            "model": agent.spec.model if agent.spec else "no model",
            "prompt": agent.spec.prompt if agent.spec else "",
            "cells": [cell._asdict() for cell in self.cells(agent.id, last_cells)],
            "outcome": clip(outcome, 20_000),
        }

    def _usage_by_agent(self, which: str, where: str = "session_id = ?") -> dict[str, Usage]:
        usage: dict[str, Usage] = collections.defaultdict(Usage)
        for row in self._query(f"SELECT agent_id, usage FROM model_calls WHERE {where}", which):
            usage[row["agent_id"]] += Usage(**json.loads(row["usage"]))
        return usage

    def _blobs(self, session_id: str) -> BlobReader:
        return BlobReader(self.database, session_id)

    def _blobs_of(self, agent_id: str) -> BlobReader:
        return self._blobs(self.session_of(agent_id))


def _is_provisional(row: sqlite3.Row) -> bool:
    return bool(row["outcome"] == "ambiguous" and not row["code"])
