"""`sandbox.*`: Runs, for a person's or an agent's cells."""

import asyncio
import os
from collections.abc import AsyncIterator, Callable, Mapping
from dataclasses import replace
from typing import Any

from hostbridge_protocol.envelopes import PRINTED
from hostbridge_protocol.errors import HostError
from hostbridge_protocol.runs import RunResponse

from ..agents.agent import Agent
from ..agents.family import Family
from ..broker.context import Context
from ..broker.handler import Handler, handler
from ..broker.plan import granted
from ..broker.signatures import OpenSignature
from ..config import AgentsConfig
from ..sandbox.run.admission import RunRequest
from ..sandbox.run.arriving import IDLE_S
from ..sandbox.run.service import Requester, Sandboxes

_MOST_OPEN = 64


class _OpenRun:
    """A Run whose source a cell is still feeding. Its output rides on whichever request comes next."""

    task: asyncio.Task[RunResponse]

    def __init__(self) -> None:
        self.pieces: asyncio.Queue[str | None] = asyncio.Queue(1)
        self.listener: Context | None = None
        self.unheard: list[tuple[str, str]] = []

    async def source(self) -> AsyncIterator[str]:
        while (piece := await self.pieces.get()) is not None:
            yield piece
            self.pieces.task_done()

    def on_output(self, name: str, text: str) -> None:
        if self.listener:
            self.listener.emit("output", name=name, text=text)
        else:
            self.unheard.append((name, text))

    async def take(self, piece: str | None, ctx: Context) -> None:
        """Returns once the guest has run what the piece completes, or the Run has ended."""

        async def hand_over() -> None:
            await self.pieces.put(piece)
            await self.pieces.join()

        self.listener, unheard, self.unheard = ctx, self.unheard, []
        for output in unheard:
            self.on_output(*output)
        handing = asyncio.create_task(hand_over())
        try:
            with ctx.waiting():
                either: list[asyncio.Task[Any]] = [handing, self.task]
                await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        except asyncio.CancelledError:
            self.task.cancel()
            raise
        finally:
            handing.cancel()
            self.listener = None


class Runs(Family):
    def __init__(
        self,
        agents: Mapping[str, Agent],
        sandboxes: Sandboxes,
        config: AgentsConfig,
        hint_for: Callable[[str | None], str],
    ) -> None:
        super().__init__(agents)
        self._hint_for = hint_for
        self._sandboxes = sandboxes
        self._config = config
        self._open: dict[tuple[str | None, str], _OpenRun] = {}

    def handlers(self) -> list[Handler]:
        # Admission checks these requests, so that a bad one comes back as a `rejected` response.
        run = "Run untrusted Python in a fresh guest. Every outcome is a RunResponse."
        begin = "Begin a Run whose source goes on in `sandbox.feed`, and reply with the handle for that."
        entries = [
            Handler("sandbox.run", self.run, OpenSignature(RunRequest, RunResponse), run, timeout_s=None),
            Handler("sandbox.open", self.open, OpenSignature(RunRequest, str), begin, "pure"),
            *super().handlers(),
        ]
        return [replace(entry, audience="cells") for entry in entries]  # a Run starts no Runs

    async def run(self, payload: dict[str, Any], ctx: Context) -> dict[str, Any]:
        return self._reply(await self._sandboxes.run(payload, self._caller(ctx)), ctx)

    async def open(self, payload: dict[str, Any], ctx: Context) -> str:
        if sum(owner == ctx.agent_id for owner, _ in self._open) >= _MOST_OPEN:
            raise HostError(f"{_MOST_OPEN} Runs are open; seal one first", "overloaded")
        key = ctx.agent_id, os.urandom(8).hex()
        self._open[key] = run = _OpenRun()
        caller = self._caller(ctx)._replace(clock=None, on_output=run.on_output)
        run.task = self.caller(ctx).tasks.spawn(self._sandboxes.run({"code": "", **payload}, caller, run.source()))
        loop = asyncio.get_running_loop()
        run.task.add_done_callback(lambda _: key in self._open and loop.call_later(IDLE_S, self._open.pop, key, None))
        return key[1]

    @handler("sandbox.feed", effect="external_read", timeout_s=None)
    async def feed(self, handle: str, code: str, ctx: Context) -> bool:
        """Add source to an open Run, whose complete statements run at once. False if the Run has ended."""
        run = self._find(handle, ctx)
        await run.take(code, ctx)
        return not run.task.done()

    @handler("sandbox.seal", timeout_s=None)
    async def seal(self, handle: str, ctx: Context) -> dict[str, Any]:
        """Say that an open Run's source is complete, and reply with its RunResponse."""
        run = self._find(handle, ctx)
        del self._open[ctx.agent_id, handle]
        await run.take(None, ctx)
        return self._reply(await run.task, ctx)

    @handler("sandbox.prepare", effect="pure", timeout_s=None)
    async def prepare(self, code: str, ctx: Context, inputs: Any = None) -> str:
        """Run setup code once, and reply with an image's name. Runs and sandbox children take it as `image`."""
        return await self._sandboxes.prepare(code, inputs, self._caller(ctx))

    @handler("sandbox.release", effect="pure")
    async def release(self, image: str) -> None:
        """Drop a prepared image."""
        self._sandboxes.images.release(image)

    def _reply(self, response: RunResponse, ctx: Context) -> dict[str, Any]:
        """The hint has the host's paths, so it goes to the person's cell and never through the guest."""
        is_lacking = any(receipt.code in ("not_available", "denied") for receipt in response.receipts)
        if is_lacking and ctx.caller.is_person and (hint := self._hint_for(ctx.cell_id)):
            ctx.emit(PRINTED, name="stderr", text=f"{hint}\n")
        return _as_told(response, ctx)

    def _find(self, handle: str, ctx: Context) -> _OpenRun:
        if (ctx.agent_id, handle) not in self._open:
            raise HostError("the caller has no open Run with that handle", "not_found")
        return self._open[ctx.agent_id, handle]

    def _caller(self, ctx: Context) -> Requester:
        config, grants = self._sandboxes.config, self._config.grants
        if not ctx.caller.is_person:
            # An agent's Runs get the workspace's source and the native backend only by a grant.
            workspace = config.workspace
            if workspace and not granted("sandbox.workspace", grants):
                workspace = workspace.model_copy(update={"source": None, "disposition": "discard"})
            native = config.native and granted("sandbox.native", grants)
            config = config.model_copy(update={"workspace": workspace, "native": native})
        broker = self.caller(ctx).broker
        assert broker is not None
        return Requester(
            broker,
            config,
            ctx.clock,
            on_output=lambda name, text: ctx.emit("output", name=name, text=text),
            on_step=lambda message: ctx.emit("step", message=message),
        )


def _as_told(response: RunResponse, ctx: Context) -> dict[str, Any]:
    """An agent is told no host path."""
    if not ctx.caller.is_person and response.workspace and response.workspace.capsule:
        response.workspace.capsule = response.workspace.capsule.rpartition("/")[2]
    if not ctx.caller.is_person and response.execution_ref:
        response.execution_ref.pop("event_log", None)
    return response.to_dict()
