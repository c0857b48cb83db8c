"""`goal.*`: one active goal per agent, which the host keeps it working on."""

import asyncio
from collections.abc import Mapping
from typing import Annotated, Literal

from pydantic import Field

from hostbridge_protocol.errors import HostError

from ..agents.agent import Agent, Fields
from ..agents.conversation import Conversation
from ..agents.family import Family
from ..agents.prompting import Prompts
from ..broker.context import Context
from ..broker.handler import handler


class Goal(Fields):
    objective: str
    status: Literal["active", "complete", "budget_spent"] = "active"
    token_budget: int | None = None
    tokens_used: int = 0


class GoalState(Fields):
    goal: Goal | None = None
    tokens_before: int = 0


class GoalReply(Fields):
    goal: Goal | None
    remaining_tokens: int | None


class Goals(Family):
    def __init__(self, agents: Mapping[str, Agent], prompts: Prompts) -> None:
        super().__init__(agents)
        self._prompts = prompts

    @handler("goal.get", effect="pure")
    async def get(self, ctx: Context) -> GoalReply:
        """The caller's goal, and the tokens left for it."""
        return _reply(self._current(self.caller(ctx)))

    @handler("goal.create")
    async def create(
        self,
        objective: Annotated[str, Field(min_length=1, max_length=10_000)],
        ctx: Context,
        token_budget: Annotated[int, Field(gt=0)] | None = None,
    ) -> GoalReply:
        """Set a goal. An agent is prompted again after each turn until it completes it or spends the tokens."""
        agent = self.caller(ctx)
        if (goal := self._current(agent).goal) and goal.status == "active":
            raise HostError(f"a goal is active already ({goal.objective[:200]!r}); complete it first", "conflict")
        goal = Goal(objective=objective, token_budget=token_budget)
        agent.save(state := GoalState(goal=goal, tokens_before=agent.tree_usage.tokens))
        return _reply(state)

    @handler("goal.complete")
    async def complete(self, ctx: Context) -> GoalReply:
        """Mark the goal as met."""
        state = self._current(agent := self.caller(ctx))
        if state.goal is None:
            raise HostError("there is no goal; set one with goal.create", "not_found")
        state.goal.status = "complete"
        agent.save(state)
        return _reply(state)

    async def reminder(self, agent: Agent) -> str:
        goal = self._active(agent)
        return self._prompts.notice("goal_briefing", objective=goal.objective) if goal else ""

    async def after_turn(self, agent: Agent, conversation: Conversation) -> None:
        while self._active(agent) and (working := agent.working_children()):
            await asyncio.wait(working)
        if goal := self._active(agent):
            left = _reply(GoalState(goal=goal)).remaining_tokens
            text = self._prompts.notice("goal", objective=goal.objective, remaining_tokens=left)
            (conversation.prompt_again if left is None else conversation.say)(text)

    def keeps_alive(self, agent: Agent) -> bool:
        return self._active(agent) is not None

    def _active(self, agent: Agent) -> Goal | None:
        goal = self._current(agent).goal
        return goal if goal and goal.status == "active" else None

    def _current(self, agent: Agent) -> GoalState:
        """The children's tokens count towards the goal too."""
        state = agent.load(GoalState)
        if (goal := state.goal) and goal.status == "active":
            goal.tokens_used = agent.tree_usage.tokens - state.tokens_before
            if goal.token_budget is not None and goal.tokens_used >= goal.token_budget:
                goal.status = "budget_spent"
        return state


def _reply(state: GoalState) -> GoalReply:
    goal = state.goal
    left = max(0, goal.token_budget - goal.tokens_used) if goal and goal.token_budget is not None else None
    return GoalReply(goal=goal, remaining_tokens=left)
