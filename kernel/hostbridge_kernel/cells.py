"""Which cell a request comes from."""

import contextlib
import contextvars
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from hostbridge_protocol.client.requests import Pending
from hostbridge_protocol.envelopes import Envelope

from .displays import Displays
from .frontends import Frontend

_MAX_SOURCE_CHARS = 1 << 16  # it travels with every request


@dataclass(eq=False)
class RunningCell:
    reference: dict[str, str]
    displays: Displays
    frontend: Frontend | None = None  # if that takes questions
    silent: bool = False
    began: float = field(default_factory=time.monotonic)
    used_models: bool = False
    interrupted: bool = False
    settled: bool = False  # the host has been asked for the last state of its displays
    ended: bool = False


class Cells:
    def __init__(self, publish: Callable[..., None]) -> None:
        self._publish = publish
        self.latest: RunningCell | None = None
        self.active: list[RunningCell] = []  # several, with subshells or `--here`
        self._own: contextvars.ContextVar[RunningCell] = contextvars.ContextVar("cell")

    def current(self) -> RunningCell | None:
        """The cell that made this task. A bare thread has none, and gets the active cell, else the last."""
        return self._own.get(self.latest)

    def show(self, pending: Pending, event: Envelope) -> None:
        if cell := pending.state if isinstance(pending.state, RunningCell) else self.current():
            cell.displays.show(event)

    @contextlib.contextmanager
    def running(
        self, cell_id: str, source: str, frontend: Frontend | None = None, silent: bool = False
    ) -> Iterator[RunningCell]:
        if self.latest:  # `--here` runs a cell inside another, and would take a late redraw for its own output
            self.latest.displays.flush()
        reference = {"id": cell_id, "source": source[:_MAX_SOURCE_CHARS]}
        self.latest = cell = RunningCell(reference, Displays(self._publish), frontend, silent)
        self.active.append(cell)
        token = self._own.set(cell)
        try:
            yield cell
        finally:
            cell.displays.close()
            cell.ended = True
            self.active.remove(cell)
            self.latest = [cell, *self.active][-1]
            self._own.reset(token)
