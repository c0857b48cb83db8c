"""The life of one Run, in six stages. Whatever happens, it comes to one RunResponse and is never replayed."""

import asyncio
import os
import time
from collections.abc import AsyncIterable, Callable
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hostbridge_protocol import values
from hostbridge_protocol.envelopes import CellRef, Envelope
from hostbridge_protocol.errors import HostError, describe
from hostbridge_protocol.runs import RunError, RunResponse, Status
from hostbridge_protocol.text import HeadAndTail

from ...broker.broker import CLOSE_GRACE_S, Broker
from ...broker.caller import Caller
from ...broker.plan import granted
from ...broker.port import Origin, OriginPort
from ...config import MB, SandboxConfig
from ...processes.schemas import SchemaChecker
from ...records.events import Events, RunStage
from ...util.clock import Clock, Winder
from ...util.door import Door
from ...util.threads import to_the_end
from ..backend import Backend, Guest, GuestSpec, OnOutput, OnStep, Prepared
from . import admission
from .arriving import execute_arriving
from .images import Images
from .log import RunLog
from .report import read_report

if TYPE_CHECKING:
    from ..workspace.lease import Workspace

_EXTRA_RECEIPTS = 1000  # refusals that a guest may collect past its budget before it is ended
_STATUS: dict[str, Status] = {
    "invalid_request": "rejected",
    "invalid_schema": "rejected",
    "unsupported": "unsupported",
    "timeout": "timeout",
    "cancelled": "cancelled",
    "too_large": "error",
    "disk_limit": "error",
    "budget_exceeded": "error",
    "protocol_error": "error",
}


@dataclass
class RunSpec:
    """What the host lends a Run. Nothing in a request can add to it."""

    config: SandboxConfig
    caller: Broker
    clock: Clock | None  # the caller's
    winder: Winder
    schemas: SchemaChecker
    backend: Callable[[bool], Backend]  # given whether the request needs the native one
    images: Images
    slots: asyncio.Semaphore
    on_output: OnOutput | None
    on_step: OnStep | None
    rest_of_source: AsyncIterable[str] | None
    makes_image: bool  # the Run is a setup, and its result is the name of the image that it leaves


class Run:
    def __init__(self, spec: RunSpec) -> None:
        self._spec = spec
        self._attempt = os.urandom(12).hex()
        self.response = RunResponse(run_id=f"run-{self._attempt}")
        self._clock = Clock(spec.clock, spec.winder)
        self._events = Events(spec.caller.events)
        self._log = RunLog(self._events, spec.config.observation, self._attempt, self._on_receipt)
        self._door = Door()
        limit = int(spec.config.max_output_mb * MB)
        self._streams: dict[str, tuple[HeadAndTail, list[str]]] = {
            name: (HeadAndTail(limit), []) for name in ("stdout", "stderr")
        }
        self._broker: Broker | None = None
        self._port: OriginPort | None = None
        self._image: Path | None = None
        self._guest: Guest | None = None
        self._workspace: Workspace | None = None
        self._responded = False  # the guest's own result or error came through
        self._stop: HostError | None = None
        self._live: asyncio.Task[Any] | None = None

    async def perform(self, raw: Any) -> RunResponse:
        """`raw` is the request, as a dict or as the bytes of a file. Cancelling this cleans up, then raises."""
        began = time.perf_counter()
        self._live = task = asyncio.current_task()
        assert task is not None
        holds_slot = False
        try:
            admitted = await self._admit(raw)
            holds_slot = await self._spec.slots.acquire()
            broker, prepared = await self._bind(admitted)
            guest = await self._start(admitted)
            report = await self._execute(guest, admitted, broker)
            await self._respond(report, admitted)
            if self._spec.makes_image and self.response.status == "ok":
                await self._save_image(guest, admitted, prepared)
        except HostError as error:
            self._end(error)
        except OSError as error:
            self._end(HostError(describe(error), "worker_lost" if self.response.started else "start_failed"))
        except asyncio.CancelledError:
            self._end(self._stop or HostError("the Run was cancelled", "cancelled"))
            if self._stop is None or task.uncancel() > 0:
                raise
        finally:
            self._live = None
            try:
                await self._clean_up()
            finally:
                if holds_slot:
                    self._spec.slots.release()
        self.response.metrics.update(total_ms=_ms_since(began), calls=len(self.response.receipts))
        return self.response

    def stop(self, reason: HostError) -> None:
        """End the Run early, with a response, from any thread. Once cleanup has begun it is too late."""
        if self._live:
            # Not at once: the Run's own task may be the caller, and would be cancelled in its cleanup.
            self._door.post(self._interrupt, reason)

    def _interrupt(self, reason: HostError) -> None:
        if self._live and self._stop is None:
            self._stop = reason
            self._live.cancel()

    # 1. Admission

    async def _admit(self, raw: Any) -> admission.Admitted:
        spec = self._spec
        request = admission.parse(admission.decode(raw, spec.config) if isinstance(raw, bytes) else raw)
        self.response.run_id = request.run_id or self.response.run_id
        self._image = spec.images.find(request.image) if request.image else None
        directions = {"mode": "part"} if spec.rest_of_source else self._ending(request)
        admitted = await admission.admit(request, spec.config, spec.schemas, directions)
        self._reach("admitted", run_id=self.response.run_id)
        return admitted

    # 2. Binding

    async def _bind(self, admitted: admission.Admitted) -> tuple[Broker, Prepared]:
        config, caller = self._spec.config, self._spec.caller
        with self._clock.paused():  # a first Run builds the guest
            prepared = await self._spec.backend(admitted.native).prepare(self._spec.on_step)
        identity = Caller("run", caller.caller.agent_id, self.response.run_id, caller.caller.depth)
        grants = _with_implied(*config.grants)
        self._broker = broker = caller.delegate(
            identity, grants, max_calls=config.max_calls, clock=self._clock, events=self._events
        )
        self.response.plan_sha256 = broker.plan.sha256
        if config.workspace:
            from ..workspace.lease import Workspace

            self._workspace = Workspace(config.workspace, prepared.scratch / f"workspace-{self._attempt}")
            self.response.workspace = self._workspace.report
            try:
                await to_the_end(self._workspace.lease)
            except (OSError, ValueError, HostError) as error:
                raise HostError(f"cannot copy the workspace's source: {error}", "workspace_failed") from None
        self._reach("bound", plan_sha256=broker.plan.sha256)
        self._log.check()
        return broker, prepared

    # 3. A fresh guest

    async def _start(self, admitted: admission.Admitted) -> Guest:
        backend = self._spec.backend(admitted.native)
        self._guest = await backend.acquire(
            GuestSpec(self._workspace.folder if self._workspace else None, self._image, self._spec.makes_image)
        )
        self._reach("started", **self._guest.evidence)
        self._log.check()
        return self._guest

    # 4. Execution, with the broker serving the guest's calls

    async def _execute(self, guest: Guest, admitted: admission.Admitted, broker: Broker) -> Envelope:
        seconds = self._spec.config.timeout_s
        late = HostError(f"the Run took more than {seconds:g} s (sandbox.timeout_s)", "timeout")
        self._clock.start(seconds, partial(self.stop, late))
        self.response.started = True
        self._port = port = OriginPort(broker)
        port.origin = Origin(CellRef(self.response.run_id, admitted.request.code), bool(self._spec.rest_of_source))
        began = time.perf_counter()
        try:
            if source := self._spec.rest_of_source:
                room = admission.max_request_bytes(self._spec.config) - values.size(admitted.packed)
                ending = self._ending(admitted.request)
                return await execute_arriving(
                    guest, admitted.packed, source, ending, room, port, self._clock, self._on_output
                )
            return await guest.execute(admitted.packed, port, self._on_output, last=not self._spec.makes_image)
        finally:
            self._clock.stop()
            self.response.metrics["guest_ms"] = _ms_since(began)

    def _ending(self, request: admission.RunRequest) -> dict[str, Any]:
        """The host's own fields in the guest's last message."""
        if self._spec.makes_image:
            return {"mode": "setup"}
        config = self._spec.config
        if not config.workspace:
            return {"mode": "program"}
        # With no schema nobody asked for a value, so a stray last expression must not cost the Run its files.
        lenient = {"print_above": int(config.max_result_mb * MB)} if request.output_schema is None else {}
        return {"mode": "program", "close_files": True, **lenient}

    def _on_output(self, name: str, text: str) -> None:
        keeper, head = self._streams[name]
        if text := keeper.feed(text):
            head.append(text)
            if self._spec.on_output:
                self._spec.on_output(name, text)

    def _on_receipt(self) -> None:
        if self._log.failure:
            self.stop(self._log.failure)
        elif len(self._log.receipts) > self._spec.config.max_calls + _EXTRA_RECEIPTS:
            self.stop(HostError("the guest kept calling past sandbox.max_calls", "budget_exceeded"))

    # 5. Response

    async def _respond(self, report: Envelope, admitted: admission.Admitted) -> None:
        result, error = read_report(report)
        schema = admitted.request.output_schema
        if error is None and schema is not None and (problem := await self._spec.schemas.check_value(schema, result)):
            result, error = (
                None,
                RunError("invalid_result", f"the result does not fit output_schema: {problem}"),
            )
        self.response.result, self.response.error = result, error
        self.response.status = "error" if error else "ok"
        whole = self._port is not None and not self._port.origin.incomplete
        self._responded = whole and not (error and error.code == "invalid_response")
        self._reach("responded", status=self.response.status)

    async def _save_image(self, guest: Guest, admitted: admission.Admitted, prepared: Prepared) -> None:
        file = prepared.scratch / f"image-{self._attempt}"
        try:
            await guest.snapshot(file)
        except BaseException:
            file.unlink(missing_ok=True)
            raise
        self.response.result = name = Images.name(prepared.artifact_sha256, admitted.packed)
        self._spec.images.keep(name, file)

    # 6. Cleanup. It undoes nothing that a handler did, and its own failure is never hidden behind `ok`.

    async def _clean_up(self) -> None:
        response, broker = self.response, self._broker
        try:
            if broker:
                # A guest that is still running could go on calling, so then there is nothing to wait for.
                await broker.close(CLOSE_GRACE_S if self._responded else 0, only_writes=True)
        finally:
            if broker:
                broker.cancel_all()
                response.effects = broker.effects
            try:
                await self._close_guest()
                self._reach("closed", cleanup=response.cleanup)
                await self._export()
            finally:  # even if the caller is cancelled just now
                await self._release_workspace()
                self._complete_response()

    async def _close_guest(self) -> None:
        if self._guest is None:
            return
        try:
            await self._guest.close()
        except (OSError, ValueError, HostError) as error:
            self._end(HostError(f"cannot close the guest: {error}", "cleanup_failed"))
        self.response.execution_ref = {"attempt": self._attempt, **self._guest.evidence}

    async def _export(self) -> None:
        workspace, response = self._workspace, self.response
        if workspace is None:
            return
        try:
            if self._responded and response.status != "failed" and not self._log.failure:
                manifest = await to_the_end(workspace.take_stock)
                wanted = {
                    "export_on_success": response.status == "ok",
                    "export_on_response": True,
                    "discard": False,
                }
                if wanted[workspace.report.disposition]:
                    await to_the_end(partial(workspace.export, manifest, self._attempt))
                    self._reach("published", capsule_sha256=workspace.report.capsule_sha256)
        except HostError as error:
            self._end(error)
        except (OSError, ValueError) as error:
            self._end(HostError(f"cannot publish the workspace: {error}", "publish_failed"))

    async def _release_workspace(self) -> None:
        try:
            if self._workspace:
                await to_the_end(self._workspace.release)
        except HostError as error:
            self._end(error)

    def _complete_response(self) -> None:
        response, log = self.response, self._log
        for name, (keeper, head) in self._streams.items():
            tail = keeper.tail()
            setattr(response, name, "".join(head) + tail)
            response.truncated |= keeper.truncated
            if tail and self._spec.on_output:
                self._spec.on_output(name, tail)
        response.receipts = log.receipts
        if response.execution_ref and response.execution_ref["backend"] == "native":
            response.execution_ref["lease_released"] = not (self._workspace and self._workspace.folder.exists())
        self._reach("ended", status=response.status, effects=response.effects, cleanup=response.cleanup)
        log.close()
        if log.failure and response.cleanup == "done":
            self._end(log.failure)
        if log.path or not log.complete:
            where = {"event_log": log.path and str(log.path), "event_log_complete": log.complete}
            response.execution_ref = {"attempt": self._attempt, **(response.execution_ref or {}), **where}

    def _reach(self, stage: str, **facts: Any) -> None:
        self._events.publish(RunStage(stage, facts))

    def _end(self, error: HostError) -> None:
        """Set the terminal state. A result that was already validated stays."""
        response = self.response
        refused = error.code == "too_large" and not response.started
        response.status = "rejected" if refused else _STATUS.get(error.code, "failed")
        response.error = RunError(error.code, str(error))
        if error.code == "cleanup_failed":
            response.cleanup = "failed"


@lru_cache
def _with_implied(*grants: str) -> tuple[str, ...]:
    if any(granted(name, grants) for name in ("rlm.run", "rlm.ask", "rlm.map", "rlm.result")):
        grants += ("context.*",)  # how a context goes, and an answer comes, that JSON cannot carry
    return *grants, "host.describe"


def _ms_since(began: float) -> float:
    return round((time.perf_counter() - began) * 1000, 3)
