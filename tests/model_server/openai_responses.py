"""OpenAI's Responses API. It stores nothing: reasoning must come back with its encrypted content."""

import itertools
import time

from .generation import pieces
from .openai_common import SYSTEM_ROLES, OpenAI, check_sampling, content_blocks, tool_blocks, usage_of
from .script import Asked, Block, Refuse, require
from .signing import seal, unseal

_INCOMPLETE = {"length": "max_output_tokens", "window": "max_output_tokens", "filter": "content_filter"}


class Responses(OpenAI):
    def read(self, body):
        items = body.get("input")
        require(items, "Missing required parameter: 'input'.", "missing_required_parameter")
        items = [{"role": "user", "content": items}] if isinstance(items, str) else items
        require(body.get("max_output_tokens", 16) >= 16, "Invalid 'max_output_tokens': expected a value >= 16.")
        check_sampling(body, (body.get("reasoning") or {}).get("effort"))
        _check_calls(items)
        _check_reasoning_is_in_place(items)
        blocks, thoughts = tool_blocks(body) + content_blocks("system", body.get("instructions") or None), []
        for item in items:
            if item.get("type") == "reasoning":
                thoughts.append(_thought(item))
                blocks.append(Block("thinking", thoughts[-1]))
            else:
                content = item.get("content") or item.get("arguments") or item.get("output")
                blocks += content_blocks(item.get("role", "tool"), content)
        system = [body.get("instructions"), *(item for item in items if item.get("role") in SYSTEM_ROLES)]
        messages = [item for item in items if item.get("role") not in SYSTEM_ROLES]
        step = sum(ours for ours, _ in itertools.groupby(messages, _is_the_models))
        return Asked(body, list(filter(None, system)), messages, blocks, step, body.get("max_output_tokens"), thoughts)

    def fit(self, asked, limit):
        message = "Your input exceeds the context window of this model. Please adjust your input and try again."
        require(asked.tokens < limit, message, "context_length_exceeded")

    def error_event(self, refuse, asked, written, bill):
        error = {"code": refuse.code or "server_error", "message": refuse.message}
        failed = _response(asked, written, "failed") | {
            "error": error,
            "usage": usage_of(written, bill, "input", "output"),
        }
        return {"type": "response.failed", "sequence_number": 0, "response": failed}

    def whole(self, asked, written, bill):
        reason = written.say.stop or _INCOMPLETE.get(written.ending)
        return _response(asked, written, "incomplete" if reason else "completed") | {
            "output": list(_output(asked, written)),
            "incomplete_details": reason and {"reason": reason},
            "usage": usage_of(written, bill, "input", "output"),
        }

    def events(self, asked, written, bill):
        whole, begun = self.whole(asked, written, bill), {"response": _response(asked, written, "in_progress")}
        events = [("created", begun), ("in_progress", begun)]
        for index, item in enumerate(whole["output"]):
            events += [(kind, {"output_index": index} | facts) for kind, facts in _item_events(item)]
        events.append((whole["status"], {"response": whole}))
        return [{"type": f"response.{kind}", "sequence_number": n} | facts for n, (kind, facts) in enumerate(events)]


def _is_the_models(item):
    return item.get("role") == "assistant" or item.get("type") in ("reasoning", "function_call")


def _check_calls(items):
    calls, answered = set(), set()
    for item in items:
        call_id = item.get("call_id")
        if item.get("type") == "function_call":
            require(call_id not in calls, f"Duplicate function call with call_id {call_id}.")
            calls.add(call_id)
        elif item.get("type") == "function_call_output":
            require(call_id in calls, f"No tool call found for function call output with call_id {call_id}.")
            answered.add(call_id)
    require(calls == answered, f"No tool output found for function call {min(calls - answered, default='')}.")


def _check_reasoning_is_in_place(items):
    """The items of one reply share the end of their ids."""
    ids = [item.get("id") or "" for item in items]
    for own, following in itertools.pairwise([*ids, ""]):
        reply = own.rpartition("_")[2]
        if own.startswith("rs_"):
            require(following.endswith(reply), f"Item '{own}' was provided without its required following item.")
        elif reply.endswith("r"):
            require(f"rs_{reply}" in ids, f"Item '{own}' was provided without its required 'reasoning' item.")


def _thought(item):
    if not item.get("encrypted_content"):
        raise Refuse(404, f"Item with id '{item['id']}' not found.")
    thought = unseal(item["encrypted_content"])
    require(thought, f"The encrypted content for item {item['id']} could not be verified.", "invalid_encrypted_content")
    return thought


def _output(asked, written):
    status = "incomplete" if written.ending in _INCOMPLETE else "completed"
    if written.thinking:
        summarised = (asked.body.get("reasoning") or {}).get("summary")
        summary = [{"type": "summary_text", "text": written.thinking[:80]}] if summarised else []
        sealed = seal(written.thinking) if "reasoning.encrypted_content" in asked.body.get("include", ()) else None
        yield {"type": "reasoning", "id": f"rs_{written.id}", "summary": summary, "encrypted_content": sealed}
    said = [("commentary", written.commentary), ("final_answer", written.text)]
    parts = [(phase, {"type": "output_text", "text": text, "annotations": []}) for phase, text in said if text]
    if written.say.refusal:
        parts.append(("final_answer", {"type": "refusal", "refusal": written.say.refusal}))
    for n, (phase, part) in enumerate(parts):
        message = {"type": "message", "id": f"msg_{n}_{written.id}", "role": "assistant", "status": status}
        yield message | {"phase": phase, "content": [part]}
    for n, (call_id, arguments) in enumerate(written.calls("call")):
        call = {"type": "function_call", "id": f"fc_{n}_{written.id}", "call_id": call_id, "name": "python"}
        yield call | {"arguments": arguments, "status": status}


def _item_events(item):
    emptied = {key: type(item[key])() for key in item.keys() & {"summary", "content", "arguments"}}
    yield "output_item.added", {"item": item | emptied | {"status": "in_progress"}}
    place = {"item_id": item["id"]}
    if item["type"] == "function_call":
        yield from _text_events("function_call_arguments", "arguments", item, place)
    for part in item.get("summary", ()):
        yield from _part_events("reasoning_summary_part", "reasoning_summary_text", part, place | {"summary_index": 0})
    for part in item.get("content", ()):
        yield from _part_events("content_part", part["type"], part, place | {"content_index": 0})
    yield "output_item.done", {"item": item}


def _part_events(kind, text_kind, part, place):
    field = "refusal" if "refusal" in part else "text"
    yield f"{kind}.added", place | {"part": part | {field: ""}}
    yield from _text_events(text_kind, field, part, place | ({"logprobs": []} if text_kind == "output_text" else {}))
    yield f"{kind}.done", place | {"part": part}


def _text_events(kind, field, holder, place):
    yield from ((f"{kind}.delta", place | {"delta": piece}) for piece in pieces(holder[field]))
    yield f"{kind}.done", place | {field: holder[field]}


def _response(asked, written, status):
    return {
        "id": f"resp_{written.id}",
        "object": "response",
        "created_at": int(time.time()),
        "model": asked.model,
        "status": status,
        "output": [],
        "parallel_tool_calls": True,
        "tool_choice": "auto",
        "tools": asked.body.get("tools", []),
    }
