"""One node of the tree. The person at the keyboard is one too, with no spec and no model."""

import asyncio
import json
import os
import time
from collections.abc import Iterator
from typing import Any, Protocol, Self, TypeVar

from pydantic import BaseModel, ConfigDict

from hostbridge_protocol.errors import ForeignCode, HostError

from ..broker.broker import Broker
from ..models.calls import Account
from ..models.purses import Purse, is_of_a_call
from ..records.agents import AgentSpec, Status
from ..records.events import AgentChanged, Events, StateChanged, Wait
from ..records.rows import AgentRow, Failure
from ..records.usage import Usage
from ..util.tasks import Tasks
from .conversation import Conversation
from .states import AFTER_A_RESTART, STATUS, TRANSITIONS, Move, State


class Fields(BaseModel):
    """A reply of a built-in handler, or what a family keeps about an agent."""

    model_config = ConfigDict(defer_build=True)


class Answering(Protocol):
    """Where `finish` leads."""

    @property
    def wants_json(self) -> bool: ...

    async def finish(self, value: Any) -> None: ...


class Turn(Fields):
    """The last message that an agent's caller has sent it, after its task."""

    text: str = ""
    output_schema: Any = None  # in place of the agent's own
    here: bool = False  # its cells run in the person's kernel


_SUSPENDED = "Suspended"
_SINCE = "Since"  # when it last went on after an answer
# After these, the same history would end the same way.
DEAD_ENDS = ("max_turns", "context_overflow", "refused", "invalid_result", "output_truncated", "handler_error")
F = TypeVar("F", bound=Fields)


def new_agent_id() -> str:
    return f"agent-{os.urandom(6).hex()}"


class Agent:
    def __init__(
        self, agent_id: str, name: str, parent: "Agent | None", spec: AgentSpec | None, events: Events
    ) -> None:
        self.id = agent_id
        self.name = name
        self.parent = parent
        self.payer: Agent | None = None  # the one whose call of a tool has set it to work
        self.spec = spec
        self.depth: int = parent.depth + 1 if parent else 0
        self.root: Agent = parent.root if parent else self
        self.children: dict[str, Agent] = {}  # by id, oldest first
        self.named: dict[str, Agent] = {}  # the last child of each name
        self.state = State.NEW if spec else State.RUNNING
        self.status: Status = "running" if spec is None else "idle" if spec.conversation else "queued"
        self.deleted = False
        self.is_restored = False  # it last worked under another host
        self.started = time.time()
        self.ended: float | None = None
        self.error: HostError | None = None
        self.usage = Usage()
        self.tree_usage = Usage()  # with all below it
        self.purse: Purse | None = None  # of its own `budget`, if it was given one
        self.step = ""  # what it is doing, and the last of what it wrote
        self.text = ""
        self.new_files: dict[str, None] = {}  # that its cells have made or changed
        self.kept: dict[str, str] = {}  # each family's, as JSON
        self.revived: float | None = None  # when it was set to go on after it had been stopped
        # By their task: children whose work it has not had the use of, since it or they were stopped.
        self.unclaimed: dict[str, dict[Agent, None]] = {}
        self.floor = asyncio.Lock()  # its caller's messages come one at a time
        self.tasks = Tasks()  # they end with it
        self.news = asyncio.Event()  # wakes it while it idles
        # These three are there from its start to its end.
        self.broker: Broker | None = None
        self.conversation: Conversation | None = None
        self.life: asyncio.Task[None] | None = None
        self.answering: Answering | None = None  # in place of a conversation, if someone else's model drives it
        self._events = events

    @classmethod
    def restored(cls, row: AgentRow, kept: dict[str, str], parent: "Agent | None", events: Events) -> Self:
        agent = cls(row.id, row.name, parent, row.spec, events)
        agent.state = AFTER_A_RESTART[row.status] if row.spec else State.RUNNING
        agent.status, agent.deleted, agent.kept = row.status, row.deleted, kept
        agent.started, agent.ended = row.started, row.ended
        agent.error = HostError(row.error.message, ForeignCode(row.error.code)) if row.error else None
        agent.is_restored = True
        return agent

    @property
    def listening(self) -> bool:
        """Whether it will still hear a message, and may start children."""
        return self.state in (State.QUEUED, State.RUNNING)

    @property
    def level(self) -> int:
        """How many may be waiting for it, one for the other: its depth, unless a tool has set it to work."""
        return sum(1 for _ in self.upwards()) - 1

    @property
    def converses(self) -> bool:
        """Whether it was made to take messages, or has been sent one."""
        return bool(self.spec and self.spec.conversation) or Turn.__name__ in self.kept

    @property
    def can_go_on(self) -> bool:
        """It was stopped by something that may have passed, such as a Stop, a budget or an outage."""
        stopped = self.state in (State.CANCELLED, State.FAILED, State.INTERRUPTED)
        return stopped and not (self.error and self.error.code in DEAD_ENDS)

    @property
    def is_out_of_budget(self) -> bool:
        return self.state is State.FAILED and self.error is not None and self.error.code == "budget_exceeded"

    @property
    def spent_its_budget(self) -> bool:
        """It ran out of the `budget` of a call, its own or one above it, and not of the session's."""
        return self.state is State.FAILED and self.error is not None and is_of_a_call(self.error)

    @property
    def has_failed_by_itself(self) -> bool:
        """For a trial, that is a result."""
        budget = self.spec.budget if self.spec else None
        own = self.spent_its_budget and budget is not None and not budget.of_a_map
        code = self.error.code if self.error and self.state is State.FAILED else None
        return own or (code in DEAD_ENDS and code != "handler_error")

    @property
    def is_a_trial(self) -> bool:
        return bool(self.spec and self.spec.trial)

    @property
    def lineage(self) -> str:
        """Its id; for a copy, that of the agent which it first was."""
        return str(json.loads(self.kept.get("Lineage", "null")) or self.id)

    @property
    def is_of_use(self) -> bool:
        """To a caller that asks again for what it had asked this one for."""
        return not self.deleted and (self.listening or self.state is State.COMPLETED or self.can_go_on)

    def move(self, move: Move, error: HostError | None = None) -> None:
        """Every change of its state is one of these. `error` is the reason for a cancellation or a failure."""
        before, self.state = self.state, TRANSITIONS[move][self.state]
        if move == "start" and before is not State.NEW:
            self._go_on(after_answer=before is State.COMPLETED)
        if move != "begin":
            self.error = error
        if self.parent and self.is_out_of_budget:
            self.parent._offer(self)
        if self.state in STATUS:
            self.status, self.step, self.text = STATUS[self.state], "", ""
            self.ended = None if self.listening else time.time()
            self.announce()

    def come_to_rest(self, status: Status, advice: str = "") -> None:
        """For one that has stopped under another host, or a copy of it."""
        self.state, self.status, self.ended, self.is_restored = AFTER_A_RESTART[status], status, time.time(), True
        if status != "completed":
            self.error = HostError(f"the agent {self.name} was stopped in an earlier session{advice}", "cancelled")
        self.announce()

    def announce(self) -> None:
        if self.status != "idle":  # a conversation is on the record from its first message
            self._events.publish(AgentChanged(self.row()))

    def row(self) -> AgentRow:
        parent_id = self.parent.id if self.parent else None
        error = Failure(self.error.code, str(self.error)) if self.error else None
        facts = self.status, self.deleted, self.started, self.ended
        return AgentRow(self.id, parent_id, self.name, self.spec, *facts, error, self.usage)

    def charge(self, spent: Usage) -> None:
        self.usage += spent
        for agent in self.upwards():
            agent.tree_usage += spent

    def upwards(self) -> Iterator["Agent"]:
        """Itself, and all whose usage has its own in it."""
        agent: Agent | None = self
        while agent:
            yield agent
            agent = agent.payer or agent.parent

    def account(self, wait: Wait | None = None) -> Account:
        return Account(self.id, wait, self.revived, [agent.purse for agent in self.upwards() if agent.purse])

    def load(self, kind: type[F]) -> F:
        stored = self.kept.get(kind.__name__)
        return kind.model_validate_json(stored) if stored else kind()

    def save(self, fields: Fields) -> None:
        """The class's name is the key in the store, so it is part of the stored format."""
        self.keep(type(fields).__name__, fields.model_dump_json())

    def keep(self, key: str, text: str | None) -> None:
        if text is None:
            del self.kept[key]
        else:
            self.kept[key] = text
        self._events.publish(StateChanged(self.id, key, text))

    def suspend_below(self) -> None:
        """Those at work below it are about to be stopped by no choice of their parents. A resume revives them."""
        for child in self.children.values():
            if child.listening:
                child.keep(_SUSPENDED, "true")
                child.suspend_below()

    @property
    def is_suspended(self) -> bool:
        return self.state is State.INTERRUPTED or (self.state is State.CANCELLED and _SUSPENDED in self.kept)

    def children_since_its_answer(self) -> list["Agent"]:
        since = float(self.kept.get(_SINCE, 0))
        return [child for child in self.children.values() if child.started >= since]

    def claim(self, spec: AgentSpec) -> "Agent | None":
        """An unclaimed child with this very task. Each is given out once."""
        earlier = self.unclaimed.get(_task(spec), {}) if self.unclaimed else {}
        for child in list(earlier):
            del earlier[child]
            if child.is_of_use:
                return child
        return None

    def note_claimed(self, child: "Agent") -> None:
        if self.unclaimed and child.spec:
            self.unclaimed.get(_task(child.spec), {}).pop(child, None)

    def ancestry(self) -> Iterator["Agent"]:
        """Itself, then each above it."""
        agent: Agent | None = self
        while agent:
            yield agent
            agent = agent.parent

    def subtree(self) -> Iterator["Agent"]:
        yield self
        for child in self.children.values():
            yield from child.subtree()

    def working_children(self) -> list[asyncio.Task[None]]:
        return [child.life for child in self.children.values() if child.life]

    def cancel(self, reason: str) -> None:
        if self.life and self.listening:
            self.move("cancel", HostError(f"the agent {self.name} was cancelled: {reason}", "cancelled"))
            self.suspend_below()
            # A task that is cancelled before its first step would skip its own cleanup.
            self.life.get_loop().call_soon(self.life.cancel)

    async def wait(self) -> None:
        """Until it has ended and released its runtime. Cancelling this leaves the agent alone."""
        if self.life:
            await asyncio.wait([self.life])

    def _go_on(self, after_answer: bool) -> None:
        if _SUSPENDED in self.kept:
            self.keep(_SUSPENDED, None)
        if after_answer:
            self.keep(_SINCE, repr(time.time()))
        self.revived, self.unclaimed = None if after_answer else time.time(), {}
        recent = set(self.children_since_its_answer())
        for child in self.children.values():
            if child in recent or child.is_suspended or child.is_out_of_budget:
                self._offer(child)

    def _offer(self, child: "Agent") -> None:
        if self.spec and child.spec and not child.converses:
            self.unclaimed.setdefault(_task(child.spec), {})[child] = None


def _task(spec: AgentSpec) -> str:
    return json.dumps(spec.identity())
