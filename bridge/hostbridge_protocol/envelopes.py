"""The `data` of each bridge message. Payloads and results are nested, so no key of theirs can route."""

from typing import Any, NamedTuple

from .errors import ForeignCode, HostError

VERSION = 1
HERE = "here-"  # begins the id of an agent's cell that runs in the person's kernel
PRINTED = "printed"  # the kind of the event that carries what a handler prints
TARGET = "host.request"
SESSION = "session"  # the comm id of what the host says outside any request
STANDING = "tools.serve"  # the one request that stays open, and that nothing waits for

Envelope = dict[str, Any]


class CellRef(NamedTuple):
    """The cell that a request came from."""

    id: str
    source: str


class Request(NamedTuple):
    type: str
    payload: dict[str, Any]
    cell: CellRef | None = None
    timeout: float | None = None
    args: list[Any] | None = None
    payer: str | None = None  # the agent whose call of a tool makes this request


def read_request(data: Envelope) -> Request:
    name, payload, cell, timeout = (
        data.get("type"),
        data.get("payload"),
        data.get("cell"),
        data.get("timeout"),
    )
    if type(name) is not str or not 0 < len(name) <= 256:
        raise HostError("a request needs a `type` of 1 to 256 characters", "protocol_error")
    if payload is not None and type(payload) is not dict:
        raise HostError("a request's `payload` must be an object", "protocol_error")
    if timeout is not None and not (type(timeout) in (int, float) and 0 <= timeout < 1e9):
        raise HostError("a request's `timeout` must be a number of seconds", "protocol_error")
    if type(data.get("args", [])) is not list:
        raise HostError("a request's `args` must be a list", "protocol_error")
    if (payer := data.get("payer")) is not None and type(payer) is not str:
        raise HostError("a request's `payer` must be an agent's id", "protocol_error")
    if cell is not None:
        if not (type(cell) is dict and type(cell.get("id")) is type(cell.get("source")) is str):
            raise HostError("a request's `cell` must hold an `id` and a `source`", "protocol_error")
        cell = CellRef(cell["id"], cell["source"])
    return Request(name, payload or {}, cell, timeout, data.get("args"), payer)


def success(result: Any) -> Envelope:
    return {"status": "ok", "result": result}


def failure(error: HostError) -> Envelope:
    return {"status": "error", "code": error.code, "error": str(error), "effects": error.effects}


def event(kind: str, fields: dict[str, Any]) -> Envelope:
    return {"kind": kind} | fields | {"kind": kind, "status": "event"}


def outcome(reply: Envelope) -> Any:
    """The reply's result, or the HostError that it stands for."""
    status = reply.get("status")
    if status == "ok":
        return reply.get("result")
    if status == "error":
        # A host that says nothing of effects has proved nothing about them.
        effects = reply.get("effects", "ambiguous")
        return HostError(str(reply.get("error")), ForeignCode(str(reply.get("code", "handler_error"))), effects)
    return HostError(f"the host replied with the unknown status {status!r}", "protocol_error", "ambiguous")
