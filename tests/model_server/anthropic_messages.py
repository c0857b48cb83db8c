"""Anthropic's Messages API."""

import contextlib
import json
import math
import re
from datetime import UTC, datetime, timedelta

from .caching import LONG_TTL_S, SHORT_TTL_S
from .generation import pieces
from .models import model_named
from .script import Asked, Block, Refuse, billed_text, images_in, parts_of, require
from .signing import signature

_LOOKBACK_BLOCKS = 20
_MOST_MARKERS = 4
_MOST_IMAGES = 100
_STOP_REASONS = {
    "stop": "end_turn",
    "calls": "tool_use",
    "length": "max_tokens",
    "window": "model_context_window_exceeded",
    "filter": "refusal",
    "refusal": "refusal",
}
_ERROR_TYPES = {
    401: "authentication_error",
    402: "billing_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    529: "overloaded_error",
}
_BUCKETS = {"requests": "requests", "tokens": "input-tokens", "output_tokens": "output-tokens"}


class Messages:
    context_tokens = None
    strict = True

    def authenticate(self, headers, key):
        if headers.get("x-api-key") != key and headers.get("authorization") != f"Bearer {key}":
            raise Refuse(401, "invalid x-api-key")

    def read(self, body):
        messages = body.get("messages")
        require(messages, "messages: at least one message is required")
        require(body.get("max_tokens"), "max_tokens: Field required")
        _check_settings(body)
        _check_calls(messages)
        count = len(list(images_in(messages)))
        require(count <= _MOST_IMAGES, f"too much media: 0 document pages + {count} images > {_MOST_IMAGES}")
        blocks = [_block("tools", tool) for tool in body.get("tools", ())]
        blocks += [_block("system", part) for part in parts_of(body.get("system") or None)]
        thoughts = []
        for m, message in enumerate(messages):
            require(message["content"], f"messages.{m}: all messages must have non-empty content")
            for p, part in enumerate(parts := parts_of(message["content"])):
                if part["type"] == "text":
                    require(part["text"].strip(), "messages: text content blocks must contain non-whitespace text")
                if part["type"] != "thinking":
                    blocks.append(_block(message["role"], part))
                elif _is_valid(part, blocks, body, f"messages.{m}.content.{p}"):
                    thoughts.append(part["thinking"])
                    blocks.append(Block("thinking", part["thinking"]))
            require(parts[-1]["type"] != "thinking", f"messages.{m}: The final block cannot be `thinking`.")
        if ttl_s := _ttl_s(body):
            blocks[-1] = blocks[-1]._replace(ttl_s=ttl_s)
        markers = [block.ttl_s for block in blocks if block.ttl_s]
        require(len(markers) <= _MOST_MARKERS, "A maximum of 4 blocks with cache_control may be provided.")
        require(markers == sorted(markers, reverse=True), "a ttl='1h' block must not come after a ttl='5m' block")
        step = sum(message["role"] == "assistant" for message in messages)
        return Asked(body, body.get("system"), messages, blocks, step, body["max_tokens"], thoughts)

    def fit(self, asked, limit):
        require(asked.tokens < limit, f"prompt is too long: {asked.tokens} tokens > {limit} maximum")

    def look_up(self, cache, asked):
        return cache.at_markers(asked, model_named(asked.model).cache_minimum, _LOOKBACK_BLOCKS)

    def wanted(self, asked, bill):
        return {"requests": 1, "tokens": bill.input_tokens - bill.cache_read_tokens, "output_tokens": 1}

    def limit_headers(self, buckets):
        headers = {}
        for name, bucket in buckets.items():
            full = datetime.now(UTC) + timedelta(seconds=math.ceil(bucket.seconds_until(bucket.size)))
            facts = {"limit": bucket.size, "remaining": bucket.remaining, "reset": f"{full:%Y-%m-%dT%H:%M:%SZ}"}
            headers |= {f"anthropic-ratelimit-{_BUCKETS[name]}-{fact}": value for fact, value in facts.items()}
        return headers

    def limited(self, name, bucket, wanted, wait_s):
        limit = f"{bucket.size:,} {_BUCKETS[name].replace('-', ' ')} per minute"
        message = f"This request would exceed your organization's rate limit of {limit}."
        return Refuse(429, message, headers={"retry-after": math.ceil(wait_s)})

    def overloaded(self):
        return Refuse(529, "Overloaded")

    def error(self, refuse):
        kind = _ERROR_TYPES.get(refuse.status, "api_error" if refuse.status >= 500 else "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": refuse.message}}

    def error_event(self, refuse, asked, written, bill):
        return self.error(refuse)

    def whole(self, asked, written, bill):
        content = [block for block, _ in _content(asked, written)]
        return _message(asked, written, _usage(bill)) | {"content": content} | _ending(written)

    def events(self, asked, written, bill):
        yield {"type": "message_start", "message": _message(asked, written, _usage(bill) | {"output_tokens": 1})}
        yield {"type": "ping"}
        for index, (block, deltas) in enumerate(_content(asked, written)):
            empty = {key: type(block[key])() for key in block.keys() & {"text", "thinking", "signature", "input"}}
            yield {"type": "content_block_start", "index": index, "content_block": block | empty}
            yield from ({"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas)
            yield {"type": "content_block_stop", "index": index}
        counts = {key: count for key, count in _usage(bill).items() if key != "cache_creation"}
        yield {"type": "message_delta", "delta": _ending(written), "usage": counts}
        yield {"type": "message_stop"}


def _check_settings(body):
    thinking = body.get("thinking") or {}
    if thinking.get("type") == "enabled":
        require(thinking["budget_tokens"] >= 1024, "thinking.budget_tokens: Input should be at least 1024")
        require(body["max_tokens"] > thinking["budget_tokens"], "`max_tokens` must be greater than `budget_tokens`.")
        for message in body["messages"][-2:-1]:
            parts = parts_of(message["content"])
            thought = any(part["type"] == "tool_use" and part["id"].endswith("r") for part in parts)
            require(not thought or parts[0]["type"] == "thinking", "Expected `thinking`, but found `tool_use`.")
    if thinking.get("type") in ("enabled", "adaptive"):
        require(body.get("temperature", 1) == 1, "`temperature` may only be set to 1 when thinking is enabled.")


def _check_calls(messages):
    seen, waiting = set(), []
    for m, message in enumerate([*messages, {"content": []}]):
        parts = parts_of(message["content"])
        results = [part["tool_use_id"] for part in parts if part["type"] == "tool_result"]
        require(set(results) <= set(waiting), f"messages.{m}: unexpected `tool_use_id` found in `tool_result` blocks")
        require(len(set(results)) == len(results), f"messages.{m}: each tool_use must have a single result.")
        leading = {part.get("tool_use_id") for part in parts[: len(waiting)]}
        unanswered = f"messages.{m - 1}: `tool_use` ids were found without `tool_result` blocks immediately after"
        require(leading == set(waiting), unanswered)
        waiting = [part["id"] for part in parts if part["type"] == "tool_use"]
        for call_id in waiting:
            require(re.fullmatch(r"[a-zA-Z0-9_-]+", call_id), f"messages.{m}: tool_use.id: String should match pattern")
            require(call_id not in seen, f"messages.{m}: `tool_use` ids must be unique")
            seen.add(call_id)


def _is_valid(part, before, body, place):
    """False for a block that the request allows to be dropped."""
    own, _, bound = part["signature"].partition(".")
    invalid = f"{place}: Invalid `signature` in `thinking` block."
    require(own == signature(part["thinking"]), invalid)
    if not bound or bound == _binding(before):
        return True
    drop = (body.get("thinking") or {}).get("block_binding", {}).get("prefix_mismatch_behavior") == "drop_block"
    require(drop, f"{invalid} The block is bound to a different conversation.")
    return False


def _binding(blocks):
    return signature(json.dumps([block[:2] for block in blocks]))


def _block(role, part):
    bare = {key: value for key, value in part.items() if key != "cache_control"}
    is_text = part.get("type") in ("text", "tool_result", "image")
    return Block(role, billed_text(part) if is_text else json.dumps(bare, ensure_ascii=False), _ttl_s(part))


def _ttl_s(holder):
    marker = holder.get("cache_control")
    return marker and (LONG_TTL_S if marker.get("ttl") == "1h" else SHORT_TTL_S)


def _content(asked, written):
    """Each block, with the deltas that make it."""
    if thinking := written.thinking:
        signed = signature(thinking) + (f".{_binding(asked.blocks)}" if model_named(asked.model).binds_thinking else "")
        deltas = [{"type": "thinking_delta", "thinking": piece} for piece in pieces(thinking)]
        block = {"type": "thinking", "thinking": thinking, "signature": signed}
        yield block, [*deltas, {"type": "signature_delta", "signature": signed}]
    for text in filter(None, [written.commentary, written.text]):
        yield {"type": "text", "text": text}, [{"type": "text_delta", "text": piece} for piece in pieces(text)]
    for call_id, arguments in written.calls("toolu"):
        block = {"type": "tool_use", "id": call_id, "name": "python", "input": {}}
        with contextlib.suppress(ValueError):
            block["input"] = json.loads(arguments)
        yield block, [{"type": "input_json_delta", "partial_json": piece} for piece in ["", *pieces(arguments)]]


def _message(asked, written, usage):
    fixed = {"type": "message", "role": "assistant", "content": [], "stop_reason": None, "stop_sequence": None}
    return {"id": f"msg_{written.id}", "model": asked.model, "usage": usage} | fixed


def _ending(written):
    ending = {"stop_reason": written.say.stop or _STOP_REASONS[written.ending], "stop_sequence": None}
    if written.say.refusal:
        ending["stop_details"] = {"type": "refusal", "category": "general_harms", "explanation": written.say.refusal}
    return ending


def _usage(bill):
    short = bill.cache_write_tokens - bill.long_write_tokens
    return {
        "input_tokens": bill.plain_tokens,
        "output_tokens": bill.output_tokens,
        "cache_read_input_tokens": bill.cache_read_tokens,
        "cache_creation_input_tokens": bill.cache_write_tokens,
        "cache_creation": {"ephemeral_5m_input_tokens": short, "ephemeral_1h_input_tokens": bill.long_write_tokens},
    }
