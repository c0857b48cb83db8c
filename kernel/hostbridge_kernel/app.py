"""The kernel's process: ipykernel's application, with sockets that lose nothing and a lifeline to the host."""

import contextlib
import os
import socket
import sys
import sysconfig
from typing import Any

import zmq
from ipykernel.kernelapp import IPKernelApp
from traitlets import Bool, Type

from hostbridge_protocol import packets, values

from .kernel import HostbridgeKernel


class HostbridgeApp(IPKernelApp):
    kernel_class = Type(HostbridgeKernel, klass="ipykernel.kernelbase.Kernel")  # type: ignore[assignment]
    owned = Bool(False, help="The host is this kernel's only frontend.")

    def parse_command_line(self, argv: list[str] | None = None) -> None:
        if not self.owned:  # an owned kernel has none, and building the parser is a sixth of its start
            super().parse_command_line(argv)

    def init_control(self, context: zmq.Context[Any]) -> None:
        # At its high-water mark a socket silently drops messages. The option must be set before the bind,
        # and the context hands it to each socket that it makes: control here, and IOPub next.
        context.setsockopt(zmq.SNDHWM, 0)
        super().init_control(context)
        if not self.owned:
            del context.sockopts[zmq.SNDHWM]

    def init_heartbeat(self) -> None:
        if not self.config.HostbridgeKernel.get("for_agent"):  # its host watches the process itself
            super().init_heartbeat()

    def init_path(self) -> None:
        # `python -P` kept the working folder out of the kernel's own imports. Cells import from it as usual.
        if not self.ignore_cwd and "" not in sys.path:
            packages = (at for at, path in enumerate(sys.path) if path.endswith(("site-packages", "dist-packages")))
            sys.path.insert(next(packages, len(sys.path)), "")

    def start(self) -> None:
        super().start()
        # At exit IOPub stops first, and a control thread that is still flushing would wait 10 s for it.
        if self.control_thread and self.control_thread.is_alive():
            self.control_thread.stop()
            self.control_thread.join()


def create(argv: list[str], lifeline: socket.socket | None, **traits: Any) -> HostbridgeApp:
    """A kernel that has bound its sockets, has told its host where they are, and is ready to start."""
    app = HostbridgeApp.instance(**traits)
    app.initialize(argv)
    assert isinstance(app.kernel, HostbridgeKernel)
    if not app.kernel.for_agent:  # so that `!hostbridge` is found in an environment that nobody has activated
        folders = [*os.get_exec_path(), sysconfig.get_path("scripts")]
        os.environ["PATH"] = os.pathsep.join(dict.fromkeys(folders))
    if lifeline:
        lifeline.set_inheritable(False)
        os.register_at_fork(after_in_child=lifeline.close)
        app.kernel.transport.lifeline = lifeline
        info = {**app.get_connection_info(), "key": app.session.key.decode()}
        with contextlib.suppress(OSError):  # a host that has died already is noticed like any other
            lifeline.sendall(packets.encode(packets.SETUP, 0, *values.pack(info)))
    return app
