"""What the host needs of a model, in terms of its own. The store keeps these, so no provider's leak in."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol

from hostbridge_protocol.errors import HostError

Thinking = bool | Literal["minimal", "low", "medium", "high", "xhigh", "max"]
OnText = Callable[[str], None]

TOOL_NAME = "python"
TOOL_DESCRIPTION = "Run Python in your persistent runtime, and see what it prints."
TOOL_SCHEMA = {"type": "object", "properties": {"code": {"type": "string"}}, "required": ["code"]}
NAMING = (
    'OpenAI\'s own models are "openai:NAME", Ollama\'s are "ollama:NAME" with OLLAMA_BASE_URL, and those of other '
    'compatible servers are "openai-chat:NAME" with OPENAI_BASE_URL.'
)


class ToolCall(NamedTuple):
    id: str
    name: str
    arguments: str  # JSON, as the model wrote it


@dataclass
class Message:
    """`tool` answers the call `call_id`. With `fenced`, calls and their answers travel as ordinary text.

    A `summary` stands for all before it. `final` marks the message that ended a turn with an answer.
    """

    role: Literal["user", "assistant", "tool", "summary"]
    text: str
    calls: list[ToolCall] = field(default_factory=list)
    call_id: str | None = None
    fenced: bool = False
    ran: bool = False  # a `tool` message whose cell was started
    final: bool = False
    truncated: bool = False
    interim: bool = False  # the model only remarked on its work: this is not its answer
    native: Any = None  # the provider's own form of a reply, kept where it must be sent back unchanged

    def to_dict(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if value or key == "text"}

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> "Message":
        return cls(**{**data, "calls": [ToolCall(*call) for call in data.get("calls", ())]})

    def size(self) -> int:
        """In UTF-8 bytes, which no tokenizer's count exceeds, with room for the markup around a message."""
        parts = (self.text, *(call.arguments for call in self.calls))
        return sum(len(part.encode(errors="backslashreplace")) + 8 for part in parts)


@dataclass
class Prompt:
    system: str
    messages: Sequence[Message]
    with_tool: bool = False
    thinking: Thinking | None = None
    temperature: float | None = None
    max_tokens: int | None = None


@dataclass
class Reply:
    message: Message
    input_tokens: int | None = None  # None if the provider did not say
    output_tokens: int | None = None
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0

    def to_dict(self) -> dict[str, Any]:
        return {**vars(self), "message": self.message.to_dict()}

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> "Reply":
        return cls(**{**data, "message": Message.from_dict(data["message"])})


@dataclass
class Usage:
    """Tokens and dollars are the providers' own counts. A call whose outcome is unknown (cut off,
    cancelled, lost in a crash) is charged its reservation as `unconfirmed`; budgets count both."""

    calls: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    usd: float = 0.0
    unconfirmed_tokens: int = 0
    unconfirmed_usd: float = 0.0

    @property
    def tokens(self) -> int:
        return self.input_tokens + self.output_tokens + self.unconfirmed_tokens

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(*(ours + theirs for ours, theirs in zip(vars(self).values(), vars(other).values(), strict=True)))


class ModelError(HostError):
    """`billed` is false where the provider turned the call away, and so generated nothing.

    `counts` holds the provider's own counts for a reply that it ended, but that is of no use.
    """

    def __init__(
        self,
        message: str,
        code: str = "model_error",
        *,
        retry_after: float | None = None,
        billed: bool = False,
        counts: Reply | None = None,
    ) -> None:
        super().__init__(message, code)
        self.retry_after = retry_after  # None if trying again is pointless
        self.billed = billed or counts is not None
        self.counts = counts


def refused(name: str, reason: str, counts: Reply | None, billed: bool = False) -> ModelError:
    """The model declined, or a content filter stopped it. Asking again would be paid for, and end the same way."""
    return ModelError(f"{name} refused the request: {reason}", "refused", billed=billed, counts=counts)


class Model(Protocol):
    name: str
    context_tokens: int | None

    async def complete(self, prompt: Prompt, on_text: OnText | None) -> Reply:
        """One attempt, with no retry of its own. It streams if there is an `on_text`. Raises ModelError."""

    def cost(self, reply: Reply) -> float | None:
        """In dollars; None if the price is not known."""

    async def close(self) -> None: ...
