"""The person's kernel under `hostbridge run`: nbclient sends each cell, and writes its outputs into the notebook."""

import asyncio
from typing import Any

import nbformat
from nbclient import NotebookClient
from nbclient.exceptions import DeadKernelError

from ..broker.port import Port
from ..kernels.kernel import ESCALATION
from ..records.cells import Cell, CellError, CellStatus, Collector
from .person import PersonRuntime
from .runtime import RuntimeSpec

_STATUS_MS = 50


class Notebook(NotebookClient):
    index = 0  # of the cell that is to run next


class NotebookRuntime(PersonRuntime):
    whole_output = True

    def __init__(self, notebook: Notebook, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._notebook = notebook
        self._running: asyncio.Task[Any] | None = None
        self._stopped_as: CellStatus | None = None

    async def start(self, port: Port, spec: RuntimeSpec) -> None:
        await super().start(port, spec)
        notebook = self._notebook
        notebook.km = self._kernel.manager
        client: Any = notebook.km.client(allow_stdin=False)
        notebook.kc = client
        client.start_channels(stdin=False, hb=False, control=False)
        # As `wait_for_ready`, without its 0.2 s of listening to silence: IOPub is connected once anything arrives.
        while info := await notebook.async_wait_for_reply(client.kernel_info()):
            notebook.nb.metadata["language_info"] = info["content"]["language_info"]
            if await client.iopub_channel.socket.poll(_STATUS_MS):
                break

    async def execute(self, code: str, outputs: Collector | None = None) -> Cell:
        """The notebook gets every output whole. The `Cell`, which is printed and stored, is bounded as any other."""
        notebook, outputs, reply = self._notebook, outputs or Collector(), dict[str, Any]()
        source, self._stopped_as = notebook.nb.cells[notebook.index], None
        notebook.on_cell_executed = lambda execute_reply, **_: reply.update(execute_reply["content"])
        running = notebook.async_execute_cell(source, notebook.index, notebook.code_cells_executed + 1)
        self._running = asyncio.create_task(running)
        try:
            await self._running
        except DeadKernelError:
            reply.clear()
        for output in source.outputs:
            outputs.message(output.output_type, output, len(str(output)))
        cell = Cell(outputs=outputs.finish())
        if not reply:
            self._kernel.note_death(cell, self._stopped_as)
            source.outputs.append(nbformat.from_dict(cell.outputs[-1]))
        elif reply["status"] != "ok":
            cell.status = self._stopped_as or "error"
            cell.error = CellError(reply.get("ename") or "Interrupted", reply.get("evalue", ""))
        elif self._stopped_as == "timeout":
            cell.status = "timeout"
        return cell

    async def time_out(self, status: CellStatus = "timeout") -> None:
        self._stopped_as = self._stopped_as or status
        for number, seconds in ESCALATION:
            if self._running and not self._running.done():
                await self._kernel.manager.provisioner.send_signal(number)
                await asyncio.wait([self._running], timeout=seconds)

    async def close(self) -> None:
        client, self._notebook.kc = self._notebook.kc, None
        if client:
            client.stop_channels()
        await super().close()
