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


def spawn_early(recipe: Recipe) -> None:
    """For the first Template of this recipe. If none comes, the process ends with this one."""
    _early[recipe] = spawn(recipe)


def spawn(recipe: Recipe) -> Spawned:
    if recipe in _early:
        return _early.pop(recipe)
    temp = os.environ.get("TMPDIR") or "/tmp"
    usable = len(temp) <= _LONGEST_TEMP_PATH and os.path.isabs(temp) and os.path.isdir(temp)
    folder = Path(temp if usable else "/tmp", f"hostbridge-{os.urandom(8).hex()}")
    names = _INHERITED.split()
    env = {name: value for name, value in os.environ.items() if name in names or name.startswith("LC_")}
    control, far = socket.socketpair()
    with far:
        server = [sys.executable, "-P", "-m", f"{__package__}.forkserver", str(far.fileno())]
        try:
            # In a session of its own, out of reach of the terminal's Ctrl-C.
            process = subprocess.Popen(
                [*server, recipe.module, str(folder), *recipe.args],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                env={**env, **dict(recipe.env)},
                pass_fds=[far.fileno()],
                start_new_session=True,
            )
        except OSError:
            control.close()
            raise
    return Spawned(process, control, folder)
