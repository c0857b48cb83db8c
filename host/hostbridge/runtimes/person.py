"""The person's own kernel, where the host starts it. It is not confined."""

import os
from collections.abc import Callable

from hostbridge_protocol.envelopes import Envelope
from hostbridge_protocol.environment import without_keys
from hostbridge_protocol.errors import HostError

from ..broker.port import Port
from ..kernels.kernel import Kernel
from ..processes.template import ForkTemplate
from ..records.cells import Cell, CellStatus, Collector
from .here import HereRuntime, PersonPort
from .runtime import RuntimeSpec


class PersonRuntime:
    holds_anything = False  # nothing of a person's is saved
    whole_output = False  # else the kernel sends only the beginning and the end of a flood

    def __init__(
        self,
        template: ForkTemplate,
        folder: str,
        key_variables: list[str],
        here: dict[str, HereRuntime],
        gate: Callable[[Port], Port],
    ) -> None:
        self._gate = gate
        self._here = here
        environment = without_keys(os.environ, key_variables)
        self._kernel = Kernel(template, {"env": environment, "cwd": folder, "whole_output": self.whole_output})

    @property
    def alive(self) -> bool:
        return self._kernel.alive

    async def start(self, port: Port, spec: RuntimeSpec) -> None:
        await self._kernel.launch()
        await self._kernel.attach(PersonPort(self._gate(port), self._here), {"skills": spec.skills})

    async def execute(self, code: str, outputs: Collector | None = None) -> Cell:
        return await self._kernel.execute(code, outputs)

    async def operate(self, request: Envelope) -> Envelope:
        raise HostError("the host does not touch the variables in a person's own kernel", "not_available")

    async def time_out(self, status: CellStatus = "timeout") -> None:
        await self._kernel.stop_cell(status)

    async def close(self) -> None:
        await self._kernel.close(graceful=True)
