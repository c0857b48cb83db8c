"""Imports in a thread hold the interpreter's lock, and each request then waits for it several times over."""

import contextlib
import sys
import threading
import time
from collections.abc import Callable, Iterator

_PAUSE_S = 0.02
_SWITCH_S = 0.0002  # for the request that comes in the middle of a module


class _Pauses:
    """A finder that finds nothing."""

    def __init__(self, activity: Callable[[], object]) -> None:
        self._activity = activity
        self._last = activity()
        self._thread = threading.get_ident()

    def find_spec(self, *arguments: object) -> None:
        # A thread that this keeps from its own import shows no activity meanwhile, and so ends the pause.
        while threading.get_ident() == self._thread and (now := self._activity()) != self._last:
            self._last = now
            time.sleep(_PAUSE_S)


@contextlib.contextmanager
def giving_way(activity: Callable[[], object]) -> Iterator[None]:
    """This thread's imports stand still for as long as what `activity` returns keeps changing."""
    usual_s, pauses = sys.getswitchinterval(), _Pauses(activity)
    sys.meta_path.insert(0, pauses)
    sys.setswitchinterval(_SWITCH_S)
    try:
        yield
    finally:
        if usual_s > 2 * _SWITCH_S:  # else another thread was first, and knows the usual one
            sys.setswitchinterval(usual_s)
        sys.meta_path = [finder for finder in sys.meta_path if finder is not pauses]  # others may be going through it
