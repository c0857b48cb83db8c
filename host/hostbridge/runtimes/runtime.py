"""Where an agent's cells run. Nothing that passes through this interface is a host path or a live object."""

from typing import Any, NamedTuple, Protocol

from ..broker.broker import Port
from ..config import RuntimeName
from ..records.cells import Cell


class RuntimeSpec(NamedTuple):
    context: str | None  # its handle; the runtime fetches it from the host, like any other request
    skills: list[dict[str, Any]]
    image: str | None = None


class Runtime(Protocol):
    async def start(self, port: Port, setup: RuntimeSpec) -> None:
        """HostError if it cannot."""

    async def execute(self, code: str) -> Cell:
        """After a cell with `lost_state`, the runtime is only good for closing."""

    async def time_out(self) -> None:
        """End the running cell, by whatever it takes."""

    async def close(self) -> None: ...


class Runtimes(Protocol):
    def new(self, name: RuntimeName) -> Runtime: ...

    def prepare(self, name: RuntimeName) -> None:
        """Agents of this kind are likely to come."""

    async def close(self) -> None: ...
