"""What the host needs of a model."""

from collections.abc import Callable
from typing import Literal, Protocol

from hostbridge_protocol.errors import Code, HostError

from ..records.messages import Prompt, Reply

OnText = Callable[[str], None]

TOOL_DESCRIPTION = "Run Python in your persistent runtime, and see what it prints."
TOOL_SCHEMA = {"type": "object", "properties": {"code": {"type": "string"}}, "required": ["code"]}
NAMING = (
    'OpenAI\'s own models are "openai:NAME", Ollama\'s are "ollama:NAME", and those of other '
    'compatible servers are "openai-chat:NAME" with OPENAI_BASE_URL.'
)

ImageFault = Literal["no vision", "too many", "unreadable"]
_ABOUT_IMAGES = {
    "no vision": "This model cannot see images: pass `model=` one that can, or leave out the attachments.",
    "too many": "Send fewer attachments in one call.",
    "unreadable": "Check that each attachment is a whole PNG or JPEG image, of 2,000 pixels a side or fewer.",
}


class ModelError(HostError):
    """`billed` is false where the provider turned the call away, and so generated nothing.

    `counts` holds the provider's own counts for a reply that it ended, but that is of no use.
    """

    def __init__(
        self,
        message: str,
        code: Code = "model_error",
        *,
        retry_after: float | None = None,
        billed: bool = False,
        counts: Reply | None = None,
        busy: Literal["rate limit", "outage"] | None = None,
    ) -> None:
        super().__init__(message, code)
        self.retry_after = retry_after  # None if trying again is pointless
        self.billed = billed or counts is not None
        self.counts = counts
        self.busy = busy  # it takes nothing just now, and all calls to it should wait
        self.unreachable = False
        self.cap_too_large = False


class ImagesRefused(ModelError):
    """The server turned a request away for its images. `most` is how many it takes, if it said so."""

    def __init__(self, message: str, why: ImageFault, most: int | None = None) -> None:
        super().__init__(f"{message} {_ABOUT_IMAGES[why]}")
        self.why = why
        self.most = most


def refused(name: str, reason: str, counts: Reply | None, billed: bool = False) -> ModelError:
    """The model declined, or a content filter stopped it. Asking again would be paid for, and end the same way."""
    return ModelError(f"{name} refused the request: {reason}", "refused", billed=billed, counts=counts)


class Model(Protocol):
    """What `Session(model=...)` takes in place of a name. The host does the retries and the accounting."""

    name: str
    context_tokens: int | None

    async def complete(self, prompt: Prompt, on_text: OnText | None) -> Reply:
        """One attempt, with no retry of its own. It streams if there is an `on_text`. Raises ModelError."""

    def cost(self, reply: Reply) -> float | None:
        """In dollars; None if the price is not known."""

    async def close(self) -> None:
        """Release its connections."""
