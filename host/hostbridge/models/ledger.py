"""One ledger for the whole tree. A call's worst case is reserved before dispatch and settled after."""

import asyncio
import contextlib
import math
import re
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass

from hostbridge_protocol.errors import HostError

from ..config import BudgetConfig
from ..records.events import Events, Stalled
from ..records.usage import Usage

# The end of `Ledger.spent`'s error, which only a person can act on.
ADVICE = re.compile(r"To go on, raise it with `await host[^`]*` in your cell, or `--set budget\.(\w+=[\d.e+]+)`")
_FEWEST_OUTPUT_TOKENS = 16
_PLENTY = 1 << 40
_UNITS = {"calls": "model calls", "seconds": "seconds"}

Cost = Callable[[int, int], float]  # in dollars, of so many input and output tokens


@dataclass(eq=False)
class Reservation:
    worst: Usage
    max_tokens: int
    was_cut: bool  # the budget had too little left for more


class Ledger:
    def __init__(self, budget: BudgetConfig, events: Events | None = None) -> None:
        self.budget = budget
        self._events = events or Events()
        self._waiting = 0
        self.usage = Usage()
        self._open: set[Reservation] = set()
        self._settled = asyncio.Event()
        self._seconds = 0.0
        self._working = 0
        self._working_since = 0.0

    def take_over(self, usage: Usage, seconds: float) -> None:
        """Go on from what an earlier host of the session spent."""
        self.usage, self._seconds = usage, seconds

    @property
    def caps_output(self) -> bool:
        return self.budget.tokens is not None or self.budget.usd is not None

    @property
    def seconds(self) -> float:
        """Time in which any agent or model call was at work. An idle notebook spends none."""
        return self._seconds + (time.monotonic() - self._working_since if self._working else 0)

    def change(self, budget: BudgetConfig) -> None:
        self.budget = budget
        self._wake()

    async def reserve(
        self, input_tokens: int, least: int, cost: Cost, most: int = 0, demand: int = 1, fewest: int = 0
    ) -> Reservation:
        """Its cap on the reply is `least`, or up to `most` if so much is spare with `demand` calls at once.

        It waits while calls in flight may yet give enough back. Only the last call gets less than `least`, and
        none gets less than `fewest`, with which its reply would be of no use.
        """
        fewest = min(least, max(fewest, _FEWEST_OUTPUT_TOKENS))
        max_tokens = max(least, min(most, self._affordable(input_tokens, cost, 1 / (2 * max(1, demand)))))
        while True:
            if self.usage.calls >= self.budget.calls:
                raise self.spent()
            worst = _worst(input_tokens, max_tokens, cost)
            short = self._shortfall(worst)
            if short is None:
                self._open.add(reservation := Reservation(worst, max_tokens, was_cut=max_tokens < least))
                return reservation
            if max_tokens > least:
                max_tokens = least
            elif self._open:
                await self._wait()
                max_tokens = least
            elif max_tokens > fewest:
                fits = self._affordable(input_tokens, cost, 1)
                max_tokens = max(fewest, min(fits, max_tokens * 99 // 100))
            else:
                what = f"what is left cannot cover a call with up to {input_tokens:,} input tokens"
                what += f" and the {fewest:,} or more that its reply needs" * (fewest > _FEWEST_OUTPUT_TOKENS)
                raise self.spent(short, what, _worst(input_tokens, least, cost))

    def cut_short(self, input_tokens: int, cap: int, wanted: int, cost: Cost) -> HostError:
        """The error for a reply that has met a cap which the budget had lowered."""
        needed = _worst(input_tokens, wanted, cost)
        over_tokens = self.budget.tokens is not None and self.usage.tokens + needed.tokens > self.budget.tokens
        what = f"a reply was cut off at the {cap:,} tokens that what was left could cover"
        return self.spent("tokens" if over_tokens or self.budget.usd is None else "usd", what, needed)

    def spent(self, setting: str = "calls", what: str = "", needed: Usage | None = None) -> HostError:
        """The error for a limit that is reached. The limit that it suggests has room for `needed` twice."""
        limit, usage = getattr(self.budget, setting), self.usage
        if limit is None:  # it was lifted meanwhile
            return HostError(f"{what}; the budget allows more now, so try again", "budget_exceeded")
        after = usage + needed + needed if needed else usage
        enough = {"usd": after.usd + after.unconfirmed_usd, "tokens": after.tokens, "calls": 2 * usage.calls}
        used = {
            "usd": f"${usage.usd + usage.unconfirmed_usd:.2f} of ${limit:g}",
            "tokens": f"{usage.tokens:,} of {limit:,}",
        }
        what = f"{used[setting]} are used, and {what}" if what else f"all {limit:,} {_UNITS[setting]} are used"
        more = f"{setting}={max(2 * limit, _rounded_up(enough.get(setting, 2 * self.seconds))):.12g}"
        how = f"To go on, raise it with `await host.budget.set({more})` in your cell, or `--set budget.{more}`"
        return HostError(f"the budget is spent: {what} (budget.{setting}). {how}", "budget_exceeded")

    def add(self, spent: Usage) -> None:
        self.usage += spent

    def settle(self, reservation: Reservation, spent: Usage) -> None:
        self._open.remove(reservation)
        self.usage += spent
        self._wake()

    @contextlib.asynccontextmanager
    async def working(self) -> AsyncIterator[None]:
        """The clock runs for as long as this block does, so the block's deadline is known at its start."""
        limit = self.budget.seconds
        if limit is not None and self.seconds >= limit:
            raise self.spent("seconds")
        if not self._working:
            self._working_since = time.monotonic()
        self._working += 1
        try:
            async with asyncio.timeout(limit and limit - self.seconds) as deadline:
                yield
        except TimeoutError:
            if deadline.expired():
                raise self.spent("seconds") from None
            raise
        finally:
            spent = self.seconds
            self._working -= 1
            if not self._working:
                self._seconds = spent

    def _shortfall(self, worst: Usage) -> str | None:
        budget = self.budget
        if self.usage.calls + len(self._open) >= budget.calls:
            return "calls"
        if not self.caps_output:
            return None
        total = sum((reservation.worst for reservation in self._open), self.usage + worst)
        if budget.tokens is not None and total.tokens > budget.tokens:
            return "tokens"
        return "usd" if budget.usd is not None and total.usd + total.unconfirmed_usd > budget.usd else None

    def _affordable(self, input_tokens: int, cost: Cost, share: float) -> int:
        """The output tokens that this share of what is free would cover."""
        budget, found = self.budget, [_PLENTY]
        held = sum((reservation.worst for reservation in self._open), self.usage) if self.caps_output else self.usage
        if budget.tokens is not None:
            found.append(int((budget.tokens - held.tokens) * share) - input_tokens)
        if budget.usd is not None and (each := (cost(input_tokens, 1000) - (fixed := cost(input_tokens, 0))) / 1000):
            found.append(int(((budget.usd - held.usd - held.unconfirmed_usd) * share - fixed) / each))
        return min(found)

    async def _wait(self) -> None:
        self._waiting += 1
        self._events.publish(Stalled("budget", "for calls in flight to give back what the budget holds for them", 0))
        try:
            await self._settled.wait()
        finally:
            self._waiting -= 1
            if not self._waiting:
                self._events.publish(Stalled("budget", None, 0))

    def _wake(self) -> None:
        self._settled.set()
        self._settled.clear()


def _worst(input_tokens: int, output_tokens: int, cost: Cost) -> Usage:
    return Usage(1, unconfirmed_tokens=input_tokens + output_tokens, unconfirmed_usd=cost(input_tokens, output_tokens))


def _rounded_up(amount: float) -> int:
    """To a whole number with two digits at most before its zeros."""
    step: int = 10 ** max(0, len(str(int(amount))) - 2)
    return max(1, math.ceil(amount / step) * step)
