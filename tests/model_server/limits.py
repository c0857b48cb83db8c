"""Rate limits: buckets that start full and refill evenly."""

import math


class Bucket:
    def __init__(self, size, period_s):
        self.size = self.level = size
        self._rate = size / period_s
        self._filled = None

    def refill(self, now):
        if self._filled is not None:
            self.level = min(self.size, self.level + (now - self._filled) * self._rate)
        self._filled = now

    def seconds_until(self, level):
        return max(0, (level - self.level) / self._rate)

    @property
    def remaining(self):
        return max(0, math.floor(self.level))


class Limits:
    """So many in each `period_s`, which is a minute at real providers.

    `tokens` are Anthropic's uncached input tokens, or OpenAI's prompt and longest reply. `output_tokens` is
    Anthropic's alone. Without `headers`, a refusal says nothing of when to come back, as behind some gateways.
    """

    def __init__(self, requests=None, tokens=None, output_tokens=None, period_s=60, headers=True):
        sizes = {"requests": requests, "tokens": tokens, "output_tokens": output_tokens}
        self.buckets = {name: Bucket(size, period_s) for name, size in sizes.items() if size}
        self.headers = headers

    def take(self, wanted, now):
        """Take all that is wanted, or nothing and return the name of the bucket with the longest wait, and that wait."""
        for bucket in self.buckets.values():
            bucket.refill(now)
        waits = {name: self.buckets[name].seconds_until(wanted[name]) for name in wanted.keys() & self.buckets.keys()}
        if any(waits.values()):
            return max(waits.items(), key=lambda wait: wait[1])
        for name in waits:
            self.spend(name, wanted[name])
        return None

    def spend(self, name, amount):
        if name in self.buckets:
            self.buckets[name].level -= amount
