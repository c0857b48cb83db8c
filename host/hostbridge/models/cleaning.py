"""What holds for every prompt and reply, whichever kind of model it is for or from."""

import hashlib
import json
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, TypeVar

from hostbridge_protocol.text import without_surrogates

from ..records.messages import Image, Part, Prompt, Reply, Text, ToolCall
from .reasoning import without_reasoning

T = TypeVar("T")


def encodable(value: T) -> T:
    """Text or JSON data with no lone surrogate, which no provider or tokenizer takes."""
    mended: Any = value
    if isinstance(value, str):
        mended = without_surrogates(value)
    elif isinstance(value, list):
        mended = list(map(encodable, value))
    elif isinstance(value, dict):
        mended = {encodable(key): encodable(item) for key, item in value.items()}
    return mended  # type: ignore[no-any-return]


def clean_prompt(prompt: Prompt) -> Prompt:
    parts = (part for message in prompt.messages for part in message.parts if not isinstance(part, Image))
    if all(without_surrogates(text) is text for part in (*parts, [prompt.system]) for text in part):
        return prompt
    messages = [replace(message, parts=tuple(map(_clean_part, message.parts))) for message in prompt.messages]
    return replace(prompt, system=encodable(prompt.system), messages=messages)


def _clean_part(part: Part) -> Part:
    return part if isinstance(part, Image) else type(part)(*map(encodable, part))


def clean_reply(reply: Reply, prompt: Prompt) -> Reply:
    """Its text holds no reasoning, and each of its calls has an id that no other in the conversation has."""

    message, asked_for = reply.message, dict[str, bool]()

    def was_asked_for(tag: str) -> bool:
        if tag not in asked_for:
            texts = prompt.system, *(one.text for one in prompt.messages if one.role == "user")
            asked_for[tag] = any(tag in text for text in texts)
        return asked_for[tag]

    said = without_reasoning(without_surrogates(message.text), was_asked_for)
    calls = message.calls or ([ToolCall("", *said.call)] if said.call and prompt.with_tool else [])
    parts = (*[Text(said.text)] * bool(said.text), *(_distinct(calls, prompt) if calls else ()))
    interim = (message.interim or said.interim) and not calls
    if (parts, interim) == (message.parts, message.interim):
        return reply
    return replace(reply, message=replace(message, parts=parts, interim=interim))


def _distinct(calls: list[ToolCall], prompt: Prompt) -> Iterator[ToolCall]:
    taken = {"", *(call.id for message in prompt.messages for call in message.calls)}
    for call in calls:
        call_id = encodable(call.id)
        while call_id in taken:
            # The same on a replay, and nine letters and digits, which is all that Mistral's templates take.
            call_id = hashlib.sha256(f"{call_id} {len(taken)}".encode()).hexdigest()[:9]
        taken.add(call_id)
        name = encodable(call.name).partition("<|")[0]  # gpt-oss's next token, where a server mistook it for the name
        yield ToolCall(call_id, name, _arguments(call.arguments))


def _arguments(text: str) -> str:
    """Models leave line ends in strings unescaped, and JSON can spell a lone surrogate."""
    try:
        data = json.loads(text, strict=False)
    except (ValueError, RecursionError):
        return encodable(text)
    if (mended := encodable(data)) == data and "\n" not in text and "\t" not in text:
        return encodable(text)
    return json.dumps(mended, ensure_ascii=False)
