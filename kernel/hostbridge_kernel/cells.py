"""Which cell a request comes from."""

import contextlib
import contextvars
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

_MAX_SOURCE_CHARS = 1 << 16  # it travels with every request


@dataclass
class RunningCell:
    reference: dict[str, str]
    context: contextvars.Context = field(default_factory=contextvars.copy_context)  # routes output to the cell
    stdin: tuple[Any, dict[str, Any]] | None = None  # the frontend to ask, if it takes questions
    displays: dict[str, str] = field(default_factory=dict)
    interrupted: bool = False
    ended: bool = False


class Cells:
    def __init__(self) -> None:
        self.latest: RunningCell | None = None
        self._own: contextvars.ContextVar[RunningCell] = contextvars.ContextVar("cell")

    def current(self) -> RunningCell | None:
        """The cell that made this task. A bare thread has none, and gets the active cell, else the last."""
        return self._own.get(self.latest)

    @contextlib.contextmanager
    def running(self, cell_id: str, source: str) -> Iterator[RunningCell]:
        self.latest = cell = RunningCell({"id": cell_id, "source": source[:_MAX_SOURCE_CHARS]})
        token = self._own.set(cell)
        try:
            yield cell
        finally:
            cell.ended = True
            self._own.reset(token)
