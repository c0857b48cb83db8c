"""Prompt caches. What a request writes can be read only once its reply has begun, so a cold fan-out all misses."""

import hashlib
from typing import NamedTuple

from .billing import Bill
from .script import TOKEN_BYTES, encoded

SHORT_TTL_S, LONG_TTL_S = 300, 3600
_STEP_TOKENS = 128


class Lookup(NamedTuple):
    bill: Bill
    keep: dict  # the digest of a prefix, and for how many seconds


class Cache:
    def __init__(self, clock):
        self._clock = clock
        self._entries = {}  # the digest of a prefix: when it was last used, and how long it lasts

    def at_markers(self, asked, minimum, lookback=None):
        """Written only at marked blocks. Read at a marker, or at one of the `lookback` blocks up to it."""
        digest, count, prefixes = hashlib.sha256(asked.model.encode()), 0, []
        for block in asked.blocks:
            digest.update(_bytes(block))
            count += block.tokens
            prefixes.append((digest.digest(), count))
        markers = [at for at, block in enumerate(asked.blocks) if block.ttl_s and prefixes[at][1] >= minimum]
        reached = {at for marker in markers for at in range(marker, -1, -1)[:lookback]}
        hit = max((at for at in reached if self._holds(prefixes[at][0])), default=None)
        bill, keep = Bill(count), {}
        if hit is not None:
            key, bill.cache_read_tokens = prefixes[hit]
            keep[key] = self._entries[key][1]
        for at in markers:
            (key, end), ttl_s = prefixes[at], asked.blocks[at].ttl_s
            new = max(0, end - bill.cache_read_tokens - bill.cache_write_tokens)
            bill.cache_write_tokens += new
            bill.long_write_tokens += new if ttl_s >= LONG_TTL_S else 0
            keep.setdefault(key, ttl_s)
        return Lookup(bill, keep)

    def automatic(self, asked, minimum):
        """The longest prefix seen before, in steps of 128 tokens. Writing is free."""
        prompt = b"".join(map(_bytes, asked.blocks))
        digest, bill, keep = hashlib.sha256(asked.model.encode()), Bill(asked.tokens), {}
        for end in range(_STEP_TOKENS, len(prompt) // TOKEN_BYTES + 1, _STEP_TOKENS):
            digest.update(prompt[(end - _STEP_TOKENS) * TOKEN_BYTES : end * TOKEN_BYTES])
            if end >= minimum:
                keep[key := digest.digest()] = SHORT_TTL_S
                if self._holds(key):
                    bill.cache_read_tokens = end
        return Lookup(bill, keep)

    def store(self, lookup):
        self._entries |= {key: (self._clock(), ttl_s) for key, ttl_s in lookup.keep.items()}

    def _holds(self, key):
        return key in self._entries and self._clock() < sum(self._entries[key])


def _bytes(block):
    return (f"{block.role:12}".encode() + encoded(block.text)).ljust(block.tokens * TOKEN_BYTES, b"\0")
