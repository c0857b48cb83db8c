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

from ..broker import printing
from ..config import Config, ConfigError, sources
from ..kernels.approvals import KernelAsker
from ..kernels.bridge import Bridge
from ..processes.streams import PacketStream
from ..records.events import SettingsChanged
from ..runtimes.here import PersonPort
from ..util.secrets import redact
from . import leaving
from .gate import Gate
from .host import Host


async def _open_host(exits: contextlib.AsyncExitStack, asker: KernelAsker) -> Host:
    try:
        return await exits.enter_async_context(Host(sources.load(), approver=asker.approve))
    except ConfigError as error:  # nobody reads this log; each cell tries again, and is told
        logging.getLogger("hostbridge").error("%s", redact(str(error)))
        return await exits.enter_async_context(Host(sources.Loaded(Config(), []), approver=asker.approve))


async def serve(lifeline: socket.socket) -> None:
    heard: asyncio.Queue[Any] = asyncio.Queue()
    PacketStream(lifeline).listen(heard.put_nowait, lambda error: heard.put_nowait(None))
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, heard.put_nowait, None)
    asker = KernelAsker()
    leaving.watch(lifeline)
    async with contextlib.AsyncExitStack() as exits:
        exits.callback(leaving.soon)
        host = await _open_host(exits, asker)
        if (details := await heard.get()) is None:
            return

        def greeting() -> dict[str, Any]:
            return {"skills": host.skills.index(with_folders=True), "keys": host.key_variables, "follows_file": True}

        port = PersonPort(Gate(host.broker, host.settings, host.edits, host.problems, follows=True), host.here)
        bridge = Bridge(values.loads(details.text), port, {**greeting(), "if_vacant": True})
        bridge.on_answer, asker.tell, host.settings.ask = asker.hear, bridge.tell, asker.ask
        host.events.listen(SettingsChanged, lambda _: bridge.tell(envelopes.event("greeting", greeting())))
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
