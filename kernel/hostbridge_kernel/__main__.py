"""What the kernelspec runs: it starts a host beside the kernel, then becomes the kernel.

With `--no-host` it is the kernel alone, for a host of your own to attach to.
"""

import os
import socket
import subprocess
import sys

from hostbridge_protocol.environment import without_keys

_LIFELINE = "HOSTBRIDGE_LIFELINE"


def _start_host_then_kernel() -> None:
    # Each side learns of the other's end when this socket closes; ZeroMQ would say nothing.
    ours, theirs = socket.socketpair()
    host = [sys.executable, "-P", "-m", "hostbridge.app.frontend", str(theirs.fileno())]
    # In a session of its own, so that an interrupt of the kernel's process group passes it by.
    subprocess.Popen(host, stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()], start_new_session=True)
    ours.set_inheritable(True)
    # The debugger needs the standard library unfrozen, as ipykernel's own kernelspec has it.
    kernel = [
        sys.executable,
        "-P",
        "-Xfrozen_modules=off",
        "-m",
        "hostbridge_kernel",
        "--no-host",
        *sys.argv[1:],
    ]
    os.execve(sys.executable, kernel, {**without_keys(os.environ), _LIFELINE: str(ours.fileno())})


if __name__ == "__main__":
    if "--no-host" not in sys.argv:
        _start_host_then_kernel()
    from .app import create

    sys.argv.remove("--no-host")
    lifeline = socket.socket(fileno=int(os.environ.pop(_LIFELINE))) if _LIFELINE in os.environ else None
    create(sys.argv[1:], lifeline).start()
