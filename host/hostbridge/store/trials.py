"""What the agents of an experiment have done and cost, in whichever session they worked. All of it blocks."""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from ..records.agents import AgentSpec, Status
from ..records.rows import AgentRow, Failure
from ..records.usage import Usage
from .blobs import BlobReader
from .history import History

EFFORT = "Effort"  # the state that holds an agent's time at work, and more that only an experiment needs
SCORED = "Scored"  # the state that holds what an experiment made of its answer
_BELOW = (
    "WITH RECURSIVE kin AS MATERIALIZED (SELECT id, parent_id FROM agents WHERE session_id IN "
    "(SELECT session_id FROM agents WHERE id IN (SELECT value FROM json_each(?1)))), "
    "below(top, id) AS (SELECT value, value FROM json_each(?1) UNION ALL "
    "SELECT top, kin.id FROM below JOIN kin ON parent_id = below.id) "
    "SELECT top, usage FROM below JOIN model_calls ON agent_id = below.id"
)


class Trial(NamedTuple):
    id: str
    session_id: str
    name: str
    model: str
    status: Status
    error: Failure | None
    usage: Usage  # with all below it
    seconds: float
    has_failed_by_itself: bool
    was_resumed: bool


def find(agent_ids: Sequence[str], history: History) -> dict[str, Trial]:
    """Those of them that are still on the record."""
    query, ids = history.database.query, json.dumps(agent_ids)
    usage = dict.fromkeys(agent_ids, Usage())
    for row in query(_BELOW, ids):
        usage[row["top"]] += Usage(**json.loads(row["usage"]))
    found = {}
    for row in query(
        "SELECT id, session_id, name, json_extract(task, '$.model'), status, error, value FROM agents "
        "LEFT JOIN state ON agent_id = id AND key = ? WHERE id IN (SELECT value FROM json_each(?))",
        EFFORT,
        ids,
    ):
        error, effort = row["error"] and Failure(**json.loads(row["error"])), json.loads(row["value"] or "{}")
        spent = usage[row["id"]] + Usage(**effort.get("inherited", {}))
        marks = bool(error and effort.get("own")), effort.get("resumed", False)
        found[row["id"]] = Trial._make((*row[:5], error, spent, effort.get("seconds", 0.0), *marks))
    return found


def view(trial: Trial, last_cells: int, history: History) -> dict[str, Any]:
    (row,) = history.database.query("SELECT * FROM agents WHERE id = ?", trial.id)
    spec = AgentSpec.model_validate(BlobReader(history.database, trial.session_id).json(row["task"]))
    facts = trial.status, False, row["started"], row["ended"], trial.error, trial.usage
    return history.view(AgentRow(trial.id, row["parent_id"], trial.name, spec, *facts), last_cells)
