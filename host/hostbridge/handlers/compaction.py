"""`compact.*`: replaces a long conversation with its summary. The store keeps the whole of it."""

import itertools
from typing import Annotated

from pydantic import Field

from ..agents.conversation import Loop
from ..agents.family import Family, Fields
from ..broker.context import Context
from ..broker.handler import handler
from ..models.base import Message

_FULL = 0.8  # of the model's context


class CompactState(Fields):
    scheduled: bool = False
    instructions: str | None = None
    compactions: int = 0


class CompactStatus(CompactState):
    tokens: int | None = None
    context_tokens: int | None = None


class Compaction(Family):
    @handler("compact.run")
    async def run(
        self, ctx: Context, instructions: Annotated[str, Field(max_length=10_000)] | None = None
    ) -> CompactStatus:
        """Have the conversation summarised once the model's current cells have ended."""
        agent = self.conversation(ctx, "compact.run").agent
        state = self.load(agent, CompactState)
        state.scheduled, state.instructions = True, instructions
        self.save(agent, state)
        return await self.status(ctx)

    @handler("compact.status", effect="pure")
    async def status(self, ctx: Context) -> CompactStatus:
        """Whether a summary is scheduled, how many were made, and how full the model's context is."""
        agent = self.caller(ctx)
        status = CompactStatus(**self.load(agent, CompactState).model_dump())
        if loop := self.host.tree.loops.get(agent.id):
            status.tokens, status.context_tokens = loop.estimated_tokens(), loop.briefing.context_tokens
        return status

    async def before_step(self, loop: Loop) -> None:
        if len(loop.messages) < 2:
            return
        limit = loop.briefing.context_tokens
        if self.load(loop.agent, CompactState).scheduled or (limit and loop.estimated_tokens() > limit * _FULL):
            await self.make_room(loop)

    async def make_room(self, loop: Loop) -> bool:
        # What the model has been told and has not yet answered stays word for word.
        unanswered = list(itertools.takewhile(lambda message: message.role == "user", reversed(loop.messages)))
        if len(loop.messages) - len(unanswered) < 2:
            return False
        state = self.load(loop.agent, CompactState)
        summary = await loop.reflect("compact", instructions=state.instructions)
        loop.add(Message("summary", self.host.prompts.notice("summary", task=loop.briefing.task, summary=summary)))
        for message in reversed(unanswered):
            loop.say(message.text)
        self.save(loop.agent, CompactState(compactions=state.compactions + 1))
        return True
