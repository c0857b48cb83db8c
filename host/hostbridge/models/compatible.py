"""Makes up for what servers that speak OpenAI's chat format do differently."""

import contextlib
import itertools
import json
import re
from collections.abc import AsyncIterable, AsyncIterator
from dataclasses import dataclass, field
from typing import Any

from pydantic_ai.models import Model

from ..records.messages import Prompt, Reply
from .base import ModelError
from .responses import context_filled

# Tokenizers cut text at least at these places before they look anything up.
_PIECES = re.compile(r"[^\w\s]?[^\W\d]+|\d{1,3}|[^\w\s]+")
_SURELY_COUNTED = 0.8  # of the pieces
_SMALLEST_CONTEXT = 2048
_CONTEXT_STEP = 1024
_LISTING_S = 2
_STREAMED = {
    # Without this, a stream that is cut short is reported as a finished reply.
    "openai_chat_streaming_requires_finish_reason": True,
    # Counts that come with several chunks are totals so far, and must not be added up.
    "openai_chat_streaming_repeats_usage_totals": True,
}
# In a reply that is not streamed, pydantic-ai would cut out a think tag wherever it is mentioned.
_UNSTREAMED = {"thinking_tags": ("\0think\0", "\0/think\0")}


async def listed_context_tokens(model: Any) -> int | None:
    """llama.cpp and vLLM give their context size in their list of models."""
    with contextlib.suppress(Exception):  # a server need not have the list, nor keep to its shape
        listed = (await model.client.with_options(max_retries=0, timeout=_LISTING_S).models.list()).data
        facts = next(one for one in listed if one.id == model.model_name or len(listed) == 1).to_dict()
        return int(facts.get("max_model_len") or facts["meta"]["n_ctx"]) or None
    return None


class ChatRepairs:
    """Makes a chat model anew, once for streams and once for whole replies. All three share one client."""

    def __init__(self, model: Any) -> None:
        self._is_ollama = model.system == "ollama"
        repaired = self._subclass(type(model), model.streamed_response_cls)
        name, provider, profile = model.model_name, model.provider, model.profile | _STREAMED
        self.streamed: Model = repaired(name, provider=provider, profile=profile)
        self.unstreamed: Model = repaired(name, provider=provider, profile=profile | _UNSTREAMED)

    def _subclass(self, model_class: Any, stream_class: Any) -> Any:
        """pydantic-ai's hooks are methods to override, and each provider may have classes of its own."""
        noting_server, repaired = self._noting_server, self._repaired

        class RepairedStream(stream_class):  # type: ignore[misc]
            def validate_chunks(self) -> AsyncIterable[Any]:
                return repaired(super().validate_chunks())

        class RepairedModel(model_class):  # type: ignore[misc]
            streamed_response_cls = RepairedStream

            def validate_completion(self, response: Any) -> Any:
                return super().validate_completion(noting_server(response))

        return RepairedModel

    def check_for_overflow(self, name: str, prompt: Prompt, reply: Reply) -> None:
        """Two kinds of overflow come with no error, and only the counts of tokens tell."""
        inputs, outputs = reply.input_tokens or 0, reply.output_tokens or 0
        # A full context is reported as `length`: at a round total, which no cap on replies explains.
        capped = outputs == prompt.max_tokens or outputs % _CONTEXT_STEP == 0
        if reply.message.truncated and (inputs + outputs) % _CONTEXT_STEP == 0 and inputs > outputs and not capped:
            raise context_filled(name, reply)
        if not self._is_ollama or not inputs:
            return
        # Ollama drops what does not fit, the task first.
        calls = (call for message in prompt.messages if not message.fenced for call in message.calls)
        texts = [prompt.system, *(message.text for message in prompt.messages), *(call.arguments for call in calls)]
        pieces = sum(len(_PIECES.findall(text)) for text in texts)
        if pieces > _SMALLEST_CONTEXT and inputs < pieces * _SURELY_COUNTED:
            raise ModelError(
                f"{name} read only {inputs:,} tokens of a prompt of about {pieces:,} or more; raise the "
                "server's OLLAMA_CONTEXT_LENGTH, and set models.context_tokens to the same",
                "context_overflow",
                counts=reply,
            )

    def _noting_server(self, sent: Any) -> Any:
        self._is_ollama |= getattr(sent, "system_fingerprint", None) == "fp_ollama"
        return sent

    async def _repaired(self, chunks: AsyncIterable[Any]) -> AsyncIterator[Any]:
        calls = _StreamedCalls()
        async for chunk in chunks:
            for choice in self._noting_server(chunk).choices or ():
                if choice.delta is None:  # its finish_reason would be passed over
                    choice.delta = type(choice).model_fields["delta"].annotation()
                for piece in choice.delta.tool_calls or ():
                    calls.place(piece)
            yield chunk


@dataclass
class _Call:
    index: int
    id: str | None
    name: str | None = None
    arguments: list[str] = field(default_factory=list)

    def is_whole(self) -> bool:
        try:
            json.loads("".join(self.arguments), strict=False)
        except (ValueError, RecursionError):
            return False
        return True


class _StreamedCalls:
    """Some servers give every call the index 0, or none; some repeat its id and name in every piece."""

    def __init__(self) -> None:
        self._indices = itertools.count()
        self._latest: dict[int | None, _Call] = {}  # by the server's index

    def place(self, piece: Any) -> None:
        name, arguments = (piece.function.name, piece.function.arguments or "") if piece.function else (None, "")
        arguments = arguments if isinstance(arguments, str) else json.dumps(arguments)
        call = self._latest.get(piece.index)
        if call is None or ((arguments.startswith("{") or (name and piece.id != call.id)) and call.is_whole()):
            name = name or (call and call.name)
            call = self._latest[piece.index] = _Call(next(self._indices), piece.id)
        if piece.function:
            piece.function.name, piece.function.arguments = None if call.name else name, arguments
        call.id, call.name = call.id or piece.id, call.name or name
        call.arguments.append(arguments)
        piece.index, piece.id = call.index, call.id
