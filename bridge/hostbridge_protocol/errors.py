"""The one exception that crosses the bridge."""

from typing import Any, Literal

Effects = Literal["not_started", "settled", "ambiguous"]


class HostError(RuntimeError):
    """A host request failed.

    `code` names the kind of failure. `effects` says whether a retry is safe: `not_started` (no writing
    handler began), `settled` (one ran to its end) or `ambiguous` (one began and its outcome is unknown).
    After a batch, `results` holds each item's value or error.
    """

    def __init__(self, message: str, code: str = "handler_error", effects: Effects = "not_started") -> None:
        super().__init__(message)
        self.code = code
        self.effects = effects
        self.results: list[Any] = []

    def __repr__(self) -> str:
        return f"HostError({str(self)!r}, code={self.code!r})"


def describe(error: BaseException) -> str:
    """An exception in one line, as Python ends a traceback."""
    return f"{type(error).__name__}: {error}" if str(error) else type(error).__name__
