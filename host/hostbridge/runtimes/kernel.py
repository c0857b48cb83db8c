"""The `kernel` runtime: a full kernel, confined by the operating system."""

import asyncio
import collections
import contextlib
import re
from collections.abc import Iterator
from typing import Any

from hostbridge_protocol.envelopes import Envelope
from hostbridge_protocol.errors import HostError

from ..broker.port import Port
from ..kernels.kernel import Kernel
from ..processes.confinement import Policy
from ..processes.template import ForkTemplate
from ..processes.watch import Watch
from ..records.cells import Cell, CellStatus, Collector
from .runtime import RuntimeLostError, RuntimeSpec

_SPARES = 6  # a session that has had one child is likely to fan out
_FIRST_CELL_S = 0.01
_SETTLE_S = 0.002  # the answer goes out first
_FILE_TOO_LARGE = re.compile(r"\[Errno 27\]|File size limit exceeded")  # from Python, and from a shell


class ConfinedKernels:
    """Starts kernels under one policy. A few are kept ready, since a kernel needs nothing of its agent to start."""

    def __init__(self, template: ForkTemplate, policy: Policy) -> None:
        self.policy = policy
        self.watch = Watch(policy)
        self._template = template
        self._setup: dict[str, Any] = {"policy": policy._asdict()}
        self._spares: collections.deque[asyncio.Task[Kernel]] = collections.deque()
        self._wanted = 0
        self._in_use = 0
        self._closed = False

    def new(self) -> "KernelRuntime":
        return KernelRuntime(self)

    def want_a_spare(self) -> None:
        self._wanted = max(self._wanted, 1)

    def prepare(self) -> None:
        self.want_a_spare()
        self._refill()

    def _refill(self) -> None:
        """Only while no child has a kernel, so that the spares never take the CPU from one."""
        while len(self._spares) < self._wanted and not self._in_use and not self._closed:
            self._spares.append(asyncio.create_task(self._launch()))

    @contextlib.contextmanager
    def in_use(self, stays: bool) -> Iterator[None]:
        self._in_use, self._wanted = self._in_use + 1, self._wanted if stays else _SPARES
        try:
            yield
        finally:
            self._in_use -= 1
            asyncio.get_running_loop().call_later(_FIRST_CELL_S if stays else _SETTLE_S, self._refill)

    async def take(self) -> Kernel:
        if self._spares:
            with contextlib.suppress(HostError, OSError):  # whatever was wrong then may be right by now
                if (kernel := await self._spares.popleft()).alive:
                    return kernel
                await kernel.close()
        return await self._launch()

    async def close(self) -> None:
        self._closed = True
        for starting in self._spares:
            starting.cancel()
        spares, self._spares = self._spares, collections.deque()
        for spare in await asyncio.gather(*spares, return_exceptions=True):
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
        self.holds_anything = False
        self._kernels = kernels
        self._kernel: Kernel | None = None
        self._exits = contextlib.ExitStack()

    @property
    def alive(self) -> bool:
        return self._kernel is not None and self._kernel.alive

    async def start(self, port: Port, spec: RuntimeSpec) -> None:
        with contextlib.ExitStack() as starting:
            (starting if spec.stays else self._exits).enter_context(self._kernels.in_use(spec.stays))
            await self._start(port, spec)

    async def _start(self, port: Port, spec: RuntimeSpec) -> None:
        self._kernel = kernel = await self._kernels.take()
        self._exits.enter_context(self._kernels.watch.over(kernel.child, kernel.manager.provisioner.scratch))
        await kernel.attach(port, {"skills": spec.skills})
        if spec.context and (error := (await kernel.execute(f"%fetch_context {spec.context}", silent=True)).error):
            problem = f"{error.type}: {error.message}"
            raise HostError(f"the kernel could not take its context ({problem}); see agents.memory_mb", "start_failed")

    async def execute(self, code: str, outputs: Collector | None = None) -> Cell:
        assert self._kernel is not None
        cell = await self._kernel.execute(code, outputs)
        self.holds_anything = self._kernel.holds_anything
        if _FILE_TOO_LARGE.search(cell.transcript()):
            limit = f"{self._kernels.policy.scratch_mb:,g} MB (agents.scratch_mb)"
            note = (
                f"\nA file may hold {limit}, or less on a small disk. So may the whole scratch folder: delete some.\n"
            )
            cell.outputs.append({"output_type": "stream", "name": "stderr", "text": note})
        return cell

    async def operate(self, request: Envelope) -> Envelope:
        assert self._kernel is not None
        try:
            return await self._kernel.operate(request)
        except HostError as error:
            raise error if self.alive else RuntimeLostError(str(error)) from None

    async def time_out(self, status: CellStatus = "timeout") -> None:
        if self._kernel:
            await self._kernel.stop_cell(status)

    async def close(self) -> None:
        with self._exits:
            if self._kernel:
                await self._kernel.close()
