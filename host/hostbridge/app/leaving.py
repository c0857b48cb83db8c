"""Ends a host whose kernel has gone, whatever its handlers are doing."""

import asyncio
import os
import select
import socket
import threading
import time
from typing import NoReturn

_BLOCKED_S = 3
_LAST_THREADS_S = 2


def watch(lifeline: socket.socket) -> None:
    """An async handler that blocks keeps the loop from hearing that the lifeline has closed."""
    loop, own = asyncio.get_running_loop(), lifeline.dup()

    def wait() -> None:
        (closing := select.poll()).register(own, select.POLLHUP)
        closing.poll()
        answered = threading.Event()
        while not loop.is_closed():  # an orderly end takes as long as it needs, to save what agents hold
            answered.clear()
            try:
                loop.call_soon_threadsafe(answered.set)
            except RuntimeError:
                return
            if not answered.wait(_BLOCKED_S):
                _exit()
            time.sleep(0.2)

    threading.Thread(target=wait, name="hostbridge-lifeline", daemon=True).start()


def soon() -> None:
    """Once the host has closed. Python would wait for ever for a thread or a task that a handler has left."""
    timer = threading.Timer(_LAST_THREADS_S, _exit)
    timer.daemon = True
    timer.start()


def _exit() -> NoReturn:
    os._exit(1)
