"""What the store holds, as it is read back."""

from typing import Any, NamedTuple

from hostbridge_protocol.runs import Receipt

from .agents import AgentSpec, Status
from .cells import Output
from .messages import Reply
from .usage import Usage


class Failure(NamedTuple):
    code: str
    message: str


def cause_of(error: str, name: str) -> str:
    """An agent's error, for a place that names the agent already."""
    return error.removeprefix(f"the agent {name} failed: ")


class Endpoint(NamedTuple):
    model: str
    base_url: str | None


class SessionRow(NamedTuple):
    id: str
    created: float
    status: str  # its last root agent's; or `notebook`, or `interrupted` if its host stopped while agents worked
    prompt: str
    agent_count: int
    usage: Usage
    seconds: float
    settings: dict[str, Any]


class AgentRow(NamedTuple):
    id: str
    parent_id: str | None
    name: str
    spec: AgentSpec | None  # None for the person
    status: Status
    deleted: bool
    started: float
    ended: float | None
    error: Failure | None
    usage: Usage


# The fields of a spec that say what an agent is to do, or who asked. The rest are its options.
NO_OPTIONS = {"prompt", "context", "cell_id", "cell_source", "folder"}


class CellRow(NamedTuple):
    agent_id: str
    number: int
    call_id: str | None
    code: str
    status: str  # `running` if the host stopped first
    started: float
    ended: float | None
    outputs: list[Output]


class ReceiptRow(NamedTuple):
    session_id: str
    agent_id: str | None
    run_id: str | None
    time: float
    receipt: Receipt


class ModelCallRow(NamedTuple):
    agent_id: str
    model: str
    started: float
    ended: float | None
    usage: Usage
    prompt: dict[str, Any] | None  # its settings and system prompt; its messages too, unless they are the agent's
    reply: Reply | None
    error: Failure | None


class FailedPrompt(NamedTuple):
    time: float
    position: int  # in its batch
    prompt: str
    code: str
    message: str


class Recorded(NamedTuple):
    reply: Reply
    usd: float


class Note(NamedTuple):
    version: int
    scope: str
    created: float
    text: str
    rolled_back: bool
