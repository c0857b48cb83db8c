"""One ledger for the whole tree. A call's worst case is reserved before dispatch and settled after."""

import asyncio
import contextlib
import re
import time
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass

from ..config import BudgetConfig
from ..records.events import Events, Stalled
from ..records.usage import Usage
from .purses import Cost, Purse, worst_case

# The end of `Ledger.spent`'s error, which only a person can act on.
ADVICE = re.compile(r"To go on, raise it with `await host[^`]*` in your cell, or `--set budget\.(\w+=[\d.e+]+)`")
_FEWEST_OUTPUT_TOKENS = 16


@dataclass(eq=False)
class Reservation:
    worst: Usage
    max_tokens: int
    purses: Sequence[Purse]
    cut_by: Purse | None  # one that had too little left for more


class Ledger(Purse):
    """The session's own purse, which every call draws on, beside those that its caller names."""

    budget: BudgetConfig

    def __init__(self, budget: BudgetConfig, events: Events | None = None) -> None:
        super().__init__(budget)
        self._events = events or Events()
        self._waiting = 0
        self._settled = asyncio.Event()
        self._seconds = 0.0
        self._working = 0
        self._working_since = 0.0

    def take_over(self, usage: Usage, seconds: float) -> None:
        """Go on from what an earlier host of the session spent."""
        self.usage, self._seconds = usage, seconds

    @property
    def seconds(self) -> float:
        """Time in which any agent or model call was at work. An idle notebook spends none."""
        return self._seconds + (time.monotonic() - self._working_since if self._working else 0)

    def change(self, budget: BudgetConfig) -> None:
        self.budget = budget
        self._wake()

    async def reserve(
        self,
        input_tokens: int,
        least: int,
        cost: Cost,
        most: int = 0,
        demand: int = 1,
        fewest: int = 0,
        also: Sequence[Purse] = (),
    ) -> Reservation:
        """Its cap on the reply is `least`, or up to `most` if so much is spare with `demand` calls at once.

        It waits while calls in flight may yet give enough back. Only the last call gets less than `least`, and
        none gets less than `fewest`, with which its reply would be of no use.
        """
        purses: list[Purse] = [self, *also]
        fewest, share, cut_by = min(least, max(fewest, _FEWEST_OUTPUT_TOKENS)), 1 / (2 * max(1, demand)), None
        max_tokens = max(least, min(most, *(purse.affordable(input_tokens, cost, share) for purse in purses)))
        while True:
            worst = worst_case(input_tokens, max_tokens, cost)
            short = [(purse, setting) for purse in purses if (setting := purse.shortfall(worst))]
            if not short:
                reservation = Reservation(worst, max_tokens, purses, cut_by if max_tokens < least else None)
                for purse in purses:
                    purse.held[reservation] = worst
                return reservation
            for purse, _ in short:
                if purse.has_no_calls:
                    raise purse.spent()
            cut_by, setting = min(short, key=lambda one: bool(one[0].held))  # one that no wait can help, if any
            if max_tokens > least:
                max_tokens = least
            elif cut_by.held:
                await self._wait()
                max_tokens = least
            elif max_tokens > fewest:
                max_tokens = max(fewest, min(cut_by.affordable(input_tokens, cost, 1), max_tokens * 99 // 100))
            else:
                what = f"what is left cannot cover a call with up to {input_tokens:,} input tokens"
                what += f" and the {fewest:,} or more that its reply needs" * (fewest > _FEWEST_OUTPUT_TOKENS)
                raise cut_by.spent(setting, what, worst_case(input_tokens, least, cost))

    def add(self, spent: Usage) -> None:
        self.usage += spent

    def settle(self, reservation: Reservation, spent: Usage) -> None:
        for purse in reservation.purses:
            del purse.held[reservation]
            purse.usage += spent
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

    def _enough(self, setting: str, amount: float) -> float:
        return super()._enough(setting, 2 * self.seconds if setting == "seconds" else amount)

    def _words(self, setting: str, what: str, more: float) -> str:
        raised = f"{setting}={more:.12g}"
        how = f"To go on, raise it with `await host.budget.set({raised})` in your cell, or `--set budget.{raised}`"
        return f"the budget is spent: {what} (budget.{setting}). {how}"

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
