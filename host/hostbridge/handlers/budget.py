"""`budget.*`: the session's budget, for the person who pays."""

from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import Field

from ..agents.agent import Agent
from ..agents.family import Family
from ..broker.handler import handler
from ..config import Amount, Count
from ..models.ledger import Ledger
from ..records.events import BudgetChanged, Events


class Budget(Family):
    def __init__(self, agents: Mapping[str, Agent], ledger: Ledger, events: Events) -> None:
        super().__init__(agents)
        self._ledger = ledger
        self._events = events

    @handler("budget.set", audience="person")
    async def set(
        self,
        usd: Annotated[float, Field(ge=0, lt=1e9)] | None = None,
        tokens: Count | None = None,
        calls: Count | None = None,
        seconds: Amount | None = None,
    ) -> dict[str, Any]:
        """Change the limits that are given, for this session and its resumes. Each is a total, with what is spent."""
        given = {"usd": usd, "tokens": tokens, "calls": calls, "seconds": seconds}
        budget = self._ledger.budget.model_copy(
            update={key: limit for key, limit in given.items() if limit is not None}
        )
        self._ledger.change(budget)
        self._events.publish(BudgetChanged(budget.model_dump(exclude_none=True)))
        return {"budget": budget.model_dump(), "usage": self._ledger.usage.to_dict()}
