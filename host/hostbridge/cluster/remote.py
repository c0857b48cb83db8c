"""The host's stand-ins for one node, and for the guests and kernels on it."""

import asyncio
import contextlib
import itertools
import os
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path
from typing import Any

import ray

from hostbridge_protocol import envelopes, values
from hostbridge_protocol.envelopes import Envelope
from hostbridge_protocol.errors import HostError

from ..broker.port import Port
from ..config import WorkspaceConfig
from ..records.cells import Cell, CellError, CellStatus, Collector
from ..runtimes.runtime import RuntimeLostError, RuntimeSpec
from ..sandbox.backend import GuestSpec, MachineLostError, OnOutput
from ..util.files import remove_tree
from ..util.threads import in_thread, to_the_end
from . import archives
from .peer import Peer

_CLOSE_S = 10


class RemoteNode:
    def __init__(self, node_id: str, actor: Any, lacks: str | None) -> None:
        self.id = node_id
        self.lacks = lacks  # the name of an artifact
        self.peer = Peer(self)
        self.ports: dict[int, Port | None] = {}  # one entry for each guest or kernel there
        self.outputs: dict[int, OnOutput] = {}
        self._actor = actor
        self._keys = itertools.count()
        self._sent: dict[str, asyncio.Task[None]] = {}
        for step in (self._push, self._pull):
            self.peer.tasks.spawn(self._pump(step))

    def reserve(self) -> int:
        self.ports[key := next(self._keys)] = None
        return key

    async def send_once(self, name: str, send: Callable[[], Awaitable[None]]) -> None:
        async def sending() -> None:
            try:
                await send()
            except BaseException:
                del self._sent[name]
                raise

        if name not in self._sent:
            self._sent[name] = self.peer.tasks.spawn(sending())
        await asyncio.shield(self._sent[name])

    async def close(self) -> None:
        with contextlib.suppress(HostError, TimeoutError):
            await asyncio.wait_for(self.peer.ask("close"), _CLOSE_S)
        self.peer.lose(MachineLostError("the session is closed"))
        await self.peer.tasks.close()
        ray.kill(self._actor)

    def on_submit(self, key: int, call_id: str, data: Envelope) -> None:
        def reply(call_id: str, packed: values.Packed) -> None:
            last = packed[0].startswith((b'{"status":"ok"', b'{"status":"error"'))
            self.peer.tell("reply", key=key, call_id=call_id, text=packed[0], buffers=packed[1], last=last)

        if port := self.ports.get(key):
            port.submit(call_id, data, reply)

    async def on_fetch(self, key: int, data: Envelope) -> values.Packed:
        replies: asyncio.Queue[values.Packed] = asyncio.Queue()
        if (port := self.ports.get(key)) is None:
            raise HostError("the caller has ended", "cancelled")
        port.submit(os.urandom(8).hex(), data, lambda _, packed: replies.put_nowait(packed))
        packed = await asyncio.wait_for(replies.get(), _CLOSE_S)
        if isinstance(outcome := envelopes.outcome(values.loads(packed[0])), HostError):
            raise outcome
        return packed

    def on_cancel(self, key: int, call_id: str) -> None:
        if port := self.ports.get(key):
            port.cancel(call_id)

    def on_output(self, key: int, name: str, text: str) -> None:
        if on_output := self.outputs.get(key):
            on_output(name, text)

    async def _push(self) -> None:
        await self._actor.push.remote(await self.peer.next_batch())

    async def _pull(self) -> None:
        self.peer.hear(await self._actor.pull.remote())

    async def _pump(self, step: Callable[[], Awaitable[None]]) -> None:
        """One batch at a time in each direction, which keeps the order. Nothing is ever sent twice."""
        try:
            while True:
                await step()
        except Exception as error:
            self.peer.lose(MachineLostError(f"the Ray node {self.id[:8]} is lost ({type(error).__name__})"))


class RemoteGuest:
    def __init__(self, node: RemoteNode, limits: WorkspaceConfig) -> None:
        self.evidence: dict[str, Any] = {"ray_node": node.id}
        self._node = node
        self._limits = limits
        self._key = node.reserve()
        self._workspace: Path | None = None
        self._returned = False

    async def open(self, spec: GuestSpec, native: bool, supply: Callable[[RemoteNode], Awaitable[None]]) -> None:
        ask, image = self._node.peer.ask, spec.image

        async def send_image() -> None:
            assert image is not None
            await ask("keep_image", name=image.name, data=await in_thread(image.read_bytes))

        try:
            if not native:
                await supply(self._node)
            if image:
                await self._node.send_once(image.name, send_image)
            self._workspace = spec.workspace
            archive = await to_the_end(partial(archives.pack, spec.workspace, self._limits)) if spec.workspace else None
            wanted = {"image": image and image.name, "makes_image": spec.makes_image, "cell_s": spec.cell_s}
            self.evidence |= await ask("acquire", key=self._key, native=native, archive=archive, **wanted)
        except BaseException:
            del self._node.ports[self._key]
            self._node.peer.tell("close_guest", key=self._key, with_files=False)
            raise

    async def execute(self, request: values.Packed, port: Port, on_output: OnOutput, last: bool) -> Envelope:
        self._node.ports[self._key], self._node.outputs[self._key] = port, on_output
        report: Envelope = await self._node.peer.ask(
            "execute", key=self._key, text=request[0], buffers=request[1], last=last
        )
        self._returned = last
        return report

    async def snapshot(self, file: Path) -> None:
        await to_the_end(partial(file.write_bytes, await self._node.peer.ask("snapshot", key=self._key)))

    async def close(self) -> None:
        if self._node.ports.pop(self._key, self) is self:
            return
        try:
            closed = await self._node.peer.ask("close_guest", key=self._key, with_files=self._returned)
        except MachineLostError:
            if self._returned and self._workspace:
                raise  # its files went with the node
            return
        finally:
            self._node.outputs.pop(self._key, None)
        self.evidence |= closed["evidence"]
        if self._workspace and closed["archive"]:
            await to_the_end(partial(remove_tree, self._workspace))
            await to_the_end(partial(archives.unpack, closed["archive"], self._workspace))


class RemoteKernel:
    def __init__(self, place: Callable[[], Awaitable[RemoteNode]]) -> None:
        self.holds_anything = False
        self._ended = False
        self._place = place
        self._node: RemoteNode | None = None
        self._key = 0

    @property
    def alive(self) -> bool:
        return self._node is not None and not self._node.peer.lost and not self._ended

    async def start(self, port: Port, spec: RuntimeSpec) -> None:
        self._node = node = await self._place()
        self._key = node.reserve()
        node.ports[self._key] = port
        await self._ask("start_kernel", spec=spec)

    async def execute(self, code: str, outputs: Collector | None = None) -> Cell:
        cell, self.holds_anything = await self._ask("run_cell", code=code)
        self._ended = cell["lost_state"]
        return Cell(**{**cell, "error": cell["error"] and CellError(**cell["error"])})

    async def operate(self, request: Envelope) -> Envelope:
        try:
            reply: Envelope = await self._ask("operate", request=request)
        except HostError as error:
            self._ended = error.code == "worker_lost"
            raise RuntimeLostError(str(error)) if self._ended else error from None
        return reply

    async def time_out(self, status: CellStatus = "timeout") -> None:
        with contextlib.suppress(MachineLostError):  # the cell itself reports that
            await self._ask("time_out", status=status)

    async def close(self) -> None:
        if self._node:
            del self._node.ports[self._key]
            with contextlib.suppress(MachineLostError):
                await self._ask("close_kernel")

    async def _ask(self, method: str, **arguments: Any) -> Any:
        assert self._node is not None
        return await self._node.peer.ask(method, key=self._key, **arguments)
