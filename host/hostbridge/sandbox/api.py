"""`Sandbox`: sandboxed Runs from Python, with no kernel or session."""

from collections.abc import AsyncIterable, Iterable, Sequence
from typing import Any, Self

from hostbridge_protocol.client import answers
from hostbridge_protocol.runs import RunResponse

from ..approval import Approvals, Approver
from ..broker import Broker
from ..config import SandboxConfig, validated
from ..handlers.describe import describe
from ..plan import Plan
from ..progress import show_step
from ..schemas import SchemaChecker
from ..table import build_table
from .backend import OnOutput
from .service import Sandboxes


class Sandbox:
    """Runs untrusted Python, each time in a fresh guest that can call `handlers` and nothing else.

    The keywords are those of the `[sandbox]` configuration; no file or variable is read. A Sandbox
    belongs to the event loop that enters it.
    """

    def __init__(
        self,
        handlers: Iterable[object] = (),
        approver: Approver | None = None,
        *,
        approval_expires_s: float = 600,
        **config: Any,
    ) -> None:
        table = build_table(handlers) | build_table([describe], check=False)
        self.config = validated(SandboxConfig, {"grants": list(table), **config}, "the sandbox's configuration")
        self._caller = Broker(table, Plan(table), Approvals(approver, approval_expires_s), None)
        self._schemas = SchemaChecker()
        self._service: Sandboxes | None = None

    @classmethod
    def of(cls, service: Sandboxes, caller: Broker) -> Self:
        """The sandbox of a running host, which that host closes."""
        sandbox = cls.__new__(cls)
        sandbox.config, sandbox._service, sandbox._caller = service.config, service, caller
        return sandbox

    async def __aenter__(self) -> Self:
        self._service = Sandboxes(self.config, self._schemas)
        return self

    async def __aexit__(self, *exception: object) -> None:
        service, self._service = self._open(), None
        await service.close()
        await self._schemas.close()

    async def run(
        self,
        code: str | AsyncIterable[str],
        *,
        inputs: Any = None,
        output_schema: Any = None,
        requirements: Sequence[str] | None = None,
        run_id: str | None = None,
        on_output: OnOutput | None = None,
    ) -> RunResponse:
        """Every outcome is a RunResponse. `on_output(name, text)` gets stdout and stderr as they are written.

        `code` may be an async iterable of text, whose complete statements run while the rest arrives.
        """
        request = {
            "code": "" if isinstance(code, AsyncIterable) else code,
            "inputs": inputs,
            "output_schema": answers.json_schema(output_schema),
            "requirements": list(requirements) if isinstance(requirements, tuple | set) else requirements,
            "run_id": run_id,
        }
        source = code if isinstance(code, AsyncIterable) else None
        return await self._open().run(
            request, self._caller, on_output=on_output, on_step=show_step, rest_of_source=source
        )

    async def submit(self, request: bytes | dict[str, Any]) -> RunResponse:
        """Run a whole request that came from elsewhere, as a dict or as undecoded JSON."""
        return await self._open().run(request, self._caller, on_step=show_step)

    def cancel(self, run_id: str | None = None) -> int:
        """End the Runs of that id, or all, with the status `cancelled`. Returns how many there were."""
        return self._open().cancel(run_id)

    def _open(self) -> Sandboxes:
        if self._service is None:
            raise RuntimeError("use the Sandbox inside `async with Sandbox(...) as sandbox:`")
        return self._service
