"""The host process beside a kernel that a stock frontend started: `python -m hostbridge.app.frontend FD`.

FD is the lifeline. The kernel sends its connection details on it, and the host lives until it closes.
"""

import asyncio
import contextlib
import gc
import logging
import signal
import socket
import sys
from typing import Any

from hostbridge_protocol import envelopes, values
from hostbridge_protocol.envelopes import Envelope
from hostbridge_protocol.errors import HostError

from ..broker import printing
from ..broker.backlog import Send
from ..broker.port import Port
from ..config import ConfigError, sources
from ..kernels.approvals import KernelAsker
from ..kernels.bridge import Bridge
from ..processes.streams import PacketStream
from ..runtimes.here import PersonPort
from ..util.secrets import redact
from . import leaving
from .host import Host


class _Misconfigured:
    """Answers every request with what is wrong, since nobody reads this process's log."""

    def __init__(self, error: ConfigError) -> None:
        self._reply = values.pack(
            envelopes.failure(HostError(f"{redact(str(error))}. Fix it and restart the kernel", "config_error"))
        )

    def submit(self, call_id: str, data: Envelope, send: Send) -> None:
        send(call_id, self._reply)

    def cancel(self, call_id: str) -> None: ...

    def cancel_all(self) -> None: ...


async def serve(lifeline: socket.socket) -> None:
    heard: asyncio.Queue[Any] = asyncio.Queue()
    PacketStream(lifeline).listen(heard.put_nowait, lambda error: heard.put_nowait(None))
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, heard.put_nowait, None)
    asker = KernelAsker()
    leaving.watch(lifeline)
    async with contextlib.AsyncExitStack() as exits:
        exits.callback(leaving.soon)
        port: Port
        host = None
        try:
            host = await exits.enter_async_context(Host(sources.load(), approver=asker.approve))
            port = PersonPort(host.broker, host.here)
            greeting = {"skills": host.skills.index(with_folders=True), "keys": host.key_variables}
        except ConfigError as error:
            logging.getLogger("hostbridge").error("%s", redact(str(error)))
            port, greeting = _Misconfigured(error), {}
        if (details := await heard.get()) is None:
            return
        bridge = Bridge(values.loads(details.text), port, {**greeting, "if_vacant": True})
        bridge.on_answer, asker.tell = asker.hear, bridge.tell
        if host:
            host.warm_up()
        await heard.get()
        bridge.close()


if __name__ == "__main__":
    gc.set_threshold(10_000)  # by default, calls in flight set off full collections that find nothing
    logging.basicConfig(format="hostbridge: %(message)s")
    printing.to_cells()
    lifeline = socket.socket(fileno=int(sys.argv[1]))
    lifeline.set_inheritable(False)
    asyncio.run(serve(lifeline))
