"""Shows a request's progress under the cell that made it."""

import os
from typing import Any

from hostbridge_protocol.client.requests import Pending
from hostbridge_protocol.envelopes import Envelope
from hostbridge_protocol.text import plain
from hostbridge_protocol.views.tree import tree_bundle

from .cells import Cells, RunningCell


class Displays:
    """One display per cell and kind, redrawn in place: a cell with a thousand requests still shows one tree."""

    def __init__(self, shell: Any, cells: Cells) -> None:
        self._shell = shell
        self._cells = cells

    def show(self, pending: Pending, event: Envelope) -> None:
        cell = pending.state if isinstance(pending.state, RunningCell) else self._cells.current()
        kind = event.get("kind")
        if cell is None or cell.ended:
            return
        if kind == "tree":
            bundle = tree_bundle(event)
        elif kind in ("step", "progress") and "message" in event:
            bundle = {"text/plain": plain(str(event["message"]))}
        else:
            return
        update = kind in cell.displays
        transient = {"display_id": cell.displays.setdefault(kind, os.urandom(12).hex())}
        cell.context.copy().run(self._shell.display_pub.publish, bundle, {}, transient=transient, update=update)
