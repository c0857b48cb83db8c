"""A request that waits for agents or models, and `rlm.end_cell`, for a cell that has stopped waiting."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence

from ..agents.agent import Agent
from ..agents.family import Family
from ..broker.context import Context
from ..broker.handler import handler
from ..records.events import Events, Wait, WaitBegan, WaitEnded

DrawLast = Callable[[str | None, Callable[..., None], Mapping[str, int], bool], Awaitable[None]]


@contextlib.contextmanager
def waiting(
    events: Events,
    ctx: Context,
    agents: Sequence[Agent] = (),
    calls: int = 0,
    kept: int = 0,
    turn: bool = False,
    fresh: bool = False,
) -> Iterator[Wait | None]:
    """The time counts against no limit of the caller's. Only the person's waits are shown: nobody watches the rest,
    and what a tool spends is shown as its agent's.

    With `turn`, the one agent's steps and reply are shown in full. Enter it before that agent's first step.
    """
    with ctx.waiting():
        if not ctx.caller.is_person or ctx.payer:
            yield None
            return
        task = asyncio.current_task()
        assert task is not None
        wait = Wait(ctx.cell_id, ctx.emit, task, [agent.id for agent in agents], calls, kept, turn, fresh)
        events.publish(WaitBegan(wait))
        try:
            yield wait
        finally:
            events.publish(WaitEnded(wait))


class CellEnds(Family):
    def __init__(self, agents: Mapping[str, Agent], draw_last: DrawLast) -> None:
        super().__init__(agents)
        self._draw_last = draw_last

    @handler("rlm.end_cell", effect="pure", audience="person")
    async def end_cell(self, ctx: Context, stopped: bool = False, drawn: dict[str, int] | None = None) -> None:
        """Send the last state of the calling cell's displays. If it was `stopped`, first cancel all that it started.

        The kernel calls this, since a cancelled request gets no more events. `drawn` counts each turn's blocks.
        """
        for child in self.caller(ctx).children.values() if stopped else ():
            if child.spec and child.spec.cell_id == ctx.cell_id:
                child.cancel("the cell that started it was stopped")
        await self._draw_last(ctx.cell_id, ctx.emit, drawn or {}, stopped)
