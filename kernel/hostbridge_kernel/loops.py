"""Running an event loop from code that the kernel's own loop is running."""

import asyncio
from collections.abc import Callable
from typing import Any


def aside(start: Callable[[], Any]) -> Any:
    """The running loop, if there is one, steps aside for `start`."""
    try:
        outer = asyncio.get_running_loop()
    except RuntimeError:
        return start()
    asyncio._set_running_loop(None)
    try:
        return start()
    finally:
        asyncio.set_event_loop(outer)
        asyncio._set_running_loop(outer)
