"""`compact.*`: replaces a long conversation with its summary. The store keeps the whole of it."""

from typing import Annotated

from pydantic import Field

from ..agents.agent import Agent, Fields
from ..agents.conversation import Conversation
from ..agents.family import Family
from ..broker.context import Context
from ..broker.handler import handler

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
        agent = self.driven(ctx, "compact.run")
        state = agent.load(CompactState)
        state.scheduled, state.instructions = True, instructions
        agent.save(state)
        return await self.status(ctx)

    @handler("compact.status", effect="pure")
    async def status(self, ctx: Context) -> CompactStatus:
        """Whether a summary is scheduled, how many were made, and how full the model's context is."""
        agent = self.caller(ctx)
        status = CompactStatus(**agent.load(CompactState).model_dump())
        if conversation := agent.conversation:
            status.tokens, status.context_tokens = conversation.estimated_tokens(), conversation.briefing.context_tokens
        return status

    async def before_step(self, agent: Agent, conversation: Conversation) -> None:
        if len(conversation.messages) < 2:
            return
        limit = conversation.briefing.context_tokens
        if agent.load(CompactState).scheduled or (limit and conversation.estimated_tokens() > limit * _FULL):
            await self.make_room(agent, conversation)

    async def make_room(self, agent: Agent, conversation: Conversation) -> bool:
        if len(conversation.messages) - len(conversation.unread()) < 2:
            return False
        state = agent.load(CompactState)
        await conversation.replace_with(await conversation.reflect("compact", instructions=state.instructions))
        agent.save(CompactState(compactions=state.compactions + 1))
        return True
