"""`rlm.settle`. A map or batch that is run again pays only for what is missing."""

import contextlib
import hashlib
import json
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from typing import Any

from hostbridge_protocol.envelopes import Envelope
from hostbridge_protocol.errors import HostError

from ..agents.agent import Agent
from ..agents.family import Family
from ..broker.context import Context
from ..broker.handler import handler
from ..store.batches import Batch, Batches


class KeptWork(Family):
    def __init__(self, agents: Mapping[str, Agent], batches: Batches, folder: str) -> None:
        super().__init__(agents)
        self.batches = batches
        self._folder = folder
        self._unsettled: dict[str, tuple[Batch, bool]] = {}  # and whether the host found every item good

    async def open(self, ctx: Context, request: Iterable[Any], fresh: bool) -> Batch:
        """Whoever opens a batch ends it."""
        agent, digest = self.caller(ctx), hashlib.sha256()
        # A person's work is known by its folder, and so is an interpreter's. An agent's is its own.
        for part in (self._folder if ctx.caller.is_person or agent.answering else agent.lineage, *request):
            data = part if isinstance(part, bytes) else json.dumps(part, sort_keys=True).encode()
            digest.update(b"%d " % len(data) + data)
        return await self.batches.open(digest.hexdigest(), fresh)

    @contextlib.asynccontextmanager
    async def keeping(
        self, ctx: Context, replies: list[Envelope], request: Callable[[], Iterable[Any]], fresh: bool, checked: bool
    ) -> AsyncIterator[Batch | None]:
        """Around the work that fills `replies`. With `checked`, the caller has the last word, in `rlm.settle`."""
        if ctx.run_id or len(replies) < 2:
            yield None
            return
        batch, complete = await self.open(ctx, request(), fresh), False
        try:
            if batch.answers or batch.agents:
                kept = (
                    f"{len(batch.answers):,} of {len(replies):,} answers" if batch.answers else "The children's steps"
                )
                paid = f"{kept} are kept from an earlier run that did not complete, and are not paid for again"
                ctx.emit("step", message=f"{paid}. Pass fresh=True to start anew.")
            yield batch
            complete = all(reply.get("status") == "ok" for reply in replies)
            if checked:
                self._unsettled[batch.id], complete = (batch, complete), False
                replies[0] = {**replies[0], "batch": batch.id}
        finally:
            self.batches.end(batch.id, complete)

    @handler("rlm.settle", effect="pure", audience="cells")
    async def settle(self, batch: str, rejected: list[int], mended: dict[str, Any]) -> None:
        """Say which answers of a batch a pydantic model has refused, and which were mended. `rlm` calls this."""
        if batch not in self._unsettled:
            raise HostError("there is no such batch", "not_found")
        found, complete = self._unsettled.pop(batch)
        for position, answer in mended.items():
            found.answered(int(position), answer)
        for refused in rejected:
            self.batches.reject(batch, refused)
        self.batches.end(batch, complete and not rejected)
