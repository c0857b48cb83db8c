"""What a provider's error means: whether it passes, whether it was billed, and what to change."""

import re

from pydantic_ai import exceptions

from hostbridge_protocol.errors import describe

from ..records.messages import Reply
from .base import NAMING, ModelError, refused

_PASSING = (408, 409, 425, 429)
_LASTING = (501, 505)
_OVERFLOW = re.compile(
    "|".join(
        [
            r"(exceed|longer than|greater than|too (long|large) for|overflow)[^.]{0,60}(context|model)[ _]"
            r"(size|length|window|limit|token limit)",
            r"context[ _](size|length|window)[^.]{0,30}(exceed|overflow)",
            r"maximum (context|prompt|model) length|context length of only",
            r"(prompt|input) (is )?too long",
            r"input token count[^.]*exceeds",
            r"`inputs`[^.]* must (be <=|have less than)",
            r"range of input length should be",
            r"request_too_large",
            r"no user query found in messages",  # Ollama has dropped the task to make room
        ]
    ),
    re.IGNORECASE,
)
_FILTERED = re.compile(
    r"content[ _](filter|policy|management policy|exists risk)|(cyber|bio)_policy|policy_violation"
    r"|violating our usage polic|data_inspection_failed|flagged_input",
    re.IGNORECASE,
)
_NO_TOOLS = re.compile(r"does not support tools|requires? --(jinja|enable-auto-tool-choice)")
_WRONG_API = re.compile(r"v1/responses|OpenAIResponsesModel|not a chat model")


def explain(name: str, error: Exception, counts: Reply | None) -> ModelError:
    """`counts` are the provider's last word on a stream that then failed."""
    said = describe(error)
    message = f"{name} failed: {said}"
    if not isinstance(error, exceptions.AgentRunError | OSError):
        return ModelError(message, billed=not isinstance(error, exceptions.UserError))
    status, begun = getattr(error, "status_code", None), getattr(error, "in_stream", False)
    filtered = _FILTERED.search(f"{said} {_code(error)}") and (begun or not _passes(error, said))
    if filtered or isinstance(error, exceptions.ContentFilterError):
        return refused(name, said, counts, billed=begun)
    if isinstance(error, exceptions.ModelContextWindowExceededError) or (status != 429 and _OVERFLOW.search(said)):
        return ModelError(message, "context_overflow", counts=counts)
    if advice := _advice(name, said, status):
        return ModelError(f"{message} {advice}")
    if isinstance(error, exceptions.ModelConnectionError):
        billed = error.phase not in ("connect", "pool")
    else:
        billed = begun or (status is None and not isinstance(error, exceptions.ModelRequestRejectedError))
    retry_after = (getattr(error, "retry_after", None) or 0) if _passes(error, said) else None
    return ModelError(message, retry_after=retry_after, billed=billed, counts=counts)


def _code(error: Exception) -> str:
    return (error.provider_error_code or "") if isinstance(error, exceptions.ModelAPIError) else ""


def _passes(error: Exception, said: str) -> bool:
    if isinstance(error, exceptions.ModelQuotaExceededError) or "Request too large" in said:
        return False  # both come as a 429, but no wait makes room
    if not isinstance(error, exceptions.ModelHTTPError):
        return not isinstance(error, exceptions.ModelRequestRejectedError) and not _code(error).startswith("invalid_")
    status, told = error.status_code, (error.headers or {}).get("x-should-retry")
    return told != "false" and (status in _PASSING or (status >= 500 and status not in _LASTING))


def _advice(name: str, said: str, status: int | None) -> str | None:
    provider, _, bare = name.partition(":")
    if _NO_TOOLS.search(said):
        return 'Set agents.action = "fence" for a model or server with no tool calls.'
    if provider == "openai-chat" and _WRONG_API.search(said):
        return f'Set model = "openai:{bare}". {NAMING}'
    return NAMING if provider == "openai" and status in (404, 405, 501) else None
