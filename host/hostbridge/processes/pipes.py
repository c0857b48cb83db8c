"""A pipe that a kernel has made, as a way between it and a file. It lends the kernel nothing that it could keep."""

import contextlib
import os
import select
import sys
from typing import IO, Any

_CAPACITY = 1 << 20  # the most that Linux gives anyone
_PATIENCE_MS = 120_000


def other_end(pid: int, descriptor: int, writing: bool) -> int | None:
    """None unless that process has an anonymous pipe there. Nothing else is ever opened, whatever it has put there."""
    if sys.platform != "linux":
        return None
    import fcntl

    with contextlib.suppress(OSError), contextlib.ExitStack() as exits:
        pinned = os.open(f"/proc/{pid}/fd/{descriptor}", os.O_PATH)
        exits.callback(os.close, pinned)
        if os.readlink(name := f"/proc/self/fd/{pinned}").startswith("pipe:["):
            pipe = os.open(name, os.O_NONBLOCK | (os.O_WRONLY if writing else os.O_RDONLY))
            with contextlib.suppress(OSError):
                fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, _CAPACITY)
            return pipe
    return None


def pour(file: IO[bytes], start: int, end: int, pipe: int) -> None:
    """From the file into the pipe. This blocks."""
    while start < end:
        _wait(pipe, select.POLLOUT)
        with contextlib.suppress(BlockingIOError):
            if not (moved := os.splice(file.fileno(), pipe, min(end - start, _CAPACITY), start)):
                return
            start += moved


def drain(pipe: int, size: int, file: IO[bytes], digest: Any = None) -> None:
    """Exactly `size` bytes from the pipe into the file. This blocks. With no `digest` they pass through no buffer."""
    buffer = memoryview(bytearray(_CAPACITY if digest else 0))
    while size:
        _wait(pipe, select.POLLIN)
        with contextlib.suppress(BlockingIOError):
            if digest:
                moved = os.readv(pipe, [buffer[:size]])
                digest.update(buffer[:moved])
                file.write(buffer[:moved])
            else:
                moved = os.splice(pipe, file.fileno(), min(size, _CAPACITY))
            if not moved:
                raise OSError(0, "its sender stopped")
            size -= moved


def _wait(pipe: int, event: int) -> None:
    watch = select.poll()
    watch.register(pipe, event)
    if not watch.poll(_PATIENCE_MS):
        raise OSError(0, "the other end has stalled")
