"""The clocks that WASI lacks, or that a snapshot would set back."""

import array
import logging
import os
import time
import types
from pathlib import Path
from typing import Any

import wit_world

from .transport import GuestTransport

# The patched C library adds the first number to its monotonic clock, and leaves each reading in the second.
MONOTONIC = array.array("Q", [0, 0])
_CPU_CLOCKS = {"CLOCK_PROCESS_CPUTIME_ID": 2, "CLOCK_THREAD_CPUTIME_ID": 3}

_clock_gettime_ns, _clock_getres, _get_clock_info = time.clock_gettime_ns, time.clock_getres, time.get_clock_info


def process_time_ns() -> int:
    return int(wit_world.cpu_time())


def process_time() -> float:
    return process_time_ns() / 1e9


def clock_gettime_ns(clock: int, /) -> int:
    return process_time_ns() if clock in _CPU_CLOCKS.values() else _clock_gettime_ns(clock)


def clock_gettime(clock: int, /) -> float:
    return clock_gettime_ns(clock) / 1e9


def clock_getres(clock: int, /) -> float:
    return 1e-9 if clock in _CPU_CLOCKS.values() else _clock_getres(clock)


def get_clock_info(name: Any, /) -> object:
    if name not in ("process_time", "thread_time"):
        return _get_clock_info(name)
    implementation = "clock_gettime(CLOCK_PROCESS_CPUTIME_ID)"
    return types.SimpleNamespace(implementation=implementation, monotonic=True, adjustable=False, resolution=1e-9)


def times() -> os.times_result:
    return os.times_result((process_time(), 0.0, 0.0, 0.0, time.monotonic()))


def install(transport: GuestTransport) -> None:
    for function in (process_time, process_time_ns, clock_gettime, clock_gettime_ns, clock_getres, get_clock_info):
        setattr(time, function.__name__, function)
    # A guest has one thread.
    vars(time).update(_CPU_CLOCKS, thread_time=process_time, thread_time_ns=process_time_ns, sleep=transport.sleep)
    os.times = times
    Path("/0/clock").write_text(str(MONOTONIC.buffer_info()[0]))


def renew() -> None:
    MONOTONIC[0] = MONOTONIC[1]  # go on from where a prepared image's setup stopped
    vars(logging)["_startTime"] = time.time_ns()  # else `relativeCreated` counts from the build
