"""What a provider's error means: whether it passes, whether it was billed, and what to change."""

import re
from collections.abc import Callable

from pydantic_ai import exceptions

from hostbridge_protocol.errors import describe

from ..records.messages import Reply
from .base import NAMING, ImagesRefused, ModelError, refused

_PASSING = (408, 409, 425, 429)
_LASTING = (501, 505)
_OUTAGE = (502, 503, 529)  # a 500 or a 504 may be this one request's fault
_CAP_TOO_LARGE = re.compile(
    r"max_(completion_|output_|new_)?tokens.{0,80}(too large|at most|range|less than|maximum|>)"
)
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
_NO_VISION = re.compile(
    "|".join(
        [
            r"image_url is only supported by certain models",  # OpenAI
            r"not a multi-?modal model",  # vLLM
            r"(images?|image[ _](inputs?|content|url)|vision|multi-?modal inputs?)\W+(is |are )?(not |un)supported",
            r"(not|n.t|no endpoints found that) support (images|image[ _](input|content|url)|vision|multi-?modal)",
            r"missing data required for image input",  # Ollama
            r"(unknown variant|unsupported content type)\W+(image_url|input_image)",  # DeepSeek
            r"content\W* must be a string",  # Groq
            r"only supports? text|only \W*text\W* content",
        ]
    ),
    re.IGNORECASE,
)
_TOO_MANY_IMAGES = re.compile(
    r"too (many images|much media)|at most \d+ image|(number of|many-)images?\b.{0,40}(exceed|allowed|request)",
    re.IGNORECASE,
)
_MOST_IMAGES = re.compile(r"(?:at most|up to|maximum of|max(?:imum)? allowed(?: is|:)?) (\d+)", re.IGNORECASE)
_ABOUT_AN_IMAGE = re.compile(r"(?<![\w/-])(invalid_)?image(?![/-])", re.IGNORECASE)  # not in a model's name


def explain(name: str, error: Exception, counts: Reply | None, setting: Callable[[str], str]) -> ModelError:
    """`counts` are the provider's last word on a stream that then failed. `setting` is `Endpoint.setting`."""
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
    if advice := _advice(name, said, status, error, setting):
        return ModelError(f"{message} {advice}")
    if isinstance(error, exceptions.ModelConnectionError):
        billed = error.phase not in ("connect", "pool")
    else:
        billed = begun or (status is None and not isinstance(error, exceptions.ModelRequestRejectedError))
    retry_after = (getattr(error, "retry_after", None) or 0) if _passes(error, said) else None
    failure = ModelError(message, retry_after=retry_after, billed=billed, counts=counts)
    if retry_after is not None and not billed:
        failure.busy = "rate limit" if status == 429 else "outage" if status in _OUTAGE else None
    if isinstance(error, exceptions.ModelConnectionError) and not billed:
        failure.unreachable = True
        failure.args = (f"cannot reach {name} ({said}). Check that its server is up, and {setting('address')}.",)
    elif status in (400, 422) and _CAP_TOO_LARGE.search(said):
        failure.cap_too_large = True
        failure.args = (f"{message} Lower max_tokens, or models.max_output_tokens.",)
    return failure


def about_images(name: str, error: Exception, failure: ModelError) -> ModelError:
    """For a request that had images: the failure, or the refusal of those that it amounts to."""
    status, said = getattr(error, "status_code", None), describe(error)
    if failure.code != "model_error" or failure.busy or failure.counts or status in (401, 402, 429):
        return failure
    message = f"{name} failed: {said}"
    if _TOO_MANY_IMAGES.search(said):
        most = int(found[1]) if (found := _MOST_IMAGES.search(said)) else None
        return ImagesRefused(message, "no vision" if most == 0 else "too many", most)
    if _NO_VISION.search(said):
        return ImagesRefused(message, "no vision")
    if status in (400, 413, 415, 422, 500) and _ABOUT_AN_IMAGE.search(said):
        return ImagesRefused(message, "unreadable")
    return failure


def _code(error: Exception) -> str:
    return (error.provider_error_code or "") if isinstance(error, exceptions.ModelAPIError) else ""


def _passes(error: Exception, said: str) -> bool:
    if isinstance(error, exceptions.ModelQuotaExceededError) or "Request too large" in said:
        return False  # both come as a 429, but no wait makes room
    if not isinstance(error, exceptions.ModelHTTPError):
        return not isinstance(error, exceptions.ModelRequestRejectedError) and not _code(error).startswith("invalid_")
    status, told = error.status_code, (error.headers or {}).get("x-should-retry")
    return told != "false" and (status in _PASSING or (status >= 500 and status not in _LASTING))


def _advice(name: str, said: str, status: int | None, error: Exception, setting: Callable[[str], str]) -> str | None:
    provider, _, bare = name.partition(":")
    if _NO_TOOLS.search(said):
        return 'Set agents.action = "fence" for a model or server with no tool calls.'
    if provider == "openai-chat" and _WRONG_API.search(said):
        return f'Set model = "openai:{bare}". {NAMING}'
    if status == 401:
        return f"The key was refused: give another with `%model --key`, or set {setting('key')} where the host starts."
    if status == 402 or isinstance(error, exceptions.ModelQuotaExceededError):
        return "The account is out of credit or over its quota: add some at the provider."
    if status == 403:
        return f"The key in {setting('key')} has no access to this model: check it, or choose another model."
    if "Request too large" in said:
        return "This one request is over the whole rate limit: send less at a time, or lower max_tokens."
    if status in (404, 405, 501):
        return f"Check the model's name, and {setting('address')}. {NAMING if provider == 'openai' else ''}".rstrip()
    return None
