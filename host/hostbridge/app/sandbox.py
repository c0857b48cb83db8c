"""`Sandbox`: sandboxed Runs from Python, with no kernel or session."""

from collections.abc import AsyncIterable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from hostbridge_protocol import answers
from hostbridge_protocol.runs import RunResponse

from ..broker.approval import Approvals, Approver
from ..broker.broker import Broker
from ..broker.handler import collect
from ..broker.table import Table
from ..config import SandboxConfig, validated
from ..handlers.describe import describe
from ..processes.schemas import SchemaChecker
from ..sandbox.backend import OnOutput
from ..sandbox.run.service import Requester, Sandboxes
from ..util import home
from ..util.door import Door
from ..util.progress import show_step


class Sandbox:
    """Runs untrusted Python, each time in a fresh guest that can call `handlers` and nothing else.

    The keywords are those of the `[sandbox]` configuration; no file or variable is read. Other threads
    and loops may use a Sandbox too, for as long as the loop that entered it keeps running.
    """

    def __init__(
        self,
        handlers: Iterable[object] = (),
        approver: Approver | None = None,
        *,
        approval_expires_s: float = 600,
        **config: Any,
    ) -> None:
        own = collect(handlers)
        self.config = validated(SandboxConfig, {"grants": list(own), **config}, "the sandbox's configuration")
        self._broker = Broker(Table(own | collect([describe], check=False)), Approvals(approver, approval_expires_s))
        self._service: Sandboxes | None = None

    @classmethod
    def of(cls, service: Sandboxes, broker: Broker) -> Self:
        """The sandbox of a running host, which that host closes."""
        sandbox = cls.__new__(cls)
        sandbox.config, sandbox._service, sandbox._broker = service.config, service, broker
        sandbox._door = Door()
        return sandbox

    async def __aenter__(self) -> Self:
        self._schemas, self._door = SchemaChecker(), Door()
        self._service = Sandboxes(self.config, self._schemas)
        self._service.backends.pool.expect()
        return self

    async def __aexit__(self, *exception: object) -> None:
        service, self._service = self._open(), None
        await service.close()
        await self._schemas.close()

    def __enter__(self) -> Self:
        return home.block(self.__aenter__())

    def __exit__(self, *exception: object) -> None:
        home.block(self.__aexit__())

    def run_sync(self, code: str, **options: Any) -> RunResponse:
        """`run` for plain functions and threads: it blocks until the response. Ctrl-C ends the Run."""
        self._open()
        return home.block(self.run(code, **options), self._door)

    def prepare_sync(self, setup_code: str, *, inputs: Any = None) -> "Image":
        """`prepare` for plain functions and threads."""
        self._open()
        return home.block(self.prepare(setup_code, inputs=inputs), self._door)

    async def run(
        self,
        code: str | AsyncIterable[str],
        *,
        inputs: Any = None,
        output_schema: Any = None,
        requirements: Sequence[str] | None = None,
        run_id: str | None = None,
        image: str | None = None,
        on_output: OnOutput | None = None,
    ) -> RunResponse:
        """Every outcome is a RunResponse. `on_output(name, text)` gets stdout and stderr as they are written.

        `code` may be an async iterable of text, whose complete statements run while the rest arrives.
        """
        source = code if not isinstance(code, str) and isinstance(code, AsyncIterable) else None
        request = {
            "code": "" if source else code,
            "inputs": inputs,
            "output_schema": answers.json_schema(output_schema),
            "requirements": list(requirements) if isinstance(requirements, tuple | set) else requirements,
            "run_id": run_id,
            "image": image,
        }
        caller = Requester(self._broker, on_output=on_output, on_step=show_step)
        return await self._door.run(self._open().run(request, caller, source))

    async def submit(self, request: bytes | dict[str, Any]) -> RunResponse:
        """Run a whole request that came from elsewhere, as a dict or as undecoded JSON."""
        return await self._door.run(self._open().run(request, Requester(self._broker, on_step=show_step)))

    async def prepare(self, setup_code: str, *, inputs: Any = None) -> "Image":
        """Run `setup_code` once, with no grants, and keep the state that it leaves. HostError if it fails."""
        preparing = self._open().prepare(setup_code, inputs, Requester(self._broker, on_step=show_step))
        return Image(await self._door.run(preparing), self)

    def cancel(self, run_id: str | None = None) -> int:
        """End the Runs of that id, or all, with the status `cancelled`, from any thread. Returns their number."""
        return self._open().cancel(run_id)

    def _open(self) -> Sandboxes:
        if self._service is None:
            raise RuntimeError("use the Sandbox inside `with Sandbox(...) as sandbox:` or `async with`")
        return self._service


@dataclass(frozen=True)
class Image:
    """Prepared state. Each Run on it starts from a private copy-on-write view."""

    name: str  #: a hash of the artifact, the setup and its inputs
    _sandbox: Sandbox = field(repr=False)

    async def run(self, code: str | AsyncIterable[str], **options: Any) -> RunResponse:
        """As `Sandbox.run`."""
        return await self._sandbox.run(code, image=self.name, **options)

    def run_sync(self, code: str, **options: Any) -> RunResponse:
        """As `Sandbox.run_sync`."""
        return self._sandbox.run_sync(code, image=self.name, **options)

    def release(self) -> None:
        """Free it. No later Run can start from it."""
        self._sandbox._open().images.release(self.name)
