"""Live views of agents at work. A view stays small however many agents it covers."""

import asyncio
import collections
import logging
import time
from collections.abc import Mapping, Sequence
from typing import Any

from ..agents.agent import Agent
from ..records.events import Events, ItemSettled, ModelCallEnded, Stalled, Wait, WaitBegan, WaitEnded
from ..records.usage import Usage

_ROWS = 12
_REDRAW_S = 0.25
_BRIEF_S = 3
_LOG_AFTER_S, _LOG_EVERY_S = 2, 60
_ORDER = {"running": 0, "failed": 1, "cancelled": 2, "queued": 3, "completed": 4, "idle": 5}

_log = logging.getLogger("hostbridge")


class View:
    def __init__(self, agents: Sequence[Agent] = ()) -> None:
        self.agents = dict.fromkeys(agents)
        self.calls_asked = 0  # plain model calls in batches
        self.calls_done = 0
        self.kept = 0  # items that an earlier run has answered
        self.shown = False
        self.usage = Usage()  # of those calls, and of the agents that are folded away
        self._folded: collections.Counter[str] = collections.Counter()
        self._folded_tops = 0
        self._began = time.monotonic()

    def snapshot(self, waiting: Sequence[str] = ()) -> dict[str, Any]:
        self._fold()
        everyone = [(agent, top) for top in self.agents for agent in top.subtree()]
        ranked = sorted(everyone, key=lambda pair: _ORDER[pair[0].status])
        chosen: set[Agent] = set()
        for agent, top in ranked:
            if len(chosen) >= _ROWS:
                break
            while agent not in chosen:  # with its ancestors, so that the rows form a tree
                chosen.add(agent)
                agent = agent if agent is top or agent.parent is None else agent.parent
        counts = self._folded + collections.Counter(agent.status for agent, _ in everyone)
        return {
            "agents": [_row(agent, top) for agent, top in everyone if agent in chosen],
            "hidden": counts.total() - len(chosen),
            "counts": {status: counts[status] for status in _ORDER if counts[status]},
            "done": self.kept + self._folded_tops + sum(top.life is None for top in self.agents) + self.calls_done,
            "total": self.kept + self._folded_tops + len(self.agents) + self.calls_asked,
            "usage": sum((top.tree_usage for top in self.agents), self.usage).to_dict(),
            "seconds": time.monotonic() - self._began,
            "waiting": list(waiting),
        }

    @property
    def is_brief(self) -> bool:
        """One plain call is not worth a display, unless it takes long."""
        alone = self.calls_asked + self.kept <= 1 and not self.agents and not self._folded_tops
        return alone and not self.shown and time.monotonic() - self._began < _BRIEF_S

    def _fold(self) -> None:
        """Beyond a screenful, ended agents become counts."""
        ended = sorted((top for top in self.agents if top.life is None), key=lambda top: _ORDER[top.status])
        for top in ended[_ROWS:]:
            del self.agents[top]
            self._folded.update(agent.status for agent in top.subtree())
            self._folded_tops += 1
            self.usage += top.tree_usage


def _row(agent: Agent, top: Agent) -> dict[str, Any]:
    return {
        "name": agent.name,
        "level": agent.depth - top.depth,
        "status": agent.status,
        "step": agent.step,
        "text": str(agent.error)[:400] if agent.error else agent.text[-160:] if "step" in agent.step else agent.text,
        "usage": agent.usage.to_dict(),
    }


class Stalls:
    """What model calls are waiting for. A long wait is also logged, for those who see no view."""

    def __init__(self, events: Events) -> None:
        self._waits: dict[str, tuple[str, float, float]] = {}  # for what, since when, and until when
        self._logged = -float(_LOG_EVERY_S)
        events.listen(Stalled, self._note)

    def lines(self) -> list[str]:
        now = time.monotonic()
        left = {what: round(until - now) for what, _, until in self._waits.values()}
        return [f"Waiting {what}{f' ({seconds} s)' * (seconds > 0)}" for what, seconds in left.items()][:3]

    def _note(self, event: Stalled) -> None:
        now = time.monotonic()
        _, since, _ = self._waits.pop(event.source, ("", now, now))
        if event.waiting:
            self._waits[event.source] = event.waiting, since, now + event.seconds
            if event.seconds and now + event.seconds - since >= _LOG_AFTER_S and now - self._logged >= _LOG_EVERY_S:
                self._logged = now
                _log.warning("waiting %s", event.waiting)


class CellViews:
    """One view for each cell of the person's, drawn on any one of that cell's waiting requests."""

    def __init__(self, agents: Mapping[str, Agent], events: Events, stalls: Stalls) -> None:
        self._agents = agents
        self._stalls = stalls
        self._cells: dict[str | None, tuple[View, dict[Wait, None]]] = {}
        self._timer: asyncio.TimerHandle | None = None
        events.listen(WaitBegan, self._began)
        events.listen(ModelCallEnded, self._charged)
        events.listen(ItemSettled, self._settled)
        events.listen(WaitEnded, self._ended)

    def _began(self, event: WaitBegan) -> None:
        wait, key = event.wait, event.wait.cell_id
        if key not in self._cells:
            self._cells = {other: entry for other, entry in self._cells.items() if entry[1]} | {key: (View(), {})}
        view, waits = self._cells[key]
        view.agents.update(dict.fromkeys(self._agents[agent_id] for agent_id in wait.agent_ids))
        view.calls_asked += wait.calls
        view.kept += wait.kept
        waits[wait] = None
        self._schedule()

    def _charged(self, event: ModelCallEnded) -> None:
        if event.wait:
            self._cells[event.wait.cell_id][0].usage += event.usage

    def _settled(self, event: ItemSettled) -> None:
        self._cells[event.wait.cell_id][0].calls_done += 1

    def _ended(self, event: WaitEnded) -> None:
        view, waits = self._cells[event.wait.cell_id]
        del waits[event.wait]
        if not waits and not view.is_brief:
            event.wait.show("tree", **view.snapshot())

    def _schedule(self) -> None:
        self._timer = self._timer or asyncio.get_running_loop().call_later(_REDRAW_S, self._redraw)

    def _redraw(self) -> None:
        self._timer = None
        for view, waits in self._cells.values():
            if waits:
                self._schedule()
                if (waiting := self._stalls.lines()) or not view.is_brief:
                    view.shown = True
                    waiting = waiting or ["Waiting for the model's reply"] * (not view.agents)
                    next(iter(waits)).show("tree", **view.snapshot(waiting))
