"""An agent's cells in the person's own kernel. The cell that waits for the agent runs them, and reports back."""

import asyncio
import os
from collections.abc import Callable, Sequence
from typing import Any

from hostbridge_protocol import envelopes, values
from hostbridge_protocol.envelopes import HERE, Envelope
from hostbridge_protocol.errors import HostError

from ..broker.backlog import Send
from ..broker.port import Port
from ..records.cells import Cell, CellError, CellStatus, Collector
from .runtime import RuntimeSpec


class HereRuntime:
    alive = True
    holds_anything = False  # nothing of a person's is saved

    def __init__(self, running: dict[str, "HereRuntime"], emit: Callable[..., None], ask: bool) -> None:
        self.port: Port | None = None
        self._id = f"{HERE}{os.urandom(12).hex()}"
        self._running = running
        self._emit = emit
        self._ask = ask
        self._outputs = Collector()
        self._ended: asyncio.Future[Cell] | None = None

    async def start(self, port: Port, spec: RuntimeSpec) -> None:
        self.port, self._running[self._id] = port, self

    async def execute(self, code: str, outputs: Collector | None = None) -> Cell:
        self._outputs, self._ended = outputs or Collector(), asyncio.get_running_loop().create_future()
        self._emit("cell", id=self._id, code=code, ask=self._ask)
        return await self._ended

    def end(self, status: CellStatus, messages: Sequence[tuple[str, dict[str, Any]]] = ()) -> None:
        """`messages` are what the cell would have sent on IOPub."""
        if self._ended is None or self._ended.done():
            return
        for kind, content in messages:
            self._outputs.message(kind, content, len(str(content)))
        cell = Cell(status, self._outputs.finish())
        for error in (output for output in cell.outputs if output["output_type"] == "error" and status != "ok"):
            cell.error = CellError(error["ename"], error["evalue"], "\n".join(error["traceback"]))
        self._ended.set_result(cell)

    async def operate(self, request: Envelope) -> Envelope:
        raise HostError("nothing is copied into or out of the person's own kernel", "not_available")

    async def time_out(self, status: CellStatus = "timeout") -> None:
        """Only the person can stop it, and has."""
        self.end(status)

    async def close(self) -> None:
        self._running.pop(self._id, None)


class PersonPort:
    """The port of the person's kernel. A request from an agent's cell there goes to that agent's broker."""

    def __init__(self, person: Port, running: dict[str, HereRuntime]) -> None:
        self._person = person
        self._running = running

    def submit(self, call_id: str, data: Envelope, send: Send) -> None:
        cell_id = cell.get("id") if isinstance(cell := data.get("cell"), dict) else None
        if not (isinstance(cell_id, str) and cell_id.startswith(HERE)):
            self._person.submit(call_id, data, send)
        elif (runtime := self._running.get(cell_id)) and runtime.port:
            runtime.port.submit(call_id, data, send)
        else:
            ended = HostError("an agent started this code, and its turn has ended", "agent_ended")
            send(call_id, values.pack(envelopes.failure(ended)))

    def cancel(self, call_id: str) -> None:
        for port in self._ports():
            port.cancel(call_id)

    def cancel_all(self) -> None:
        for port in self._ports():
            port.cancel_all()

    def _ports(self) -> list[Port]:
        return [self._person, *(runtime.port for runtime in self._running.values() if runtime.port)]
