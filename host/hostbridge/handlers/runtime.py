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
        if conversation := self.driven(ctx, "finish()").conversation:
            await conversation.finish(value)

    @handler("context.put", effect="pure")
    async def put_context(
        self,
        kind: contexts.Kind,
        data: bytes,
        description: str,
        more: bool = False,
        upload: str | None = None,
        preview: str = "",
        whole: bool = False,
    ) -> str:
        """Store a piece of a context. Replies with the next piece's `upload`, or at the end with the handle."""
        return await self._contexts.take(kind, data, description, preview, whole, more, upload)

    @handler("context.read", effect="pure", audience="cells")
    async def read_context(self, handle: str, offset: Annotated[int, Field(ge=0)], ctx: Context) -> dict[str, Any]:
        """A piece of the calling agent's own context."""
        spec = self.caller(ctx).spec
        if spec is None or spec.context is None or spec.context.handle != handle:
            raise HostError("that is not the caller's context", "not_found")
        data = await self._contexts.read(spec.context, offset)
        return {"kind": spec.context.kind, "size": spec.context.size, "data": data}
