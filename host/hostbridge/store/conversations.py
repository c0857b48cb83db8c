"""An agent's history, to go on with: in its own session, or as a copy in a later one. All of it blocks."""

import json
from typing import NamedTuple

from ..records.agents import AgentSpec, Status
from ..records.messages import Message
from ..records.rows import CellRow
from . import blobs
from .blobs import BlobReader
from .database import Statement
from .history import History

_SYSTEM = "System"  # the state that holds a copy's system prompt, until it has made a call of its own
_IDS = ("id", "session_id")
_INHERITED = ("Lineage", "Turn", "Given", "Elsewhere", "GoalState", "CompactState")
_LAST_MESSAGE = "(SELECT time FROM messages WHERE agent_id = agents.id ORDER BY rowid DESC LIMIT 1)"


class Earlier(NamedTuple):
    id: str
    session_id: str
    name: str
    status: Status
    error: str | None  # its code
    spec: AgentSpec
    active: float  # the time of its last message


def past(agent_id: str, history: History) -> tuple[list[Message], list[CellRow], tuple[str, bool] | None]:
    return history.messages(agent_id), history.cells(agent_id), _system(agent_id, history)


def with_progress(agent_ids: list[str], history: History) -> dict[str, Earlier]:
    """Those that have been paid for a step."""
    replied = (
        "EXISTS (SELECT 1 FROM messages WHERE agent_id = agents.id AND json_extract(body, '$.role') = 'assistant')"
    )
    where = f"id IN (SELECT value FROM json_each(?)) AND {replied}"
    return {one.id: one for one in _find(history, where, -1, json.dumps(agent_ids))}


def of_people(folder: str, name: str | None, limit: int, history: History) -> list[Earlier]:
    """Conversations that a person began, the latest first: in this folder, or anywhere by its id or its session's."""
    where = "json_extract(task, '$.folder') = ?1"
    if name:
        ends = " OR ".join(f"substr({one}, 1, length(?1)) = ?1 OR substr({one}, -length(?1)) = ?1" for one in _IDS)
        where = f"json_extract(task, '$.folder') NOTNULL AND ({ends})"
    return _find(history, f"NOT deleted AND {where}", limit, name or folder)


def copy(earlier: Earlier, session_id: str, agent_id: str, history: History) -> dict[str, str]:
    """Give an agent the other's messages, cells and state, in one transaction. Returns the state."""
    database, both = history.database, (agent_id, earlier.id)
    state = {key: value for key, value in history.state(earlier.id).items() if key in _INHERITED}
    state.setdefault("Lineage", json.dumps(earlier.id))
    if system := _system(earlier.id, history):
        state[_SYSTEM] = json.dumps(system)
    texts = "SELECT body FROM messages WHERE agent_id = ?1 UNION ALL "
    texts += "SELECT code || outputs FROM cells WHERE agent_id = ?1"
    hashes = {one for (text,) in database.query(texts, earlier.id) for one in blobs.named_in(text)}
    cell = "number, call_id, code, status, started, ended, outputs"
    blob = "INSERT OR IGNORE INTO blobs SELECT ?, hash, data FROM blobs WHERE session_id = ? AND hash = ?"
    statements: list[Statement] = [
        ("INSERT INTO messages SELECT ?, time, body FROM messages WHERE agent_id = ? ORDER BY rowid", both),
        (f"INSERT INTO cells SELECT ?, {cell} FROM cells WHERE agent_id = ?", both),
        *(("INSERT OR REPLACE INTO state VALUES (?, ?, ?)", (agent_id, *item)) for item in state.items()),
        *((blob, (session_id, earlier.session_id, one)) for one in hashes),
    ]
    database.commit(statements)
    return state


def _system(agent_id: str, history: History) -> tuple[str, bool] | None:
    own, inherited = history.system_prompt(agent_id), history.state(agent_id).get(_SYSTEM)
    return own or (tuple(json.loads(inherited)) if inherited else None)


def _find(history: History, where: str, limit: int, parameter: str) -> list[Earlier]:
    sql = (
        f"SELECT id, session_id, name, status, json_extract(error, '$.code'), task, {_LAST_MESSAGE} AS active "
        f"FROM agents WHERE {where} AND active NOTNULL ORDER BY active DESC, rowid DESC LIMIT {limit}"
    )
    found = []
    for row in history.database.query(sql, parameter):
        spec = AgentSpec.model_validate(BlobReader(history.database, row["session_id"]).json(row["task"]))
        found.append(Earlier._make((*row[:5], spec, row["active"])))
    return found
