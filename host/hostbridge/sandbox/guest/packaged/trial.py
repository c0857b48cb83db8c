"""Finds out whether an import draws random numbers or reads a clock. What it kept of either would be in every Run."""

import contextlib
import datetime
import os
import random
import sys
import time
import types
from collections.abc import Container, Iterator
from typing import Any

from . import known

_TOOL = 4
_CLOCKS = "time time_ns monotonic monotonic_ns perf_counter perf_counter_ns process_time process_time_ns strftime"
_CLOCKS_WITHOUT_ARGUMENTS = ("localtime", "gmtime", "ctime", "asctime")
_DRAWS, _READS = "draws random numbers", "reads the clock"
_FUNCTIONS = {id(os.urandom): _DRAWS} | {id(getattr(time, name)): _READS for name in _CLOCKS.split()}
_monitoring: Any = vars(sys).get("monitoring")


class NotRepeatableError(Exception):
    """Its message completes "its import ..."."""


@contextlib.contextmanager
def watching(unseeded: Container[int]) -> Iterator[None]:
    found = []

    def on_call(code: types.CodeType, offset: int, function: Any, first: Any) -> Any:
        if (deed := _deed(function, first, unseeded)) is None:
            return _monitoring.DISABLE  # for this place in the code, so that the import is hardly slower
        if deed and (caller := _package_behind(sys._getframe(1))) and caller not in known.HARMLESS:
            found.append(f"{deed} (in {caller})")
        return None

    _monitoring.use_tool_id(_TOOL, "hostbridge")
    _monitoring.register_callback(_TOOL, _monitoring.events.CALL, on_call)
    _monitoring.set_events(_TOOL, _monitoring.events.CALL)
    try:
        yield
    finally:
        _monitoring.set_events(_TOOL, 0)
        _monitoring.free_tool_id(_TOOL)
    if found:
        raise NotRepeatableError(found[0])


def _deed(function: Any, first: Any, unseeded: Container[int]) -> str | None:
    """Empty if this call is harmless but the next from the same place may not be."""
    if deed := _FUNCTIONS.get(id(function)):
        return deed
    if type(function) not in (types.BuiltinFunctionType, types.MethodDescriptorType):
        return None
    name, owner = function.__name__, getattr(function, "__self__", first)
    if name in ("random", "getrandbits"):
        return _DRAWS if id(owner) in unseeded or owner is vars(random)["_inst"] else ""
    if name in _CLOCKS_WITHOUT_ARGUMENTS and owner is time:
        return _READS if first in (None, _monitoring.MISSING) else ""
    is_date = isinstance(owner, type) and issubclass(owner, datetime.date)
    return _READS if is_date and name in ("now", "utcnow", "today") else None


def _package_behind(frame: types.FrameType | None) -> str | None:
    """The module whose code asked, unless it is a standard one that is being imported."""
    while frame:
        if frame.f_code.co_filename.startswith("/packages/"):
            return str(frame.f_globals.get("__name__"))
        if frame.f_code.co_name == "<module>" and frame.f_code.co_filename.startswith("/python/"):
            break
        if frame.f_code.co_name == "sleep":  # the guest's own reads the clock
            break
        frame = frame.f_back
    return None
