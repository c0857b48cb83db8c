"""Where a guest runs. A Run and a sandbox agent both go through these two interfaces."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

from hostbridge_protocol import values
from hostbridge_protocol.envelopes import Envelope

from ..broker import Port

OnOutput = Callable[[str, str], None]
OnStep = Callable[[str], None]


class Guest(Protocol):
    evidence: dict[str, Any]  # what `execution_ref` says of it; complete after `close`

    async def execute(self, request: values.Packed, port: Port, on_output: OnOutput, last: bool) -> Envelope:
        """Run code and return what the guest reports, unchecked. HostError if the guest is lost.

        It cannot run between two calls of this. After the `last` one it never runs again.
        """

    async def close(self) -> None:
        """End the guest wherever it is, and remove its files. Raises if that cannot be confirmed."""


class Backend(Protocol):
    async def prepare(self, on_step: OnStep | None = None) -> Path:
        """Verify the artifact, building it if need be. Returns a folder that outlives no crash."""

    async def acquire(self, workspace: Path | None = None, cpu_s: float | None = None) -> Guest:
        """A guest that nobody has used. `cpu_s` marks a long-lived one, and bounds each of its cells."""

    async def close(self) -> None: ...
