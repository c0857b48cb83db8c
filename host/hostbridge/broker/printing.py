"""What a handler prints goes to the person's cell that called it, in a host whose own output nobody reads."""

import contextlib
import contextvars
import sys
from collections.abc import Iterable, Iterator
from typing import Any, TextIO

from hostbridge_protocol.envelopes import PRINTED
from hostbridge_protocol.text import without_surrogates

from ..util.secrets import redact_known
from .context import Context

_MOST_HELD = 1000

_call: contextvars.ContextVar[Context | None] = contextvars.ContextVar("call", default=None)
_holds = contextvars.ContextVar("holds", default=False)
_held: list[tuple[str, str]] = []


class _Tee:
    def __init__(self, name: str, stream: TextIO) -> None:
        self._name = name
        self._stream = stream

    def write(self, text: str) -> int:
        if (call := _call.get()) and call.caller.is_person:
            _send(call, self._name, text)
        elif _holds.get() and len(_held) < _MOST_HELD:
            _held.append((self._name, text))
        with contextlib.suppress(OSError):  # the terminal that started Jupyter may be gone
            self._stream.write(text)
        return len(text)

    def writelines(self, lines: Iterable[str]) -> None:
        self.write("".join(lines))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def to_cells() -> None:
    """For a process that is only a host."""
    sys.stdout, sys.stderr = _Tee("stdout", sys.stdout), _Tee("stderr", sys.stderr)


def during(call: Context) -> None:
    """In the task of a call."""
    _call.set(call)
    while _held and call.caller.is_person:
        _send(call, *_held.pop(0))


@contextlib.contextmanager
def holding() -> Iterator[None]:
    """What is printed inside, with no cell waiting, goes to the next cell that makes a request."""
    token = _holds.set(True)
    try:
        yield
    finally:
        _holds.reset(token)


def _send(call: Context, name: str, text: str) -> None:
    call.emit(PRINTED, name=name, text=without_surrogates(redact_known(text)))
