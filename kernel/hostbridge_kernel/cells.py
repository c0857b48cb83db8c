"""Which cell a request comes from."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from hostbridge_protocol.client.requests import Pending
from hostbridge_protocol.envelopes import Envelope

from .displays import Displays

_MAX_SOURCE_CHARS = 1 << 16  # it travels with every request


@dataclass
class RunningCell:
    reference: dict[str, str]
    displays: Displays
    stdin: tuple[Any, dict[str, Any]] | None = None  # the frontend to ask, if it takes questions
    used_models: bool = False
    interrupted: bool = False
    settled: bool = False  # the host has been asked for the last state of its displays
    ended: bool = False


class Cells:
    def __init__(self, publish: Callable[..., None]) -> None:
        self._publish = publish
        self.latest: RunningCell | None = None
        self._own: contextvars.ContextVar[RunningCell] = contextvars.ContextVar("cell")

    def current(self) -> RunningCell | None:
        """The cell that made this task. A bare thread has none, and gets the active cell, else the last."""
        return self._own.get(self.latest)

    def show(self, pending: Pending, event: Envelope) -> None:
        if cell := pending.state if isinstance(pending.state, RunningCell) else self.current():
            cell.displays.show(event)

    @contextlib.contextmanager
    def running(self, cell_id: str, source: str) -> Iterator[RunningCell]:
        if self.latest:  # `--here` runs a cell inside another, and would take a late redraw for its own output
            self.latest.displays.flush()
        self.latest = cell = RunningCell({"id": cell_id, "source": source[:_MAX_SOURCE_CHARS]}, Displays(self._publish))
        token = self._own.set(cell)
        try:
            yield cell
        finally:
            cell.displays.close()
            cell.ended = True
            self._own.reset(token)
