"""Fits how much runs at once to the limit on open files, so that the rest waits its turn instead of failing."""

import os

from ..config import AgentsConfig, Config
from . import system

_RESERVED = 48  # the store, the templates, the person's kernel and files that are open for a moment
_PER_KERNEL = 12  # a socket, two pipes, and two for each of four ZeroMQ channels
_PER_RUN = 6


def fitted(config: Config) -> Config:
    """The same configuration, with lower limits on concurrency where its own would not fit."""
    spare = system.allow_many_descriptors() - len(os.listdir("/dev/fd")) - _RESERVED
    agents, sandbox = config.agents, config.sandbox
    depths = agents.max_depth + 1  # each has slots of its own, for agents and for Runs
    calls = _within(agents.max_model_calls_in_flight, spare // 5)
    runs = _within(sandbox.max_parallel, spare // 4 // (depths * _PER_RUN))
    live = _within(agents.max_live, (spare - calls - runs * depths * _PER_RUN) // (depths * _PER_KERNEL))
    if agents.max_live > AgentsConfig().max_live:  # raised for a job that may hang with fewer
        live = agents.max_live
    return config.model_copy(
        update={
            "agents": agents.model_copy(update={"max_live": live, "max_model_calls_in_flight": calls}),
            "sandbox": sandbox.model_copy(update={"max_parallel": runs}),
        }
    )


def _within(wanted: int, room: int) -> int:
    return max(1, min(wanted, room))
