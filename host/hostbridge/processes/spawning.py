"""Starts a template's process. This needs no event loop and imports little, so a command can do it first."""

import os
import socket
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

# All that a template inherits. Its children can read their own environment, so no key may be in it.
_INHERITED = """
    PATH LANG LANGUAGE TZ LD_LIBRARY_PATH DYLD_LIBRARY_PATH VIRTUAL_ENV PYTHONPATH PYTHONHOME PYTHONUSERBASE
    TMPDIR PYTHONNOUSERSITE PYTHONHASHSEED PYTHONUTF8 PYTHONPYCACHEPREFIX PYTHONDONTWRITEBYTECODE PYTHONWARNINGS
"""
_LONGEST_TEMP_PATH = 50  # a Unix socket's whole path must fit in 104 bytes


class Recipe(NamedTuple):
    module: str
    args: tuple[str, ...] = ()
    env: tuple[tuple[str, str], ...] = ()


class Spawned(NamedTuple):
    process: subprocess.Popen[bytes]
    control: socket.socket
    folder: Path


_early: dict[Recipe, Spawned] = {}


def command(role: str, fd: int) -> list[str]:
    """How `forkserver` is run, up to its MODULE."""
    return [sys.executable, "-P", "-m", f"{__package__}.forkserver", role, str(fd)]


def inherited() -> dict[str, str]:
    """What a template that started now would have of this process's environment."""
    names = _INHERITED.split()
    return {name: os.environ[name] for name in os.environ if name in names or name.startswith("LC_")}


def spawn_early(recipe: Recipe) -> None:
    """For the first ForkTemplate of this recipe. If none comes, the process ends with this one."""
    _early[recipe] = spawn(recipe)


def _holds_sockets(folder: str) -> bool:
    """ZeroMQ takes a socket's path as UTF-8, which an undecodable name is not."""
    fits = folder.isprintable() and len(os.fsencode(folder)) <= _LONGEST_TEMP_PATH
    return fits and os.path.isabs(folder) and os.path.isdir(folder) and os.access(folder, os.W_OK)


def spawn(recipe: Recipe) -> Spawned:
    if recipe in _early:
        return _early.pop(recipe)
    temp = os.environ.get("TMPDIR") or "/tmp"
    folder = Path(temp if _holds_sockets(temp) else "/tmp", f"hostbridge-{os.urandom(8).hex()}")
    control, far = socket.socketpair()
    with far:
        # macOS's system libraries abort in a fork that does not go on to exec.
        server = command("fork" if sys.platform == "linux" else "exec", far.fileno())
        try:
            # In a session of its own, out of reach of the terminal's Ctrl-C.
            process = subprocess.Popen(
                [*server, recipe.module, str(folder), *recipe.args],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                env={**inherited(), **dict(recipe.env)},
                pass_fds=[far.fileno()],
                start_new_session=True,
            )
        except OSError:
            control.close()
            raise
    return Spawned(process, control, folder)
