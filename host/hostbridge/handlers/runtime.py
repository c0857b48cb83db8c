"""`agent.finish` and `context.*`: what a runtime needs of the host, unseen by its cells."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any

from pydantic import Field

from hostbridge_protocol import contexts
from hostbridge_protocol.errors import HostError

from ..agents.agent import Agent, Answering
from ..agents.family import Family
from ..broker.context import Context
from ..broker.handler import Handler, handler
from ..store.contexts import Contexts

Count = Annotated[int, Field(ge=0)]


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
        agent, answering = self.caller(ctx), self._answering(ctx)
        if found := contexts.marker(value):
            if answering.wants_json:
                raise HostError("with an output_schema the answer must be JSON", "invalid_result")
            if not (found.handle.startswith("data-") and self._contexts.holds(agent.id, found.handle)):
                raise HostError("the answer names a value that is not the caller's", "invalid_result")
            self._contexts.lend(agent.parent.id if agent.parent else None, found.handle, as_reply=True)
            value = found.to_reply()
        await answering.finish(value)

    @handler("agent.wants_json", effect="pure", audience="cells")
    async def wants_json(self, ctx: Context) -> bool:
        """Whether the calling agent's answer must fit a schema. `finish` asks before it sends what is not JSON."""
        return self._answering(ctx).wants_json

    def _answering(self, ctx: Context) -> Answering:
        answering = self.caller(ctx).answering or self.driven(ctx, "finish()").conversation
        assert answering is not None
        return answering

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

    @handler("context.folder", effect="pure")
    async def context_folder(self, ctx: Context) -> str | None:
        """For a person, the folder in which to write a large value for `context.place`. Others send pieces."""
        return str(self._contexts.folder()) if ctx.caller.is_person else None

    @handler("context.place", effect="pure", audience="person")
    async def place_context(
        self, handle: str, draft: str, description: str, preview: str = "", whole: bool = False, needs: str = ""
    ) -> None:
        """Store the value that is in the file `draft` of that folder."""
        self._contexts.place(handle, draft, description, preview, whole, needs)

    @handler("context.read", effect="pure")
    async def read_context(self, handle: str, offset: Count, ctx: Context) -> dict[str, Any]:
        """A piece of the caller's own context, or of a value that was sent to it."""
        spec = self._reader(ctx, handle).spec
        own = spec.context if spec and spec.context and spec.context.handle == handle else None
        return await self._contexts.piece(handle, offset, ctx.caller.is_person, own)

    @handler("context.pipe_in", effect="pure")
    async def pipe_in(self, descriptor: Count, size: Count, shared: bool, ctx: Context) -> str | None:
        """Begin an upload through a pipe of the calling kernel, for `context.put` to end. None if it cannot be."""
        return self._contexts.pipe_in(ctx.kernel_pid, descriptor, size, shared) if ctx.kernel_pid else None

    @handler("context.pipe_out", effect="pure")
    async def pipe_out(self, descriptor: Count, handle: str, offset: Count, ctx: Context) -> bool:
        """As `context.read`, but all the rest, and into a pipe of the calling kernel. False if it cannot be."""
        self._reader(ctx, handle)
        return ctx.kernel_pid is not None and self._contexts.pipe_out(ctx.kernel_pid, descriptor, handle, offset)

    def _reader(self, ctx: Context, handle: str) -> Agent:
        agent = self.caller(ctx)
        # A Run gets no more than `rlm.result` would give it.
        if not (self._contexts.was_answered if ctx.run_id else self._contexts.holds)(agent.id, handle):
            raise HostError("that is not the caller's context, nor a value that was sent to it", "not_found")
        return agent
