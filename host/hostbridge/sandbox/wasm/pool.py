"""Guests on this machine: workers forked from one template, a few of them kept ready."""

import asyncio
import collections
import contextlib
import os
import time
from collections.abc import Awaitable
from pathlib import Path
from typing import Any

from hostbridge_protocol import packets, values
from hostbridge_protocol.envelopes import Envelope
from hostbridge_protocol.errors import HostError

from ...broker.port import Port
from ...config import MB, SandboxConfig
from ...processes import recipes
from ...processes.template import ForkTemplate
from ...util.tasks import Tasks
from ..backend import Guest, GuestSpec, OnOutput, OnStep, Prepared
from ..link import WorkerLink

_CORES = os.cpu_count() or 1
_READY = 3  # one serves while the others make their next guests
_MOST_IDLE = _CORES + 2
# A burst of short Runs is done soonest by a few workers, each used many times. A Run that lasts longer
# than this may be waiting and not computing, so it stops holding others back.
_SHORT_RUN_S = 0.02
_RENEWAL_S = 0.004


class _PooledGuest:
    def __init__(self, pool: "Pool", link: WorkerLink, spec: GuestSpec, artifact_sha256: str) -> None:
        self.evidence = {"backend": "wasmtime", "worker_pid": link.child.pid, "artifact_sha256": artifact_sha256}
        self.snapshot = link.snapshot
        self._pool = pool
        self._link = link
        self._spec = spec
        self._replaced = False
        self._turn = asyncio.get_running_loop().call_later(_SHORT_RUN_S, self._end_turn) if _reusable(spec) else None

    async def execute(self, request: values.Packed, port: Port, on_output: OnOutput, last: bool) -> Envelope:
        replace = last and _reusable(self._spec)
        data = await self._link.execute(request, port, on_output, packets.REPLACE if replace else packets.KEEP)
        self._replaced = replace
        return data

    async def close(self) -> None:
        self._end_turn()
        if self._replaced:
            self._link.detach()
            self._pool.take_back(self._link, self._spec)
        else:
            await self._link.end()

    def _end_turn(self) -> None:
        if self._turn:
            self._turn.cancel()
            self._turn = None
            self._pool.turns.release()


class Pool:
    def __init__(self, config: SandboxConfig) -> None:
        self.template = ForkTemplate(recipes.guests(config.packages))
        self.turns = asyncio.Semaphore(_MOST_IDLE)
        self._config = config
        self._idle: dict[Path | None, collections.deque[WorkerLink]] = collections.defaultdict(collections.deque)
        self._chores = Tasks()
        self._runs = 0
        self._last_back = 0.0

    async def prepare(self, on_step: OnStep | None = None) -> Prepared:
        server = await self.template.server(on_step)
        return Prepared(server.folder, server.ready.result()["artifact_sha256"])

    async def acquire(self, spec: GuestSpec) -> Guest:
        sha256 = (await self.prepare()).artifact_sha256
        if not _reusable(spec):
            return _PooledGuest(self, await self._fork(spec), spec, sha256)
        await self.turns.acquire()
        try:
            idle = self._idle[spec.image]
            while idle and idle[0].child.stream.closed:
                self._in_background(idle.popleft().end())
            # The last used has the warmest caches, if it has had time to make its next guest; else the
            # longest idle is the likeliest to have one ready.
            take = (
                idle.pop
                if time.monotonic() - self._last_back > _RENEWAL_S and idle and not idle[-1].child.stream.closed
                else idle.popleft
            )
            return _PooledGuest(self, take() if idle else await self._fork(spec), spec, sha256)
        except BaseException:
            self.turns.release()
            raise

    def take_back(self, link: WorkerLink, spec: GuestSpec) -> None:
        idle = self._idle[spec.image]
        idle.append(link)
        self._runs, self._last_back = self._runs + 1, time.monotonic()
        if len(idle) > _MOST_IDLE:
            self._in_background(idle.pop().end())
        elif len(idle) < _READY and self._runs > 1 and not self._chores:  # a single Run needs no spare
            self._in_background(self._add_spare(spec))
        if spec.image or len(self._idle) > 1:
            self._drop_released_images()

    async def close(self) -> None:
        await self.template.close()
        await self._chores.wait()
        for idle in self._idle.values():
            while idle:
                idle.pop().child.release()

    async def _fork(self, spec: GuestSpec) -> WorkerLink:
        config = self._config

        def setup(folder: Path) -> dict[str, Any]:
            workspace = {"/workspace": str(spec.workspace)} if spec.workspace else {}
            return {
                "folders": {"/tmp": str(folder / "tmp"), **workspace},
                "image": spec.image and str(spec.image),
                "makes_image": spec.makes_image,
                "rehearses": spec.cell_s is None,  # an agent's guest has a model's reply to wait for anyway
                "memory_bytes": config.memory_mb * MB,
                "max_bytes": int(config.files.max_mb * MB),
                "max_files": config.files.max_files,
                "cpu_s": (spec.cell_s or config.timeout_s) * 1.25 + 0.5,
            }

        return await WorkerLink.fork(await self.template.server(), config, setup)

    async def _add_spare(self, spec: GuestSpec) -> None:
        link = await self._fork(spec)
        self._idle[spec.image].append(link)

    def _drop_released_images(self) -> None:
        for image in [image for image in self._idle if image and not image.exists()]:
            for link in self._idle.pop(image):
                self._in_background(link.end())

    def _in_background(self, chore: Awaitable[None]) -> None:
        async def quietly() -> None:
            with contextlib.suppress(HostError, OSError):  # the next Run meets the cause, and reports it
                await chore

        self._chores.spawn(quietly())


def _reusable(spec: GuestSpec) -> bool:
    """Whether the worker can go on to host another guest."""
    return spec.workspace is None and spec.cell_s is None and not spec.makes_image
