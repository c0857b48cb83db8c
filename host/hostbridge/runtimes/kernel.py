"""The `kernel` runtime: a full kernel, confined by the operating system."""

import asyncio
import contextlib
import re
from collections.abc import Collection, Iterator
from typing import Any

from hostbridge_protocol.envelopes import Envelope
from hostbridge_protocol.errors import HostError

from ..broker.port import Port
from ..kernels.kernel import Kernel
from ..processes.confinement import Policy
from ..processes.spares import Spares
from ..processes.template import ForkTemplate
from ..processes.watch import Watch
from ..records.cells import Cell, CellStatus, Collector
from ..util.tasks import Tasks, despite_cancellation
from .libraries import Libraries, imported_by
from .runtime import RuntimeLostError, RuntimeSpec

_SPARES = 6  # a session that has had one child is likely to fan out
_FIRST_CELL_S = 0.01
_SETTLE_S = 0.002  # the answer goes out first
_FILE_TOO_LARGE = re.compile(r"\[Errno 27\]|File size limit exceeded")  # from Python, and from a shell


class ConfinedKernels:
    """Starts kernels under one policy. A few are kept ready, since a kernel needs nothing of its agent to start."""

    def __init__(self, template: ForkTemplate, policy: Policy, libraries: Libraries | None = None) -> None:
        self.policy = policy
        self.libraries = libraries
        self.watch = Watch(policy)
        self._template = template
        self._setup: dict[str, Any] = {"policy": policy._asdict()}
        self._spares: dict[ForkTemplate, Spares[asyncio.Task[Kernel]]] = {}
        self._chores = Tasks()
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
        if self._wanted and not self._in_use and not self._closed:
            template = (self.libraries and self.libraries.ready) or self._template
            spares = self._spares.setdefault(template, Spares(self._give_back))
            while len(spares) < self._wanted:
                spares.add(asyncio.create_task(self._launch(template)))

    @contextlib.contextmanager
    def in_use(self, stays: bool) -> Iterator[None]:
        self._in_use, self._wanted = self._in_use + 1, self._wanted if stays else _SPARES
        try:
            yield
        finally:
            self._in_use -= 1
            asyncio.get_running_loop().call_later(_FIRST_CELL_S if stays else _SETTLE_S, self._refill)

    async def with_libraries(self, needs: Collection[str]) -> ForkTemplate | None:
        """Their template, if it is ready or worth waiting for."""
        return await self.libraries.for_kernel(needs, self._in_use) if self.libraries else None

    async def take(self, template: ForkTemplate | None = None) -> Kernel:
        template = template or self._template
        if spares := self._spares.get(template):
            with contextlib.suppress(HostError, OSError):  # whatever was wrong then may be right by now
                if (kernel := await spares.take(newest=False)).alive:
                    return kernel
                await kernel.close()
        return await self._launch(template)

    async def close(self) -> None:
        self._closed = True
        for spares in self._spares.values():
            spares.clear()
        await self._chores.wait()

    def _give_back(self, spare: asyncio.Task[Kernel]) -> None:
        async def close() -> None:
            await (await spare).close()

        spare.cancel()
        self._chores.spawn(close())

    async def _launch(self, template: ForkTemplate) -> Kernel:
        kernel = Kernel(template, self._setup)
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
        self._unused: tuple[Port, RuntimeSpec] | None = None  # while its kernel has run nothing, and has no libraries
        self._changing: asyncio.Task[None] | None = None
        self._stopped_as: CellStatus | None = None

    @property
    def alive(self) -> bool:
        return self._kernel is not None and self._kernel.alive

    async def start(self, port: Port, spec: RuntimeSpec) -> None:
        with contextlib.ExitStack() as starting:
            (starting if spec.stays else self._exits).enter_context(self._kernels.in_use(spec.stays))
            if spec.analyses and self._kernels.libraries:
                self._kernels.libraries.expect()
            template = await self._kernels.with_libraries(spec.imports)
            self._kernel = await self._kernels.take(template)
            await self._set_up(self._kernel, port, spec)
            self._unused = None if template or not self._kernels.libraries else (port, spec)

    async def _set_up(self, kernel: Kernel, port: Port, spec: RuntimeSpec) -> None:
        place = kernel.manager.provisioner
        self._exits.enter_context(self._kernels.watch.over(kernel.child, place.scratch, place.imported_mb))
        await kernel.attach(port, {"skills": spec.skills})
        if spec.context and (error := (await kernel.execute(f"%fetch_context {spec.context}", silent=True)).error):
            problem = f"{error.type}: {error.message}"
            raise HostError(f"the kernel could not take its context ({problem}); see agents.memory_mb", "start_failed")

    async def _change_kernels(self, needs: set[str], port: Port, spec: RuntimeSpec) -> None:
        """To one that has the libraries. Whatever goes wrong, the one that it has will do."""
        assert self._kernel is not None
        with contextlib.suppress(HostError, OSError):
            if template := await self._kernels.with_libraries(needs):
                other = await self._kernels.take(template)
                try:
                    await self._set_up(other, port, spec)
                    self._kernel, other = other, self._kernel
                finally:
                    await despite_cancellation(other.close())

    async def execute(self, code: str, outputs: Collector | None = None) -> Cell:
        needs, unused, self._unused = imported_by(code), self._unused, None
        if unused and (needs or unused[1].analyses):
            self._changing = asyncio.create_task(self._change_kernels(needs, *unused))
            await asyncio.wait([self._changing])
            self._changing = None
            if self._stopped_as:
                (cell := Cell()).fail(self._stopped_as, "Interrupted", "the cell was stopped before it began")
                return cell
        elif needs and self._kernels.libraries:
            self._kernels.libraries.expect()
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
        self._unused = None
        try:
            return await self._kernel.operate(request)
        except HostError as error:
            raise error if self.alive else RuntimeLostError(str(error)) from None

    async def time_out(self, status: CellStatus = "timeout") -> None:
        if self._changing:
            self._stopped_as = status
            self._changing.cancel()
        elif self._kernel:
            await self._kernel.stop_cell(status)

    async def close(self) -> None:
        with self._exits:
            if self._changing:
                self._changing.cancel()
                await asyncio.wait([self._changing])
            if self._kernel:
                await self._kernel.close()
