"""A budget, with what is spent of it and what is held for calls in flight. The ledger draws on these."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable

from hostbridge_protocol.errors import HostError

from ..config import BudgetConfig
from ..records.agents import CallBudget
from ..records.usage import Usage

_PLENTY = 1 << 40
_UNITS = {"calls": "model calls", "seconds": "seconds"}
_OF_A_CALL = "the option budget."

Cost = Callable[[int, int], float]  # in dollars, of so many input and output tokens


class Purse(ABC):
    def __init__(self, budget: BudgetConfig | CallBudget) -> None:
        self.budget = budget
        self.usage = Usage()
        self.held: dict[object, Usage] = {}  # the worst case of each call in flight

    @property
    def caps_output(self) -> bool:
        return self.budget.tokens is not None or self.budget.usd is not None

    @property
    def has_no_calls(self) -> bool:
        return self.budget.calls is not None and self.usage.calls >= self.budget.calls

    def shortfall(self, worst: Usage) -> str | None:
        """The limit that one more call could break."""
        budget = self.budget
        if budget.calls is not None and self.usage.calls + len(self.held) >= budget.calls:
            return "calls"
        if not self.caps_output:
            return None
        total = sum(self.held.values(), self.usage + worst)
        if budget.tokens is not None and total.tokens > budget.tokens:
            return "tokens"
        return "usd" if budget.usd is not None and total.usd + total.unconfirmed_usd > budget.usd else None

    def affordable(self, input_tokens: int, cost: Cost, share: float) -> int:
        """The output tokens that this share of what is free would cover."""
        budget, found = self.budget, [_PLENTY]
        taken = sum(self.held.values(), self.usage) if self.caps_output else self.usage
        if budget.tokens is not None:
            found.append(int((budget.tokens - taken.tokens) * share) - input_tokens)
        if budget.usd is not None and (each := (cost(input_tokens, 1000) - (fixed := cost(input_tokens, 0))) / 1000):
            found.append(int(((budget.usd - taken.usd - taken.unconfirmed_usd) * share - fixed) / each))
        return min(found)

    def cut_short(self, input_tokens: int, cap: int, wanted: int, cost: Cost) -> HostError:
        """The error for a reply that has met a cap which this budget had lowered."""
        needed = worst_case(input_tokens, wanted, cost)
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
            "usd": f"${usage.usd + usage.unconfirmed_usd:.{4 if 0 < limit < 0.1 else 2}f} of ${limit:g}",
            "tokens": f"{usage.tokens:,} of {limit:,}",
        }
        what = f"{used[setting]} are used, and {what}" if what else f"all {limit:,} {_UNITS[setting]} are used"
        more = max(2 * limit, self._enough(setting, enough.get(setting, 0)))
        return HostError(self._words(setting, what, more), "budget_exceeded")

    def _enough(self, setting: str, amount: float) -> float:
        """A whole number with two digits at most before its zeros."""
        step: int = 10 ** max(0, len(str(int(amount))) - 2)
        return max(1, math.ceil(amount / step) * step)

    @abstractmethod
    def _words(self, setting: str, what: str, more: float) -> str: ...


class CallPurse(Purse):
    """That of the option `budget`. `advice` is the next step, with `{}` where a new budget goes."""

    def __init__(self, budget: CallBudget, owner: str, advice: str) -> None:
        super().__init__(budget)
        self._owner = owner
        self._advice = advice

    def _enough(self, setting: str, amount: float) -> float:
        """In cents, since one call's budget is often less than a dollar."""
        return super()._enough(setting, amount * 100) / 100 if setting == "usd" else super()._enough(setting, amount)

    def _words(self, setting: str, what: str, more: float) -> str:
        limits = self.budget.model_dump(include={"calls", "tokens", "usd"}) | {setting: more}
        budget = ", ".join(f'"{name}": {limit:.12g}' for name, limit in limits.items())
        how = self._advice.format(f"budget={{{budget}}}")
        return f"the budget of {self._owner} is spent: {what} ({_OF_A_CALL}{setting}). To go on, whoever set it {how}"


def is_of_a_call(error: HostError) -> bool:
    """Whether it is a `CallPurse`'s. Its words are all that the store keeps of an error."""
    return error.code == "budget_exceeded" and f"({_OF_A_CALL}" in str(error)


def worst_case(input_tokens: int, output_tokens: int, cost: Cost) -> Usage:
    return Usage(1, unconfirmed_tokens=input_tokens + output_tokens, unconfirmed_usd=cost(input_tokens, output_tokens))
