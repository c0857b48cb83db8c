"""The models on offer. Any other name is a model with no context limit, at the default prices."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Model:
    input_usd: float = 3  # for a million tokens
    output_usd: float = 15
    context_tokens: int | None = None
    cache_read: float = 0.1  # times the input price
    cache_minimum: int = 1024
    binds_thinking: bool = False  # Anthropic: a thinking block is valid only after the prefix that it followed
    reasons: bool = False  # OpenAI: it reasons by default, and takes no `temperature` or `max_tokens`
    current: bool = False  # OpenAI: it caches at breakpoints, and chat gives it no tools while it reasons


_MODELS = {
    "claude-haiku-4-5": Model(1, 5, 200_000, cache_minimum=4096),
    "claude-sonnet-4-6": Model(3, 15, 1_000_000, cache_minimum=2048),
    "claude-sonnet-5-6": Model(2, 10, 1_000_000, cache_read=0.05, binds_thinking=True),
    "gpt-4o": Model(2.5, 10, 128_000, cache_read=0.5),
    "gpt-5": Model(1.25, 10, 400_000, reasons=True),
    "gpt-6-sol": Model(2, 10, 1_050_000, reasons=True, current=True),
}


def model_named(name):
    return _MODELS.get(name) or Model()
