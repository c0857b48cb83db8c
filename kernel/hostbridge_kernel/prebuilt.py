"""An agent's application and shell, built once in the template. They hold no thread, socket or folder until a fork."""

import atexit
import contextvars
import os
import sys
from pathlib import Path
from typing import Any

from ipykernel import ipkernel
from ipykernel.compiler import XCachingCompiler
from ipykernel.zmqshell import ZMQInteractiveShell
from IPython.core.application import BaseIPythonApplication
from IPython.core.profiledir import ProfileDir
from traitlets import default, observe
from traitlets.config import Config

from .app import HostbridgeApp
from .kernel import HostbridgeKernel


class _UnmadeProfile(ProfileDir):
    """Whatever first writes there makes the folder."""

    @default("location")
    def _in_the_home(self) -> str:
        return os.path.expanduser("~/.ipython/profile_default")


class _WithoutFiles(BaseIPythonApplication):
    def initialize(self, argv: list[str] | None = None) -> None:
        """A confined process can read no file of settings."""
        self.init_crash_handler()


class _WithoutModules:
    """`sys` for ipykernel, which lists every module for a debugger. That would copy a fifth of the template's heap."""

    modules: dict[str, Any] = {}  # noqa: RUF012

    def __getattr__(self, name: str) -> Any:
        return getattr(sys, name)


class _AgentKernel(HostbridgeKernel):
    @observe("shell")
    def _move_in(self, change: Any) -> None:
        shell = change.new
        shell.kernel = shell.parent = self
        shell.ipython_dir = shell.home_dir = shell.starting_dir = os.getcwd()
        shell.history_manager.dir_hist[:] = [Path.cwd()]


class _AgentApp(HostbridgeApp, _WithoutFiles):
    def init_kernel(self) -> None:
        vars(ipkernel)["sys"] = _WithoutModules()
        super().init_kernel()
        vars(ipkernel)["sys"] = sys

    def init_extensions(self) -> None:
        """The template has loaded them."""

    def init_code(self) -> None:
        self.kernel.shell.user_ns_hidden.update(self.kernel.shell.user_ns)


def build(config: Config) -> None:
    """They become the process's singletons, which ipykernel then takes instead of making its own."""
    profile = _UnmadeProfile()
    app = _AgentApp.instance(config=config, owned=True, profile_dir=profile, kernel_class=_AgentKernel)
    # The shell notes in its context that no cell is running, and the kernel's threads must not inherit that.
    shell: Any = contextvars.Context().run(
        ZMQInteractiveShell.instance,
        config=config,
        log=app.log,
        ipython_dir=os.sep,
        profile_dir=profile,
        compiler_class=XCachingCompiler,
    )
    for extension in app.default_extensions:
        shell.extension_manager.load_extension(extension)
    shell._sys_modules_keys = set(sys.modules)  # for `%reset --aggressive`
    # Each of these makes or compiles something at its first use.
    shell.display_formatter.format(0)
    shell.transform_cell("%magic\nname = 'text'")


def discard() -> None:
    """In a fork that is to be a person's kernel, with their own profile and settings."""
    shell = ZMQInteractiveShell.instance()
    atexit.unregister(shell.atexit_operations)
    shell.restore_sys_module_state()
    ZMQInteractiveShell.clear_instance()
    _AgentApp.clear_instance()
