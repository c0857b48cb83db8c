"""Approvals on the terminal."""

import asyncio
import contextlib
import os
import sys
import termios
from collections.abc import Callable

from hostbridge_protocol.views.approvals import QUESTION, approval_text, is_yes

from ..broker.approval import ApprovalRequest


class TerminalApprover:
    def __init__(self) -> None:
        self.make_way: Callable[[], contextlib.AbstractContextManager[object]] = contextlib.nullcontext
        self._turn = asyncio.Lock()

    @classmethod
    def if_interactive(cls) -> "TerminalApprover | None":
        return cls() if sys.stdin.isatty() and sys.stderr.isatty() else None

    async def __call__(self, request: ApprovalRequest) -> bool:
        loop, fd, typed = asyncio.get_running_loop(), sys.stdin.fileno(), asyncio.Event()
        async with self._turn:
            with self.make_way():
                termios.tcflush(fd, termios.TCIFLUSH)  # what was typed before the question does not answer it
                question = approval_text(request.type, request.arguments, request.caller)
                print(f"{question}\n{QUESTION}", end="", file=sys.stderr, flush=True)
                loop.add_reader(fd, typed.set)
                try:
                    await typed.wait()
                except asyncio.CancelledError:
                    print("(withdrawn)", file=sys.stderr)
                    raise
                finally:
                    loop.remove_reader(fd)
                return is_yes(os.read(fd, 4096).decode(errors="replace"))
