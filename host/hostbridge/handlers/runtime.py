"""`agent.finish` and `context.*`: what a runtime needs of the host, unseen by its cells."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any

from pydantic import Field

from hostbridge_protocol import contexts
from hostbridge_protocol.errors import HostError

from ..agents.agent import Agent
from ..agents.family import Family
from ..broker.context import Context
from ..broker.handler import Handler, handler
from ..store.contexts import Contexts


class RuntimeNeeds(Family):
    def __init__(self, agents: Mapping[str, Agent], stored: Contexts) -> None:
        super().__init__(agents)
        self._contexts = stored

    def handlers(self) -> list[Handler]:
        # A context's handle is its digest already, and hashing each piece again would double the cost.
        return [replace(entry, digests=not entry.name.startswith("context.")) for entry in super().handlers()]

    @handler("agent.finish", effect="pure", audience="cells")
    async def finish(self, ctx: Context, value: Any = None) -> None:
        """Give the calling agent's answer. `finish(value)` calls this."""
        agent = self.driven(ctx, "finish()")
        if found := contexts.marker(value):
            if await self.wants_json(ctx):
                raise HostError("with an output_schema the answer must be JSON", "invalid_result")
            if not (found.handle.startswith("data-") and self._contexts.holds(agent.id, found.handle)):
                raise HostError("the answer names a value that is not the caller's", "invalid_result")
            self._contexts.lend(agent.parent.id if agent.parent else None, found.handle, as_reply=True)
            value = found.to_reply()
        if agent.conversation:
            await agent.conversation.finish(value)

    @handler("agent.wants_json", effect="pure", audience="cells")
    async def wants_json(self, ctx: Context) -> bool:
        """Whether the calling agent's answer must fit a schema. `finish` asks before it sends what is not JSON."""
        conversation = self.driven(ctx, "finish()").conversation
        return bool(conversation and conversation.wants_json)

    @handler("context.put", effect="pure")
    async def put_context(
        self,
        kind: contexts.Kind,
        data: bytes,
        description: str,
        ctx: Context,
        more: bool = False,
        upload: str | None = None,
        preview: str = "",
        whole: bool = False,
        needs: str = "",
    ) -> str:
        """Store a piece of a value. Replies with the next piece's `upload`, or at the end with the handle."""
        return await self._contexts.take(kind, data, description, preview, whole, more, upload, needs, ctx.agent_id)

    @handler("context.read", effect="pure")
    async def read_context(self, handle: str, offset: Annotated[int, Field(ge=0)], ctx: Context) -> dict[str, Any]:
        """A piece of the caller's own context, or of a value that was sent to it."""
        agent = self.caller(ctx)
        # A Run gets no more than `rlm.result` would give it.
        if not (self._contexts.was_answered if ctx.run_id else self._contexts.holds)(agent.id, handle):
            raise HostError("that is not the caller's context, nor a value that was sent to it", "not_found")
        own = agent.spec.context if agent.spec else None
        return await self._contexts.piece(
            handle, offset, ctx.caller.is_person, own if own and own.handle == handle else None
        )
