"""Bounds on an owned kernel's output, so that a flood costs neither the kernel nor its host their memory."""

import fcntl
import os
import termios
import threading
import time
from typing import Any

from ipykernel.iostream import OutStream
from jupyter_client.session import Session

from hostbridge_protocol.text import MAX_STREAM_CHARS, HeadAndTail, clip, without_surrogates

_LARGEST_DISPLAY = 64 << 20  # the host keeps no more of a whole cell's
_DISPLAYS = ("display_data", "update_display_data", "execute_result")
_MAX_ERROR_CHARS = 1 << 20
_CATCH_UP_S = 0.5


class CappedStream(OutStream):
    """Sends a cell's first and last output only."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._keeper = HeadAndTail(MAX_STREAM_CHARS)
        self._keeping = threading.RLock()
        self._pid = os.getpid()
        self._writes = self._flushed = 0
        super().__init__(*args, **kwargs)

    def write(self, string: str) -> int:
        if not isinstance(string, str):
            raise TypeError(f"write() argument must be str, not {type(string).__name__}")
        if os.getpid() != self._pid:
            # ipykernel would send a forked child's output over TCP, which a confined kernel does not have.
            os.write(1 if self.name == "stdout" else 2, string.encode(errors="replace"))
            return len(string)
        with self._keeping:
            head = self._keeper.feed(without_surrogates(string))
        self._pass_on(head)
        return len(string)

    def flush(self) -> None:
        """A cell flushes each stream four times, and each real flush is a round trip to another thread."""
        if (writes := self._writes) != self._flushed:
            super().flush()
            self._flushed = writes

    def end_cell(self) -> None:
        # What a subprocess wrote may still be in the pipe that ipykernel's thread reads.
        deadline = time.monotonic() + _CATCH_UP_S
        while _unread(1 if self.name == "stdout" else 2) and time.monotonic() < deadline:
            time.sleep(0.01)
        with self._keeping:
            tail, self._keeper = self._keeper.tail(), HeadAndTail(MAX_STREAM_CHARS)
        self._pass_on(tail)

    def _pass_on(self, text: str) -> None:
        if text:
            super().write(text)
            self._writes += 1


def _unread(descriptor: int) -> bool:
    try:
        return any(fcntl.ioctl(descriptor, termios.FIONREAD, bytes(4)))
    except OSError:  # the cell has closed it, or put a device in its place
        return False


class CappedSession(Session):
    """Shortens a huge display, value or error before it is encoded, whichever thread or library sends it."""

    def send(self, stream: Any, msg_or_type: Any, content: Any = None, *rest: Any, **more: Any) -> Any:
        if msg_or_type == "status" and content == {"execution_state": "busy"}:
            return None  # the host has just asked, so it knows
        return super().send(stream, msg_or_type, content, *rest, **more)

    def serialize(self, msg: dict[str, Any], ident: list[bytes] | bytes | None = None) -> list[bytes]:
        kind, content = msg["header"]["msg_type"], msg.get("content")
        if isinstance(content, dict):
            if kind in _DISPLAYS:
                msg = {**msg, "content": {**content, "data": _short_display(content.get("data", {}))}}
            elif kind in ("error", "execute_reply") and "evalue" in content:
                traceback = [_short(part, _MAX_ERROR_CHARS) for part in content.get("traceback") or ()]
                shorter = {"evalue": _short(content["evalue"], _MAX_ERROR_CHARS), "traceback": traceback}
                msg = {**msg, "content": content | shorter}
        return super().serialize(msg, ident)


def _short(text: str, limit: int) -> str:
    """And fit to encode."""
    return without_surrogates(clip(text, limit))


def _short_display(data: dict[str, Any]) -> dict[str, Any]:
    """Plain text keeps its head and tail. Other formats are of no use in part, so they go whole."""
    if isinstance(text := data.get("text/plain"), str):
        data = {**data, "text/plain": _short(text, MAX_STREAM_CHARS)}
    size = sum(len(value) for value in data.values() if isinstance(value, str | bytes))
    if size > _LARGEST_DISPLAY:
        return {"text/plain": f"{data.get('text/plain', '')}\n[... an output of {size:,} bytes cut ...]".lstrip()}
    return data


class _Forgetful(dict[int, Any]):
    def __missing__(self, cell: int) -> list[Any]:
        return []

    def __setitem__(self, cell: int, value: Any) -> None:
        pass


def keep_no_history(shell: Any) -> None:
    """IPython keeps all that every cell has printed, shown and raised, even with its history switched off."""
    history = shell.history_manager
    history.outputs = history.exceptions = history.output_hist_reprs = _Forgetful()
