"""A `Session` whose cells are those of a notebook."""

from collections.abc import Iterator
from typing import Any

from ..records.cells import Cell
from ..runtimes.notebook import Notebook, NotebookRuntime
from ..runtimes.runtime import Runtime
from .session import Session


class NotebookSession(Session):
    def __init__(self, document: Any, **options: Any) -> None:
        super().__init__(**options)
        self._notebook = Notebook(document, allow_errors=True)  # the caller decides which errors end the run

    def runnable(self) -> Iterator[tuple[int, Any]]:
        for index, cell in enumerate(self._notebook.nb.cells):
            is_skipped = self._notebook.skip_cells_with_tag in cell.metadata.get("tags", ())
            if cell.cell_type == "code" and cell.source.strip() and not is_skipped:
                yield index, cell

    async def execute_cell(self, index: int, timeout: float | None) -> Cell:
        self._notebook.index = index
        return await self.execute(self._notebook.nb.cells[index].source, timeout)

    async def __aexit__(self, *exception: object) -> None:
        self._notebook.set_widgets_metadata()
        await super().__aexit__(*exception)

    def _new_runtime(self, *arguments: Any) -> Runtime:
        return NotebookRuntime(self._notebook, *arguments)
