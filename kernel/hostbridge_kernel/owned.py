"""A kernel that a host forks for itself, from a template that has imported all of this already."""

import atexit
import contextlib
import importlib
import os
import socket
import sys
import threading
import warnings
from typing import Any

from ipykernel.iostream import OutStream
from traitlets.config import Config

from hostbridge_protocol.text import MAX_STREAM_CHARS, HeadAndTail

from . import app

# What ipykernel and IPython import only once they are running.
_LATE_IMPORTS = """
    ipykernel.debugger ipykernel.displayhook IPython.core.completer IPython.core.completerlib
    IPython.core.debugger IPython.core.magics.auto IPython.core.magics.basic IPython.core.magics.code
    IPython.core.magics.execution IPython.core.magics.namespace IPython.core.magics.osm
    IPython.core.magics.script IPython.extensions.storemagic faulthandler pdb psutil stack_data
    pygments.formatters.terminal256 pygments.lexers.python pygments.styles.default
    IPython.core.oinspect IPython.core.logger tornado.platform.asyncio importlib.readers
"""


class CappedStream(OutStream):
    """Sends a cell's first and last output only, so that a flood costs neither process its memory."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._keeper = HeadAndTail(MAX_STREAM_CHARS)
        self._keeping = threading.RLock()
        self._pid = os.getpid()
        super().__init__(*args, **kwargs)

    def write(self, string: str) -> int:
        if not isinstance(string, str):
            raise TypeError(f"write() argument must be str, not {type(string).__name__}")
        if os.getpid() != self._pid:
            # ipykernel would send a forked child's output over TCP, which a confined kernel does not have.
            os.write(1 if self.name == "stdout" else 2, string.encode(errors="replace"))
            return len(string)
        with self._keeping:
            head = self._keeper.feed(string)
        if head:
            super().write(head)
        return len(string)

    def end_cell(self) -> None:
        with self._keeping:
            tail, self._keeper = self._keeper.tail(), HeadAndTail(MAX_STREAM_CHARS)
        if tail:
            super().write(tail)


def preload() -> None:
    for name in _LATE_IMPORTS.split():
        with contextlib.suppress(ImportError):  # only the speed of a start depends on these
            importlib.import_module(name)


def main(lifeline: socket.socket, connection_file: str, confined: bool) -> None:
    config = Config()
    config.HistoryManager.enabled = False
    config.IPKernelApp.outstream_class = f"{__name__}.{CappedStream.__name__}"
    config.IPKernelApp.log_level = "CRITICAL"
    if confined:
        config.InteractiveShell.colors = "nocolor"
        config.InteractiveShell.xmode = "Plain"
        config.HostbridgeKernel.for_agent = True
        warnings.filterwarnings("ignore", "Couldn't bind IOPub Pipe")
    config.IPKernelApp.connection_file = connection_file
    sys.argv = ["hostbridge_kernel", "-f", connection_file]
    app.run([], lifeline, config, owned=True)
    atexit._run_exitfuncs()
