"""ipykernel, with the bridge's API in every cell."""

import asyncio
import builtins
import contextlib
import contextvars
import os
import signal
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

import zmq
from ipykernel.ipkernel import IPythonKernel
from traitlets import Bool

from hostbridge_protocol.client import CellApi
from hostbridge_protocol.environment import without_keys

from . import agent
from .cells import Cells
from .chat import ChatMagics
from .completion import stub_matcher
from .endings import HANDLED, Endings
from .frontends import Frontend, Frontends
from .magics import HostMagics
from .outputs import Outputs
from .questions import Questions
from .settings import LateSkills, SettingsMagics
from .toolbox import KernelToolbox
from .transport import KernelTransport

# The frontend that sent the cell. Subshells run cells side by side, so it cannot be an attribute.
_sender: contextvars.ContextVar[Frontend | None] = contextvars.ContextVar("sender", default=None)


class HostbridgeKernel(IPythonKernel):
    implementation = "hostbridge"
    for_agent = Bool(False, help="A model writes this kernel's cells, and nobody watches it.").tag(config=True)

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        shell = self.shell
        assert shell is not None
        self.cells = Cells(shell.display_pub.publish)
        self.outputs: Outputs | None = None
        self.transport = KernelTransport(self, self.cells)
        self.api = CellApi(self.transport)
        self.api.client.toolbox = KernelToolbox(self.api.client, self.transport, self)
        self.frontends = Frontends(self.session, self.iopub_socket)
        self.questions = Questions(self, self.cells, self.transport, self.frontends)
        self.endings = Endings(self.cells, self.transport, self.api.client, self.questions)
        self.transport.on_attach = self._on_attach
        self.transport.on_question = self.questions.hear
        self.transport.on_loss = self.questions.lose_host
        # As builtins, these survive `%reset`, and a variable named `host` hides them only until it is deleted.
        vars(builtins).update(self.api.names)
        shell.register_magics(HostMagics(shell, self.api))
        shell.Completer.custom_matchers.append(stub_matcher(shell, self.api.names["host"]))
        if self.for_agent:
            agent.adapt(shell, self.api)
        else:
            self.outputs = Outputs(self.session)
            shell.register_magics(ChatMagics(shell, self.api.client, self.cells, self.outputs, self.questions))
            shell.register_magics(SettingsMagics(shell, self.api.client, self.questions))
            self.transport.on_event = self.cells.show
            shell.set_custom_exc(HANDLED, self.endings.show_error)

    def start(self) -> None:
        super().start()
        self.transport.start()

    def _on_attach(self, greeting: dict[str, Any]) -> None:
        self.api.skills.install(greeting.get("skills", []))
        if greeting.get("follows_file") and not any(isinstance(finder, LateSkills) for finder in sys.meta_path):
            sys.meta_path.append(LateSkills(self.shell, self.api))
        # The configuration can name more variables that hold keys, and this process started before it was read.
        if keys := greeting.get("keys"):
            for name in (os.environ.keys() & keys) - without_keys(os.environ, keys).keys():
                del os.environ[name]

    def dispatch_control(self, msg: list[zmq.Frame]) -> None:  # type: ignore[override]
        # Bridge messages skip ipykernel's dispatch, whose busy and idle messages would mislead frontends.
        self.transport.drain([frame.bytes for frame in msg])

    async def shell_channel_thread_main(self, msg: list[zmq.Frame]) -> None:
        if self.cells.active:
            self.frontends.arrived(msg)
        await super().shell_channel_thread_main(msg)

    def set_parent(self, ident: Any, parent: dict[str, Any], channel: str = "shell") -> None:
        super().set_parent(ident, parent, channel)
        # A no fails the cell that asked, which must not take with it the cell that the person ran to be asked.
        if (queued := self.frontends.dequeued(parent)) and queued.stood_in and not parent["header"].get("subshell_id"):
            self._aborting = False

    async def execute_request(self, stream: Any, ident: list[bytes], parent: dict[str, Any]) -> None:
        _sender.set(Frontend(ident, parent) if parent["content"].get("allow_stdin") else None)
        await super().execute_request(stream, ident, parent)

    async def do_execute(
        self,
        code: str,
        silent: bool,
        store_history: bool = True,
        user_expressions: Any = None,
        allow_stdin: bool = False,
        *,
        cell_meta: Any = None,
        cell_id: str | None = None,
    ) -> Any:
        parent = self.get_parent("shell")
        if "import" in code:
            await self.transport.host_started()  # it brings the names of the skills
        with self.cells.running(parent["header"]["msg_id"], code, _sender.get(), silent) as cell:
            if self.outputs and not silent:
                self.outputs.begin(cell.reference["id"], code)
            try:
                reply = await super().do_execute(
                    code,
                    silent,
                    store_history,
                    user_expressions,
                    allow_stdin,
                    cell_meta=cell_meta,
                    cell_id=cell_id,
                )
                if cell.frontend:
                    self.frontends.tell_the_stand_in(cell.frontend, reply)
                return reply
            finally:
                self.endings.settle(cell)
                for stream in (sys.stdout, sys.stderr):
                    if end_cell := getattr(stream, "end_cell", None):
                        end_cell()

    def raw_input(self, prompt: str = "") -> Any:
        cell = self.cells.current()
        with self.questions.stdin_lock, cell.displays.asking() if cell else contextlib.nullcontext():
            return super().raw_input(prompt)

    def getpass(self, *args: Any, **kwargs: Any) -> Any:
        with self.questions.stdin_lock:
            return super().getpass(*args, **kwargs)

    @contextlib.contextmanager
    def _cancel_on_sigint(self, future: asyncio.Future[Any]) -> Iterator[None]:
        """Replaces ipykernel's handler for a cell with `await`, which neither wakes a waiting loop nor
        stops such a cell while it computes or blocks."""
        loop, cell = future.get_loop(), self.cells.current()

        def interrupt(number: int, frame: FrameType | None) -> None:
            if cell:
                cell.interrupted = True
            # Anywhere but under the user's own code, the exception would escape the loop and end the kernel.
            if asyncio.current_task(loop) is future and self._in_user_code(frame):
                raise KeyboardInterrupt
            self.transport.interrupt_blocking_call()
            loop.call_soon_threadsafe(future.cancel)

        previous = signal.signal(signal.SIGINT, interrupt)
        try:
            yield
        finally:
            signal.signal(signal.SIGINT, previous)

    def _in_user_code(self, frame: FrameType | None) -> bool:
        assert self.shell is not None
        while frame and frame.f_globals is not self.shell.user_global_ns:
            frame = frame.f_back
        return frame is not None
