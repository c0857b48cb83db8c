"""All that happens in a session, as one stream. The store, the live displays and a Run's log each listen to it."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from hostbridge_protocol.errors import HostError
from hostbridge_protocol.runs import Receipt

if TYPE_CHECKING:  # a lone Run publishes events too, and should not pay for importing these
    from .agents import AgentSpec
    from .cells import Cell, Collector
    from .messages import Message, Prompt, Reply
    from .rows import AgentRow, Endpoint, Failure
    from .usage import Usage


class AgentChanged(NamedTuple):
    agent: AgentRow


class Briefed(NamedTuple):
    """An agent begins a stretch of work."""

    agent_id: str
    spec: AgentSpec
    templates: dict[str, str]  # the SHA-256 of each, by its name


class Activity(NamedTuple):
    agent_id: str
    step: str
    text: str  # the last of what it wrote


class Wrote(NamedTuple):
    """The next piece of a reply that is still streaming."""

    agent_id: str
    text: str


class Answered(NamedTuple):
    agent_id: str
    value: Any


class MessageAdded(NamedTuple):
    agent_id: str
    message: Message


class StateChanged(NamedTuple):
    agent_id: str
    key: str
    value: str | None  # JSON; None removes it


class CellStarted(NamedTuple):
    agent_id: str
    number: int
    call_id: str | None
    code: str
    outputs: Collector | None = None  # they gather here while it runs


class CellEnded(NamedTuple):
    agent_id: str
    number: int
    cell: Cell


@dataclass(eq=False, frozen=True)
class Wait:
    """A request of the person's that waits for agents or plain model calls."""

    cell_id: str | None
    show: Callable[..., None]  # sends an event on that request
    task: asyncio.Task[Any]  # that serves it
    agent_ids: Sequence[str]
    calls: int
    kept: int = 0  # items that an earlier run has answered
    turn: bool = False  # its one agent's steps are shown in full
    fresh: bool = False  # it takes no answers from an earlier run

    @property
    def items(self) -> int:
        return len(self.agent_ids) + self.calls + self.kept


class WaitBegan(NamedTuple):
    wait: Wait


class ItemSettled(NamedTuple):
    wait: Wait
    position: int
    prompt: str
    error: HostError | None


class WaitEnded(NamedTuple):
    wait: Wait


class ModelCallStarted(NamedTuple):
    id: str
    agent_id: str
    model: str
    key: str
    reserved: Usage
    prompt: Prompt
    in_conversation: bool  # its messages are the agent's own
    endpoint: Endpoint | None = None  # if `model` is a name from the configuration


class ModelCallEnded(NamedTuple):
    id: str
    agent_id: str
    usage: Usage
    reply: Reply | None
    seconds: float  # that the session has spent against budget.seconds
    wait: Wait | None
    error: Failure | None = None  # why there is no reply


class PromptFailed(NamedTuple):
    """A prompt of `rlm.llm` is left with no answer, after whatever attempts were made."""

    agent_id: str
    position: int
    prompt: str
    error: HostError
    payer_id: str  # that agent, unless a tool has asked for another


class Stalled(NamedTuple):
    """Model calls are held up."""

    source: str
    waiting: str | None  # for what, in words; None once they go on
    seconds: float  # until the next is sent, if that is known


class BudgetChanged(NamedTuple):
    limits: dict[str, float]


class SettingsChanged(NamedTuple):
    resumed: dict[str, Any]  # those that a resume takes from the record


class CallDispatching(NamedTuple):
    """The handler is about to start. It does not if a listener raises."""

    agent_id: str | None
    run_id: str | None
    receipt: Receipt
    writes: bool
    payer_id: str | None = None  # the agent whose call of a tool makes it


class CallSettled(NamedTuple):
    agent_id: str | None
    run_id: str | None
    receipt: Receipt


class RunStage(NamedTuple):
    stage: str
    facts: dict[str, Any]


Event = (
    AgentChanged
    | Briefed
    | Activity
    | Wrote
    | Answered
    | MessageAdded
    | StateChanged
    | CellStarted
    | CellEnded
    | WaitBegan
    | ItemSettled
    | WaitEnded
    | ModelCallStarted
    | ModelCallEnded
    | PromptFailed
    | Stalled
    | BudgetChanged
    | SettingsChanged
    | CallDispatching
    | CallSettled
    | RunStage
)
E = TypeVar("E", bound=Event)

# Publishing never waits. Where something must be on disk before it is done, this is awaited as a step of its own.
Commit = Callable[[], Awaitable[None]]


class Events:
    """Listeners are called at once and in order. Those of the `outer` stream then hear the event too."""

    __slots__ = ("_listeners", "_outer")

    def __init__(self, outer: Events | None = None) -> None:
        self._listeners: dict[type, list[Callable[[Any], object]]] = {}
        self._outer = outer

    def listen(self, kind: type[E], listener: Callable[[E], object]) -> None:
        self._listeners.setdefault(kind, []).append(listener)

    def forget(self, kind: type[E], listener: Callable[[E], object]) -> None:
        self._listeners[kind].remove(listener)

    def publish(self, event: Event) -> None:
        for listener in self._listeners.get(type(event), ()):
            listener(event)
        if self._outer:
            self._outer.publish(event)
