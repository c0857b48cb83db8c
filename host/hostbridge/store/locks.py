"""A session has one host at a time. Its lock goes when that host ends, in whatever way."""

import fcntl
import time
from pathlib import Path
from typing import IO

from hostbridge_protocol.errors import HostError

from ..util import paths


def session_folder(session_id: str) -> Path:
    return paths.home() / "sessions" / session_id


def claim(session_id: str) -> IO[bytes]:
    """Become the session's one host, until the file is closed."""
    try:
        file = (paths.private_folder("sessions", session_id) / "lock").open("a+b")
    except OSError as error:
        raise HostError(f"cannot write below HOSTBRIDGE_HOME: {error.strerror}", "store_failed") from None
    while not _take(file, fcntl.LOCK_EX):
        if _has_host(file):
            file.close()
            raise HostError(f"the session {session_id} is running in another host", "session_busy")
        time.sleep(0.001)  # someone was only looking
    return file


def is_live(session_id: str) -> bool:
    try:
        with (session_folder(session_id) / "lock").open("rb") as file:
            return _has_host(file)
    except FileNotFoundError:
        return False


def _has_host(file: IO[bytes]) -> bool:
    """A host's lock is exclusive, and that of one who looks is shared."""
    free = _take(file, fcntl.LOCK_SH)
    fcntl.flock(file, fcntl.LOCK_UN)
    return not free


def _take(file: IO[bytes], kind: int) -> bool:
    try:
        fcntl.flock(file, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
