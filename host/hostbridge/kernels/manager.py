"""jupyter_client's KernelManager, with a provisioner that forks kernels from a template and talks over IPC."""

import asyncio
import contextlib
import os
import signal
from pathlib import Path
from typing import Any

import zmq.asyncio
from jupyter_client.connect import KernelConnectionInfo
from jupyter_client.kernelspec import KernelSpec
from jupyter_client.manager import AsyncKernelManager
from jupyter_client.provisioning.provisioner_base import KernelProvisionerBase

from hostbridge_protocol import packets, values
from hostbridge_protocol.errors import HostError
from hostbridge_protocol.text import clip

from ..processes import system
from ..processes.template import ChildProcess, ForkTemplate
from ..util.files import remove_tree
from ..util.threads import in_thread

START_S = 120
_SPEC = KernelSpec(display_name="hostbridge", language="python", interrupt_mode="signal")


class ForkProvisioner(KernelProvisionerBase):
    """`setup` holds either a person's `env` and `cwd`, or an agent's confinement `policy`."""

    template: ForkTemplate
    setup: dict[str, Any]
    child: ChildProcess | None = None
    folder: Path | None = None
    scratch: Path
    _removal: asyncio.Task[None] | None = None
    info: dict[str, Any]
    last_words = ""
    imported_mb = 0  # of modules that it shares with its template

    @property
    def has_process(self) -> bool:
        return self.child is not None and not self.child.exited.done()

    async def pre_launch(self, **kwargs: Any) -> dict[str, Any]:
        return {"cmd": []}

    async def launch_kernel(self, cmd: list[str], **kwargs: Any) -> KernelConnectionInfo:
        manager = self.parent
        assert isinstance(manager, AsyncKernelManager)
        server = await self.template.server()
        self.folder, self.imported_mb = server.new_folder(), server.ready.result()["imported_mb"]
        sockets, self.scratch = self.folder / "ipc", self.folder / "scratch"
        sockets.mkdir()
        manager.ip, manager.connection_file = str(sockets / "k"), str(sockets / "kernel.json")
        manager.write_connection_file()
        places = {"connection_file": manager.connection_file, "scratch": str(self.scratch)}
        self.child = child = await server.fork(self.setup | places, 1 << 16)
        child.exited.add_done_callback(self._free_the_disk)
        child.on_output = self._remember
        # The kernel speaks on its lifeline once its sockets are bound, so nothing has to poll or reconnect.
        bound: asyncio.Future[packets.Packet] = asyncio.get_running_loop().create_future()
        child.stream.listen(lambda packet: None if bound.done() else bound.set_result(packet), lambda error: None)
        either: list[asyncio.Future[Any]] = [bound, child.exited]
        await asyncio.wait(either, timeout=START_S, return_when=asyncio.FIRST_COMPLETED)
        if not bound.done() or child.exited.done():
            await child.end()
            raise HostError(f"the kernel did not start: {self.cause_of_death()}", "start_failed")
        self.info = values.loads(bound.result().text)
        return manager.get_connection_info()

    async def poll(self) -> int | None:
        return None if self.has_process else await self.wait()

    async def wait(self) -> int | None:
        return await asyncio.shield(self.child.exited) if self.child else 0

    async def send_signal(self, signum: int) -> None:
        if self.child:
            self.child.send_signal(signum)

    async def kill(self, restart: bool = False) -> None:
        await self.send_signal(signal.SIGKILL)
        await self.wait()

    async def terminate(self, restart: bool = False) -> None:
        await self.send_signal(signal.SIGTERM)

    async def cleanup(self, restart: bool = False) -> None:
        if self.child:
            await self.child.end()
        if self._removal:
            await self._removal
        if folder := self.folder:
            await in_thread(lambda: remove_tree(folder))

    def cause_of_death(self) -> str:
        assert self.child is not None
        self.child.drain()
        cause = self.child.killed_for or f"it {system.describe_exit(self.child.exited.result())}"
        return f"{cause}; its last output was:\n{self.last_words}" if self.last_words.strip() else cause

    def _free_the_disk(self, exited: object) -> None:
        """A kernel that was ended for a limit between two cells is not closed until the next."""

        def remove() -> None:
            with contextlib.suppress(OSError):  # `cleanup` tries again
                remove_tree(self.scratch)

        if self.child and self.child.killed_for:
            self._removal = asyncio.create_task(in_thread(remove))

    def _remember(self, name: str, text: str) -> None:
        if name == "stderr":
            self.last_words = clip(self.last_words + text, 2000)


class KernelManager(AsyncKernelManager):
    provisioner: ForkProvisioner

    def __init__(self, template: ForkTemplate, setup: dict[str, Any]) -> None:
        super().__init__(
            transport="ipc", context=zmq.asyncio.Context.instance(), autorestart=False, shutdown_wait_time=4
        )
        self.session.key = os.urandom(32).hex().encode()
        self.provisioner = ForkProvisioner(kernel_spec=_SPEC, parent=self)
        self.provisioner.template, self.provisioner.setup = template, setup

    @property
    def kernel_spec(self) -> KernelSpec:
        return _SPEC
