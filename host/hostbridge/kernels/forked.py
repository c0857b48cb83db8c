"""The template of kernels, and the first steps of each: it takes on its environment or its confinement."""

import importlib
import os
import socket
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..processes import confinement
from ..processes.forkserver import ChildMain
from .imports import Imports


def preload(args: list[str], report: Callable[[str], None]) -> tuple[dict[str, Any], ChildMain]:
    # By name, and only in this process: the host's own code never depends on the kernel's.
    kernel = importlib.import_module(args[0])
    kernel.preload()
    confinement.preload()
    imports = Imports(args[1:]) if args[1:] and not confinement.why_not() else None
    kernel.prepare()

    def main(lifeline: socket.socket, setup: dict[str, Any]) -> None:
        connection_file = Path(setup["connection_file"])
        if policy := setup.get("policy"):
            policy["memory_mb"] += imports.data_mb if imports else 0
            confinement.confine(policy, Path(setup["scratch"]), connection_file.parent)
            if imports:
                imports.adopt()
        else:
            os.environ.update(setup["env"])
            os.chdir(setup["cwd"])
            tempfile.tempdir = None
        kernel.main(lifeline, str(connection_file), confined=bool(policy), whole_output=setup.get("whole_output"))

    return {"imported_mb": imports.resident_mb if imports else 0}, main
