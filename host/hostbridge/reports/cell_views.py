"""What is drawn under each cell of the person's, and when. It travels as events on that cell's waiting requests."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Mapping
from typing import Any, get_args

from ..agents.agent import Agent
from ..agents.states import State
from ..records.agents import UNFINISHED
from ..records.events import (
    AgentChanged,
    CellEnded,
    CellStarted,
    Events,
    ItemSettled,
    ModelCallEnded,
    Wait,
    WaitBegan,
    WaitEnded,
)
from ..records.usage import Usage
from .live import View, status_of
from .stalls import Stalls
from .turn import Heard, Turn

Show = Callable[..., None]

_REDRAW_S, _CLOCK_S, _SLOWEST_S = 0.25, 1, 20
_BYTES_PER_S = 30_000
_BRIEF_S = 3
_SETTLE_S = 1  # Session ends a kernel whose cell goes on for 2 s after an interrupt
_IDLE_CELLS = 4


class _Pace:
    """A large display is redrawn less often, and one in which only the clock has moved less often still."""

    def __init__(self) -> None:
        self._sent_at = 0.0
        self._cost_s = 0.0
        self._last: dict[str, Any] = {}

    @property
    def is_due(self) -> bool:
        return time.monotonic() - self._sent_at >= min(self._cost_s, _SLOWEST_S)

    def send(self, show: Show, kind: str, event: dict[str, Any], always: bool) -> None:
        state, now = _timeless(event), time.monotonic()
        if always or state != self._last or now - self._sent_at >= min(max(_CLOCK_S, 10 * self._cost_s), _SLOWEST_S):
            self._sent_at, self._cost_s, self._last = now, len(repr(state)) / _BYTES_PER_S, state
            show(kind, **event, at=time.time())


def _timeless(event: dict[str, Any]) -> dict[str, Any]:
    state = {key: value for key, value in event.items() if key not in ("seconds", "first", "blocks")}
    return state | {"children": _timeless(event["children"])} if event.get("children") else state


class _Cell:
    def __init__(self) -> None:
        self.view = View()
        self.pace = _Pace()
        self.shown = self.shown_live = False
        self.waits: dict[Wait, int] = {}  # with the number of its plain calls that have an answer
        self.unfinished: tuple[Wait, int] | None = None  # the last batch, if it may have items with no answer
        self.turns: dict[Turn, _Pace] = {}
        self.turn_waits: dict[Wait, Turn] = {}

    @property
    def is_live(self) -> bool:
        waits = any(not wait.task.cancelling() for wait in self.waits)
        return waits or any(status_of(agent) in UNFINISHED for agent in reversed(self.view.agents))


class CellViews:
    def __init__(self, agents: Mapping[str, Agent], events: Events, stalls: Stalls) -> None:
        self._agents = agents
        self._stalls = stalls
        self._cells: dict[str | None, _Cell] = {}
        self._turns: dict[str, tuple[_Cell, Turn]] = {}  # by the id of an agent at work
        self._timer: asyncio.TimerHandle | None = None
        events.listen(AgentChanged, self._changed)
        events.listen(WaitBegan, self._began)
        events.listen(ModelCallEnded, self._charged)
        events.listen(ItemSettled, self._settled)
        events.listen(WaitEnded, self._ended)
        for kind in get_args(Heard):
            events.listen(kind, self._hear)

    async def draw_last(self, cell_id: str | None, show: Show, drawn: Mapping[str, int], stopped: bool) -> None:
        """Once all that is ending has ended. `drawn` has the number of blocks that have arrived, for each turn."""
        if (cell := self._cells.get(cell_id)) is None:
            return
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_SETTLE_S):
                if unwinding := [wait.task for wait in (*cell.waits, *cell.turn_waits) if wait.task.cancelling()]:
                    await asyncio.wait(unwinding)
                agents = (*cell.view.agents, *(turn.agent for turn in cell.turns))
                if ending := [agent.life for agent in agents if agent.life and not agent.listening]:
                    await asyncio.wait(ending)
        for turn in cell.turns:
            if status_of(turn.agent) == "cancelled":
                turn.end()
            turn.sent = drawn.get(turn.id, 0)
            self._draw_turn(cell, turn, show)
        if cell.view.total and (stopped or cell.shown):
            self._draw_tree(cell, show)

    def _cell(self, cell_id: str | None) -> _Cell:
        if cell_id not in self._cells:
            idle = [key for key, cell in self._cells.items() if not cell.waits and not cell.turn_waits]
            for key in idle[:-_IDLE_CELLS]:
                del self._cells[key]
            self._cells[cell_id] = _Cell()
        return self._cells[cell_id]

    def _changed(self, event: AgentChanged) -> None:
        """A cell's view has all the children that it starts, also those that it does not wait for."""
        agent = self._agents[event.agent.id]
        if agent.life is None and (heard := self._turns.pop(agent.id, None)):
            heard[1].end()
        is_new = agent.state is State.QUEUED and not agent.tree_usage.calls and not agent.payer
        if is_new and agent.spec and agent.spec.cell_id and agent.parent and agent.parent.spec is None:
            self._cell(agent.spec.cell_id).view.add(agent)

    def _began(self, event: WaitBegan) -> None:
        wait, cell = event.wait, self._cell(event.wait.cell_id)
        agents = [self._agents[agent_id] for agent_id in wait.agent_ids]
        # An answer that is sent back to be mended is worked on in full view too.
        if wait.turn or (len(agents) == 1 and any(turn.agent is agents[0] for turn in cell.turns)):
            cell.view.agents.pop(agents[0], None)
            cell.turn_waits[wait] = turn = Turn(agents[0])
            cell.turns[turn], self._turns[agents[0].id] = _Pace(), (cell, turn)
            if agents[0].life is None:
                turn.end()
            self._draw_turn(cell, turn, wait.show)
        else:
            for agent in agents:
                cell.view.add(agent, agent.tree_usage if agent.status == "queued" else Usage())
            cell.view.calls_asked += wait.calls
            cell.view.kept += wait.kept
            cell.waits[wait] = 0
        self._schedule()

    def _hear(self, event: Heard) -> None:
        if heard := self._turns.get(event.agent_id):
            cell, turn = heard
            turn.hear(event)
            if isinstance(event, CellStarted | CellEnded):  # at once: a question about the cell may follow
                for wait in (wait for wait, other in cell.turn_waits.items() if other is turn):
                    self._draw_turn(cell, turn, wait.show)

    def _charged(self, event: ModelCallEnded) -> None:
        if event.wait:
            self._cells[event.wait.cell_id].view.usage += event.usage

    def _settled(self, event: ItemSettled) -> None:
        wait, cell = event.wait, self._cells[event.wait.cell_id]
        if event.error:
            cell.view.call_failed(f"item-{event.position}" if wait.items > 1 else "", event.prompt, event.error)
        else:
            cell.view.calls_answered += 1
            cell.waits[wait] += 1

    def _ended(self, event: WaitEnded) -> None:
        wait, cell = event.wait, self._cells[event.wait.cell_id]
        if turn := cell.turn_waits.pop(wait, None):
            self._draw_turn(cell, turn, wait.show)
            return
        answered = cell.waits.pop(wait)
        if wait.items > 1 and self._answered(wait, answered) < wait.items:
            cell.unfinished = wait, answered
        # Children that are awaited one by one would each cost a pass over all. The kernel asks for what is left out.
        if not cell.waits and not self._is_brief(cell) and not (cell.shown_live and cell.is_live):
            self._draw_tree(cell, wait.show)

    def _schedule(self) -> None:
        self._timer = self._timer or asyncio.get_running_loop().call_later(_REDRAW_S, self._redraw)

    def _redraw(self) -> None:
        self._timer = None
        for cell in self._cells.values():
            if cell.waits or cell.turn_waits:
                self._schedule()
            if cell.waits and cell.pace.is_due and (self._stalls.lines() or not self._is_brief(cell)):
                self._draw_tree(cell, next(iter(cell.waits)).show, always=False)
            for wait, turn in cell.turn_waits.items():
                if turn.has_news or cell.turns[turn].is_due:
                    self._draw_turn(cell, turn, wait.show, always=turn.has_news)

    def _draw_turn(self, cell: _Cell, turn: Turn, show: Show, always: bool = True) -> None:
        cell.turns[turn].send(show, "turn", turn.event(self._stalls.lines()), always)

    def _draw_tree(self, cell: _Cell, show: Show, always: bool = True) -> None:
        view, cell.shown = cell.view, True
        cell.shown_live = live = cell.is_live
        waiting = self._stalls.lines() or ["Waiting for the model's reply"] * (view.total == 1 and not view.agents)
        state = {"live": live, "waiting": waiting * live, "rerun": None}
        if cell.unfinished and not live:
            wait, answered = cell.unfinished[0], self._answered(*cell.unfinished)
            if 0 < answered < wait.items:
                state["rerun"] = {"kept": answered, "missing": wait.items - answered, "fresh": wait.fresh}
        cell.pace.send(show, "tree", view.snapshot() | state, always)

    def _answered(self, wait: Wait, calls: int) -> int:
        """What another run would not pay for. A trial's own failure is a result."""
        agents = (self._agents[agent_id] for agent_id in wait.agent_ids)
        ended = (one.status == "completed" or (one.is_a_trial and one.has_failed_by_itself) for one in agents)
        return wait.kept + calls + sum(ended)

    def _is_brief(self, cell: _Cell) -> bool:
        """One plain call is not worth a display, unless it takes long."""
        view = cell.view
        alone = view.total <= 1 and not view.agents
        return alone and not cell.shown and time.monotonic() - view.began < _BRIEF_S
