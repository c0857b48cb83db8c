"""Runtimes on this machine."""

from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING

from hostbridge_protocol.runs import RuntimeName

from ..processes.confinement import Policy, why_not
from ..processes.template import ForkTemplate
from ..sandbox.run.service import Sandboxes
from .guest import GuestRuntime
from .libraries import Libraries
from .runtime import Runtime

if TYPE_CHECKING:
    from .kernel import ConfinedKernels

Lend = Callable[[Policy], "ConfinedKernels"]


class LocalRuntimes:
    def __init__(
        self,
        template: ForkTemplate,
        policy: Policy,
        guests: Sandboxes,
        cell_timeout_s: float,
        lend: "Lend | None" = None,
        libraries: Libraries | None = None,
    ) -> None:
        """With `lend`, its kernels come from others' template and spares, which outlast it."""
        self._lend = lend
        self._libraries = libraries
        self._template = template
        self._policy = policy
        self._guests = guests
        self._cell_timeout_s = cell_timeout_s

    def new(self, name: RuntimeName) -> Runtime:
        return self._kernels.new() if name == "kernel" else GuestRuntime(self._guests, self._cell_timeout_s)

    def prepare(self, name: RuntimeName) -> None:
        if name == "kernel" and not why_not():
            self._kernels.prepare()
        elif name == "sandbox":
            self._guests.backends.pool.template.start()

    async def close(self) -> None:
        if "_kernels" in vars(self) and not self._lend:
            await self._kernels.close()
        if self._libraries:
            await self._libraries.close()

    @cached_property
    def _kernels(self) -> "ConfinedKernels":
        from .kernel import ConfinedKernels

        return (
            self._lend(self._policy) if self._lend else ConfinedKernels(self._template, self._policy, self._libraries)
        )
