"""OpenAI's Chat Completions API, in a dialect."""

import itertools
import json
import time
from dataclasses import replace

from .generation import pieces
from .models import model_named
from .openai_common import SYSTEM_ROLES, OpenAI, check_sampling, content_blocks, tool_blocks, usage_of
from .script import TOKEN_BYTES, Asked, Block, images_in, require

_FINISH_REASONS = {"length": "length", "window": "length", "filter": "content_filter"}


class Chat(OpenAI):
    def __init__(self, dialect):
        self.dialect = dialect
        self.strict, self.context_tokens = dialect.strict, dialect.context_tokens

    def read(self, body):
        require(body.get("messages"), "Invalid 'messages': empty array.", "empty_array")
        system = [message for message in body["messages"] if message["role"] in SYSTEM_ROLES]
        messages = [message for message in body["messages"] if message["role"] not in SYSTEM_ROLES]
        if self.strict:
            _check_settings(body)
            _check_calls(messages)
        self._check_images(messages)
        pairs = itertools.pairwise(message["role"] for message in messages)
        require(
            self.dialect.user_after_tool or ("tool", "user") not in pairs, "Unexpected role 'user' after role 'tool'"
        )
        blocks = tool_blocks(body)
        for message in body["messages"]:
            calls = [Block("assistant", call["function"]["arguments"]) for call in message.get("tool_calls", ())]
            require(calls or message.get("content") is not None, "Invalid value for 'content': expected a string.")
            blocks += content_blocks(message["role"], message.get("content")) + calls
        step = sum(message["role"] == "assistant" for message in messages)
        max_tokens = next((body[field] for field in self.dialect.length_fields if field in body), None)
        thoughts = (message.get("reasoning") or message.get("reasoning_content") for message in messages)
        return Asked(body, system, messages, blocks, step, max_tokens, filter(None, thoughts))

    def _check_images(self, messages):
        others = [message for message in messages if message["role"] != "user"]
        require(not any(images_in(others)), "Image URLs are only allowed for messages with role 'user'.")
        count, most = len(list(images_in(messages))), self.dialect.most_images
        if count and self.dialect.no_vision:
            raise replace(self.dialect.no_vision)
        require(count <= most, f"At most {most} image(s) may be provided in one request.")

    def fit(self, asked, limit):
        dialect = self.dialect
        count = asked.tokens + ((dialect.reply_must_fit and asked.max_tokens) or 0)
        if count >= limit and dialect.overflow:
            raise dialect.overflow(count, limit)
        blocks = asked.blocks
        oldest = sum(block.role in ("tools", *SYSTEM_ROLES) for block in blocks)
        while asked.tokens >= limit and oldest < len(blocks) - 1:
            del blocks[oldest]
        if asked.tokens >= limit:  # the last message is too long by itself
            asked.blocks = [Block("user", blocks[-1].text[-limit // 2 * TOKEN_BYTES :])]

    def error_event(self, refuse, asked, written, bill):
        return refuse.body or self.error(refuse)

    def whole(self, asked, written, bill):
        message = {"role": "assistant", "content": None, "refusal": None} | self._texts(written)
        if calls := _calls(written):
            message["tool_calls"] = calls
        choice = {"index": 0, "message": message, "finish_reason": self._finish_reason(written)}
        return self._envelope(asked, written, "chat.completion") | {
            "choices": [choice],
            "usage": usage_of(written, bill, "prompt", "completion"),
        }

    def events(self, asked, written, bill):
        dialect, usage = self.dialect, usage_of(written, bill, "prompt", "completion")
        envelope = self._envelope(asked, written, "chat.completion.chunk")
        deltas = [{"role": "assistant", "content": ""}]
        deltas += [{field: piece} for field, text in self._texts(written).items() for piece in pieces(text)]
        for n, call in enumerate(_calls(written)):
            index = {} if dialect.call_index(n) is None else {"index": dialect.call_index(n)}
            deltas += [{"tool_calls": [index | piece]} for piece in self._call_pieces(call)]
        choices = [{"delta": delta, "finish_reason": None} for delta in deltas]
        choices.append(
            {"delta": None if dialect.null_last_delta else {}, "finish_reason": self._finish_reason(written)}
        )
        for n, choice in enumerate(choices):
            so_far = {"usage": usage | {"completion_tokens": min(n, bill.output_tokens)}}
            yield envelope | {"choices": [{"index": 0} | choice]} | (so_far if dialect.running_usage else {})
        if (asked.body.get("stream_options") or {}).get("include_usage"):
            yield envelope | {"choices": [], "usage": usage}
        yield "[DONE]"

    def _texts(self, written):
        field, text = self.dialect.reasoning_field, written.commentary + written.text
        if field == "content" and written.thinking:
            closed = text or written.arguments or written.ending == "stop"
            text = written.thinking + (f"\n</think>\n\n{text}" if closed else "")
        texts = {field: written.thinking} | {"content": text, "refusal": written.say.refusal}
        return {field: text for field, text in texts.items() if field and text}

    def _call_pieces(self, call):
        dialect, function = self.dialect, call["function"]
        if dialect.object_arguments:
            return [call | {"function": function | {"arguments": json.loads(function["arguments"])}}]
        if dialect.whole_calls:
            return [call]
        parts = ["", *pieces(function["arguments"])]
        headed = [call | {"function": function | {"arguments": part}} for part in parts]
        bare = [{"function": {"arguments": part}} for part in parts]
        return headed if dialect.repeats_call_head else [headed[0], *bare[1:]]

    def _finish_reason(self, written):
        usual = self.dialect.calls_word if written.ending == "calls" else self.dialect.stop_word
        return written.say.stop or _FINISH_REASONS.get(written.ending, usual)

    def _envelope(self, asked, written, kind):
        facts = {"created": int(time.time()), "model": asked.model, "system_fingerprint": self.dialect.fingerprint}
        return {"id": f"chatcmpl-{written.id}", "object": kind} | facts


def _check_settings(body):
    name, effort = body["model"], body.get("reasoning_effort")
    check_sampling(body, effort)
    if model_named(name).reasons:
        instead = "Unsupported parameter: 'max_tokens' is not supported with this model. Use 'max_completion_tokens'."
        require("max_tokens" not in body, instead, "unsupported_parameter")
    if model_named(name).current and body.get("tools"):
        require(
            effort == "none",
            f"Function tools with reasoning_effort are not supported for {name} in /v1/chat/completions. "
            "To use function tools, use /v1/responses or set reasoning_effort to 'none'.",
        )


def _check_calls(messages):
    waiting = set()
    for message in [*messages, {"role": "user"}]:
        if message["role"] == "tool":
            stray = "Messages with role 'tool' must be a response to a preceding message with 'tool_calls'."
            require(message["tool_call_id"] in waiting, stray)
            waiting.remove(message["tool_call_id"])
            continue
        require(not waiting, f"These tool_call_ids did not have response messages: {', '.join(sorted(waiting))}")
        ids = [call["id"] for call in message.get("tool_calls", ())]
        require(len(waiting := set(ids)) == len(ids), "Invalid parameter: Duplicate value for 'tool_call_id'.")


def _calls(written):
    return [
        {"id": call_id, "type": "function", "function": {"name": "python", "arguments": arguments}}
        for call_id, arguments in written.calls("call")
    ]
