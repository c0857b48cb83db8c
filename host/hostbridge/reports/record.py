"""A recorded session as plain data. Its JSON is written piece by piece, so that its size does not matter."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from hostbridge_protocol import contexts, values

from ..records.rows import AgentRow, ModelCallRow, ReceiptRow, SessionRow
from ..store.history import History
from ..util import secrets
from . import answers

Data = dict[str, Any]


class Record:
    """All that leaves the store for a reader goes through this, which decides what that reader may see."""

    def __init__(self, history: History, session_id: str, *, own_cells: bool = True, redacted: bool = True) -> None:
        """Without `own_cells`, the person's cells are left out. `redacted` is as for an error."""
        self.history = history
        self.session = history.session(session_id)
        self.agents = history.agents(session_id)
        self.own_cells = own_cells
        self.is_redacted = redacted
        self.redact: Callable[[str], str] = _redactor([self.session]) if redacted else str

    def pieces(self) -> Iterator[str]:
        """Joined, these are one JSON object."""
        history, session_id = self.history, self.session.id
        lists: dict[str, Iterator[Data]] = {
            "agents": map(self.agent, self.agents),
            "receipts": map(_receipt, history.receipts(session_id)),
            "model_calls": self.model_calls(),
        }
        yield values.printable(self.summary(), 2).removesuffix("\n}")
        for name, items in lists.items():
            yield f',\n  "{name}": ['
            for number, item in enumerate(items):
                text = values.printable(item, None if name == "receipts" else 2)
                yield f"{',' * bool(number)}\n{text}".replace("\n", "\n    ")
            yield "\n  ]"
        yield "\n}\n"

    def summary(self) -> Data:
        return self._clean(_summary(self.session))

    def agent(self, agent: AgentRow, decodes: bool = True) -> Data:
        """An answer in a blob is only described, unless it `decodes`: a live host does not."""
        history = self.history
        if decodes:
            answer, found = answers.stored(history, self.session.id, agent.id)
        elif found := contexts.marker(answer := history.answer(agent.id)):
            answer = found.description
        task = agent.spec and agent.spec.model_dump(exclude_unset=True)
        if task and task.get("cell_source") and not self.own_cells and not self._is_an_agent(agent.parent_id):
            task["cell_source"] = None
        data = {
            **{key: value for key, value in agent._asdict().items() if key != "spec"},
            "task": task,
            "deleted": int(agent.deleted),
            "error": agent.error and agent.error._asdict(),
            "usage": agent.usage.to_dict(),
            **({"answer": answers.as_json(answer), "answer_data": found._asdict()} if found else {"answer": answer}),
            "messages": [message.to_dict() for message in history.messages(agent.id)],
            "cells": [cell._asdict() for cell in history.cells(agent.id)] if task or self.own_cells else [],
        }
        if sources := history.sources(agent.id):
            system = history.system_prompt(agent.id)
            data |= {"system_prompt": system and system[0], "sources": sources}
        if failed := [one._asdict() for one in history.failed_prompts(agent.id)]:
            data["failed_prompts"] = failed
        return self._clean(data)

    def model_calls(self, agent_id: str | None = None) -> Iterator[Data]:
        return (self._clean(_model_call(call)) for call in self.history.model_calls(self.session.id, agent_id))

    def outcome(self, agent: AgentRow) -> str:
        """Its answer or its error, as text."""
        return self.redact(answers.view(self.history, self.session.id, agent, 0)["outcome"])

    def _is_an_agent(self, agent_id: str | None) -> bool:
        return agent_id not in (None, self.history.person_id(self.session.id))

    def _clean(self, data: Data) -> Data:
        return dict(_redacted(data, self.redact)) if self.is_redacted else data


def pieces(history: History, session_id: str, redacted: bool = True) -> Iterator[str]:
    """All that was recorded, with the person's cells."""
    return Record(history, session_id, redacted=redacted).pieces()


def summaries(sessions: list[SessionRow]) -> list[Data]:
    return list(_redacted(list(map(_summary, sessions)), _redactor(sessions)))


def of_agent(agent_id: str, history: History) -> Data:
    """With its model calls, and the same for each of its children."""
    record = Record(history, history.session_of(agent_id))
    found: dict[str | None, Data] = {}
    for agent in record.agents:
        if agent.id == agent_id or agent.parent_id in found:
            calls = list(record.model_calls(agent.id))
            found[agent.id] = {**record.agent(agent, decodes=False), "model_calls": calls, "children": []}
            if agent.id != agent_id:
                found[agent.parent_id]["children"].append(found[agent.id])
    return found[agent_id]


def _redactor(sessions: Iterable[SessionRow]) -> Callable[[str], str]:
    """A command that only reads the store loads no configuration, so the sessions say which variables hold keys."""
    named = (model for session in sessions for model in session.settings.get("models", {}).get("named", {}).values())
    secrets.also_in(filter(None, (model.get("api_key_env") for model in named)))
    return secrets.redactor()


def _redacted(data: Any, redact: Callable[[str], str], is_answer: bool = False) -> Any:
    """Only an answer's keys are somebody else's text."""
    if isinstance(data, str):
        return redact(data)
    if isinstance(data, list | tuple):
        return [_redacted(item, redact, is_answer) for item in data]
    if not isinstance(data, dict):
        return data
    found: Data = {}
    for at, (key, item) in enumerate(data.items()):
        name = redact(key) if is_answer else key
        found[f"{name} {at}" if name in found else name] = _redacted(item, redact, is_answer or key == "answer")
    return found


def _summary(session: SessionRow) -> Data:
    return {**session._asdict(), "usage": session.usage.to_dict()}


def _receipt(row: ReceiptRow) -> Data:
    return {**dict(zip(row._fields[:-1], row, strict=False)), **vars(row.receipt)}


def _model_call(call: ModelCallRow) -> Data:
    data = {key: getattr(call, key) for key in ("agent_id", "model", "started", "ended")}
    data["usage"] = call.usage.to_dict()
    if call.prompt:
        data |= {"prompt": call.prompt, "reply": call.reply and call.reply.message.to_dict()}
    if call.error:
        data["error"] = call.error._asdict()
    if call.usage.replayed_calls:
        data["replayed"] = True
    return data
