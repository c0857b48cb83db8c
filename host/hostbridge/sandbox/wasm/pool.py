"""Guests on this machine: workers forked from one template, a few of them kept ready."""

import asyncio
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
from ...processes.spares import Spares
from ...processes.template import ForkTemplate
from ...util.tasks import Tasks
from ..backend import Guest, GuestSpec, OnOutput, OnStep, Prepared
from ..link import WorkerLink

_CORES = os.cpu_count() or 1
_READY = 3  # one serves while the others make their next guests
_MOST_IDLE = _CORES + 2
_MOST_IDLE_FOR_AGENTS = 32  # they come many at once, and each keeps its worker while its model writes
# A burst of short Runs is done soonest by a few workers, each used many times. A Run that lasts longer
# than this may be waiting and not computing, so it stops holding others back.
_SHORT_RUN_S = 0.02
_RENEWAL_S = 0.004
_LONGEST_RENEWAL_S = 1
BUILD_AFTER_S = 2.0  # a host's start comes first, and one that ends sooner would lose the work


class _PooledGuest:
    def __init__(self, pool: "Pool", link: WorkerLink, spec: GuestSpec, artifact_sha256: str) -> None:
        self.evidence = {"backend": "wasmtime", "worker_pid": link.child.pid, "artifact_sha256": artifact_sha256}
        self.snapshot = link.snapshot
        self._pool = pool
        self._link = link
        self._spec = spec
        self._replaced = self._between_cells = self._closed = self._given_back = False
        self._closing = asyncio.Lock()
        self._turn = asyncio.get_running_loop().call_later(_SHORT_RUN_S, self._end_turn) if _is_short(spec) else None

    async def execute(self, request: values.Packed, port: Port, on_output: OnOutput, last: bool) -> Envelope:
        if self._closed:  # its worker may be serving another by now
            raise HostError("the guest has been ended", "worker_lost")
        replace, self._between_cells = last and _is_short(self._spec), False
        data = await self._link.execute(request, port, on_output, packets.REPLACE if replace else packets.KEEP)
        self._replaced, self._between_cells = replace, self._spec.cell_s is not None
        return data

    async def close(self) -> None:
        self._end_turn()
        renews, self._closed = self._between_cells and not self._closed and _reusable(self._spec), True
        async with self._closing:
            try:
                if renews:
                    with contextlib.suppress(HostError, TimeoutError):
                        async with asyncio.timeout(_LONGEST_RENEWAL_S):
                            await self._link.renew()
                        self._replaced = True
            finally:
                if not self._replaced:
                    await self._link.end()
                elif not self._given_back:
                    self._given_back = True
                    self._link.detach()
                    self._pool.take_back(self._link, self._spec)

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
        self._idle: dict[GuestSpec, Spares[WorkerLink]] = {}
        self._chores = Tasks()
        self._ahead = Tasks()
        self._runs = 0
        self._last_back = 0.0

    def expect(self) -> None:
        """A guest is likely to be wanted, some time."""

        async def build() -> None:
            await asyncio.sleep(BUILD_AFTER_S)
            if not self.template.has_started:
                from . import ahead

                await ahead.build(self._config.packages)

        if not self._ahead:
            self._ahead.spawn(build())

    async def prepare(self, on_step: OnStep | None = None) -> Prepared:
        server = await self.template.server(on_step)
        return Prepared(server.folder, server.ready.result()["artifact_sha256"])

    async def acquire(self, spec: GuestSpec) -> Guest:
        sha256 = (await self.prepare()).artifact_sha256
        if not _is_short(spec):
            return _PooledGuest(self, self._spare(spec, newest=True) or await self._fork(spec), spec, sha256)
        await self.turns.acquire()
        try:
            # The last used has the warmest caches, if it has had time to make its next guest; else the
            # longest idle is the likeliest to have one ready.
            link = self._spare(spec, newest=time.monotonic() - self._last_back > _RENEWAL_S)
            return _PooledGuest(self, link or await self._fork(spec), spec, sha256)
        except BaseException:
            self.turns.release()
            raise

    def take_back(self, link: WorkerLink, spec: GuestSpec) -> None:
        count = self._keep(link, spec)
        if _is_short(spec):
            self._runs, self._last_back = self._runs + 1, time.monotonic()
            if count < _READY and self._runs > 1 and not self._chores:  # a single Run needs no spare
                self._in_background(self._add_spare(spec))
        if spec.image or len(self._idle) > 1:
            self._drop_released_images()

    async def close(self) -> None:
        await self._ahead.close()
        await self.template.close()
        await self._chores.wait()
        for idle in self._idle.values():
            while idle:
                idle.take().child.release()
            idle.clear()

    def _spare(self, spec: GuestSpec, newest: bool) -> WorkerLink | None:
        while idle := self._idle.get(spec):
            if not (link := idle.take(newest)).child.stream.closed:
                return link
            self._end(link)
        return None

    def _keep(self, link: WorkerLink, spec: GuestSpec) -> int:
        """Returns how many of its kind are idle."""
        if (idle := self._idle.get(spec)) is None:
            idle = self._idle[spec] = Spares(self._end)
        if len(idle) < (_MOST_IDLE if _is_short(spec) else _MOST_IDLE_FOR_AGENTS):
            idle.add(link)
        else:
            self._end(link)
        return len(idle)

    def _end(self, link: WorkerLink) -> None:
        self._in_background(link.end())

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
        self._keep(await self._fork(spec), spec)

    def _drop_released_images(self) -> None:
        for spec in [spec for spec in self._idle if spec.image and not spec.image.exists()]:
            self._idle.pop(spec).clear()

    def _in_background(self, chore: Awaitable[None]) -> None:
        async def quietly() -> None:
            with contextlib.suppress(HostError, OSError):  # the next Run meets the cause, and reports it
                await chore

        self._chores.spawn(quietly())


def _reusable(spec: GuestSpec) -> bool:
    """Whether the worker can go on to host another guest."""
    return spec.workspace is None and not spec.makes_image


def _is_short(spec: GuestSpec) -> bool:
    """Whether it is a plain Run."""
    return spec.cell_s is None and _reusable(spec)
