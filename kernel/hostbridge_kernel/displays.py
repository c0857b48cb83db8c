"""Shows a request's progress under the cell that made it."""

import base64
import contextlib
import contextvars
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from hostbridge_protocol import pictures
from hostbridge_protocol.envelopes import PRINTED, Envelope
from hostbridge_protocol.text import plain
from hostbridge_protocol.views.markup import Bundle
from hostbridge_protocol.views.tree import tree_bundle

_DRAWN_WITH = {"tree": "failures", "turn": "blocks", "step": "message", "progress": "message"}
_REDRAW_S = 0.1
_MOST_OUTPUTS = 44  # JupyterLab hides all but the first 50 of a cell


class Displays:
    """Those of one cell. Each is redrawn in place: a cell with a thousand requests still shows one tree.

    A redraw would close a fold that the person has opened, so each finished block of a turn is an output of its own.
    """

    def __init__(self, publish: Callable[..., None]) -> None:
        self.outputs = 0  # that the cell is known to have
        self.drawn: dict[str, int] = {}  # for each turn, the number of its finished blocks that have arrived
        self._publish = publish
        self._context = contextvars.copy_context()  # routes output to the cell
        self._ids: dict[str, str] = {}
        self._latest: dict[str, Envelope] = {}
        self._held: dict[str, list[dict[str, Any]]] = {}
        self._due: set[str] = set()
        self._drawn_at = 0.0
        self._timer: threading.Timer | None = None
        self._lock = threading.RLock()
        self._closed = False

    @property
    def are_live(self) -> bool:
        return any(event.get("live") for event in list(self._latest.values()))

    def show(self, event: Envelope) -> None:
        kind = event.get("kind")
        if kind == PRINTED:
            stream = sys.stderr if event.get("name") == "stderr" else sys.stdout
            self._context.copy().run(stream.write, plain(str(event.get("text", ""))))
        elif kind == pictures.EVENT and isinstance(data := event.get("data"), bytes) and pictures.media_type(data):
            self.outputs += 1
            bundle = {"text/plain": "<Image>", pictures.media_type(data): base64.b64encode(data).decode()}
            self._context.copy().run(self._publish, bundle, {})
        if _DRAWN_WITH.get(str(kind)) not in event:  # anybody's handler may send an event of the same kind
            return
        key: str = event["id" if kind == "turn" else "kind"]
        with self._lock:
            if self._closed and (kind != "tree" or key not in self._ids):
                return
            self._latest[key] = event
            self._due.add(key)
            if kind == "turn":
                self._take_blocks(key, event)
            if key not in self._ids or time.monotonic() - self._drawn_at >= _REDRAW_S:
                self.flush()
            elif self._timer is None:
                self._timer = threading.Timer(_REDRAW_S, self.flush)
                self._timer.daemon = True
                self._timer.start()

    def flush(self) -> None:
        with self._lock:
            if self._timer:
                self._timer.cancel()
            self._timer = None
            while self._due:
                key = self._due.pop()
                self._draw(key, self._bundle(key))
                self._drawn_at = time.monotonic()

    @contextlib.contextmanager
    def asking(self) -> Iterator[None]:
        """Around a question to the person. It is an output too, and no event is heard until it is answered."""
        self.outputs += 1
        turns = [event for event in list(self._latest.values()) if event["kind"] == "turn" and event["live"]]
        for turn in turns:
            prose = turn["current"] and {"prose": turn["current"]["prose"]}  # the question holds the step's code
            self._redraw([turn | {"waiting": ["Waiting for your answer"], "current": prose}])
        yield
        self._redraw([turn | {"at": time.time()} for turn in turns])

    def lose_host(self) -> None:
        self._redraw(
            [event | {"live": False, "lost": True} for event in list(self._latest.values()) if event.get("live")]
        )

    def close(self) -> None:
        """The cell has ended. A task that it left behind may still redraw its tree."""
        with self._lock:
            self.flush()
            self._closed = True

    def _redraw(self, events: list[Envelope]) -> None:
        for event in events:
            self.show(event)
        self.flush()

    def _take_blocks(self, key: str, turn: Envelope) -> None:
        from .turn_view import blocks_bundle  # Markdown's parser would slow down each kernel's start

        held, drawn = self._held.setdefault(key, []), self.drawn.get(key, 0)
        new = turn["blocks"][max(0, drawn - turn["first"]) :]
        held += new
        self.drawn[key] = drawn + len(new)
        while held and (self.outputs < _MOST_OUTPUTS or not turn["live"]):
            size = 1 if self.outputs < _MOST_OUTPUTS else len(held)
            finished, held[:size] = blocks_bundle(held[:size]), []
            # The block takes the place of the turn's end, which moves to a new output below it.
            is_new = key not in self._ids
            self._draw(key, finished)
            del self._ids[key]
            end = self._bundle(key) if not held else {"text/plain": "", "text/html": ""}
            # A console ignores updates, so it is given the block's text here. The next redraw takes that away.
            told = [finished["text/plain"] * (not is_new), end["text/plain"] * (not turn["live"])]
            self._draw(key, end | {"text/plain": "\n".join(filter(None, told))})

    def _bundle(self, key: str) -> Bundle:
        event = self._latest[key]
        if event["kind"] == "turn":
            from .turn_view import end_bundle

            return end_bundle(event, len(self._held[key]))
        return tree_bundle(event) if event["kind"] == "tree" else {"text/plain": plain(str(event["message"]))}

    def _draw(self, key: str, bundle: Bundle) -> None:
        update = key in self._ids
        self.outputs += not update
        transient = {"display_id": self._ids.setdefault(key, os.urandom(12).hex())}
        self._context.copy().run(self._publish, bundle, {}, transient=transient, update=update)
