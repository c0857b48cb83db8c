"""How servers that speak OpenAI's chat format differ from it, as their users report."""

from collections.abc import Callable
from dataclasses import dataclass

from .script import Refuse


def _openai_overflow(count, limit):
    message = (
        f"This model's maximum context length is {limit} tokens. However, your messages resulted in {count} tokens."
    )
    return Refuse(400, message, "context_length_exceeded")


def _llama_cpp_overflow(count, limit):
    message = f"request ({count} tokens) exceeds the available context size ({limit} tokens), try increasing it"
    error = {"code": 400, "message": message, "type": "exceed_context_size_error"}
    return Refuse(400, body={"error": error | {"n_prompt_tokens": count, "n_ctx": limit}})


def _vllm_overflow(count, limit):
    message = f"The decoder prompt (length {count}) is longer than the maximum model length of {limit}."
    return Refuse(400, body={"error": {"message": message, "type": "BadRequestError", "param": None, "code": 400}})


NO_VISION = {
    "openai": Refuse(400, "Invalid content type. image_url is only supported by certain models."),
    "vllm": Refuse(400, "/models/scripted is not a multimodal model"),
    "vllm, images off": Refuse(400, "At most 0 image(s) may be provided in one request."),
    "llama.cpp": Refuse(
        500, "image input is not supported - hint: if this is unexpected, you may need to provide the mmproj"
    ),
    "ollama": Refuse(400, "Multimodal data provided, but model does not support multimodal requests."),
    "ollama, older": Refuse(500, "this model is missing data required for image input"),
    "ollama's cloud": Refuse(400, "this model does not support image input"),
    "openrouter": Refuse(404, "No endpoints found that support image input"),
    "deepseek": Refuse(
        400,
        "Failed to deserialize the JSON body into the target type: messages[0]: unknown variant `image_url`, "
        "expected `text` at line 1 column 312",
    ),
    "groq": Refuse(400, "message[0].content must be a string"),
}


@dataclass(frozen=True)
class Dialect:
    """The defaults are OpenAI's own. Each quirk can also be had alone."""

    strict: bool = True  # it checks the key, the ids of calls, and that text is Unicode
    context_tokens: int | None = None
    overflow: Callable[[int, int], Refuse] | None = _openai_overflow  # None drops the oldest messages, in silence
    reply_must_fit: bool = False  # the longest reply that the request allows counts towards an overflow
    length_fields: tuple[str, ...] = ("max_completion_tokens", "max_tokens")
    reasoning_field: str | None = None  # `content` puts it in the text, after a template that opened the tag
    fingerprint: str | None = None
    stop_word: str = "stop"
    calls_word: str = "tool_calls"
    whole_calls: bool = False  # a call is streamed in one piece
    call_index: Callable[[int], int | None] = int
    repeats_call_head: bool = False  # every piece of a call has its id and name
    object_arguments: bool = False  # in place of JSON text, in a stream
    running_usage: bool = False  # every chunk has the totals so far
    null_last_delta: bool = False
    no_vision: Refuse | None = None  # its answer to a request with an image
    most_images: int = 1500
    user_after_tool: bool = True


LLAMA_CPP = Dialect(
    strict=False, context_tokens=4096, overflow=_llama_cpp_overflow, reasoning_field="reasoning_content"
)
VLLM = Dialect(
    strict=False, context_tokens=8192, overflow=_vllm_overflow, reply_must_fit=True, reasoning_field="content"
)
OLLAMA = Dialect(
    strict=False,
    context_tokens=4096,
    overflow=None,
    length_fields=("max_tokens",),
    reasoning_field="reasoning",
    fingerprint="fp_ollama",
    whole_calls=True,
    call_index=lambda n: 0,
)
