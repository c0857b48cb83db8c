"""What makes an agent's conversation go on after an answer, and the families' part in each step."""

import asyncio
import contextlib
from collections.abc import Sequence

from ..records.messages import Image
from .agent import Agent
from .conversation import Conversation, Hooks
from .execution import Recovered
from .family import Family
from .variables import Variables

_CHILDREN_NAMED = 50


class Turns(Hooks):
    def __init__(self, agent: Agent, families: Sequence[Family], variables: Variables) -> None:
        self._agent = agent
        self._variables = variables
        self._families = families

    async def run(self, conversation: Conversation, text: str | None = None, images: Sequence[Image] = ()) -> None:
        """Until the last answer. This returns in the turn of the loop in which it saw that no message waits."""
        await conversation.send(text, images)
        while await self._more_to_do(conversation):
            await conversation.send()

    async def reminders(self) -> list[str]:
        return list(filter(None, [await family.reminder(self._agent) for family in self._families]))

    async def before_step(self, conversation: Conversation) -> None:
        for family in self._families:
            await family.before_step(self._agent, conversation)

    async def make_room(self, conversation: Conversation) -> bool:
        return any([await family.make_room(self._agent, conversation) for family in self._families])

    async def recover(self) -> Recovered:
        return await self._variables.recover()

    def children(self) -> list[str]:
        return [f"{child.name} ({child.status})" for child in self._agent.children.values()][-_CHILDREN_NAMED:]

    def would_cancel_children(self) -> bool:
        agent = self._agent
        return bool(agent.working_children()) and not any(family.keeps_alive(agent) for family in self._families)

    async def _more_to_do(self, conversation: Conversation) -> bool:
        agent = self._agent
        while conversation.answered:
            agent.news.clear()
            for family in self._families:
                await family.after_turn(agent, conversation)
            if not conversation.answered or agent.news.is_set():
                continue
            waits = (family.seconds_until_news(agent) for family in self._families)
            seconds = min((wait for wait in waits if wait is not None), default=None)
            if seconds is None or conversation.finished:
                return False
            for family in self._families:
                family.before_idling(agent, conversation)
            if conversation.answered and not agent.news.is_set():
                conversation.report("idle")
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(agent.news.wait(), seconds)
        return True
