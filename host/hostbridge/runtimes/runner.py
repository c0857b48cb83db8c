"""Runs one caller's cells for as long as that caller lives: each recorded and timed, in a runtime that is started
early and replaced when it is lost."""

import asyncio
from collections.abc import Callable

from hostbridge_protocol.envelopes import CellRef
from hostbridge_protocol.errors import HostError, describe

from ..broker.broker import Broker
from ..broker.port import Origin, OriginPort
from ..records.cells import Cell, CellStatus, Collector
from ..records.events import CellEnded, CellStarted, Commit
from ..util.clock import Clock
from ..util.tasks import Tasks
from .runtime import Runtime, RuntimeSpec

_AFTER_FINISH_S = 5.0  # for `finally` blocks; a cell that has caught its own end may never stop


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
        self._new_runtime = new_runtime
        self._broker = broker
        self._port = OriginPort(broker)
        self._spec = spec
        self._clock = clock or Clock()
        self._commit = commit
        self._tasks = Tasks()
        self._runtime: Runtime | None = None
        self._starting: asyncio.Task[Runtime] | None = None
        self._running = False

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

    async def execute(self, code: str, timeout_s: float | None = None, call_id: str | None = None) -> Cell:
        """Cancelling this leaves the cell running. `interrupt` or `close` ends it."""
        runtime, events, owner = await self.ready(), self._broker.events, self._broker.caller.agent_id or ""
        self.count = number = self.count + 1
        self._port.origin = Origin(CellRef(call_id or str(number), code))
        events.publish(CellStarted(owner, number, call_id, code, outputs := Collector()))
        cell = Cell("interrupted")
        try:
            if self._commit:
                await self._commit()
            self._running = True
            if timeout_s is not None:
                self._clock.start(timeout_s, self._time_out)
            cell = await runtime.execute(code, outputs)
        finally:
            self._running = False
            self._clock.stop()
            events.publish(CellEnded(owner, number, cell))
            await self._tasks.wait()
        if cell.lost_state:
            await self.close()
        return cell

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
        self._broker.cancel_all()
        if runtime:
            await runtime.close()

    def _time_out(self) -> None:
        self._tasks.spawn(self.interrupt("timeout"))

    async def _start(self) -> Runtime:
        self._runtime = runtime = self._new_runtime()
        try:
            await runtime.start(self._port, self._spec())
        except OSError as error:
            raise HostError(f"the runtime could not start: {describe(error)}", "start_failed") from None
        return runtime
