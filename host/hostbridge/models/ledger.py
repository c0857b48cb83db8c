"""One ledger for the whole tree. A call's worst case is reserved before dispatch and settled after."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass

from hostbridge_protocol.errors import HostError

from ..config import BudgetConfig
from ..records.usage import Usage

_FEWEST_OUTPUT_TOKENS = 16


@dataclass(eq=False)
class Reservation:
    worst: Usage
    max_tokens: int


class Ledger:
    def __init__(self, budget: BudgetConfig) -> None:
        self.budget = budget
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

    async def reserve(self, input_tokens: int, max_tokens: int, cost: Callable[[int, int], float]) -> Reservation:
        """Wait while calls in flight may yet give enough back. The last call may get a shorter reply."""
        while True:
            if self.usage.calls >= self.budget.calls:
                raise _exceeded(f"all {self.budget.calls:,} model calls are used", "calls")
            worst = Usage(
                1,
                unconfirmed_tokens=input_tokens + max_tokens,
                unconfirmed_usd=cost(input_tokens, max_tokens),
            )
            short = self._shortfall(worst)
            if short is None:
                self._open.add(reservation := Reservation(worst, max_tokens))
                return reservation
            if self._open:
                await self._settled.wait()
            elif max_tokens > _FEWEST_OUTPUT_TOKENS:
                max_tokens = max(_FEWEST_OUTPUT_TOKENS, max_tokens * 3 // 4)
            else:
                raise _exceeded(f"what is left cannot cover a call with up to {input_tokens:,} input tokens", short)

    def settle(self, reservation: Reservation, spent: Usage) -> None:
        self._open.remove(reservation)
        self.usage += spent
        self._settled.set()
        self._settled.clear()

    @contextlib.asynccontextmanager
    async def working(self) -> AsyncIterator[None]:
        """The clock runs for as long as this block does, so the block's deadline is known at its start."""
        limit = self.budget.seconds
        out_of_time = _exceeded(f"all {limit} seconds are used", "seconds")
        if limit is not None and self.seconds >= limit:
            raise out_of_time
        if not self._working:
            self._working_since = time.monotonic()
        self._working += 1
        try:
            async with asyncio.timeout(limit and limit - self.seconds) as deadline:
                yield
        except TimeoutError:
            if deadline.expired():
                raise out_of_time from None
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


def _exceeded(what: str, setting: str) -> HostError:
    return HostError(f"the budget is spent: {what} (budget.{setting})", "budget_exceeded")
