"""Runtimes on this machine."""

from ..config import RuntimeName
from ..processes.confinement import Policy, why_not
from ..processes.template import ForkTemplate
from ..sandbox.run.service import Sandboxes
from .guest import GuestRuntime
from .kernel import ConfinedKernels, KernelRuntime
from .runtime import Runtime


class LocalRuntimes:
    def __init__(self, kernels: ForkTemplate, policy: Policy, guests: Sandboxes, cell_timeout_s: float) -> None:
        self._kernels = ConfinedKernels(kernels, policy)
        self._guests = guests
        self._cell_timeout_s = cell_timeout_s

    def new(self, name: RuntimeName) -> Runtime:
        return KernelRuntime(self._kernels) if name == "kernel" else GuestRuntime(self._guests, self._cell_timeout_s)

    def prepare(self, name: RuntimeName) -> None:
        if name == "kernel" and not why_not():
            self._kernels.prepare()

    async def close(self) -> None:
        await self._kernels.close()
