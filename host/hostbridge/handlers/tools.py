"""`tools.*`: how a kernel runs the functions that its cells have given to agents. The option `tools` calls these."""

import asyncio
from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any

from pydantic import Field

from hostbridge_protocol.envelopes import STANDING

from ..agents.agent import Agent
from ..agents.family import Family
from ..agents.toolboxes import Toolboxes
from ..broker.context import Context
from ..broker.handler import Handler, handler
from ..util.secrets import redact, secrets_in


class Tools(Family):
    def __init__(self, agents: Mapping[str, Agent], toolboxes: Toolboxes) -> None:
        super().__init__(agents)
        self._toolboxes = toolboxes

    def handlers(self) -> list[Handler]:
        # The receipt of the agent's call has the digests.
        return [replace(entry, digests=False) for entry in super().handlers()]

    @handler(STANDING, effect="pure", timeout_s=None, audience="cells")
    async def serve(self, box: Annotated[str, Field(max_length=100)], ctx: Context) -> None:
        """Never replies. Each call of a tool whose key begins with `box` is an event, as is its cancellation."""
        with self._toolboxes.serving(box, ctx):
            await asyncio.Future()

    @handler("tools.done", effect="pure", audience="cells")
    async def done(
        self,
        id: str,
        reply: dict[str, Any],
        ctx: Context,
        stopped: bool = False,
        environment: dict[str, str] | None = None,
    ) -> None:
        """The `ok` or `error` envelope of such a call. Secrets in `environment` are kept from the agent."""
        if environment and ctx.caller.is_person:
            reply = reply | {"error": redact(str(reply.get("error")), secrets_in(environment))}
        self._toolboxes.done(id, reply, stopped, ctx)
