"""A prompt as pydantic-ai's messages."""

from collections.abc import Iterator
from dataclasses import replace

from pydantic_ai import messages

from ..records.messages import Message, Prompt
from .responses import answer_text


def history(prompt: Prompt) -> list[messages.ModelMessage]:
    earlier: list[messages.ModelMessage] = []
    parts: list[messages.ModelRequestPart] = [messages.SystemPromptPart(prompt.system)] if prompt.system else []
    names: dict[str | None, str] = {}
    for message in prompt.messages:
        if message.role == "assistant":
            earlier += [messages.ModelRequest(parts), _response(message)]
            parts, names = [], {call.id: call.name for call in message.calls}
        elif message.role == "tool" and not message.fenced:
            parts.append(messages.ToolReturnPart(names[message.call_id], message.text, message.call_id or ""))
        elif parts and isinstance(parts[-1], messages.UserPromptPart):
            # Many chat templates insist that the roles take turns.
            parts[-1] = messages.UserPromptPart(f"{parts[-1].content}\n\n{message.text}")
        else:
            parts.append(messages.UserPromptPart(message.text))
    return [*earlier, messages.ModelRequest(parts)]


def _response(message: Message) -> messages.ModelResponse:
    calls = [] if message.fenced else [messages.ToolCallPart(c.name, c.arguments, c.id) for c in message.calls]
    text = [messages.TextPart(message.text)] if message.text.strip() else []
    if not text and not calls:
        # Providers refuse a blank message, and one of reasoning alone.
        return messages.ModelResponse([messages.TextPart("(empty)")])
    if message.native:
        (native,) = messages.ModelMessagesTypeAdapter.validate_python(message.native)
        if isinstance(native, messages.ModelResponse):
            return replace(native, parts=list(_as_kept(native, text, calls)))
    return messages.ModelResponse([*text, *calls])


def _as_kept(
    native: messages.ModelResponse, text: list[messages.TextPart], calls: list[messages.ToolCallPart]
) -> Iterator[messages.ModelResponsePart]:
    """The provider's reasoning and ids, around the text and the calls as the conversation has kept them."""
    unchanged = bool(text) and text[0].content == answer_text(native)[0]
    texts, kept = iter([] if unchanged else text), iter(calls)
    for part in native.parts:
        if isinstance(part, messages.ToolCallPart):
            if call := next(kept, None):
                yield replace(
                    call, id=part.id, provider_name=part.provider_name, provider_details=part.provider_details
                )
        elif not isinstance(part, messages.TextPart) or (unchanged and part.content.strip()):
            yield part
        elif said := next(texts, None):
            yield replace(part, content=said.content)
    yield from texts
    yield from kept
