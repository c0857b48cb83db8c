"""What the handlers that deal with a caller's children have in common."""

from collections.abc import Sequence
from typing import Annotated, Any

from pydantic import Field

from hostbridge_protocol.errors import HostError

from ..agents.agent import Agent, Fields
from ..agents.tree import Tree
from ..broker.context import Context
from ..records.agents import Status
from ..records.events import Events
from ..store.store import Store
from .waits import waiting

Text = Annotated[str, Field(min_length=1)]


class ChildFacts(Fields):
    rlm_child_id: str
    name: str
    session_dir: str
    model: str
    status: Status
    usage: dict[str, Any]


def facts(child: Agent, store: Store, ctx: Context | None) -> ChildFacts:
    assert child.spec is not None
    return ChildFacts(
        rlm_child_id=child.id,
        name=child.name,
        # Relative to the state folder for an agent, which is told no host path.
        session_dir=f"sessions/{store.folder.name}" if ctx and not ctx.caller.is_person else str(store.folder),
        model=child.spec.model,
        status=child.status,
        usage=child.tree_usage.to_dict(),
    )


def own_child(tree: Tree, ctx: Context, target: str) -> Agent:
    """For setting it to work or looking inside it. A Run has its starter's children, but not that one's authority."""
    child = tree.child(tree.agents[ctx.agent_id or ""], target)
    if ctx.run_id and (child.spec is None or not set(child.spec.ceiling or ["*"]) <= set(ctx.handlers)):
        raise HostError("a Run can use only an agent that has no more than its own grants", "denied")
    return child


async def see_through(
    events: Events, children: Sequence[Agent], ctx: Context, kept: int = 0, turn: bool = False, fresh: bool = False
) -> None:
    lives = [child.life for child in children]
    with waiting(events, ctx, children, kept=kept, turn=turn, fresh=fresh):
        try:
            for child in children:
                await child.wait()
        finally:
            for child, life in zip(children, lives, strict=True):
                if child.life is life:
                    child.cancel("the request that waited for it was cancelled")
