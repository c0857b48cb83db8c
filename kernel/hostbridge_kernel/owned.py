"""A kernel that a host forks for itself, from a template that has imported all of this already."""

import atexit
import contextlib
import importlib
import inspect
import logging
import socket
import sys
import warnings

from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

from . import app, prebuilt
from .output import CappedSession, CappedStream, keep_no_history

# What ipykernel and IPython import only once they are running.
_LATE_IMPORTS = """
    ipykernel.debugger ipykernel.displayhook IPython.core.completer IPython.core.completerlib
    IPython.core.debugger IPython.core.magics.auto IPython.core.magics.basic IPython.core.magics.code
    IPython.core.magics.execution IPython.core.magics.namespace IPython.core.magics.osm
    IPython.core.magics.script IPython.extensions.storemagic faulthandler pdb psutil stack_data
    pygments.formatters.terminal256 pygments.lexers.python pygments.styles.default
    IPython.core.oinspect IPython.core.logger tornado.platform.asyncio importlib.readers
    hostbridge_protocol.keeping.pickling
"""


def preload() -> None:
    for name in _LATE_IMPORTS.split():
        with contextlib.suppress(ImportError):  # only the speed of a start depends on these
            importlib.import_module(name)
    # ipykernel asks for it at every cell.
    vars(InteractiveShell.run_cell_async)["__signature__"] = inspect.signature(InteractiveShell.run_cell_async)


def prepare() -> None:
    """After every import, since a library that finds a shell takes it to be running."""
    config = _config()
    config.InteractiveShell.colors = "nocolor"
    config.InteractiveShell.xmode = "Plain"
    config.HistoryManager.hist_file = ":memory:"
    config.HostbridgeKernel.for_agent = True
    warnings.filterwarnings("ignore", "Couldn't bind IOPub Pipe")
    prebuilt.build(config)


def _config() -> Config:
    config = Config()
    config.HistoryManager.enabled = False
    config.IPKernelApp.outstream_class = f"{CappedStream.__module__}.{CappedStream.__name__}"
    config.IPKernelApp.log_level = "CRITICAL"
    return config


def main(lifeline: socket.socket, connection_file: str, confined: bool, whole_output: bool = False) -> None:
    """With `whole_output` it sends all that a stock kernel would, for a frontend that saves it."""
    if not confined:
        prebuilt.discard()
    application = app.HostbridgeApp.instance(config=_config(), owned=True)
    if whole_output:
        application.outstream_class = "ipykernel.iostream.OutStream"
    else:
        application.session = CappedSession(config=application.config)
    application.connection_file = connection_file
    application.log.setLevel(logging.CRITICAL)  # `log_level` only filters records that have been made
    sys.argv = ["hostbridge_kernel", "-f", connection_file]
    app.create([], lifeline)
    shell = application.kernel.shell
    keep_no_history(shell)
    application.kernel._execute_sleep = 0  # it is for frontends that take a reply as the end of the output
    if confined:
        shell.displayhook.do_full_cache = False  # `Out` would keep the value of every cell's last expression
    if inline := sys.modules.get("matplotlib_inline.backend_inline"):  # loaded by the template, with no shell to join
        inline._enable_matplotlib_integration()
    application.start()
    atexit._run_exitfuncs()
