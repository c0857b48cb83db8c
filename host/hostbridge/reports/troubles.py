"""What went wrong in an agent's record, each with a cause that its like share."""

import collections
import re
from collections.abc import Iterator
from typing import Literal, NamedTuple

from hostbridge_protocol.text import one_line

from ..records.agents import UNFINISHED
from ..records.rows import cause_of
from .record import Data, Record

# The first four left someone with no good answer. After the others, work may have gone on well.
Kind = Literal["failed", "prompt", "stopped", "score", "cell", "call", "handler"]

_PARTICULAR = re.compile(r"""\d+(?:[.,]\d+)*|(?<!\w)'[^']*'|"[^"]*\"""")
_CAUSE_CHARS, _MESSAGE_CHARS = 100, 400


class Trouble(NamedTuple):
    kind: Kind
    cause: str  # the message without its numbers and quotations
    message: str
    step: str = ""  # where on the agent's page
    times: int = 1


def of_agent(agent: Data, calls: list[Data], is_live: bool) -> Iterator[Trouble]:
    if error := agent["error"]:
        named = f"the agent {agent['name']} "
        message = cause_of(error["message"], agent["name"]).removeprefix(f"{named}was ").replace(named, "this agent ")
        yield _trouble("failed" if agent["status"] == "failed" else "stopped", error["code"], message)
    elif agent["task"] and agent["status"] in UNFINISHED and not is_live:
        yield _trouble("stopped", "interrupted", "its host stopped first; `hostbridge sessions resume` goes on")
    elif (scored := agent.get("scored")) and scored["fell_short"]:
        variant = agent["name"].partition("/")[0]
        trouble = _trouble("score", f"{variant} scored {scored['score']:g}", scored["error"] or "")
        yield trouble._replace(cause=f"{variant} {trouble.cause}")  # variants may differ only by a number
    for number, failed in enumerate(agent.get("failed_prompts", ()), 1):
        yield _trouble("prompt", failed["code"], failed["message"], f"prompt/{number}")
    for cell in agent["cells"]:
        if cell["status"] not in ("ok", "running"):
            errors = [(one["ename"], one["evalue"]) for one in cell["outputs"] if one["output_type"] == "error"]
            name, text = errors[-1] if errors and cell["status"] != "timeout" else (cell["status"], "")
            yield _trouble("cell", name, text, f"cell/{cell['number']}")
    # An attempt whose error became that of its agent or its prompt is no news, and nor is one that was stopped.
    told = {one_line(one["message"], _MESSAGE_CHARS) for one in agent.get("failed_prompts", ())}
    ended_with = agent["error"]["message"] if agent["error"] else ""
    for number, call in enumerate(calls, 1):
        if (error := error_of(call)) is None or error["code"] == "cancelled":
            continue
        if one_line(error["message"], _MESSAGE_CHARS) not in told and not ended_with.endswith(error["message"]):
            yield _trouble("call", error["code"], error["message"], f"call/{number}")


def error_of(call: Data) -> Data | None:
    """Of a model call that has ended without a whole reply."""
    if (reply := call.get("reply")) and reply.get("truncated"):
        return {"code": "output_truncated", "message": "the reply was cut off at the length limit"}
    if call["ended"] and "prompt" in call and not reply:
        return call.get("error") or {"code": "model_error", "message": "its cause was not recorded"}
    return None


def of_requests(record: Record) -> dict[str | None, list[Trouble]]:
    """By agent. Those that wait for models and agents fail with them, and are left out."""
    failed = collections.Counter(
        (row.agent_id, row.receipt.capability, row.receipt.outcome, row.receipt.code)
        for row in record.history.receipts(record.session_id)
        if row.receipt.outcome != "ok"
        and not (row.receipt.dispatched and row.receipt.capability in ("rlm.ask", "rlm.result", "rlm.send", "rlm.map"))
    )
    found = collections.defaultdict(list)
    for (agent_id, name, outcome, code), times in failed.items():
        unknown = ", and its outcome is unknown" * (outcome == "ambiguous")
        message = f"{one_line(record.redact(name), 100)}: {code or 'it never ended'}{unknown}"
        found[agent_id].append(Trouble("handler", message, message, times=times))
    return found


def _trouble(kind: Kind, name: str, text: str, step: str = "") -> Trouble:
    message = one_line(f"{name}: {text}" if text else name, _MESSAGE_CHARS)
    return Trouble(kind, _PARTICULAR.sub("…", message)[:_CAUSE_CHARS], message, step)
