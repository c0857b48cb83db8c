"""Plain model calls: their prompts, and an answer that fits its schema."""

import contextlib
import json
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from typing import Any

from hostbridge_protocol import values
from hostbridge_protocol.errors import HostError
from hostbridge_protocol.text import clip

from ..records.messages import Image, Message, Prompt, Reply, Text
from . import fences, prefixes

Misfit = Callable[[Any], Awaitable[str | None]]  # what is wrong with an answer, if anything

MAX_IMAGE_BYTES = 20 << 20
_MOST_MENDS = 2
_IMAGE_TYPES = {b"\x89PNG\r\n": "image/png", b"\xff\xd8\xff": "image/jpeg", b"GIF8": "image/gif"}


def image(data: bytes) -> Image:
    """The host decodes no image. It only looks at the first bytes."""
    kind = next((kind for start, kind in _IMAGE_TYPES.items() if data.startswith(start)), None)
    if data[:4] == b"RIFF" and data[8:12] == b"WEBP":
        kind = "image/webp"
    if kind is None:
        raise HostError(
            "an attachment must be a PNG, JPEG, GIF or WebP image; put text in the prompt", "invalid_arguments"
        )
    if len(data) > MAX_IMAGE_BYTES:
        raise HostError(f"an attachment may take {MAX_IMAGE_BYTES >> 20} MB; scale it down", "too_large")
    return Image(kind, data)


def prompts(common: Prompt, texts: Sequence[str], images: Sequence[Image]) -> Callable[[int], Prompt]:
    """Each prompt by its position, with what it shares with the others set apart."""
    options: dict[str, Any] = {**vars(common), "needs_images": bool(images)}
    many = len(texts) > 1
    before = len(common.system) + prefixes.SHORTEST * len(images)
    lengths = prefixes.common_lengths(texts, before) if many else [0]

    def prompt(at: int) -> Prompt:
        text, end = texts[at], lengths[at]
        message = Message("user", text[end:], parts=[*images, *[Text(text[:end])] * bool(end)])
        if not many or before + end < prefixes.SHORTEST:
            return Prompt(**{**options, "messages": [message]})
        return Prompt(**{**options, "messages": [message], "cache": "prefix", "shared_parts": len(images) + bool(end)})

    return prompt


async def answer(
    complete: Callable[[Prompt], Awaitable[Reply]], prompt: Prompt, misfit: Misfit | None, notice: Callable[[str], str]
) -> Any:
    """The reply's text; or with `misfit` its value, which goes back to be mended with the words of `notice`."""
    for _ in range(_MOST_MENDS + 1):
        text = _whole_text((await complete(prompt)).message)
        if misfit is None:
            return text
        value, problem = await fitting(text, misfit, json_first=True)
        if problem is None:
            return value
        prompt = with_objection(prompt, text, notice(problem))
    raise HostError(f"the reply does not fit output_schema ({problem}): {clip(text, 2000)}", "invalid_result")


def with_objection(prompt: Prompt, reply: Any, objection: str) -> Prompt:
    said = reply if isinstance(reply, str) else json.dumps(reply)
    return replace(prompt, messages=[*prompt.messages, Message("assistant", said), Message("user", objection)])


def readings_of(text: str) -> list[Any]:
    """A reply as plain text, and then as the JSON in it if there is any."""
    text, blocks = text.strip(), fences.split(text)[0]
    readings: list[Any] = [text]
    with contextlib.suppress(HostError):
        bare = blocks[0].body if len(blocks) == 1 else text.strip("`").removeprefix("json")
        readings.append(values.loads(f'{{"value": {bare}}}'.encode(errors="replace"))["value"])
    return readings


async def fitting(text: str, misfit: Misfit, json_first: bool = False) -> tuple[Any, str | None]:
    """A reply as the JSON in it or as plain text, whichever fits; and what is wrong if neither does."""
    readings, problems = readings_of(text), {}
    for at in sorted(range(len(readings)), reverse=json_first):
        if (problem := await misfit(readings[at])) is None:
            return readings[at], None
        problems[at] = problem
    return readings[-1], problems[len(readings) - 1]


def _whole_text(message: Message) -> str:
    if message.truncated:
        cut, advice = "the reply was cut off at the length limit", "raise max_tokens or models.max_output_tokens"
        if not message.text.strip():
            raise HostError(f"{cut}, before any answer; {advice}, or lower `thinking`", "output_truncated")
        raise HostError(f"{cut}; {advice}: {clip(message.text, 8000)}", "output_truncated")
    if not message.text.strip():
        raise HostError("the model's reply was empty; try again, or with another prompt", "model_error")
    return message.text
