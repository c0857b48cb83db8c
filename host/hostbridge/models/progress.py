"""What is known of an attempt while it runs, and so of what it may cost if it never ends."""

import contextvars
import time
from collections.abc import Callable, Mapping

from ..records.messages import Reply

_BYTES_PER_TOKEN = 3  # fewer than in prose or code
_UNSEEN_TOKENS_PER_S = 100
_ON_THEIR_WAY = 32  # tokens written, but not yet here, when the connection closes


class Progress:
    """A provider's client finds that of the running attempt in `current`."""

    def __init__(
        self, streamed: bool, on_taken: Callable[[Mapping[str, str]], None], on_counted: Callable[[Reply], None]
    ) -> None:
        self.streamed = streamed
        self.on_taken = on_taken  # given the headers of a response that is no refusal
        self.on_counted = on_counted  # given the prompt's tokens, by a stream that begins with them
        self._written_bytes = 0
        self._unseen_since = None if streamed else time.monotonic()

    def wrote(self, text: str) -> None:
        self._written_bytes += len(text.encode(errors="replace"))

    def thinks(self) -> None:
        """The model may now be writing tokens that its stream does not show."""
        self._unseen_since = self._unseen_since or time.monotonic()

    def output_tokens(self) -> int:
        """A provider stops writing when the connection closes."""
        unseen_s = time.monotonic() - self._unseen_since if self._unseen_since else 0
        return max(tokens_in(self._written_bytes), int(unseen_s * _UNSEEN_TOKENS_PER_S)) + _ON_THEIR_WAY


current: contextvars.ContextVar[Progress | None] = contextvars.ContextVar("progress", default=None)


def tokens_in(size: int) -> int:
    """A generous estimate for so many bytes of text."""
    return -(-size // _BYTES_PER_TOKEN)
