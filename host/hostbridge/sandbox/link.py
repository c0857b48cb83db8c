"""The host's side of one worker: packets become broker calls, and the worker's end becomes a reason."""

import asyncio
import contextlib
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import IO, Any, Self

from hostbridge_protocol import packets, values
from hostbridge_protocol.envelopes import Envelope
from hostbridge_protocol.errors import ForeignCode, HostError

from ..broker.backlog import Backlog
from ..broker.port import Port
from ..config import MB, SandboxConfig
from ..processes import system
from ..processes.template import ChildProcess, ForkServer
from ..util.files import remove_tree
from ..util.threads import in_thread
from .backend import OnOutput
from .workspace.quota import EXIT_CPU, EXIT_DISK


class WorkerLink:
    def __init__(self, child: ChildProcess, folder: Path, config: SandboxConfig) -> None:
        self.child = child
        self.folder = folder
        self._config = config
        self._port: Port | None = None
        self._outcome: asyncio.Future[packets.Packet | HostError | None] | None = None
        self._image: IO[bytes] | None = None
        child.stream.listen(self._hear, self._resolve)

    @classmethod
    async def fork(cls, server: ForkServer, config: SandboxConfig, setup: Callable[[Path], dict[str, Any]]) -> Self:
        folder = server.new_folder()
        try:
            return cls(await server.fork(setup(folder), int(config.max_result_mb * MB)), folder, config)
        except BaseException:
            with contextlib.suppress(OSError):
                remove_tree(folder)
            raise

    async def execute(self, request: values.Packed, port: Port, on_output: OnOutput, after: int) -> Envelope:
        self._port, self.child.on_output = port, on_output
        self._replies = Backlog(partial(self._reply, port), lambda: self.child.stream.unsent_bytes, self.child.kill_for)
        return await self._exchange(packets.encode(packets.EXECUTE, after, *request))

    async def snapshot(self, file: Path) -> None:
        with file.open("xb") as self._image:
            await self._exchange(packets.encode(packets.SNAPSHOT))

    async def renew(self) -> None:
        """Have the worker drop a guest that is not running, with its files, and make a fresh one."""
        self.detach()
        await self._exchange(packets.encode(packets.SETUP))

    def detach(self) -> None:
        """Let nothing more of the last user's reach the worker, nor anything of the worker's reach them."""
        self._port = self._outcome = None
        self.child.on_output = lambda name, text: None

    async def end(self) -> None:
        await self.child.end()
        self._resolve(None)
        await in_thread(partial(remove_tree, self.folder))

    async def _exchange(self, packet: bytes) -> Envelope:
        self._outcome = asyncio.get_running_loop().create_future()
        self.child.stream.send(packet)
        outcome = None if self.child.stream.closed else await self._outcome
        self.child.drain()
        if not isinstance(outcome, packets.Packet):
            raise self._oversized() if outcome and outcome.code == "too_large" else outcome or await self._loss()
        data = values.unpack(outcome.text, outcome.buffers)
        if outcome.kind == packets.FAULT:
            raise HostError(str(data.get("error")), ForeignCode(str(data.get("code"))))
        return data

    def _hear(self, packet: packets.Packet) -> None:
        if packet.kind == packets.CALL and self._port:
            data = values.unpack(packet.text, packet.buffers)
            data.pop("cell", None)  # the host knows better
            self._port.submit(str(packet.number), data, self._replies)
        elif packet.kind in (packets.RETURNED, packets.FAULT):
            self._resolve(packet)
        elif packet.kind == packets.CANCEL and self._port:
            self._port.cancel(str(packet.number))
        elif packet.kind == packets.SNAPSHOT and self._image and not self._image.closed:
            try:
                self._image.write(packet.text)
            except OSError as error:
                raise HostError(f"cannot write the image: {error.strerror}", "publish_failed") from None

    def _reply(self, port: Port, call_id: str, packed: values.Packed) -> None:
        if port is self._port:
            self.child.stream.send(packets.encode(packets.REPLY, int(call_id), *packed))

    def _resolve(self, outcome: packets.Packet | HostError | None) -> None:
        if self._outcome and not self._outcome.done():
            self._outcome.set_result(outcome)

    def _oversized(self) -> HostError:
        limit = self._config.max_result_mb
        return HostError(f"the guest's result or call is larger than sandbox.max_result_mb ({limit:g})", "too_large")

    async def _loss(self) -> HostError:
        await asyncio.wait([self.child.exited], timeout=1)  # its socket closes a moment before it has exited
        code = await self.child.end()
        if code == EXIT_DISK:
            return self._config.files.exceeded()
        if code == EXIT_CPU:
            return HostError("the guest used up its CPU time", "timeout")
        cause = self.child.killed_for or f"it {system.describe_exit(code)}"
        return HostError(f"the guest's worker is gone: {cause}", "worker_lost")
