"""Where cells run. Nothing that passes through this interface is a live object, or for an agent a host path."""

from typing import Any, NamedTuple, Protocol

from hostbridge_protocol.envelopes import Envelope
from hostbridge_protocol.errors import HostError
from hostbridge_protocol.runs import RuntimeName

from ..broker.port import Port
from ..records.cells import Cell, CellStatus, Collector


class RuntimeSpec(NamedTuple):
    context: str | None = None  # its handle; the runtime fetches it from the host, like any other request
    skills: list[dict[str, Any]] = []  # noqa: RUF012
    image: str | None = None
    stays: bool = False  # it will mostly be waiting for someone
    imports: tuple[str, ...] = ()  # libraries that its context needs
    analyses: bool = False  # its task sounds like work for numpy, pandas or matplotlib


class RuntimeLostError(HostError):
    """The runtime ended during an operation, or had ended before it."""

    def __init__(self, message: str) -> None:
        super().__init__(message, "worker_lost")


class Runtime(Protocol):
    """A long-lived place to run cells, whose variables stay from one to the next."""

    holds_anything: bool  #: to save, as its last cell said

    @property
    def alive(self) -> bool:
        """False once it is known to have ended."""

    async def start(self, port: Port, spec: RuntimeSpec) -> None:
        """HostError if it cannot."""

    async def execute(self, code: str, outputs: Collector | None = None) -> Cell:
        """Outputs go to `outputs` as they come. After a cell with `lost_state`, it is only good for closing."""

    async def operate(self, request: Envelope) -> Envelope:
        """Pass a request to the runtime's `keeping.Variables`, and return the reply unchecked. `time_out` ends it."""

    async def time_out(self, status: CellStatus = "timeout") -> None:
        """End the running cell, by whatever it takes. It then has that status."""

    async def close(self) -> None:
        """End it, and remove its files."""


class Runtimes(Protocol):
    def new(self, name: RuntimeName) -> Runtime: ...

    def prepare(self, name: RuntimeName) -> None:
        """Runtimes of this kind are likely to be asked for."""

    async def close(self) -> None: ...
