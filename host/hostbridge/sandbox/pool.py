"""Guests on this machine: workers forked from one template, a few of them kept ready."""

import asyncio
import collections
import contextlib
import os
from functools import partial
from pathlib import Path
from typing import Any

from hostbridge_protocol import packets, values
from hostbridge_protocol.envelopes import Envelope
from hostbridge_protocol.errors import HostError

from .. import paths
from ..broker import Port
from ..config import SandboxConfig, WorkspaceConfig
from ..processes import system
from ..processes.files import remove_tree
from ..processes.template import Child, Template
from ..threads import in_thread
from .backend import Guest, OnOutput, OnStep
from .quota import EXIT_CPU, EXIT_DISK

MB = 1 << 20
_READY = 2  # one serves while the other makes its next guest
_MOST_IDLE = (os.cpu_count() or 1) + 2
_WORKER_ENV = {"TOKIO_WORKER_THREADS": "1", "MALLOC_ARENA_MAX": "1"}


class WorkerLink:
    """The host's side of one worker: it turns packets into broker calls, and the worker's end into a reason."""

    def __init__(self, child: Child, folder: Path, config: SandboxConfig) -> None:
        self.child = child
        self.folder = folder
        self._config = config
        self._port: Port | None = None
        self._outcome: asyncio.Future[packets.Packet | HostError | None] | None = None
        child.stream.listen(self._hear, self._resolve)

    async def execute(self, request: values.Packed, port: Port, on_output: OnOutput, after: int) -> Envelope:
        self._port, self.child.on_output = port, on_output
        self._outcome = asyncio.get_running_loop().create_future()
        self.child.stream.send(packets.encode(packets.EXECUTE, after, *request))
        outcome = None if self.child.stream.closed else await self._outcome
        self.child.drain()
        if not isinstance(outcome, packets.Packet):
            raise (self._oversized() if outcome and outcome.code == "too_large" else outcome or await self._loss())
        data = values.unpack(outcome.text, outcome.buffers)
        if outcome.kind == packets.FAULT:
            raise HostError(str(data.get("error")), str(data.get("code")))
        return data

    def detach(self) -> None:
        """Let nothing more of the last user's reach the worker, nor anything of the worker's reach them."""
        self._port = self._outcome = None
        self.child.on_output = lambda name, text: None

    async def end(self) -> None:
        await self.child.end()
        self._resolve(None)
        await in_thread(partial(remove_tree, self.folder))

    def _hear(self, packet: packets.Packet) -> None:
        if packet.kind in (packets.RETURNED, packets.FAULT):
            self._resolve(packet)
        elif self._port and packet.kind == packets.CALL:
            data = values.unpack(packet.text, packet.buffers)
            data.pop("cell", None)  # the host knows better
            self._port.submit(str(packet.number), data, partial(self._reply, self._port))
        elif self._port and packet.kind == packets.CANCEL:
            self._port.cancel(str(packet.number))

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
            return disk_limit(self._config.workspace or WorkspaceConfig())
        if code == EXIT_CPU:
            return HostError("the guest used up its CPU time", "timeout")
        return HostError(f"the guest's worker {system.describe_exit(code)}", "worker_lost")


def disk_limit(limits: WorkspaceConfig) -> HostError:
    return HostError(
        f"the files are past the limits of {limits.max_mb:g} MB (sandbox.workspace.max_mb), "
        f"{limits.max_files:,} entries (max_files), 64 nested folders or 200 open at once",
        "disk_limit",
    )


def worker_setup(config: SandboxConfig, folder: Path, workspace: Path | None, cpu_s: float | None) -> dict[str, Any]:
    limits = config.workspace or WorkspaceConfig()
    return {
        "folders": {"/tmp": str(folder / "tmp")} | ({"/workspace": str(workspace)} if workspace else {}),
        "memory_bytes": config.memory_mb * MB,
        "max_bytes": int(limits.max_mb * MB),
        "max_files": limits.max_files,
        "cpu_s": (cpu_s or config.timeout_s) * 1.25 + 0.5,
    }


class _PooledGuest:
    def __init__(self, pool: "Pool", link: WorkerLink, evidence: dict[str, Any], reusable: bool) -> None:
        self.evidence = evidence
        self._pool = pool
        self._link = link
        self._reusable = reusable
        self._replaced = False

    async def execute(self, request: values.Packed, port: Port, on_output: OnOutput, last: bool) -> Envelope:
        replace = last and self._reusable
        data = await self._link.execute(request, port, on_output, packets.REPLACE if replace else packets.KEEP)
        self._replaced = replace
        return data

    async def close(self) -> None:
        if self._replaced:
            self._link.detach()
            self._pool.take_back(self._link)
        else:
            await self._link.end()


class Pool:
    def __init__(self, config: SandboxConfig, *, keep_ready: bool = True) -> None:
        self._config = config
        self._keep_ready = keep_ready
        self.template = Template(f"{__package__}.worker", [str(paths.cache()), *config.packages], _WORKER_ENV)
        self._idle: collections.deque[WorkerLink] = collections.deque()
        self._chores: set[asyncio.Task[None]] = set()

    async def prepare(self, on_step: OnStep | None = None) -> Path:
        return (await self.template.server(on_step)).folder

    async def acquire(self, workspace: Path | None = None, cpu_s: float | None = None) -> Guest:
        facts = (await self.template.server()).ready.result()
        reusable = workspace is None and cpu_s is None
        while self._idle and self._idle[0].child.stream.closed:
            self._in_background(self._idle.popleft().end())
        # The longest idle is the likeliest to have its next guest ready.
        link = self._idle.popleft() if reusable and self._idle else await self._fork(workspace, cpu_s)
        return _PooledGuest(self, link, {"backend": "wasmtime", "worker_pid": link.child.pid, **facts}, reusable)

    def take_back(self, link: WorkerLink) -> None:
        if len(self._idle) >= _MOST_IDLE:
            self._in_background(link.end())
            return
        self._idle.append(link)
        if self._keep_ready and len(self._idle) < _READY and not self._chores:
            self._in_background(self._add_spare())

    async def close(self) -> None:
        await self.template.close()
        await asyncio.gather(*self._chores)
        while self._idle:
            self._idle.pop().child.release()

    async def _fork(self, workspace: Path | None, cpu_s: float | None) -> WorkerLink:
        server = await self.template.server()
        folder = server.new_folder()
        try:
            setup = worker_setup(self._config, folder, workspace, cpu_s)
            return WorkerLink(await server.fork(setup, int(self._config.max_result_mb * MB)), folder, self._config)
        except BaseException:
            with contextlib.suppress(OSError):
                remove_tree(folder)
            raise

    async def _add_spare(self) -> None:
        self._idle.append(await self._fork(None, None))

    def _in_background(self, chore: Any) -> None:
        async def quietly() -> None:
            with contextlib.suppress(HostError, OSError):  # the next Run meets the cause, and reports it
                await chore

        task = asyncio.create_task(quietly())
        self._chores.add(task)
        task.add_done_callback(self._chores.discard)
