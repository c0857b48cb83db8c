"""Where a guest runs. A Run and a sandbox agent both go through these two interfaces."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from hostbridge_protocol import values
from hostbridge_protocol.envelopes import Envelope
from hostbridge_protocol.errors import HostError

from ..broker.port import Port

OnOutput = Callable[[str, str], None]
OnStep = Callable[[str], None]


class MachineLostError(HostError):
    """The machine of a guest or kernel has gone. Nothing that ran there is moved to another."""

    def __init__(self, message: str) -> None:
        super().__init__(message, "worker_lost")


class Prepared(NamedTuple):
    scratch: Path  # a folder on this machine that outlives no crash
    artifact_sha256: str


class GuestSpec(NamedTuple):
    """What kind of guest is wanted."""

    workspace: Path | None = None
    image: Path | None = None
    makes_image: bool = False  # its memory will be made into an image
    cell_s: float | None = None  # marks a long-lived guest, and bounds the CPU time of each of its cells


class Guest(Protocol):
    """One isolated Python, as the host drives it."""

    evidence: dict[str, Any]  #: what `execution_ref` says of it; complete after `close`

    async def execute(self, request: values.Packed, port: Port, on_output: OnOutput, last: bool) -> Envelope:
        """Run code and return what the guest reports, unchecked. HostError if the guest is lost.

        After the `last` call it never runs again.
        """

    async def snapshot(self, file: Path) -> None:
        """Save the guest's memory as an image."""

    async def close(self) -> None:
        """End the guest wherever it is, and remove its files. Raises if that cannot be confirmed."""


class Backend(Protocol):
    """A place that provides guests: this machine's workers, native processes or a cluster."""

    async def prepare(self, on_step: OnStep | None = None) -> Prepared:
        """Verify the artifact, building it if need be."""

    async def acquire(self, spec: GuestSpec) -> Guest:
        """A guest that nobody has used."""

    async def close(self) -> None:
        """End its workers."""
