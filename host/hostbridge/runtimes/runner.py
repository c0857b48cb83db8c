"""Runs one caller's cells for as long as that caller lives: each recorded and timed, in a runtime that is started
early and replaced when it is lost."""

import asyncio
import contextlib
import math
import time
from collections.abc import AsyncIterator, Callable
from typing import Any

from hostbridge_protocol import envelopes
from hostbridge_protocol.envelopes import CellRef, Envelope
from hostbridge_protocol.errors import HostError, describe, raising

from ..broker.broker import Broker
from ..broker.port import Origin
from ..records.cells import Cell, CellStatus, Collector
from ..records.events import CellEnded, CellStarted, Commit
from ..util.clock import Clock
from ..util.tasks import Tasks
from .port import RunnerPort, Serve
from .runtime import Runtime, RuntimeLostError, RuntimeSpec

_AFTER_FINISH_S = 5.0  # for `finally` blocks; a cell that has caught its own end may never stop
_UNWIND_S = 1.0
_DEFINE_S = 120.0
_LOOK_S = 0.05


class CellRunner:
    """`clock` times the cells: the one that the broker was given stands still while a call waits for a person or a
    child. With `commit`, a cell is on disk before it starts, so that a resume knows that it may have run."""

    def __init__(
        self,
        new_runtime: Callable[[], Runtime],
        broker: Broker,
        spec: Callable[[], RuntimeSpec] = RuntimeSpec,
        clock: Clock | None = None,
        commit: Commit | None = None,
    ) -> None:
        self.count = 0
        self.unsaved = False  # the runtime may have changed since whoever saves it last cleared this
        self.holds_anything = False  # variables or files, as far as its last cell knew
        self.loss: str | None = None  # why a runtime went with no cell to report it; the next one will
        self.tools: dict[str, dict[str, Any]] = {}  # the facts of each function that its cells are to have
        self._defined = self.tools
        self._new_runtime = new_runtime
        self._broker = broker
        self._port = RunnerPort(broker)
        self._spec = spec
        self._clock = clock or Clock()
        self._commit = commit
        self._tasks = Tasks()
        self._runtime: Runtime | None = None
        self._starting: asyncio.Task[Runtime] | None = None
        self._turn = asyncio.Lock()
        self._waiting = 0
        self._work = Tasks()  # what the runtime is busy with, even if its caller has been cancelled
        self._running = False

    @property
    def alive(self) -> bool:
        """Whether it has a runtime that has started, and that is not known to be lost."""
        starting = self._starting
        started = starting and starting.done() and not starting.cancelled() and not starting.exception()
        return bool(started and self._runtime and self._runtime.alive)

    @property
    def is_starting(self) -> bool:
        return bool(self._starting and not self._starting.done())

    @property
    def wanted(self) -> bool:
        """Whether a cell or an operation is waiting for the runtime."""
        return self._waiting > 0

    def rebind(self, broker: Broker, clock: Clock | None = None) -> None:
        """Go on under another broker. The calls that the last one still has are for its owner to close."""
        self._broker = self._port.broker = broker
        self._clock.stop()
        self._clock = clock or Clock()

    def start(self) -> bool:
        """Begin to start the runtime, without waiting. True if that is over already, for better or worse."""
        self._starting = self._starting or self._tasks.spawn(self._start())
        return self._starting.done()

    async def ready(self) -> Runtime:
        """HostError if the runtime cannot start. The next cell then tries anew."""
        self.start()
        assert self._starting is not None
        try:
            return await self._starting
        except BaseException:
            await self.close()
            raise

    async def ready_unless_building(self) -> None:
        """For one who has no cell to run, and so should not wait half a minute for the guest to be built."""
        while not self.start():
            if getattr(self._runtime, "awaits_a_build", False):
                return
            assert self._starting is not None
            await asyncio.wait([self._starting], timeout=_LOOK_S)
        await self.ready()

    async def execute(self, code: str, timeout_s: float | None = None, call_id: str | None = None) -> Cell:
        """Cancelling this leaves the cell running. `interrupt`, `close` or the next use of the runtime ends it."""
        async with self.reserved():
            runtime, events, owner = await self.ready(), self._broker.events, self._broker.caller.agent_id or ""
            if self.tools != self._defined and not self.loss:
                with contextlib.suppress(RuntimeLostError):  # the cell reports it
                    await self.operate("define", _DEFINE_S, tools=self.tools)
                    self._defined = self.tools
            self.count = number = self.count + 1
            self._port.origin = Origin(CellRef(call_id or str(number), code))
            events.publish(CellStarted(owner, number, call_id, code, outputs := Collector()))
            cell, clock = Cell("interrupted"), self._clock
            try:
                if self._commit:
                    await self._commit()
                if self.loss:
                    cell = Cell(lost_state=True)
                    cell.fail("died", "RuntimeLost", f"this cell was not run. Before it, {self.loss}")
                    self.loss = None
                    return cell
                self._running = self.unsaved = self.holds_anything = True
                if timeout_s is not None:
                    clock.start(timeout_s, self._time_out)
                cell = await asyncio.shield(self._work.spawn(self._run(runtime, code, outputs)))
                self.loss = None
            finally:
                clock.stop()
                events.publish(CellEnded(owner, number, cell))
                await self._tasks.wait()
            if cell.lost_state:
                await self.close()
            return cell

    @contextlib.asynccontextmanager
    async def reserved(self, urgent: bool = True) -> AsyncIterator[bool]:
        """Have the runtime to oneself. One who is not `urgent` makes nobody give way, and ends no cell that was left
        running: it is told False, and may not go on."""
        self._waiting += urgent
        try:
            await self._turn.acquire()
        finally:
            self._waiting -= urgent
        try:
            if self._work and (urgent or not self._running):
                await self.interrupt()
                await self._work.wait()
            if self.loss and self._runtime and not self._runtime.alive:
                await self.close()
            yield not self._running
        finally:
            self._turn.release()

    async def operate(
        self, operation: str, timeout_s: float, serve: Serve | None = None, stall_s: float = math.inf, **arguments: Any
    ) -> Any:
        """While `reserved`: have the runtime do something that is no cell. `stall_s` bounds each of its steps."""
        runtime, clock = await self.ready(), Clock()
        deadline = time.monotonic() + timeout_s

        def wind() -> None:
            clock.start(min(stall_s, deadline - time.monotonic()), lambda: self._work.spawn(runtime.time_out()))

        async def step(payload: Any) -> Any:
            assert serve is not None
            wind()
            return await serve(payload)

        async def work() -> Envelope:
            try:
                wind()
                return await runtime.operate({"operation": operation, "arguments": arguments})
            except RuntimeLostError as error:
                self.loss = str(error)
                raise
            finally:
                clock.stop()
                await self._port.steps.wait()

        self._port.origin, self._port.serve = Origin(), step if serve else None
        try:
            return raising(envelopes.outcome(await asyncio.shield(self._work.spawn(work()))))
        except RuntimeLostError:
            await self.close()
            raise
        finally:
            self._port.serve = None
            await self._port.steps.wait()

    async def accept_loss(self) -> None:
        """While `reserved`: if the runtime has gone, the caller knows. The next cell gets a new one, and is run."""
        if self._starting and self._starting.done() and not self.alive:
            await self.close()
        self.loss = None

    async def interrupt(self, status: CellStatus = "interrupted") -> None:
        """Stop the running cell, if there is one."""
        if self._running and self._runtime:
            await self._runtime.time_out(status)

    def hurry(self) -> None:
        """The running cell has done its work, and has only to end."""
        if self._running:
            self._clock.start(_AFTER_FINISH_S, self._time_out)

    async def close(self) -> None:
        """End the runtime. A later cell would get a new one."""
        await self._tasks.close()
        runtime, self._runtime, self._starting = self._runtime, None, None
        loss, self.unsaved, self.holds_anything = self.loss, False, False
        self._defined = {}
        self._broker.cancel_all()
        try:
            if runtime:
                await runtime.close()
        finally:
            if self._work:
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(self._work.wait(), _UNWIND_S)
                await self._work.close()
            self.loss = loss  # what it was busy with has just lost it too, which is no news

    async def _run(self, runtime: Runtime, code: str, outputs: Collector) -> Cell:
        try:
            cell = await runtime.execute(code, outputs)
        finally:
            self._running = False
        self.holds_anything = runtime.holds_anything
        if cell.lost_state and cell.error:
            self.loss = cell.error.message  # until the cell reaches its caller, who may have been cancelled
        return cell

    def _time_out(self) -> None:
        self._tasks.spawn(self.interrupt("timeout"))

    async def _start(self) -> Runtime:
        self._runtime = runtime = self._new_runtime()
        try:
            await runtime.start(self._port, self._spec())
        except OSError as error:
            raise HostError(f"the runtime could not start: {describe(error)}", "start_failed") from None
        return runtime
