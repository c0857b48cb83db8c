"""Hosted models and compatible servers, through pydantic-ai. Importing this takes over a second."""

import contextlib
from typing import Any

import genai_prices
from pydantic_ai import exceptions, messages
from pydantic_ai.direct import model_request, model_request_stream
from pydantic_ai.models import ModelRequestParameters, infer_model
from pydantic_ai.settings import ModelSettings
from pydantic_ai.tools import ToolDefinition

from hostbridge_protocol.errors import describe

from .base import (
    TOOL_DESCRIPTION,
    TOOL_NAME,
    TOOL_SCHEMA,
    Message,
    ModelError,
    OnText,
    Prompt,
    Reply,
    ToolCall,
)

_TOOLS = [ToolDefinition(name=TOOL_NAME, description=TOOL_DESCRIPTION, parameters_json_schema=TOOL_SCHEMA)]
_WORTH_RETRYING = (408, 409, 425, 429)


class ProviderModel:
    def __init__(self, name: str) -> None:
        self.name = name
        self._model = model = infer_model(name)
        # Without this, a stream that is cut short is reported as a finished reply.
        profile: Any = {**model.profile, "openai_chat_streaming_requires_finish_reason": True}
        vars(model)["profile"] = profile
        self.context_tokens = model.context_window
        self._priced = True
        self._priced = self.cost(Reply(Message("assistant", ""), 1, 1)) is not None
        self._exits = contextlib.AsyncExitStack()
        self._entered = False

    async def complete(self, prompt: Prompt, on_text: OnText | None) -> Reply:
        if not self._entered:
            self._entered = True
            await self._exits.enter_async_context(self._model)
        settings = ModelSettings(max_retries=0)  # the SDK's own would be hidden from the ledger
        for key in ("max_tokens", "temperature", "thinking"):
            if (value := getattr(prompt, key)) is not None:
                settings[key] = value
        options: dict[str, Any] = {
            "model_settings": settings,
            "model_request_parameters": ModelRequestParameters(function_tools=_TOOLS if prompt.with_tool else []),
            "instrument": False,
        }
        try:
            if on_text is None:
                return _reply(await model_request(self._model, _history(prompt), **options))
            async with model_request_stream(self._model, _history(prompt), **options) as stream:
                async for event in stream:
                    on_text(_fragment(event))
            response = stream.get()
        except Exception as error:
            raise self._explain(error) from error
        if response.finish_reason in (None, "error") or response.state != "complete":
            raise ModelError(f"the reply of {self.name} was cut off", retry_after=0, billed=True)
        return _reply(response)

    def cost(self, reply: Reply) -> float | None:
        if not self._priced:
            return None
        usage = genai_prices.Usage(
            input_tokens=reply.input_tokens,
            output_tokens=reply.output_tokens,
            cache_read_tokens=reply.cache_read_tokens,
            cache_write_tokens=reply.cache_write_tokens,
        )
        try:
            return float(
                genai_prices.calc_price(usage, self._model.model_name, provider_id=self._model.system).total_price
            )
        except (LookupError, ValueError):
            return None

    async def close(self) -> None:
        await self._exits.aclose()

    def _explain(self, error: Exception) -> ModelError:
        message = f"{self.name} failed: {describe(error)}"
        if isinstance(error, exceptions.ModelContextWindowExceededError):
            return ModelError(message, "context_overflow")
        if isinstance(error, exceptions.ModelHTTPError):
            passing = error.status_code >= 500 or error.status_code in _WORTH_RETRYING
            again = passing and not isinstance(error, exceptions.ModelQuotaExceededError)
            return ModelError(message, retry_after=(error.retry_after or 0) if again else None, billed=error.in_stream)
        if isinstance(error, exceptions.UserError):
            return ModelError(message)
        unreached = isinstance(error, exceptions.ModelConnectionError) and error.phase in ("connect", "pool")
        return ModelError(message, retry_after=0, billed=not unreached)


def _history(prompt: Prompt) -> list[messages.ModelMessage]:
    history: list[messages.ModelMessage] = []
    parts: list[messages.ModelRequestPart] = [messages.SystemPromptPart(prompt.system)] if prompt.system else []
    names: dict[str | None, str] = {}
    for message in prompt.messages:
        if message.role == "assistant":
            history += [messages.ModelRequest(parts), _response(message)]
            parts, names = [], {call.id: call.name for call in message.calls}
        elif message.role == "tool" and not message.fenced:
            parts.append(messages.ToolReturnPart(names[message.call_id], message.text, message.call_id or ""))
        elif parts and isinstance(parts[-1], messages.UserPromptPart):
            # Many chat templates insist that the roles take turns.
            parts[-1] = messages.UserPromptPart(f"{parts[-1].content}\n\n{message.text}")
        else:
            parts.append(messages.UserPromptPart(message.text))
    return [*history, messages.ModelRequest(parts)]


def _response(message: Message) -> messages.ModelMessage:
    if message.native:
        return messages.ModelMessagesTypeAdapter.validate_python(message.native)[0]
    calls = (
        [] if message.fenced else [messages.ToolCallPart(call.name, call.arguments, call.id) for call in message.calls]
    )
    text = [messages.TextPart(message.text or "(empty)")] if message.text or not calls else []
    return messages.ModelResponse([*text, *calls])


def _reply(response: messages.ModelResponse) -> Reply:
    calls = [ToolCall(call.tool_call_id, call.tool_name, call.args_as_json_str()) for call in response.tool_calls]
    message = Message("assistant", response.text or "", calls, truncated=response.finish_reason == "length")
    if any(isinstance(part, messages.ThinkingPart) or part.provider_details for part in response.parts):
        message.native = messages.ModelMessagesTypeAdapter.dump_python([response], mode="json")
    usage = response.usage
    if usage.unmeasured_requests or not usage.total_tokens:
        return Reply(message)
    return Reply(message, usage.input_tokens, usage.output_tokens, usage.cache_read_tokens, usage.cache_write_tokens)


def _fragment(event: object) -> str:
    if isinstance(event, messages.PartStartEvent):
        piece = getattr(event.part, "content", None) or getattr(event.part, "args", None)
    elif isinstance(event, messages.PartDeltaEvent):
        piece = getattr(event.delta, "content_delta", None) or getattr(event.delta, "args_delta", None)
    else:
        return ""
    return piece if isinstance(piece, str) else ""
