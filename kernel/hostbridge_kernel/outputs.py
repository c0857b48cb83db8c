"""What the person's cells have shown, for `%%chat`: the last few to tell a model of, and all of an agent's own."""

import base64
import collections
import contextlib
import sys
from collections.abc import Iterator
from typing import Any

from hostbridge_protocol.text import HeadAndTail, clip, plain
from hostbridge_protocol.views.agents import output_text

_KINDS = ("stream", "display_data", "execute_result", "error")
_DIVERTED = (*_KINDS, "update_display_data", "clear_output")
_MOST_CELLS, _MOST_CHARS, _MOST_FIGURES = 30, 2000, 4
_MOST_DIVERTED_CHARS = 32 << 20

Message = tuple[str, dict[str, Any]]


class _Shown:
    def __init__(self, code: str) -> None:
        self.code = clip(code, 2 * _MOST_CHARS)
        self.text = ""
        self.keeper = HeadAndTail(_MOST_CHARS)


class Outputs:
    """It listens where every output passes, whichever thread or library sends it."""

    def __init__(self, session: Any) -> None:
        self.count = 0  # of the cells so far
        self._cells: dict[str, tuple[int, _Shown]] = {}  # by their request's id
        self._figures: collections.deque[tuple[int, str | bytes]] = collections.deque(maxlen=_MOST_FIGURES)
        self._diverted: dict[str, list[Message]] = {}
        self._room = 0
        self._send, session.send = session.send, self._hear

    def begin(self, cell_id: str, code: str) -> None:
        if not code.lstrip().startswith(("%%chat", "%chat")):
            self.count += 1
            self._cells[cell_id] = self.count, _Shown(code)
            if len(self._cells) > _MOST_CELLS:
                del self._cells[next(iter(self._cells))]

    def since(self, count: int) -> tuple[str, list[bytes]]:
        """The cells after the first `count` as text, and their last figures."""
        cells = [shown for number, shown in list(self._cells.values()) if number > count]
        texts = [
            f"```python\n{one.code}\n```\n{plain(one.text + one.keeper.tail()).rstrip()}".rstrip() for one in cells
        ]
        if left_out := self.count - count - len(cells):
            texts.insert(0, f"[{left_out:,} earlier cells are left out]")
        figures = [data for number, data in list(self._figures) if number > count]
        return "\n\n".join(texts), [base64.b64decode(data) if isinstance(data, str) else data for data in figures]

    @contextlib.contextmanager
    def diverted(self, cell_id: str) -> Iterator[list[Message]]:
        """Inside, that cell's outputs go to the list, and not to the frontend."""
        _flush()
        self._diverted[cell_id], self._room = (messages := list[Message]()), _MOST_DIVERTED_CHARS
        try:
            yield messages
        finally:
            _flush()
            del self._diverted[cell_id]
            if self._room < 0:
                messages.append(("stream", {"name": "stderr", "text": "\n[... the rest of the output is cut ...]\n"}))

    def _hear(self, stream: Any, message: Any, content: Any = None, parent: Any = None, *rest: Any, **more: Any) -> Any:
        if isinstance(message, dict):
            kind, fields, header = message["header"]["msg_type"], message["content"], message["parent_header"]
        else:
            kind, fields, header = message, content, (parent or {}).get("header", parent) or {}
        if kind in _DIVERTED and isinstance(fields, dict):
            if (diverted := self._diverted.get(header.get("msg_id"))) is not None:
                self._room -= len(str(fields))
                if self._room >= 0 or kind == "error":
                    diverted.append((kind, fields))
                return None
            if kind in _KINDS and (cell := self._cells.get(header.get("msg_id"))):
                self._note(*cell, {"output_type": kind, **fields})
        return self._send(stream, message, content, parent, *rest, **more)

    def _note(self, number: int, shown: _Shown, output: dict[str, Any]) -> None:
        with contextlib.suppress(LookupError, TypeError, AttributeError):  # a library's own, malformed message
            shown.text += shown.keeper.feed(output_text(output) + "\n" * (output["output_type"] != "stream"))
            if figure := next(filter(None, map(output.get("data", {}).get, ("image/png", "image/jpeg"))), None):
                self._figures.append((number, figure))


def _flush() -> None:
    sys.stdout.flush()
    sys.stderr.flush()
