"""Turns a session's events into rows."""

import functools
import json
import platform
import time
from collections.abc import Callable
from typing import Any

from ..records import events
from ..records.rows import NO_OPTIONS
from ..util.secrets import redact
from . import answers
from .blobs import Json, Long
from .database import Statement
from .store import Store

_FAILURE = "INSERT INTO failures VALUES (?, ?, ?, ?)"
_RECEIPT = "INSERT INTO receipts VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)"


class Recorder:
    def __init__(self, store: Store, stream: events.Events, settings: dict[str, Any]) -> None:
        self._store = store
        self._session_id = store.session_id
        # Kept back until there is something to record, so that an idle kernel leaves no trace.
        self._opening: list[Statement] | None = [
            (
                "INSERT INTO sessions (id, created, settings) VALUES (?, ?, ?) "
                "ON CONFLICT (id) DO UPDATE SET settings = excluded.settings",
                (self._session_id, time.time(), json.dumps(settings)),
            )
        ]
        listeners: dict[Any, Callable[[Any], None]] = {
            events.AgentChanged: self._agent,
            events.Briefed: self._briefed,
            events.PromptFailed: self._prompt_failed,
            events.Answered: self._answer,
            events.MessageAdded: self._message,
            events.StateChanged: self._state,
            events.CellStarted: self._cell_started,
            events.CellEnded: self._cell_ended,
            events.ModelCallStarted: self._model_call_started,
            events.ModelCallEnded: self._model_call_ended,
            events.BudgetChanged: self._budget,
            events.SettingsChanged: self._settings,
            events.CallDispatching: self._dispatching,
            events.CallSettled: self._settled,
        }
        for kind, listener in listeners.items():
            stream.listen(kind, listener)

    def _dispatching(self, event: events.CallDispatching) -> None:
        if event.writes:  # what a crash from here on would leave true
            self._receipt(event, vars(event.receipt) | {"outcome": "ambiguous", "dispatched": True})

    def _settled(self, event: events.CallSettled) -> None:
        self._receipt(event, vars(event.receipt))

    def _receipt(self, event: events.CallDispatching | events.CallSettled, fields: dict[str, Any]) -> None:
        self._write(_RECEIPT, (self._session_id, event.agent_id, event.run_id, time.time(), *fields.values()))

    def _agent(self, event: events.AgentChanged) -> None:
        agent = event.agent
        # Every agent is first announced as queued, and its spec changes at no other time.
        spec = Json(agent.spec.model_dump()) if agent.spec and agent.status == "queued" else None
        error = agent.error and json.dumps(agent.error._asdict())
        sql = (
            "INSERT INTO agents VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, NULL, ?) ON CONFLICT (id) DO UPDATE SET "
            "status = excluded.status, deleted = excluded.deleted, ended = excluded.ended, error = excluded.error, "
            "task = ifnull(excluded.task, task)"
        )
        row: list[Any] = [agent.id, self._session_id, agent.parent_id, agent.name, spec, agent.status, agent.deleted]
        row += [agent.started, agent.ended, error]
        if agent.spec is None and self._opening:
            self._opening.append((sql, row))
        else:
            self._write(sql, row)

    def _briefed(self, event: events.Briefed) -> None:
        options = event.spec.model_dump(exclude=NO_OPTIONS, exclude_none=True)
        sources = {"options": options, "templates": event.templates, "versions": _versions()}
        body = Long(json.dumps(sources))  # the same for most agents
        self._write("INSERT INTO sources VALUES (?, ?, ?)", [event.agent_id, time.time(), body])

    def _prompt_failed(self, event: events.PromptFailed) -> None:
        error = {"code": event.error.code, "message": redact(str(event.error))}
        body = Json({"position": event.position, "prompt": event.prompt, **error})
        self._write(_FAILURE, [event.agent_id, None, time.time(), body])

    def _answer(self, event: events.Answered) -> None:
        self._write("UPDATE agents SET answer = ? WHERE id = ?", (answers.pack(event.value), event.agent_id))

    def _message(self, event: events.MessageAdded) -> None:
        body = Json(event.message.to_dict(apart=True))
        self._write("INSERT INTO messages VALUES (?, ?, ?)", [event.agent_id, time.time(), body])

    def _state(self, event: events.StateChanged) -> None:
        if event.value is None:
            self._write("DELETE FROM state WHERE agent_id = ? AND key = ?", (event.agent_id, event.key))
        else:
            self._write("INSERT OR REPLACE INTO state VALUES (?, ?, ?)", tuple(event))

    def _cell_started(self, event: events.CellStarted) -> None:
        sql = "INSERT INTO cells VALUES (?, ?, ?, ?, 'running', ?, NULL, '[]')"
        self._write(sql, [event.agent_id, event.number, event.call_id, Long(event.code), time.time()])

    def _cell_ended(self, event: events.CellEnded) -> None:
        sql = "UPDATE cells SET status = ?, ended = ?, outputs = ? WHERE agent_id = ? AND number = ?"
        outputs = Json([dict(output) for output in event.cell.outputs])  # the cell's caller may change its own
        self._write(sql, [event.cell.status, time.time(), outputs, event.agent_id, event.number])

    def _model_call_started(self, event: events.ModelCallStarted) -> None:
        call = event.id, self._session_id, event.agent_id, event.model, event.key, time.time()
        sql = "INSERT INTO model_calls VALUES (?, ?, ?, ?, ?, ?, NULL, ?, NULL)"
        self._write(sql, (*call, json.dumps(event.reserved.to_dict())))
        prompt = event.prompt
        body = {key: getattr(prompt, key) for key in ("system", "with_tool", "thinking", "temperature", "max_tokens")}
        if prompt.output_schema is not None:
            body["output_schema"] = prompt.output_schema
        if event.endpoint:
            body["endpoint"] = event.endpoint._asdict()
        if event.in_conversation:
            body["message_count"] = len(prompt.messages)
        else:
            body["messages"] = [message.to_dict(apart=True) for message in prompt.messages]
        self._write("INSERT INTO prompts VALUES (?, ?)", [event.id, Json(body)])

    def _model_call_ended(self, event: events.ModelCallEnded) -> None:
        sql = "UPDATE model_calls SET ended = ?, usage = ?, reply = ? WHERE id = ?"
        reply = event.reply and Json(event.reply.to_dict())
        self._write(sql, [time.time(), json.dumps(event.usage.to_dict()), reply, event.id])
        if event.error:
            self._write(_FAILURE, [event.agent_id, event.id, time.time(), Json(event.error._asdict())])
        self._store.write_latest(("UPDATE sessions SET seconds = ? WHERE id = ?", (event.seconds, self._session_id)))

    def _settings(self, event: events.SettingsChanged) -> None:
        self._write("UPDATE sessions SET settings = ? WHERE id = ?", (json.dumps(event.resumed), self._session_id))

    def _budget(self, event: events.BudgetChanged) -> None:
        sql = "UPDATE sessions SET settings = json_set(settings, '$.budget', json(?)) WHERE id = ?"
        self._write(sql, (json.dumps(event.limits), self._session_id))

    def _write(self, sql: str, parameters: list[Any] | tuple[Any, ...]) -> None:
        for statement in self._opening or ():
            self._store.write(statement)
        self._opening = None
        self._store.write((sql, parameters))


@functools.cache
def _versions() -> dict[str, str]:
    from importlib.metadata import version

    return {"hostbridge": version("hostbridge"), "python": platform.python_version()}
