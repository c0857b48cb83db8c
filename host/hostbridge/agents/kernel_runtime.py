"""The `kernel` runtime: a full kernel, confined by the operating system."""

import asyncio
import contextlib
from typing import Any

from hostbridge_protocol.errors import HostError

from ..broker import Port
from ..cells import Cell
from ..kernels.kernel import Kernel
from ..processes.confinement import Policy
from ..processes.memory import MemoryWatch
from ..processes.template import Template
from .runtime import Setup


class ConfinedKernels:
    """Starts kernels under one policy. One is kept ready, since a kernel needs nothing of its agent to start."""

    def __init__(self, template: Template, policy: Policy) -> None:
        self.watch = MemoryWatch(policy.memory_mb)
        self._template = template
        self._setup: dict[str, Any] = {"policy": policy._asdict()}
        self._spare: asyncio.Task[Kernel] | None = None
        self._closed = False

    def prepare(self) -> None:
        if self._spare is None and not self._closed:
            self._spare = asyncio.create_task(self._launch())

    async def take(self) -> Kernel:
        spare, self._spare = self._spare, None
        if spare:
            with contextlib.suppress(HostError, OSError):  # whatever was wrong then may be right by now
                if (kernel := await spare).alive:
                    return kernel
                await kernel.close()
        return await self._launch()

    async def close(self) -> None:
        self._closed = True
        if self._spare:
            self._spare.cancel()
            (spare,) = await asyncio.gather(self._spare, return_exceptions=True)
            if isinstance(spare, Kernel):
                await spare.close()

    async def _launch(self) -> Kernel:
        kernel = Kernel(self._template, self._setup)
        try:
            await kernel.launch()
        except BaseException:
            await kernel.close()
            raise
        return kernel


class KernelRuntime:
    def __init__(self, kernels: ConfinedKernels) -> None:
        self._kernels = kernels
        self._kernel: Kernel | None = None
        self._exits = contextlib.ExitStack()

    async def start(self, port: Port, setup: Setup) -> None:
        self._kernel = kernel = await self._kernels.take()
        self._exits.enter_context(self._kernels.watch.over(kernel.child))
        await kernel.attach(port, {"skills": setup.skills})
        if setup.context and (error := (await kernel.execute(f"%fetch_context {setup.context}", silent=True)).error):
            problem = f"{error.type}: {error.message}"
            raise HostError(f"the kernel could not take its context ({problem}); see agents.memory_mb", "start_failed")

    async def execute(self, code: str) -> Cell:
        assert self._kernel is not None
        return await self._kernel.execute(code)

    async def time_out(self) -> None:
        if self._kernel:
            await self._kernel.stop_cell("timeout")

    async def close(self) -> None:
        self._exits.close()
        if self._kernel:
            await self._kernel.close()
        self._kernels.prepare()
