"""The actor on each node. It runs guests and kernels as the host would, and relays their calls to the host."""

import asyncio
import contextlib
import dataclasses
import os
import shutil
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from hostbridge_protocol import envelopes, values
from hostbridge_protocol.envelopes import Envelope
from hostbridge_protocol.errors import HostError

from ..broker.backlog import Send
from ..config import SandboxConfig
from ..processes import confinement, recipes
from ..processes.template import ForkTemplate
from ..records.cells import CellStatus
from ..runtimes.kernel import ConfinedKernels, KernelRuntime
from ..runtimes.libraries import Libraries
from ..runtimes.runtime import RuntimeSpec
from ..sandbox.backend import Guest, GuestSpec
from ..sandbox.run.service import Backends
from ..sandbox.wasm import artifact
from ..util import paths
from ..util.files import remove_tree
from ..util.threads import in_thread
from . import archives
from .peer import Peer

_MOST_PIECES = 256  # of contexts, at 4 MB each


class _Relay:
    """The port of one guest or kernel. A piece of a context is fetched from the host once for the whole node."""

    def __init__(self, node: "Node", key: int) -> None:
        self.sends: dict[str, Send] = {}
        self._node = node
        self._key = key

    def submit(self, call_id: str, data: Envelope, send: Send) -> None:
        try:
            if data.get("type") != "context.read":
                self._forward(call_id, data, send)
            else:
                self._read_context(call_id, data, send)
        except values.UnsendableError as error:
            send(call_id, values.pack(envelopes.failure(HostError(str(error), "invalid_arguments"))))

    def cancel(self, call_id: str) -> None:
        if self.sends.pop(call_id, None):
            self._node.peer.tell("cancel", key=self._key, call_id=call_id)

    def cancel_all(self) -> None:
        for call_id in list(self.sends):
            self.cancel(call_id)

    def _forward(self, call_id: str, data: Envelope, send: Send) -> None:
        self._node.peer.tell("submit", key=self._key, call_id=call_id, data=data)
        self.sends.setdefault(call_id, send)

    def _read_context(self, call_id: str, data: Envelope, send: Send) -> None:
        # The handle is the content's hash, which only one who was given the context can know.
        name, pieces = repr(data.get("payload")), self._node.pieces
        if (piece := pieces.get(name)) is None:
            if len(pieces) >= _MOST_PIECES:
                del pieces[next(iter(pieces))]
            pieces[name] = piece = self._node.peer.tasks.spawn(self._node.peer.ask("fetch", key=self._key, data=data))

        def hand_on(fetch: asyncio.Future[Any]) -> None:
            if not fetch.exception():
                send(call_id, tuple(fetch.result()))
                return
            # It failed for the one who asked first, who may have ended. The host says why, if it fails again.
            pieces.pop(name, None)
            self._forward(call_id, data, send)

        piece.add_done_callback(hand_on)


class Node:
    async def open(self, settings: dict[str, Any]) -> str | None:
        """Returns the name of the artifact that this node lacks, if it lacks it."""
        self.peer = Peer(self)
        self.pieces: dict[str, asyncio.Future[Any]] = {}
        self._config = config = SandboxConfig.model_validate(settings["sandbox"])
        self._backends = Backends(config)
        self._template = ForkTemplate(recipes.kernels(settings["imports"] or ()))
        self._libraries = Libraries()
        policy = confinement.Policy(**settings["policy"])
        hidden = [*policy.hidden, str(paths.home()), str(paths.cache())]
        libraries = self._libraries if settings["imports"] is None else None
        self._kernels = ConfinedKernels(self._template, policy._replace(hidden=hidden), libraries)
        self._relays: dict[int, _Relay] = {}
        self._guests: dict[int, tuple[Guest, Path | None]] = {}
        self._runtimes: dict[int, KernelRuntime] = {}
        self._starting: dict[int, asyncio.Task[Any] | None] = {}
        self._artifact = await in_thread(partial(artifact.locate, paths.cache(), config.packages))
        return None if self._artifact.exists() else self._artifact.name

    async def push(self, batch: list[bytes]) -> None:
        self.peer.hear(batch)

    async def pull(self) -> list[bytes]:
        return await self.peer.next_batch()

    async def on_install(self, archive: bytes) -> None:
        """The worker verifies it like any other, and builds its own if it is of no use here."""

        def install() -> None:
            draft = self._artifact.with_name(f"{self._artifact.name}.{os.getpid()}")
            try:
                archives.unpack(archive, draft)
                with contextlib.suppress(OSError):  # another host was quicker
                    draft.rename(self._artifact)
            finally:
                shutil.rmtree(draft, ignore_errors=True)

        await in_thread(install)

    async def on_keep_image(self, name: str, data: bytes) -> None:
        await in_thread(partial(Path.write_bytes, (await self._backends.pool.prepare()).scratch / name, data))

    async def on_acquire(
        self, key: int, native: bool, archive: bytes | None, image: str | None, makes_image: bool, cell_s: float | None
    ) -> dict[str, Any]:
        backend = self._backends.choose(native)
        with self._cancellable(key):
            scratch = (await backend.prepare()).scratch
            workspace = None if archive is None else scratch / f"workspace-{key}"
            if archive and workspace:
                await in_thread(partial(archives.unpack, archive, workspace))
            guest = await backend.acquire(GuestSpec(workspace, scratch / image if image else None, makes_image, cell_s))
        self._guests[key], self._relays[key] = (guest, workspace), _Relay(self, key)
        return guest.evidence

    async def on_execute(self, key: int, text: bytes, buffers: list[bytes], last: bool) -> Envelope:
        def on_output(name: str, text: str) -> None:
            self.peer.tell("output", key=key, name=name, text=text)

        report = await self._guests[key][0].execute((text, buffers), self._relays[key], on_output, last)
        try:
            values.pack(report)
        except values.UnsendableError as error:
            raise HostError(str(error), "protocol_error") from None
        return report

    async def on_snapshot(self, key: int) -> bytes:
        file = (await self._backends.pool.prepare()).scratch / f"snapshot-{key}"
        try:
            await self._guests[key][0].snapshot(file)
            return await in_thread(file.read_bytes)
        finally:
            file.unlink(missing_ok=True)

    async def on_close_guest(self, key: int, with_files: bool) -> dict[str, Any]:
        await self._stop_starting(key)
        if key not in self._guests:
            return {}
        guest, workspace = self._guests.pop(key)
        del self._relays[key]
        closed: dict[str, Any] = {"archive": None}
        try:
            await guest.close()
            if workspace and with_files:
                closed["archive"] = await in_thread(partial(archives.pack, workspace, self._config.files))
        finally:
            if workspace:
                await in_thread(partial(remove_tree, workspace))
        return {**closed, "evidence": guest.evidence}

    async def on_start_kernel(self, key: int, spec: list[Any]) -> None:
        if reason := confinement.why_not():
            raise HostError(f"the node cannot run the kernel runtime: {reason}", "start_failed")
        self._runtimes[key], self._relays[key] = KernelRuntime(self._kernels), _Relay(self, key)
        with self._cancellable(key):
            await self._runtimes[key].start(self._relays[key], RuntimeSpec(*spec))

    async def on_run_cell(self, key: int, code: str) -> tuple[dict[str, Any], bool]:
        runtime = self._runtimes[key]
        return dataclasses.asdict(await runtime.execute(code)), runtime.holds_anything

    async def on_operate(self, key: int, request: Envelope) -> Envelope:
        return await self._runtimes[key].operate(request)

    async def on_time_out(self, key: int, status: CellStatus) -> None:
        await self._runtimes[key].time_out(status)

    async def on_close_kernel(self, key: int) -> None:
        if runtime := self._runtimes.pop(key, None):
            del self._relays[key]
            await self._stop_starting(key)
            await runtime.close()

    def on_reply(self, key: int, call_id: str, text: bytes, buffers: list[bytes], last: bool) -> None:
        relay = self._relays.get(key)
        if relay and (send := relay.sends.get(call_id)):
            if last:
                del relay.sends[call_id]
            send(call_id, (text, buffers))

    async def on_close(self) -> None:
        await self._kernels.close()
        await self._libraries.close()
        await self._template.close()
        await self._backends.close()

    @contextlib.contextmanager
    def _cancellable(self, key: int) -> Iterator[None]:
        """The host may close a guest or kernel that is still starting."""
        self._starting[key] = asyncio.current_task()
        try:
            yield
        finally:
            del self._starting[key]

    async def _stop_starting(self, key: int) -> None:
        if starting := self._starting.get(key):
            starting.cancel()
            await asyncio.wait([starting])
