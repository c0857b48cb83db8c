"""The one exception that crosses the bridge."""

from typing import Any, Literal, NewType

Effects = Literal["not_started", "settled", "ambiguous"]
ErrorCode = Literal[
    # The request
    "not_available", "denied", "invalid_arguments", "invalid_result", "handler_error", "protocol_error",
    "timeout", "cancelled", "host_gone", "approval_rejected", "approval_expired",
    "too_large", "overloaded", "rate_limited", "queue_full",
    # Agents and models
    "budget_exceeded", "depth_exceeded", "max_turns", "price_unknown",
    "no_model", "model_error", "context_overflow", "output_truncated", "refused",
    "not_found", "name_taken", "conflict", "agent_ended", "no_conversation",
    # The set-up
    "config_error", "start_failed", "store_failed", "session_busy", "worker_lost",
    # A Run
    "invalid_request", "invalid_schema", "unsupported", "disk_limit", "trap", "invalid_response",
    "workspace_failed", "publish_failed", "evidence_failed", "cleanup_failed",
]  # fmt: skip
# A code that is not the host's own to choose: a handler's, or one that was read from the wire or the store.
ForeignCode = NewType("ForeignCode", str)
Code = ErrorCode | ForeignCode


class HostError(RuntimeError):
    """A host request failed.

    `code` names the kind of failure. `effects` says whether a retry is safe: `not_started` (no writing
    handler began), `settled` (one ran to its end) or `ambiguous` (one began and its outcome is unknown).
    After a batch, `results` holds each item's value or error.
    """

    def __init__(self, message: str, code: Code = "handler_error", effects: Effects = "not_started") -> None:
        super().__init__(message)
        self.code: Code = code
        self.effects = effects
        self.results: list[Any] = []

    def __repr__(self) -> str:
        return f"HostError({str(self)!r}, code={self.code!r})"


def raising(outcome: Any) -> Any:
    """The value, unless it is a HostError."""
    if isinstance(outcome, HostError):
        raise outcome
    return outcome


def describe(error: BaseException) -> str:
    """An exception in one line, as Python ends a traceback."""
    return f"{type(error).__name__}: {error}" if str(error) else type(error).__name__
