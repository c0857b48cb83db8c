"""A command's session, which Ctrl-C and SIGTERM close in good order."""

import asyncio
import contextlib
import signal
import sys
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import click

from hostbridge_protocol.views.markup import usage_text

from ..app.session import Session

T = TypeVar("T")


def driven(
    work: Callable[[Session], Awaitable[T]], afterwards: Callable[[Session], None] | None = None, **keywords: Any
) -> T:
    """However it ends, its cost is printed. Meanwhile, all that is printed goes to standard error."""

    async def run() -> T:
        task = asyncio.current_task()
        assert task is not None
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, task.cancel)
        session = Session(kernel=False, **keywords)
        try:
            async with session:
                return await work(session)
        finally:
            if session.usage.calls or session.usage.replayed_calls:
                click.secho(f"Session {session.id} · {usage_text(session.usage.to_dict())}", dim=True, err=True)
            if afterwards:
                afterwards(session)

    try:
        with contextlib.redirect_stdout(sys.stderr):
            return asyncio.run(run())
    except asyncio.CancelledError:
        raise click.Abort from None
