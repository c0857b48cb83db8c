"""A prompt as pydantic-ai's messages."""

from collections.abc import Iterator
from dataclasses import replace

from pydantic_ai import messages

from ..records.messages import Image, Message, Prompt, Text, ToolCall
from .responses import answer_text


def history(prompt: Prompt, with_markers: bool = False) -> list[messages.ModelMessage]:
    """With markers, the start that other prompts share is a part of its own, with the mark for the cache after it."""
    earlier: list[messages.ModelMessage] = []
    parts: list[messages.ModelRequestPart] = [messages.SystemPromptPart(prompt.system)] if prompt.system else []
    said: list[messages.UserContent] = []
    names: dict[str | None, str] = {}

    def request() -> messages.ModelRequest:
        content = said[0] if len(said) == 1 and isinstance(said[0], str) else said
        return messages.ModelRequest([*parts, *([messages.UserPromptPart(content)] if said else [])])

    for number, message in enumerate(prompt.messages):
        if message.role == "assistant":
            earlier += [request(), _response(message)]
            parts, said, names = [], [], {call.id: call.name for call in message.calls}
        elif message.role == "tool" and not message.fenced:
            parts.append(messages.ToolReturnPart(names[message.call_id], message.text, message.call_id or ""))
            said += map(_content, message.images)
        else:
            # One turn for all in a row: many chat templates insist that the roles take turns.
            for at, part in enumerate(message.parts):
                if isinstance(part, Text) and said and isinstance(said[-1], str):
                    said[-1] += part.text if at else f"\n\n{part.text}"
                elif not isinstance(part, ToolCall):
                    said.append(_content(part))
                if with_markers and prompt.cache and (number, at + 1) == (0, prompt.shared_parts):
                    said.append(messages.CachePoint())
    return [*earlier, request()]


def _content(part: Text | Image) -> messages.UserContent:
    return part.text if isinstance(part, Text) else messages.BinaryContent(part.data, media_type=part.media_type)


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
