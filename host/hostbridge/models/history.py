"""A prompt as pydantic-ai's messages."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from pydantic_ai import messages

from ..records.messages import Image, Message, Prompt, Text, ToolCall
from .responses import answer_text


class Form(NamedTuple):
    """What a server takes."""

    markers: bool = False  # the start that other prompts share is a part of its own, with a mark for the cache after it
    images_in_results: bool = False  # else they follow the last result, as the user's
    user_after_results: bool = True


def history(prompt: Prompt, form: Form) -> list[messages.ModelMessage]:
    earlier: list[messages.ModelMessage] = []
    parts: list[messages.ModelRequestPart] = [messages.SystemPromptPart(prompt.system)] if prompt.system else []
    said: list[messages.UserContent] = []
    names: dict[str | None, str] = {}

    def request() -> list[messages.ModelMessage]:
        content = said[0] if len(said) == 1 and isinstance(said[0], str) else said
        users = [messages.UserPromptPart(content)] if said else []
        if users and names and parts and not form.user_after_results:
            between = messages.ModelResponse([messages.TextPart("OK.")])
            return [messages.ModelRequest(parts), between, messages.ModelRequest(users)]
        return [messages.ModelRequest([*parts, *users])]

    for number, message in enumerate(prompt.messages):
        if message.role == "assistant":
            earlier += [*request(), _response(message)]
            parts, said, names = [], [], {call.id: call.name for call in message.calls}
        elif message.role == "tool" and not message.fenced:
            result: str | list[messages.UserContent] = message.text
            if message.images and form.images_in_results:
                shown = (part for part in message.parts if not isinstance(part, ToolCall))
                result = [_content(part) for part in shown if isinstance(part, Image) or part.text.strip()]
            elif message.images:
                result = result or "(images follow)"
                said += [f"Displayed by call {list(names).index(message.call_id) + 1}:", *map(_content, message.images)]
            parts.append(messages.ToolReturnPart(names[message.call_id], result, message.call_id or ""))
        else:
            # One turn for all in a row: many chat templates insist that the roles take turns.
            for at, part in enumerate(message.parts):
                if isinstance(part, Text) and said and isinstance(said[-1], str):
                    said[-1] += part.text if at else f"\n\n{part.text}"
                elif isinstance(part, Image) or (isinstance(part, Text) and (part.text.strip() or not message.images)):
                    said.append(_content(part))
                if form.markers and prompt.cache and (number, at + 1) == (0, prompt.shared_parts):
                    said.append(messages.CachePoint())
    return [*earlier, *request()]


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
