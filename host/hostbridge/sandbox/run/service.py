"""Starts Runs for a host or a `Sandbox`, each with no more authority than its caller."""

import asyncio
import collections
from collections.abc import AsyncIterable
from typing import Any, NamedTuple

from hostbridge_protocol.errors import HostError
from hostbridge_protocol.runs import RunResponse

from ...broker.broker import Broker
from ...config import SandboxConfig
from ...processes.schemas import SchemaChecker
from ...util.clock import Clock, Winder
from ..backend import Backend, OnOutput, OnStep
from ..wasm.pool import Pool
from .images import Images
from .stages import Run, RunSpec


class Requester(NamedTuple):
    """Who starts a Run, and how they hear of its progress."""

    broker: Broker
    config: SandboxConfig | None = None  # narrower limits than the host's
    clock: Clock | None = None
    on_output: OnOutput | None = None
    on_step: OnStep | None = None


class Sandboxes:
    def __init__(self, config: SandboxConfig, schemas: SchemaChecker, backends: "Backends | None" = None) -> None:
        self.config = config
        self.backends = backends or Backends(config)
        self.images = Images()
        self._schemas = schemas
        self._winder = Winder()
        self._runs: dict[Run, asyncio.Future[None]] = {}
        # A set of slots for each depth: a Run may wait for a child whose own Runs must then get their turn.
        self._slots: dict[int, asyncio.Semaphore] = collections.defaultdict(
            lambda: asyncio.Semaphore(self.config.max_parallel)
        )

    def configure(self, config: SandboxConfig, backends: "Backends") -> None:
        """For the Runs that start from now on. Closing the former backends is the caller's job."""
        if config.max_parallel != self.config.max_parallel:
            self._slots.clear()
        if config.packages != self.config.packages or config.memory_mb < self.config.memory_mb:
            self.images.release_all()  # they are the memory of another guest
        self.config, self.backends = config, backends

    async def run(
        self,
        request: Any,
        caller: Requester,
        rest_of_source: AsyncIterable[str] | None = None,
        makes_image: bool = False,
    ) -> RunResponse:
        spec = RunSpec(
            config=caller.config or self.config,
            caller=caller.broker,
            clock=caller.clock,
            winder=self._winder,
            schemas=self._schemas,
            backend=self.backends.choose,
            images=self.images,
            slots=self._slots[caller.broker.caller.depth],
            on_output=caller.on_output,
            on_step=caller.on_step,
            rest_of_source=rest_of_source,
            makes_image=makes_image,
        )
        run = Run(spec)
        self._runs[run] = ended = asyncio.get_running_loop().create_future()
        try:
            return await run.perform(request)
        finally:
            del self._runs[run]
            ended.set_result(None)

    async def prepare(self, code: str, inputs: Any, caller: Requester) -> str:
        """The name of the image that `code` leaves. Its Run has no grants and an empty workspace."""
        config = caller.config or self.config
        empty = config.workspace and config.workspace.model_copy(update={"source": None, "disposition": "discard"})
        bare = config.model_copy(update={"grants": [], "workspace": empty})
        response = await self.run({"code": code, "inputs": inputs}, caller._replace(config=bare), makes_image=True)
        if error := response.error:
            raise HostError(f"the setup ended as {response.status}: {error.traceback or error.summary()}", error.code)
        return str(response.result)

    def cancel(self, run_id: str | None = None) -> int:
        """Any thread may call this, so it goes through a copy of the Runs."""
        runs = [run for run in list(self._runs) if run_id in (None, run.response.run_id)]
        for run in runs:
            run.stop(HostError("the Run was cancelled", "cancelled"))
        return len(runs)

    async def close(self) -> None:
        if self.cancel():
            await asyncio.wait(self._runs.values())
        await self.backends.close()


class Backends:
    """This machine's two backends. A request chooses at admission, and one is never a fallback for the other."""

    def __init__(self, config: SandboxConfig) -> None:
        self.pool = Pool(config)
        self._config = config
        self._native: Backend | None = None

    def choose(self, native: bool) -> Backend:
        if not native:
            return self.pool
        if self._native is None:
            from ..native.backend import NativeBackend

            self._native = NativeBackend(self._config)
        return self._native

    async def close(self) -> None:
        await self.pool.close()
        if self._native:
            await self._native.close()
