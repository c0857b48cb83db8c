"""The person's own kernel, where the host starts it. It is not confined."""

import os

from hostbridge_protocol.environment import without_keys

from ..broker.port import Port
from ..kernels.kernel import Kernel
from ..processes.template import ForkTemplate
from ..records.cells import Cell, CellStatus, Collector
from .runtime import RuntimeSpec


class PersonRuntime:
    def __init__(self, template: ForkTemplate, folder: str, key_variables: list[str]) -> None:
        self._kernel = Kernel(template, {"env": without_keys(os.environ, key_variables), "cwd": folder})

    async def start(self, port: Port, spec: RuntimeSpec) -> None:
        await self._kernel.launch()
        await self._kernel.attach(port, {"skills": spec.skills})

    async def execute(self, code: str, outputs: Collector | None = None) -> Cell:
        return await self._kernel.execute(code, outputs)

    async def time_out(self, status: CellStatus = "timeout") -> None:
        await self._kernel.stop_cell(status)

    async def close(self) -> None:
        await self._kernel.close(graceful=True)
