"""A recorded session as plain data. Its JSON is written piece by piece, so that its size does not matter."""

import collections
import functools
import json
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from hostbridge_protocol import contexts, values

from ..records.messages import Message
from ..records.rows import NO_OPTIONS, AgentRow, ModelCallRow, ReceiptRow, SessionRow
from ..store import trials
from ..store.history import History
from ..util import secrets
from . import answers

Data = dict[str, Any]

_SEAM_CHARS = 400
_NO_SETTINGS = {*NO_OPTIONS, "system", "messages", "message_count"}


class Record:
    """All that leaves the store for a reader goes through this, which decides what that reader may see."""

    def __init__(
        self,
        history: History,
        session_id: str,
        top: str | None = None,
        *,
        own_cells: bool = True,
        redacted: bool = True,
    ) -> None:
        """With `top`, only of that agent and those below it. Without `own_cells`, the person's cells are left out."""
        self.history = history
        self.session_id = session_id
        self.agents = history.agents(session_id, top)
        self.own_cells = own_cells
        self.children: dict[str | None, list[AgentRow]] = collections.defaultdict(list)
        for agent in self.agents:
            self.children[agent.parent_id].append(agent)
        self._people = {agent.id for agent in self.agents if agent.spec is None}
        self.is_redacted = redacted
        self.redact: Callable[[str], str] = _redactor([history.settings(session_id)]) if redacted else str

    @functools.cached_property
    def session(self) -> SessionRow:
        return self.history.session(self.session_id)

    def pieces(self) -> Iterator[str]:
        """Joined, these are one JSON object."""
        history, session_id = self.history, self.session_id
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
        return self.clean(_summary(self.session))

    def agent(self, agent: AgentRow, decodes: bool = True, apart: bool = False) -> Data:
        """An answer in a blob is only described, unless it `decodes`: a live host does not.

        With `apart`, messages are as `Message.to_dict` has them with that.
        """
        history = self.history
        if decodes:
            answer, found = answers.stored(history, self.session_id, agent.id)
        elif found := contexts.marker(answer := history.answer(agent.id)):
            answer = found.description
        task = agent.spec and agent.spec.model_dump(exclude_unset=True)
        if task and task.get("cell_source") and not self.own_cells and agent.parent_id in self._people:
            task["cell_source"] = None
        data = {
            **{key: value for key, value in agent._asdict().items() if key != "spec"},
            "task": task,
            "deleted": int(agent.deleted),
            "error": agent.error and agent.error._asdict(),
            "usage": agent.usage.to_dict(),
            **({"answer": answers.as_json(answer), "answer_data": found._asdict()} if found else {"answer": answer}),
            "messages": [message.to_dict(apart=True) for message in history.messages(agent.id)],
            "cells": [cell._asdict() for cell in history.cells(agent.id)] if task or self.own_cells else [],
        }
        if sources := history.sources(agent.id):
            system = history.system_prompt(agent.id)
            data |= {"system_prompt": system and system[0], "templates": sources[-1]["templates"]}
            data["versions"] = sources[-1].get("versions")
            data |= {"earlier": sources[:-1]} if sources[:-1] else {}
        if failed := [one._asdict() for one in history.failed_prompts(agent.id)]:
            data["failed_prompts"] = failed
        if scored := self.scored(agent):
            data["scored"] = scored
        data = self.clean(data)
        return data if apart else data | {"messages": _joined(data["messages"])}

    def scored(self, agent: AgentRow) -> Data | None:
        """For a trial whose experiment has scored it. It is not yet redacted."""
        text = agent.spec and agent.spec.trial and self.history.state(agent.id).get(trials.SCORED)
        return dict(json.loads(text)) if text else None

    def model_calls(self, agent_id: str | None = None, apart: bool = False) -> Iterator[Data]:
        for row in self.history.model_calls(self.session_id, agent_id):
            call = self.clean(_model_call(row))
            if not apart and "messages" in (prompt := call.get("prompt", {})):
                prompt["messages"] = _joined(prompt["messages"])
            yield call

    def outcome(self, agent: AgentRow) -> str:
        """Its answer or its error, as text."""
        return self.redact(answers.view(self.history, self.session_id, agent, 0)["outcome"])

    def clean(self, data: Data) -> Data:
        """With each text in it redacted."""
        return dict(_redacted(data, self.redact)) if self.is_redacted else data


def pieces(history: History, session_id: str, redacted: bool = True) -> Iterator[str]:
    """All that was recorded, with the person's cells."""
    return Record(history, session_id, redacted=redacted).pieces()


def settings(call: Data) -> Data:
    """Those that a model call was made with."""
    return {"model": call["model"], **_chosen(call.get("prompt", {}))}


def setup(agent: Data, calls: list[Data]) -> Data:
    """An agent's options, the settings of its last step, and the hashes of what it was given."""
    last = [settings(call) for call in calls if is_step(call)][-1:]
    hashes: Data = {key: agent[key] for key in ("templates", "earlier") if key in agent}
    return {**_chosen(agent["task"]), **(last[0] if last else {}), **hashes}


def score_text(scored: Data) -> str:
    """What an experiment made of a trial."""
    details = (f"{key}: {scored[key]}" for key in ("error", "expected", "notes") if scored[key])
    return "\n".join([f"{scored['score']:g}", *details])


def is_step(call: Data) -> bool:
    """Whether its messages were the agent's own. Those of a plain call are in its prompt."""
    return "message_count" in call.get("prompt", ())


def _chosen(fields: Data) -> Data:
    return {key: value for key, value in fields.items() if value is not None and key not in _NO_SETTINGS}


def summaries(sessions: list[SessionRow]) -> list[Data]:
    return list(_redacted(list(map(_summary, sessions)), _redactor(session.settings for session in sessions)))


def of_agent(agent_id: str, history: History) -> Data:
    """With its model calls, and the same for each of its children."""
    record = Record(history, history.session_of(agent_id), agent_id)

    def whole(agent: AgentRow) -> Data:
        below = {
            "model_calls": list(record.model_calls(agent.id)),
            "children": list(map(whole, record.children[agent.id])),
        }
        return record.agent(agent, decodes=False) | below

    return whole(record.agents[0])


def _redactor(settings: Iterable[Data]) -> Callable[[str], str]:
    """A command that only reads the store loads no configuration, so the sessions say which variables hold keys."""
    named = (model for one in settings for model in one.get("models", {}).get("named", {}).values())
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
    if not is_answer and isinstance(data.get("parts"), list):
        data = data | {"parts": _rejoined(data["parts"], redact)}
    found: Data = {}
    for at, (key, item) in enumerate(data.items()):
        name = redact(key) if is_answer else key
        found[f"{name} {at}" if name in found else name] = _redacted(item, redact, is_answer or key == "answer")
    return found


def _joined(messages: list[Data]) -> list[Data]:
    return [Message.from_dict(message).to_dict() for message in messages]


def _rejoined(parts: list[Any], redact: Callable[[str], str]) -> list[Any]:
    """A message's texts stay apart, so that a shared one is searched only once, unless a secret lies across them."""
    found = parts[:1]
    for part in parts[1:]:
        are_texts = isinstance(part, str) and isinstance(found[-1], str)
        if are_texts and redact(seam := found[-1][-_SEAM_CHARS:] + part[:_SEAM_CHARS]) != seam:
            found[-1] += part
        else:
            found.append(part)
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
