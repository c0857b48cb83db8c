"""A live view of agents and plain model calls at work. It stays small however many it covers."""

import collections
import time
from typing import Any, NamedTuple

from hostbridge_protocol.errors import HostError
from hostbridge_protocol.text import one_line

from ..agents.agent import Agent
from ..models.drafts import last_line
from ..records.agents import Status
from ..records.rows import cause_of
from ..records.usage import Usage
from ..util.secrets import redact

_ROWS = 12
_CAUSES, _NAMED = 4, 3
_CAUSE_CHARS, _HINT_CHARS = 600, 80
_ORDER = {"failed": 0, "running": 1, "cancelled": 2, "queued": 3, "completed": 4, "idle": 5}
_NOTHING = Usage()


class _Folded(NamedTuple):
    statuses: collections.Counter[str]  # of it and all below it
    status: str
    cause: str  # if it failed
    before: Usage
    spent: Usage


class View:
    def __init__(self) -> None:
        self.agents: dict[Agent, Usage] = {}  # with what each had cost before it was of concern here
        self.calls_asked = 0  # plain model calls
        self.calls_answered = 0
        self.kept = 0  # items that an earlier run has answered
        self.usage = Usage()  # of those calls, and of the agents that are folded away
        self._causes: collections.Counter[str] = collections.Counter()  # of failed calls and folded agents
        self._named_calls: dict[str, list[dict[str, str]]] = collections.defaultdict(list)
        self._folded: dict[Agent, _Folded] = {}
        self._folded_statuses: collections.Counter[str] = collections.Counter()
        self._folded_tops: collections.Counter[str] = collections.Counter()
        self.began = time.monotonic()

    def add(self, agent: Agent, before: Usage = _NOTHING) -> None:
        """An agent counts once, however often it is waited for."""
        if agent in self._folded:
            if agent.life is None:
                return
            folded = self._folded.pop(agent)
            self._folded_statuses -= folded.statuses
            self._folded_tops[folded.status] -= 1
            self._causes -= collections.Counter([folded.cause] * (folded.status == "failed"))
            self.usage, before = self.usage - folded.spent, folded.before
        self.agents.setdefault(agent, before)

    def call_failed(self, name: str, prompt: str, error: HostError) -> None:
        cause = _cause(error)
        self._causes[cause] += 1
        if len(self._named_calls[cause]) < _NAMED:
            self._named_calls[cause].append({"name": name, "hint": one_line(prompt, _HINT_CHARS)})

    @property
    def total(self) -> int:
        return self.kept + len(self._folded) + len(self.agents) + self.calls_asked

    def snapshot(self) -> dict[str, Any]:
        self._fold()
        failed = [top for top in self.agents if status_of(top) == "failed"]
        everyone = [(agent, top) for top in self.agents for agent in top.subtree()]
        listed = [pair for pair in everyone if status_of(pair[1]) != "failed"]
        chosen: set[Agent] = set()
        for agent, top in sorted(listed, key=lambda pair: _ORDER[status_of(pair[0])]):
            if len(chosen) >= _ROWS:
                break
            while agent not in chosen:  # with its ancestors, so that the rows form a tree
                chosen.add(agent)
                agent = agent if agent is top or agent.parent is None else agent.parent
        counts = self._folded_statuses + collections.Counter(status_of(agent) for agent, _ in everyone)
        contexts = collections.Counter(_handle(agent) for agent in (*chosen, *failed))
        completed = self._folded_tops["completed"] + sum(status_of(top) == "completed" for top in self.agents)
        return {
            "failures": self._failures(failed, contexts),
            "agents": [_row(agent, top, contexts) for agent, top in listed if agent in chosen],
            "hidden": counts.total() - len(chosen) - len(failed) - self._folded_tops["failed"],
            "counts": {status: counts[status] for status in _ORDER if counts[status]},
            "done": self.kept + completed + self.calls_answered,
            "failed": len(failed) + self._causes.total(),
            "total": self.total,
            "usage": sum((top.tree_usage - before for top, before in self.agents.items()), self.usage).to_dict(),
            "seconds": time.monotonic() - self.began,
        }

    def _failures(self, failed: list[Agent], contexts: collections.Counter[str]) -> list[dict[str, Any]]:
        """The commonest causes, each with the first few that failed of it."""
        agents: dict[str, list[Agent]] = collections.defaultdict(list)
        for agent in failed:
            agents[_cause(agent.error, agent.name)].append(agent)
        counts = self._causes + collections.Counter({cause: len(some) for cause, some in agents.items()})

        def named(cause: str) -> list[dict[str, str]]:
            items = [{"name": agent.name, "hint": _hint(agent, contexts)} for agent in agents[cause][:_NAMED]]
            return [*items, *self._named_calls[cause]][:_NAMED]

        return [{"cause": cause, "count": n, "items": named(cause)} for cause, n in counts.most_common(_CAUSES)]

    def _fold(self) -> None:
        """Beyond a screenful, ended agents become counts."""
        ended = (top for top in self.agents if top.life is None)
        ranked = sorted(ended, key=lambda top: _ORDER[top.status])
        failed = sum(top.status == "failed" for top in ranked)  # they come first, and take no row
        for top in ranked[_ROWS:failed] + ranked[failed + _ROWS :]:
            cause = _cause(top.error, top.name) if top.status == "failed" else ""
            self._causes.update([cause] * (top.status == "failed"))
            before = self.agents.pop(top)
            statuses = collections.Counter[str](status_of(agent) for agent in top.subtree())
            self._folded[top] = folded = _Folded(statuses, top.status, cause, before, top.tree_usage - before)
            self._folded_statuses += statuses
            self._folded_tops[top.status] += 1
            self.usage += folded.spent


def status_of(agent: Agent) -> Status:
    """One that is cancelled counts as such at once. Its runtime may take longer to end than a cell can wait."""
    return "cancelled" if agent.error and agent.error.code == "cancelled" else agent.status


def _row(agent: Agent, top: Agent, contexts: collections.Counter[str]) -> dict[str, Any]:
    text = agent.text
    if agent.step.startswith("step"):
        text = last_line(text) if text else "waiting for the model"
    return {
        "name": agent.name,
        "level": agent.depth - top.depth,
        "status": status_of(agent),
        "hint": _hint(agent, contexts),
        "step": agent.step * agent.listening,
        "text": text * agent.listening,
        "cause": _cause(agent.error, agent.name) if status_of(agent) == "failed" else "",
        "usage": agent.usage.to_dict(),
    }


def _handle(agent: Agent) -> str:
    return agent.spec.context.handle if agent.spec and agent.spec.context else ""


def _hint(agent: Agent, contexts: collections.Counter[str]) -> str:
    """What tells it from the others: its context, unless there is no other."""
    assert agent.spec is not None
    context = agent.spec.context
    if context is None or contexts[context.handle] > 1 or len(contexts) == 1:
        return one_line(agent.spec.prompt, _HINT_CHARS)
    return one_line(context.preview or context.description, _HINT_CHARS)


def _cause(error: HostError | None, name: str = "") -> str:
    return one_line(redact(cause_of(str(error), name)), _CAUSE_CHARS)
