"""A request that waits for agents or models."""

import contextlib
from collections.abc import Iterator, Sequence

from ..agents.agent import Agent
from ..broker.context import Context
from ..records.events import Events, Wait, WaitBegan, WaitEnded


@contextlib.contextmanager
def waiting(
    events: Events, ctx: Context, agents: Sequence[Agent] = (), calls: int = 0, kept: int = 0, turn: bool = False
) -> Iterator[Wait | None]:
    """The time counts against no limit of the caller's. Only the person's waits are shown: nobody watches the rest.

    With `turn`, the one agent's steps and reply are shown in full. Enter it before that agent's first step.
    """
    with ctx.waiting():
        if not ctx.caller.is_person:
            yield None
            return
        wait = Wait(ctx.cell_id, ctx.emit, [agent.id for agent in agents], calls, kept, turn)
        events.publish(WaitBegan(wait))
        try:
            yield wait
        finally:
            events.publish(WaitEnded(wait))
