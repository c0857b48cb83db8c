"""`agent_observe.*`: read-only, bounded views of the agents that share the caller's root."""

from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import Field

from hostbridge_protocol.errors import HostError
from hostbridge_protocol.text import clip

from ..agents.agent import Agent, Fields
from ..agents.code import message_text
from ..agents.family import Family
from ..broker.context import Context
from ..broker.handler import handler
from ..records.agents import Status
from ..store.store import Store

_MOST_LISTED = 1000


class Observed(Fields):
    id: str
    name: str
    parent_id: str | None
    depth: int
    status: Status
    step: str
    model: str | None
    prompt: str | None
    usage: dict[str, int | float]


class Detailed(Observed):
    runtime: str | None
    cell_source: str | None
    children: int
    error: str | None


class Listing(Fields):
    agents: list[Observed]
    total: int


class Observation(Family):
    def __init__(self, agents: Mapping[str, Agent], store: Store) -> None:
        super().__init__(agents)
        self._store = store

    @handler("agent_observe.list", effect="pure")
    async def list_all(self, ctx: Context) -> Listing:
        """The first thousand agents of the caller's tree, parents before their children."""
        agents = list(_top(self.caller(ctx)).subtree())
        return Listing(agents=[_observe(agent, 200) for agent in agents[:_MOST_LISTED]], total=len(agents))

    @handler("agent_observe.get", effect="pure")
    async def get(self, target: str, ctx: Context) -> dict[str, Detailed]:
        """One agent, with the cell that started it."""
        agent = self._find(ctx, target)
        spec = agent.spec
        detailed = Detailed(
            **_observe(agent, 4000).model_dump(),
            runtime=spec.runtime if spec else None,
            # A person's notebook is theirs, and may hold what no model should see.
            cell_source=clip(spec.cell_source, 4000) if spec and spec.cell_source and _may_see(ctx, agent) else None,
            children=len(agent.children),
            error=clip(str(agent.error), 4000) if agent.error else None,
        )
        return {"agent": detailed}

    @handler("agent_observe.recent", effect="pure")
    async def recent(
        self,
        target: str,
        ctx: Context,
        limit: Annotated[int, Field(gt=0, le=100)] | None = None,
        max_chars: Annotated[int, Field(gt=0, le=20_000)] | None = None,
    ) -> dict[str, Any]:
        """An agent's last `limit` (8) messages, each cut to `max_chars` (800)."""
        agent, most = self._find(ctx, target), max_chars or 800
        recent = await self._store.read(lambda history: history.messages(agent.id, limit or 8))
        texts = [(message.role, message_text(message)) for message in recent]
        messages = [{"role": role, "text": text[:most], "truncated": len(text) > most} for role, text in texts]
        return {"agent": _observe(agent, 200).model_dump(), "messages": messages}

    def _find(self, ctx: Context, target: str) -> Agent:
        caller = self.caller(ctx)
        if known := caller.named.get(target) or self.agents.get(target):
            found = [known] if _top(caller) in known.ancestry() else []
        else:
            found = [agent for agent in _top(caller).subtree() if agent.name == target]
        if len(found) != 1:
            problem = "several agents are named" if found else "this tree has no agent"
            raise HostError(f"{problem} {target!r}; agent_observe.list gives their ids", "not_found")
        return found[0]


def _top(agent: Agent) -> Agent:
    """A trial of an experiment must not see how the others fare."""
    return next((above for above in agent.ancestry() if above.is_a_trial), agent.root)


def _may_see(ctx: Context, agent: Agent) -> bool:
    return ctx.caller.is_person or bool(agent.parent and agent.parent.spec)


def _observe(agent: Agent, prompt_chars: int) -> Observed:
    return Observed(
        id=agent.id,
        name=agent.name,
        parent_id=agent.parent.id if agent.parent else None,
        depth=agent.depth,
        status=agent.status,
        step=agent.step,
        model=agent.spec.model if agent.spec else None,
        prompt=agent.spec.prompt[:prompt_chars] if agent.spec else None,
        usage=agent.usage.to_dict(),
    )
