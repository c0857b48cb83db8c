"""The native backend: ordinary CPython in a fresh process, confined as an agent's kernel is."""

import asyncio
import contextlib
from functools import partial
from pathlib import Path
from typing import Any

from hostbridge_protocol import packets, values
from hostbridge_protocol.envelopes import Envelope
from hostbridge_protocol.errors import HostError

from ...broker.port import Port
from ...config import MB, SandboxConfig
from ...processes import confinement, recipes, system
from ...processes.template import ForkTemplate
from ...processes.watch import Watch
from ...util import paths
from ...util.threads import in_thread
from ..backend import Guest, GuestSpec, OnOutput, OnStep, Prepared
from ..link import WorkerLink
from ..workspace.quota import exceeds

_DISK_TICK_S = 0.1
_GROUP_END_S = 5


class _NativeGuest:
    def __init__(self, link: WorkerLink, watch: Watch, config: SandboxConfig, folders: list[Path]) -> None:
        self.evidence: dict[str, Any] = {"backend": "native", "process_group": link.child.pid}
        self._link = link
        self._files = config.files
        self._too_full = partial(exceeds, folders, int(config.files.max_mb * MB), config.files.max_files)
        self._exits = contextlib.ExitStack()
        self._exits.enter_context(watch.over(link.child))
        self._disk_watch = asyncio.create_task(self._watch_disk())

    async def execute(self, request: values.Packed, port: Port, on_output: OnOutput, last: bool) -> Envelope:
        try:
            report = await self._link.execute(request, port, on_output, packets.KEEP)
        except HostError as error:
            if self._disk_watch.done():
                raise self._files.exceeded() from None
            # No worker stands between this code and the socket, so no reason that it gives is believed.
            honest = error.code in ("worker_lost", "too_large")
            raise HostError(str(error)[:2000], error.code if honest else "trap") from None
        if last:
            await self._link.child.end()
            if await in_thread(self._too_full):
                raise self._files.exceeded()
        return report

    async def snapshot(self, file: Path) -> None:
        raise HostError("a native process cannot be made into an image", "unsupported")

    async def close(self) -> None:
        self._disk_watch.cancel()
        self._exits.close()
        self.evidence.update(process_group_gone=False, scratch_removed=False)
        await self._link.child.end()
        async with asyncio.timeout(_GROUP_END_S):
            while system.group_exists(self._link.child.pid):
                system.kill_group(self._link.child.pid)
                await asyncio.sleep(0.002)
        self.evidence["process_group_gone"] = True
        await self._link.end()
        self.evidence["scratch_removed"] = True

    async def _watch_disk(self) -> None:
        await asyncio.sleep(_DISK_TICK_S)
        while not await in_thread(self._too_full):
            await asyncio.sleep(_DISK_TICK_S)
        self._link.child.send_signal()


class NativeBackend:
    def __init__(self, config: SandboxConfig) -> None:
        self._config = config
        self._template = ForkTemplate(recipes.NATIVE)
        hidden = [str(paths.home()), str(paths.cache())]
        self._policy = confinement.Policy([], [], hidden, False, config.memory_mb, config.files.max_mb)
        self._watch = Watch(self._policy)

    async def prepare(self, on_step: OnStep | None = None) -> Prepared:
        return Prepared((await self._template.server()).folder, "")

    async def acquire(self, spec: GuestSpec) -> Guest:
        config, workspace = self._config, [spec.workspace] if spec.workspace else []
        policy = self._policy._replace(write=list(map(str, workspace)))

        def setup(folder: Path) -> dict[str, Any]:
            return {"policy": policy._asdict(), "scratch": str(folder / "scratch"), "cpu_s": config.timeout_s}

        link = await WorkerLink.fork(await self._template.server(), config, setup)
        return _NativeGuest(link, self._watch, config, [link.folder / "scratch", *workspace])

    async def close(self) -> None:
        await self._template.close()
