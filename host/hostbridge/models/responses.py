"""pydantic-ai's response as a reply, or as the error that its ending amounts to."""

import json
from dataclasses import replace

import pydantic_core
from pydantic_ai import messages

from ..records.messages import Message, Reply, ToolCall
from .base import ModelError, refused
from .cleaning import encodable

# The words of compatible servers, which pydantic-ai leaves unmapped. Any other word means a reply that broke off.
_ENDINGS = {
    **dict.fromkeys(["stop", "eos", "eos_token", "end", "end_turn", "stop_sequence", "complete", "completed"], "stop"),
    **dict.fromkeys(["tool_call", "tool_calls", "tool_use", "function_call"], "tool_call"),
    **dict.fromkeys(["length", "max_tokens", "max_length", "max_output_tokens"], "length"),
    **dict.fromkeys(["model_context_window_exceeded", "model_length", "context_length_exceeded"], "context_full"),
    **dict.fromkeys(["content_filter", "content_filtered", "refusal", "safety", "sensitive"], "content_filter"),
    **dict.fromkeys(["guardrail_intervened", "prohibited_content", "blocklist", "recitation"], "content_filter"),
}


def reply_of(name: str, response: messages.ModelResponse, streamed: bool) -> Reply:
    details, reply = response.provider_details or {}, counts_of(response)
    word = str(details.get("finish_reason") or "")
    ending = _ENDINGS.get(word.lower()) or response.finish_reason or (None if word or streamed else "stop")
    if "content_filter" in (ending, response.finish_reason):
        reasons = (details.get(key) for key in ("finish_reason", "block_reason", "refusal_category", "refusal"))
        raise refused(name, ": ".join(str(reason) for reason in reasons if reason) or "content_filter", reply)
    if ending == "context_full":
        raise context_filled(name, reply)
    if ending in (None, "error") or response.state != "complete":
        cut = f"the reply of {name} was cut off" + (f" ({word})" if word else "")
        # With no word for its end, the stream itself broke, and the counts so far are not the last.
        raise ModelError(cut, retry_after=0, billed=True, counts=reply if word else None)
    text, interim = answer_text(response)
    calls = [ToolCall(call.tool_call_id, call.tool_name, _arguments(call)) for call in response.tool_calls]
    native = None
    if any(isinstance(part, messages.ThinkingPart) or part.provider_details for part in response.parts):
        native = encodable(messages.ModelMessagesTypeAdapter.dump_python([response]))
        native = pydantic_core.to_jsonable_python(native, bytes_mode="base64")
    message = Message("assistant", text, calls, truncated=ending == "length", interim=interim, native=native)
    return replace(reply, message=message)


def context_filled(name: str, counts: Reply) -> ModelError:
    return ModelError(f"the context of {name} filled up during its reply", "context_overflow", counts=counts)


def counts_of(response: messages.ModelResponse) -> Reply:
    usage, nothing = response.usage, Message("assistant", "")
    if usage.unmeasured_requests or not usage.total_tokens:
        return Reply(nothing)
    return Reply(nothing, usage.input_tokens, usage.output_tokens, usage.cache_read_tokens, usage.cache_write_tokens)


def answer_text(response: messages.ModelResponse) -> tuple[str, bool]:
    """The final answer alone, or else the model's commentary on its work; and whether it is that commentary."""
    rest = [part for part in response.parts if (part.provider_details or {}).get("phase") != "commentary"]
    if len(rest) == len(response.parts):
        return response.text or "", False
    final = replace(response, parts=rest).text or ""
    return (final, False) if final.strip() else (response.text or "", True)


def _arguments(call: messages.ToolCallPart) -> str:
    return call.args if call.args and isinstance(call.args, str) else json.dumps(call.args or {})
