"""What an agent's calls of `rlm` came to. In its exported notebook the kernel's `replaying.py` answers from these."""

import hashlib
from collections.abc import Iterator
from typing import Any

from hostbridge_protocol import contexts

from ..agents.agent import Turn
from ..models.plain import readings_of
from ..records.messages import Message
from ..records.rows import AgentRow
from .record import Data, Record

_OF_A_CALL = ("temperature", "thinking", "output_schema")
_OF_A_CHILD = ("model", "instructions", *_OF_A_CALL)


def of_children(record: Record, children: list[AgentRow]) -> Iterator[Data]:
    """Not of one that took more messages: only its last answer is kept."""
    for child in children:
        assert child.spec is not None
        if child.ended and not child.spec.conversation and Turn.__name__ not in record.history.state(child.id):
            answer = record.history.answer(child.id)
            outcome = {"error": child.error._asdict()} if child.error else {"answer": answer}
            options = {key: getattr(child.spec, key) for key in _OF_A_CHILD}
            facts = {"id": child.id, "name": child.name, "status": child.status, "options": options, **outcome}
            given = [child.spec.context.handle] if child.spec.context else []
            yield record.clean(facts) | {"prompt": _hash(record.redact(child.spec.prompt)), "given": given}


def of_plain_calls(calls: list[Data], failed_prompts: list[Data]) -> list[Data]:
    """One for each time that a prompt was asked. A mended reply takes the place of the one that it mends."""
    found: dict[str, list[Data]] = {}
    for call in calls:
        prompt, reply = call.get("prompt", {}), call.get("reply")
        if "messages" not in prompt or not reply or reply.get("truncated") or not reply["text"].strip():
            continue
        first, *mending = map(Message.from_dict, prompt["messages"])
        earlier = found.setdefault(digest := _hash(first.text), [])
        if mending and (refused := next((one for one in earlier if one["text"] == mending[-2].text), None)):
            earlier.remove(refused)
        schema, system = prompt.get("output_schema"), prompt["system"]
        options = {"model": call["model"], **{key: prompt.get(key) for key in _OF_A_CALL}}
        earlier.append(
            {
                "prompt": digest,
                "given": [hashlib.sha256(image.data).hexdigest() for image in first.images],
                # The last paragraph then asks for the schema.
                "options": options | {"system": system if schema is None else system.rpartition("\n\n")[0]},
                "text": reply["text"],
                "answer": reply["text"] if schema is None else _value(reply["text"], schema),
            }
        )
    for failed in failed_prompts:
        earlier = found.setdefault(digest := _hash(failed["prompt"]), [])
        asked = earlier.pop() if earlier and failed["code"] == "invalid_result" else {"given": [], "options": {}}
        error = {key: failed[key] for key in ("code", "message")}
        earlier.append({"prompt": digest, "given": asked["given"], "options": asked["options"], "error": error})
    return [{key: item for key, item in one.items() if key != "text"} for some in found.values() for one in some]


def handles(replies: list[Data]) -> list[str]:
    """Of the answers that are in blobs."""
    return [found.handle for one in replies if (found := contexts.marker(one.get("answer")))]


def _value(text: str, schema: Any) -> Any:
    *_, value = readings = readings_of(text)
    wants_text = isinstance(schema, dict) and schema.get("type") == "string"
    return readings[0] if wants_text and not isinstance(value, str) else value


def _hash(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()
