"""A recorded session as JSON, written piece by piece so that its size does not matter."""

from collections.abc import Iterator
from typing import Any

from hostbridge_protocol import contexts, values

from ..records.rows import AgentRow, ModelCallRow, ReceiptRow, SessionRow
from ..store.blobs import each_text
from ..store.history import History
from ..util.secrets import redact
from . import answers


def summary(session: SessionRow) -> dict[str, Any]:
    return {**session._asdict(), "usage": session.usage.to_dict()}


def pieces(history: History, session_id: str) -> Iterator[str]:
    """Joined, these are one JSON object."""
    lists: dict[str, Iterator[dict[str, Any]]] = {
        "agents": (_agent(history, agent, session_id) for agent in history.agents(session_id)),
        "receipts": map(_receipt, history.receipts(session_id)),
        "model_calls": map(_model_call, history.model_calls(session_id)),
    }
    yield values.printable(summary(history.session(session_id)), 2).removesuffix("\n}")
    for name, items in lists.items():
        yield f',\n  "{name}": ['
        for number, item in enumerate(items):
            text = values.printable(item, None if name == "receipts" else 2)
            yield f"{',' * bool(number)}\n{text}".replace("\n", "\n    ")
        yield "\n  ]"
    yield "\n}\n"


def of_agent(agent_id: str, history: History) -> dict[str, Any]:
    """With its model calls, and the same for each of its children. Secrets are redacted as in an error."""
    session_id = history.session_of(agent_id)
    records: dict[str | None, dict[str, Any]] = {}
    for agent in history.agents(session_id):
        if agent.id == agent_id or agent.parent_id in records:
            calls = [_model_call(call) for call in history.model_calls(session_id, agent.id)]
            records[agent.id] = {**_agent(history, agent), "model_calls": calls, "children": []}
            if agent.id != agent_id:
                records[agent.parent_id]["children"].append(records[agent.id])
    return dict(each_text(records[agent_id], redact))


def _agent(history: History, agent: AgentRow, blobs_of: str | None = None) -> dict[str, Any]:
    """An answer in a blob is only described, unless `blobs_of` names its session: a live host decodes none."""
    if blobs_of:
        answer, found = answers.stored(history, blobs_of, agent.id)
    elif found := contexts.marker(answer := history.answer(agent.id)):
        answer = found.description
    return {
        **{key: value for key, value in agent._asdict().items() if key != "spec"},
        "task": agent.spec and agent.spec.model_dump(exclude_unset=True),
        "deleted": int(agent.deleted),
        "error": agent.error and agent.error._asdict(),
        "usage": agent.usage.to_dict(),
        **({"answer": answers.as_json(answer), "answer_data": found._asdict()} if found else {"answer": answer}),
        "messages": [message.to_dict() for message in history.messages(agent.id)],
        "cells": [cell._asdict() for cell in history.cells(agent.id)],
    }


def _receipt(row: ReceiptRow) -> dict[str, Any]:
    return {**dict(zip(row._fields[:-1], row, strict=False)), **vars(row.receipt)}


def _model_call(call: ModelCallRow) -> dict[str, Any]:
    facts = {key: getattr(call, key) for key in ("agent_id", "model", "started", "ended")}
    said = {"prompt": call.prompt, "reply": call.reply and call.reply.message.to_dict()} if call.prompt else {}
    return {**facts, "usage": call.usage.to_dict(), **said} | ({"replayed": True} if call.usage.replayed_calls else {})
