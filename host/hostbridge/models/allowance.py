"""What a provider's rate-limit headers say is left."""

import contextlib
import re
import time
from collections.abc import Mapping
from datetime import datetime
from typing import NamedTuple

# Anthropic's and OpenAI's, which most others copy. Output tokens are counted only afterwards.
_HEADERS = [
    *((f"anthropic-ratelimit-{kind}-{{}}", kind) for kind in ("requests", "tokens", "input-tokens", "output-tokens")),
    *((f"x-ratelimit-{{}}-{kind}", kind) for kind in ("requests", "tokens")),
]
_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86_400}
_DURATION = re.compile(r"([\d.]+)(ms|[smhd])")


class Allowance(NamedTuple):
    requests: int  # more like the last one
    wait_s: float  # until there is room for one, if there is none


def read(headers: Mapping[str, str], tokens: int) -> Allowance | None:
    """`tokens` is what a request takes."""
    found = []
    for name, kind in _HEADERS:
        if name.format("remaining") in headers:
            with contextlib.suppress(KeyError, ValueError, OverflowError, ZeroDivisionError):
                limit, left = (float(headers[name.format(fact)]) for fact in ("limit", "remaining"))
                need = min(limit, 1 if kind in ("requests", "output-tokens") else max(1, tokens))
                # The reset is when all of it is back, and it comes back evenly.
                wait_s = _seconds(headers[name.format("reset")]) * (need - left) / (limit - left) if left < need else 0
                found.append(Allowance(int(left // need), wait_s))
    return Allowance(min(one.requests for one in found), max(one.wait_s for one in found)) if found else None


def _seconds(reset: str) -> float:
    if "T" in reset:
        return max(0, datetime.fromisoformat(reset).timestamp() - time.time())
    return sum(float(count) * _SECONDS[unit] for count, unit in _DURATION.findall(reset)) or float(reset.rstrip("ms"))
