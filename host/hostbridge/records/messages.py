"""What is said to a model and by it, in our own terms. The store keeps these, so no provider's leak in."""

import base64
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Self

from .pixels import dimensions

Thinking = bool | Literal["minimal", "low", "medium", "high", "xhigh", "max"]
Role = Literal["user", "assistant", "tool", "summary"]

TOOL_NAME = "python"
_TOOL_TOKENS = 600  # what providers add to a prompt that offers a tool
_PATCH = 28  # pixels along the side of a square that is billed as one token
_FEWEST_IMAGE_TOKENS = 280  # some providers bill a fixed amount, however small an image is
_MOST_IMAGE_TOKENS = 5000  # providers scale an image down until it takes fewer than these


class Text(NamedTuple):
    text: str


class Image(NamedTuple):
    media_type: str
    data: bytes

    def size(self) -> int:
        """As for text, four times its likely tokens. That covers the providers that cut it into smaller patches."""
        if (found := dimensions(self.data)) is None:
            return 4 * _MOST_IMAGE_TOKENS
        patches = -(-found[0] // _PATCH) * -(-found[1] // _PATCH)
        return 4 * min(max(patches, _FEWEST_IMAGE_TOKENS), _MOST_IMAGE_TOKENS)


class ToolCall(NamedTuple):
    """A model's call of a tool."""

    id: str
    name: str
    arguments: str  #: JSON, as the model wrote it


Part = Text | Image | ToolCall


def _bytes_in(text: str) -> int:
    return len(text if text.isascii() else text.encode(errors="backslashreplace"))


@dataclass(frozen=True, init=False)
class Message:
    """`tool` answers the call `call_id`. With `fenced`, calls and their answers travel as ordinary text.

    A `summary` stands for all before it. `final` marks the message that ended a turn with an answer.
    """

    role: Role
    parts: tuple[Part, ...]
    call_id: str | None
    fenced: bool
    ran: bool  #: a `tool` message whose cell was started
    final: bool
    truncated: bool
    interim: bool  #: the model only remarked on its work: this is not its answer
    native: Any  #: the provider's own form of a reply, kept where it must be sent back unchanged

    def __init__(
        self,
        role: Role,
        text: str = "",
        calls: Iterable[ToolCall] = (),
        call_id: str | None = None,
        *,
        parts: Iterable[Part] = (),
        fenced: bool = False,
        ran: bool = False,
        final: bool = False,
        truncated: bool = False,
        interim: bool = False,
        native: Any = None,
    ) -> None:
        """`text` and `calls` are short for parts, and follow `parts`."""
        vars(self).update(role=role, parts=(*parts, *([Text(text)] if text else ()), *calls), call_id=call_id)
        vars(self).update(fenced=fenced, ran=ran, final=final, truncated=truncated, interim=interim, native=native)

    @property
    def text(self) -> str:
        """Its text parts, joined."""
        return "".join([part.text for part in self.parts if isinstance(part, Text)])

    @property
    def calls(self) -> list[ToolCall]:
        """The tool calls among its parts."""
        return [part for part in self.parts if isinstance(part, ToolCall)]

    @property
    def images(self) -> list[Image]:
        """The images among its parts."""
        return [part for part in self.parts if isinstance(part, Image)]

    def size(self) -> int:
        """A bound on its tokens: no tokenizer makes more than one of a byte. With room for the markup around it."""
        size = 8
        for part in self.parts:
            if isinstance(part, Text):
                size += _bytes_in(part.text)
            else:
                size += part.size() if isinstance(part, Image) else _bytes_in(part.arguments) + 8
        return size

    def to_dict(self, apart: bool = False) -> dict[str, Any]:
        """`text` is the whole text. With `apart`, `parts` takes its place where it has several."""
        data: dict[str, Any] = {"role": self.role, "text": self.text}
        content = [part for part in self.parts if not isinstance(part, ToolCall)]
        if len(content) < len(self.parts):
            data["calls"] = list(map(list, self.calls))
        if (apart and len(content) > 1) or Image in map(type, content):
            data["parts"] = [
                part.text if isinstance(part, Text) else [part.media_type, base64.b64encode(part.data).decode()]
                for part in content
            ]
            if apart:
                del data["text"]
        return data | {key: value for key, value in vars(self).items() if value and key != "parts"}

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> Self:
        """The reverse of `to_dict`."""
        parts = [
            Text(part) if isinstance(part, str) else Image(part[0], base64.b64decode(part[1]))
            for part in data.get("parts", ())
        ]
        calls = [ToolCall(*call) for call in data.get("calls", ())]
        return cls(**{**data, "text": "" if parts else data["text"], "parts": parts, "calls": calls})


@dataclass(frozen=True)
class Prompt:
    """All that one model call sends. `with_tool` says whether the model is offered the `python` tool."""

    system: str
    messages: Sequence[Message]
    with_tool: bool = False
    thinking: Thinking | None = None
    temperature: float | None = None
    max_tokens: int | None = None
    most_input_tokens: int | None = None  #: a tighter bound than `size`, where a provider has counted most of it
    output_schema: Any = None  #: for a provider that can hold a reply to one
    # What later prompts will begin with: the system prompt and `shared`, or all of this one.
    cache: Literal["prefix", "all"] | None = None
    shared_parts: int = 0
    needs_images: bool = False  #: they are what is asked about, so no text may stand in for them

    @property
    def images(self) -> list[Image]:
        """Those of all its messages, in order."""
        return [part for message in self.messages for part in message.parts if isinstance(part, Image)]

    @property
    def shared(self) -> tuple[Part, ...]:
        """The start of the first message that other prompts have too."""
        return self.messages[0].parts[: self.shared_parts]

    def shared_size(self) -> int:
        """The `size` of the system prompt and `shared`."""
        return Prompt(self.system, [Message("user", parts=self.shared)]).size()

    def size(self) -> int:
        """An upper bound on its tokens."""
        return _bytes_in(self.system) + 16 + _TOOL_TOKENS * self.with_tool + sum(map(Message.size, self.messages))


@dataclass(frozen=True)
class Reply:
    """What one model call gives back, with the provider's counts of tokens."""

    message: Message
    input_tokens: int | None = None  #: None if the provider did not say
    output_tokens: int | None = None
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0

    def to_dict(self) -> dict[str, Any]:
        """As plain data, for the store."""
        return {**vars(self), "message": self.message.to_dict()}

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> Self:
        """The reverse of `to_dict`."""
        return cls(**{**data, "message": Message.from_dict(data["message"])})
