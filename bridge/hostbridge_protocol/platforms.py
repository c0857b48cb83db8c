"""Refuses a system that hostbridge cannot run on, before an import of something that it lacks fails obscurely."""

import sys


class UnsupportedPlatformError(SystemExit, RuntimeError):
    """Uncaught, it ends a program with its one sentence and no traceback. `except Exception` catches it too."""


def require_posix() -> None:
    if sys.platform == "win32":
        raise UnsupportedPlatformError(
            "hostbridge does not run on Windows itself: install it inside WSL 2, which `wsl --install` sets up."
        )
