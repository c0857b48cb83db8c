"""Every state of an agent, and every way from one to another."""

from enum import Enum, auto
from typing import Literal

from ..records.agents import Status


class State(Enum):
    NEW = auto()
    QUEUED = auto()  # for a slot at its depth
    RUNNING = auto()  # as the person always is
    CANCELLING = auto()  # asked to stop, but not yet stopped
    RELEASING = auto()  # its children, calls and runtime are being ended
    COMPLETED = auto()
    FAILED = auto()
    CANCELLED = auto()
    INTERRUPTED = auto()  # its host ended first


Move = Literal["start", "begin", "cancel", "end", "completed", "failed", "cancelled"]

_AT_REST = (State.NEW, State.COMPLETED, State.FAILED, State.CANCELLED, State.INTERRUPTED)
TRANSITIONS: dict[Move, dict[State, State]] = {
    "start": dict.fromkeys(_AT_REST, State.QUEUED),
    "begin": {State.QUEUED: State.RUNNING, State.CANCELLING: State.CANCELLING},
    "cancel": dict.fromkeys((State.QUEUED, State.RUNNING), State.CANCELLING),
    "end": dict.fromkeys((State.QUEUED, State.RUNNING, State.CANCELLING), State.RELEASING),
    "completed": {State.RELEASING: State.COMPLETED},
    "failed": {State.RELEASING: State.FAILED},
    "cancelled": {State.RELEASING: State.CANCELLED},
}

# What users see. In any other state, an agent keeps the status that it had.
STATUS: dict[State, Status] = {
    State.QUEUED: "queued",
    State.RUNNING: "running",
    State.COMPLETED: "completed",
    State.FAILED: "failed",
    State.CANCELLED: "cancelled",
}
AFTER_A_RESTART: dict[Status, State] = {status: state for state, status in STATUS.items()} | {
    "queued": State.INTERRUPTED,
    "running": State.INTERRUPTED,
}
