"""Starts Runs for a host or a `Sandbox`, each with no more authority than its caller."""

import asyncio
import collections
from collections.abc import AsyncIterable
from typing import Any

from hostbridge_protocol.errors import HostError
from hostbridge_protocol.runs import RunResponse

from ..broker import Broker
from ..clock import Clock
from ..config import SandboxConfig
from ..schemas import SchemaChecker
from .backend import Backend, OnOutput, OnStep
from .observation import Evidence
from .pool import Pool
from .run import Run, Terms

# A Run is not the agent that started it, and cannot start Runs of its own.
_NEVER_GRANTED = ("sandbox.*", "agent.*", "context.read")


class Sandboxes:
    def __init__(self, config: SandboxConfig, schemas: SchemaChecker, backend: Backend | None = None) -> None:
        self.config = config
        self.backend = backend or Pool(config)
        self._schemas = schemas
        self._runs: dict[Run, asyncio.Future[None]] = {}
        # A set of slots for each depth: a Run may wait for a child whose own Runs must then get their turn.
        self._slots: dict[int, asyncio.Semaphore] = collections.defaultdict(
            lambda: asyncio.Semaphore(config.max_parallel)
        )

    async def run(
        self,
        request: Any,
        caller: Broker,
        *,
        config: SandboxConfig | None = None,
        clock: Clock | None = None,
        depth: int = 0,
        on_output: OnOutput | None = None,
        on_step: OnStep | None = None,
        rest_of_source: AsyncIterable[str] | None = None,
    ) -> RunResponse:
        limits = config or self.config

        def broker(run_id: str, evidence: Evidence, run_clock: Clock) -> Broker:
            plan = caller.plan.narrow([*limits.grants, "host.describe"], limits.max_calls).without(_NEVER_GRANTED)
            return caller.delegate(plan, evidence, caller.agent_id, run_id, run_clock)

        run = Run(
            Terms(
                limits,
                self._schemas,
                self._backend,
                broker,
                self._slots[depth],
                lambda attempt, on_receipt: Evidence(limits.observation, attempt, caller.journal, on_receipt),
                clock,
                on_output,
                on_step,
                rest_of_source,
            )
        )
        self._runs[run] = ended = asyncio.get_running_loop().create_future()
        try:
            return await run.perform(request)
        finally:
            del self._runs[run]
            ended.set_result(None)

    def cancel(self, run_id: str | None = None) -> int:
        runs = [run for run in self._runs if run_id in (None, run.response.run_id)]
        for run in runs:
            run.stop(HostError("the Run was cancelled", "cancelled"))
        return len(runs)

    async def close(self) -> None:
        if self.cancel():
            await asyncio.wait(self._runs.values())
        await self.backend.close()

    def _backend(self, native: bool) -> Backend:
        return self.backend
