"""What a call used, and what that costs."""

from dataclasses import dataclass

_WRITE, _LONG_WRITE = 1.25, 2  # times the input price


@dataclass
class Bill:
    input_tokens: int = 0  # all of the prompt, cached or not
    output_tokens: int = 0
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0
    long_write_tokens: int = 0  # those of the written tokens that are kept for an hour or more
    usd: float = 0.0

    @property
    def plain_tokens(self):
        return self.input_tokens - self.cache_read_tokens - self.cache_write_tokens

    def price(self, model):
        writes = (self.cache_write_tokens - self.long_write_tokens) * _WRITE + self.long_write_tokens * _LONG_WRITE
        inputs = self.plain_tokens + writes + self.cache_read_tokens * model.cache_read
        self.usd = (inputs * model.input_usd + self.output_tokens * model.output_usd) / 1e6

    def __add__(self, other):
        return Bill(**{name: count + getattr(other, name) for name, count in vars(self).items()})
