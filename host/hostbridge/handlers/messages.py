"""`agent_message.*`: messages between a parent, its children and their siblings."""

import asyncio
import collections
import contextlib
import os
import time
import weakref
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
from ..records.agents import Status

Role = Literal["parent", "sibling", "child"]

MAX_UNREAD = 1024
MAX_SENDS, PER_SECONDS = 100, 10
_KEY = "Message:"
_SEEN_FROM_THE_OTHER_SIDE: dict[Role, Role] = {"parent": "child", "sibling": "sibling", "child": "parent"}


class Relative(Fields):
    id: str
    name: str
    role: Role
    status: Status


class Mail(Fields):
    id: str
    sender_id: str
    sender_name: str
    sender_role: Role
    message: str
    sent_at: float


class Delivery(Fields):
    receiver_id: str
    receiver_name: str
    status: Literal["queued", "agent_ended", "queue_full"]


class Sent(Fields):
    message_id: str
    receipts: list[Delivery]


class Messages(Family):
    def __init__(self, agents: Mapping[str, Agent], prompts: Prompts) -> None:
        super().__init__(agents)
        self._prompts = prompts
        self._sends: dict[str, collections.deque[float]] = {}
        self._arrivals: weakref.WeakValueDictionary[str, asyncio.Event] = weakref.WeakValueDictionary()

    @handler("agent_message.list_agents", effect="pure")
    async def list_agents(self, ctx: Context) -> dict[str, list[Relative]]:
        """Those whom the caller may write to: its parent, siblings and children."""
        relatives = _relatives(self.caller(ctx))
        return {"agents": [Relative(id=one.id, name=one.name, role=role, status=one.status) for role, one in relatives]}

    @handler("agent_message.send")
    async def send(
        self,
        message: Annotated[str, Field(min_length=1, max_length=32_000)],
        ctx: Context,
        receiver_role: Role | None = None,
        receiver_name: str | None = None,
        target: Literal["all"] | None = None,
    ) -> Sent:
        """Write to one relative, or with target="all" to each. A model reads it before its next step."""
        sender = self.caller(ctx)
        if (target is None) == (receiver_role is None) or (target and receiver_name):
            raise HostError('give either receiver_role (with receiver_name) or target="all"', "invalid_arguments")
        receivers = _relatives(sender) if target else [_the_one(sender, receiver_role, receiver_name)]
        self._count_send(sender)
        sent = Sent(message_id=os.urandom(8).hex(), receipts=[])
        for role, receiver in receivers:
            mail = Mail(
                id=sent.message_id,
                sender_id=sender.id,
                sender_name=sender.name,
                sender_role=_SEEN_FROM_THE_OTHER_SIDE[role],
                message=message,
                sent_at=time.time(),
            )
            sent.receipts.append(self._post(receiver, mail))
        if not target and (status := sent.receipts[0].status) != "queued":
            why = "has ended" if status == "agent_ended" else f"has {MAX_UNREAD:,} unread messages"
            raise HostError(f"the message was not delivered: {sent.receipts[0].receiver_name} {why}", status)
        return sent

    @handler("agent_message.receive", timeout_s=None)
    async def receive(
        self, ctx: Context, wait_s: Annotated[float, Field(ge=0, lt=1e9)] | None = None
    ) -> dict[str, list[Mail]]:
        """Take the caller's unread messages, waiting for one if there is none: for ever, or for `wait_s`."""
        agent = self.caller(ctx)
        arrival = self._arrivals.setdefault(agent.id, asyncio.Event())
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(wait_s):
                while not _unread(agent):
                    arrival.clear()
                    await arrival.wait()
        return {"messages": self._take(agent)}

    async def before_step(self, agent: Agent, conversation: Conversation) -> None:
        self.before_idling(agent, conversation)

    async def after_turn(self, agent: Agent, conversation: Conversation) -> None:
        """Only its caller can reopen an answer. A reply to anyone else would take the answer's place."""
        if any(Mail.model_validate_json(agent.kept[key]).sender_role == "parent" for key in _unread(agent)):
            conversation.say(self._prompts.notice("reopened"))
            self.before_idling(agent, conversation)

    def before_idling(self, agent: Agent, conversation: Conversation) -> None:
        for mail in self._take(agent):
            facts = {"role": mail.sender_role, "sender": mail.sender_name, "message": mail.message}
            conversation.say(self._prompts.notice("message", **facts))

    def _post(self, receiver: Agent, mail: Mail) -> Delivery:
        delivery = Delivery(receiver_id=receiver.id, receiver_name=receiver.name, status="queued")
        if not receiver.listening:
            delivery.status = "agent_ended"
        elif len(receiver.kept) >= MAX_UNREAD and len(_unread(receiver)) >= MAX_UNREAD:
            delivery.status = "queue_full"
        else:
            receiver.keep(_KEY + mail.id, mail.model_dump_json())
            if arrival := self._arrivals.get(receiver.id):
                arrival.set()
            receiver.news.set()
        return delivery

    def _take(self, agent: Agent) -> list[Mail]:
        mails = [Mail.model_validate_json(agent.kept[key]) for key in _unread(agent)]
        for mail in mails:
            agent.keep(_KEY + mail.id, None)
        return mails

    def _count_send(self, sender: Agent) -> None:
        recent = self._sends.setdefault(sender.id, collections.deque(maxlen=MAX_SENDS))
        if len(recent) == MAX_SENDS and time.monotonic() - recent[0] < PER_SECONDS:
            raise HostError(f"an agent may send {MAX_SENDS} messages in {PER_SECONDS} s; wait a little", "rate_limited")
        recent.append(time.monotonic())


def _unread(agent: Agent) -> list[str]:
    return [key for key in agent.kept if key.startswith(_KEY)]


def _relatives(agent: Agent) -> list[tuple[Role, Agent]]:
    relatives: list[tuple[Role, Agent]] = [("child", child) for child in agent.children.values()]
    if agent.parent is None:
        return relatives
    others = () if agent.is_a_trial else agent.parent.children.values()
    siblings = (other for other in others if other is not agent and not other.is_a_trial)
    return [("parent", agent.parent), *(("sibling", other) for other in siblings), *relatives]


def _the_one(sender: Agent, role: Role | None, name: str | None) -> tuple[Role, Agent]:
    if role == "parent" and sender.parent:
        return role, sender.parent
    found = [(kin, one) for kin, one in _relatives(sender) if kin == role and name in (None, one.name, one.id)]
    if len(found) > 1 and name is None:
        raise HostError(f"there are {len(found)} of the role {role}; give receiver_name", "invalid_arguments")
    if not found:
        raise HostError(f"the caller has no {role}{f' {name!r}' if name else ''}", "not_found")
    return found[-1]  # a name can be used again once its child has ended
