"""What OpenAI's two APIs share: keys, errors, limits and the cache."""

import json
import math

from .caching import LONG_TTL_S
from .models import model_named
from .script import Block, Refuse, billed_text, parts_of, require, tokens

SYSTEM_ROLES = ("system", "developer")
_BREAKPOINT_TTL_S = {"30m": 1800, "12h": 12 * LONG_TTL_S}
_MOST_BREAKPOINTS = 4
_UNITS = {"requests": "requests per min (RPM)", "tokens": "tokens per min (TPM)"}


class OpenAI:
    context_tokens = None
    strict = True

    def authenticate(self, headers, key):
        given = headers.get("authorization", "").removeprefix("Bearer ")
        if self.strict and given != key:
            raise Refuse(401, f"Incorrect API key provided: {given[:3]}***{given[-4:]}.", "invalid_api_key")

    def look_up(self, cache, asked):
        model = model_named(asked.model)
        if not model.current:
            return cache.automatic(asked, model.cache_minimum)
        options, blocks = asked.body.get("prompt_cache_options", {}), asked.blocks
        marked = {at for at, block in enumerate(blocks) if block.ttl_s}
        marked |= set() if options.get("mode") == "explicit" else {len(blocks) - 1}
        kept, ttl_s = sorted(marked)[-_MOST_BREAKPOINTS:], _BREAKPOINT_TTL_S[options.get("ttl", "30m")]
        asked.blocks = [block._replace(ttl_s=ttl_s if at in kept else None) for at, block in enumerate(blocks)]
        return cache.at_markers(asked, model.cache_minimum)

    def wanted(self, asked, bill):
        return {"requests": 1, "tokens": bill.input_tokens + (asked.max_tokens or 0)}

    def limit_headers(self, buckets):
        headers = {}
        for name in buckets.keys() & _UNITS.keys():
            bucket = buckets[name]
            full = _duration(bucket.seconds_until(bucket.size))
            facts = {"limit": bucket.size, "remaining": bucket.remaining, "reset": full}
            headers |= {f"x-ratelimit-{fact}-{name}": value for fact, value in facts.items()}
        return headers

    def limited(self, name, bucket, wanted, wait_s):
        facts = f"on {_UNITS[name]}: Limit {bucket.size}, Requested {wanted}."
        if wanted > bucket.size:
            advice = "The input or output tokens must be reduced in order to run successfully."
            return Refuse(429, f"Request too large {facts} {advice}", "rate_limit_exceeded")
        headers = {"retry-after": math.ceil(wait_s), "retry-after-ms": math.ceil(wait_s * 1000)}
        message = f"Rate limit reached {facts} Please try again in {_duration(wait_s)}."
        return Refuse(429, message, "rate_limit_exceeded", headers)

    def overloaded(self):
        return Refuse(503, "Our servers are currently overloaded. Please try again later.", "server_is_overloaded")

    def error(self, refuse):
        kind = "server_error" if refuse.status >= 500 else "invalid_request_error"
        return {"error": {"message": refuse.message, "type": kind, "param": None, "code": refuse.code}}


def check_sampling(body, effort):
    if model_named(body["model"]).reasons and effort != "none":
        unsupported = "Unsupported value: 'temperature' supports only the default (1) with this model."
        require(body.get("temperature", 1) == 1, unsupported, "unsupported_value")


def tool_blocks(body):
    return [Block("tools", json.dumps(tool)) for tool in body.get("tools", ())]


def content_blocks(role, content):
    marked = _BREAKPOINT_TTL_S["30m"]
    return [
        Block(role, billed_text(part), marked if "prompt_cache_breakpoint" in part else None)
        for part in parts_of(content)
    ]


def usage_of(written, bill, read, wrote):
    """The two APIs differ only in their words for what the model `read` and `wrote`."""
    cached = {"cached_tokens": bill.cache_read_tokens, "cache_write_tokens": bill.cache_write_tokens}
    return {
        f"{read}_tokens": bill.input_tokens,
        f"{read}_tokens_details": cached,
        f"{wrote}_tokens": bill.output_tokens,
        f"{wrote}_tokens_details": {"reasoning_tokens": tokens(written.thinking)},
        "total_tokens": bill.input_tokens + bill.output_tokens,
    }


def _duration(seconds):
    if seconds < 1:
        return f"{math.ceil(seconds * 1000)}ms"
    minutes, seconds = divmod(round(seconds, 3), 60)
    return f"{minutes:.0f}m{seconds:g}s" if minutes else f"{seconds:g}s"
