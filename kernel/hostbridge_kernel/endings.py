"""How a cell of the person's ends: what a Stop stops, the last state of its displays, and errors shown briefly."""

import asyncio
import time
import traceback
from types import TracebackType
from typing import Any

from hostbridge_protocol.client.requests import Client
from hostbridge_protocol.errors import HostError, describe
from hostbridge_protocol.text import plain

from .cells import Cells, RunningCell
from .questions import Questions
from .transport import KernelTransport

HANDLED = (HostError, TypeError, asyncio.CancelledError, KeyboardInterrupt)

_LAST_STATE_S = 12
_STOPPING_S = 1  # from the first request that a Stop cancels to the last
_STOPPED = "Stopped."


class Endings:
    def __init__(self, cells: Cells, transport: KernelTransport, client: Client, questions: Questions) -> None:
        self._questions = questions
        self._cells = cells
        self._transport = transport
        self._client = client

    def settle(self, cell: RunningCell) -> None:
        """For a cell that has run to its end, or to an error."""
        if cell.displays.are_live and not cell.settled:
            self._draw_last(cell, stopped=False)

    def show_error(
        self, shell: Any, kind: type[BaseException], error: BaseException, tb: TracebackType, **_: Any
    ) -> None:
        """With the caller's own lines at most; the bridge's frames would say nothing."""
        cell = self._cells.current()
        assert cell is not None
        stopped = kind is KeyboardInterrupt or (cell.interrupted and kind is asyncio.CancelledError)
        if stopped and cell.used_models:
            self._transport.cancel_model_requests(cell)
            self._draw_last(cell, stopped=True)
        modules = [frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(tb)]
        is_ours = modules[-1].startswith("hostbridge_")
        in_a_magic = any(module.startswith("hostbridge_kernel") for module in modules)
        cut_a_request = stopped and (kind is asyncio.CancelledError or Client.__module__ in modules)
        said = _STOPPED + self._cut_writes(cell) if cut_a_request else ""
        self._questions.let_the_box_close()
        if said:
            shell._showtraceback(kind, kind(said), [said])
        elif is_ours and (isinstance(error, TypeError) or (isinstance(error, HostError) and in_a_magic)):
            shell._showtraceback(kind, error, [plain(describe(error))])
        else:
            shell.showtraceback((kind, error, tb if isinstance(error, TypeError) else _up_to_the_bridge(tb)))

    def _cut_writes(self, cell: RunningCell) -> str:
        """A request that is cancelled gets no reply, so the host is asked what it had begun."""
        if self._transport.cancelled_at < cell.began:
            return ""
        try:
            request = {"seconds": time.monotonic() - max(cell.began, self._transport.cancelled_at - _STOPPING_S)}
            names = self._client.host_request_sync("host.cut_writes", request, _LAST_STATE_S)
        except (HostError, asyncio.CancelledError, KeyboardInterrupt):
            return ""
        unknown = f" {', '.join(names)} had begun to write, and the outcome is unknown: check before you run it again."
        return plain(unknown) if names else ""

    def _draw_last(self, cell: RunningCell, stopped: bool) -> None:
        """A request that is cancelled gets no more events, so the last ones are fetched with another."""
        cell.settled, displays = True, cell.displays
        request = {"stopped": stopped, "drawn": displays.drawn}
        try:
            self._client.host_request_sync("rlm.end_cell", request, _LAST_STATE_S, on_event=displays.show)
        except HostError as error:
            if error.code == "host_gone":
                displays.lose_host()
        except (asyncio.CancelledError, KeyboardInterrupt):
            pass  # a second Stop, from someone who will not wait for it


def _up_to_the_bridge(tb: TracebackType) -> TracebackType:
    last = tb
    while last.tb_next and not last.tb_next.tb_frame.f_globals.get("__name__", "").startswith("hostbridge_"):
        last = last.tb_next
    last.tb_next = None
    return tb
