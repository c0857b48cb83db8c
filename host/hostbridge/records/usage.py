"""What model calls have cost."""

import operator
from dataclasses import dataclass

_SELDOM = {"cache_read_tokens", "cache_write_tokens", "replayed_calls", "replayed_usd"}


@dataclass(frozen=True)
class Usage:
    """Tokens and dollars are the providers' own counts. A call whose outcome is unknown (cut off,
    cancelled, lost in a crash) is charged as `unconfirmed`; budgets count both."""

    calls: int = 0
    input_tokens: int = 0  #: with those that were read from a cache or written to one
    output_tokens: int = 0
    usd: float = 0.0
    unconfirmed_tokens: int = 0
    unconfirmed_usd: float = 0.0
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0
    replayed_calls: int = 0  #: answered from the store. They cost nothing, and no budget counts them.
    replayed_usd: float = 0.0  #: what those cost when they were made

    @property
    def tokens(self) -> int:
        """Input, output and unconfirmed tokens together, as `budget.tokens` counts them."""
        return self.input_tokens + self.output_tokens + self.unconfirmed_tokens

    def __add__(self, other: "Usage") -> "Usage":
        total, ours = object.__new__(Usage), vars(self)  # a frozen dataclass's own __init__ takes three times as long
        vars(total).update(zip(ours, map(operator.add, ours.values(), vars(other).values()), strict=True))
        return total

    def __sub__(self, other: "Usage") -> "Usage":
        pairs = zip(vars(self).values(), vars(other).values(), strict=True)
        return Usage(*(round(ours - theirs, 12) for ours, theirs in pairs))

    def to_dict(self) -> dict[str, float]:
        """What is cached or replayed is there only if there was any."""
        return {key: value for key, value in vars(self).items() if value or key not in _SELDOM}
