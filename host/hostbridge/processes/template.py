"""The host's handle on a template process, and on the children forked from it."""

import asyncio
import collections
import contextlib
import itertools
import os
import signal
import socket
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from hostbridge_protocol import packets, values
from hostbridge_protocol.errors import HostError

from ..util.files import remove_tree
from ..util.tasks import Tasks
from ..util.threads import in_thread
from . import system
from .spawning import Recipe, spawn
from .streams import PacketStream, TextPipe

IDLE_S = 300.0  # a template that has had no child for this long is ended
_FORKS_IN_FLIGHT = 32  # far fewer requests than fit in the socket's buffer


class ChildProcess:
    """A forked process. Its owner sets `on_output` and listens to `stream`."""

    def __init__(self, channel: socket.socket, pipes: Sequence[int], max_packet_bytes: int) -> None:
        self.pid = 0
        self.killed_for: str | None = None
        self.exited: asyncio.Future[int] = asyncio.get_running_loop().create_future()
        self.on_output: Callable[[str, str], None] = lambda name, text: None
        self.stream = PacketStream(channel, max_packet_bytes)
        self._pipes = [self._pipe(fd, name) for fd, name in zip(pipes, ("stdout", "stderr"), strict=True)]

    def send_signal(self, number: int = signal.SIGKILL) -> None:
        """Signal the child's whole process group."""
        if self.pid and not self.exited.done():
            system.kill_group(self.pid, number)

    def kill_for(self, reason: str) -> None:
        self.killed_for = reason
        self.send_signal()

    def drain(self) -> None:
        for pipe in self._pipes:
            pipe.drain()

    async def end(self) -> int:
        """Kill the child if it still runs, take its last output and release its descriptors."""
        self.send_signal()
        try:
            return await asyncio.shield(self.exited)
        finally:
            self.drain()
            self.release()

    def release(self) -> None:
        self.stream.close()
        for pipe in self._pipes:
            pipe.close()

    def _pipe(self, fd: int, name: str) -> TextPipe:
        return TextPipe(fd, lambda text: self.on_output(name, text))


class _Fork(NamedTuple):
    """A request that the template has not answered."""

    child: ChildProcess
    started: asyncio.Future[None]
    far_ends: contextlib.ExitStack  # macOS may lose a descriptor that is closed while it is on its way


class ForkServer:
    """The conversation with one template process, from its loading to its end."""

    def __init__(self, control: socket.socket, folder: Path, on_step: Callable[[str], None]) -> None:
        self.folder = folder
        self.ready: asyncio.Future[dict[str, Any]] = asyncio.get_running_loop().create_future()
        self.ended = asyncio.Event()
        self.used = time.monotonic()
        self.step: str | None = None  # of its loading
        self._on_step = on_step
        self._control = PacketStream(control)
        self._control.listen(self._hear, self._on_end)
        self._forking: collections.deque[_Fork] = collections.deque()
        self._children: dict[int, ChildProcess] = {}
        self._slots = asyncio.Semaphore(_FORKS_IN_FLIGHT)
        self._names = itertools.count()

    def new_folder(self) -> Path:
        """A folder for one child, which the template removes at its own end if nobody has."""
        folder = self.folder / str(next(self._names))
        folder.mkdir()
        return folder

    async def fork(self, setup: Mapping[str, Any], max_packet_bytes: int = values.MAX_MESSAGE_BYTES) -> ChildProcess:
        async with self._slots:
            if self._control.closed:
                raise HostError("the template process has ended", "worker_lost")
            with contextlib.ExitStack() as theirs, contextlib.ExitStack() as ours:
                channel, far = socket.socketpair()
                ours.enter_context(channel)
                fds, pipes = [theirs.enter_context(far).fileno()], []
                for _ in range(2):
                    read, write = os.pipe()
                    ours.callback(os.close, read)
                    theirs.callback(os.close, write)
                    pipes.append(read)
                    fds.append(write)
                socket.send_fds(self._control.socket, [b"f"], fds)
                ours.pop_all()
                far_ends = theirs.pop_all()
            child = ChildProcess(channel, pipes, max_packet_bytes)
            child.stream.send(packets.encode(packets.SETUP, 0, *values.pack(dict(setup))))
            started = asyncio.get_running_loop().create_future()
            self._forking.append(_Fork(child, started, far_ends))
            try:
                await started
            except BaseException:
                child.send_signal()
                child.release()
                raise
            return child

    def idle_s(self) -> float:
        """For how long it has had no child. It is not idle while it loads, or keeps a file such as an image."""
        with contextlib.suppress(OSError):
            if self.ready.done() and not (self._children or self._forking or os.listdir(self.folder)):
                return time.monotonic() - self.used
        return 0

    def hang_up(self) -> None:
        """Ask the template to kill its children and exit; `ended` follows."""
        if not self._control.closed:
            with contextlib.suppress(OSError):
                self._control.socket.shutdown(socket.SHUT_WR)

    def _hear(self, packet: packets.Packet) -> None:
        news, self.used = values.unpack(packet.text), time.monotonic()
        if "step" in news:
            self.step = news["step"]
            self._on_step(news["step"])
        elif "ready" in news:
            self.ready.set_result(news["ready"])
        elif "exited" in news:
            self._children.pop(news["exited"]).exited.set_result(news["code"])
        elif not self.ready.done():
            self.ready.set_exception(HostError(news["refused"], "start_failed"))
        else:
            child, started, far_ends = self._forking.popleft()
            far_ends.close()
            if "started" in news:
                child.pid = news["started"]
                self._children[child.pid] = child
            if started.cancelled():
                child.send_signal()
            elif child.pid:
                started.set_result(None)
            else:
                started.set_exception(HostError(f"cannot start a process: {news['refused']}", "start_failed"))

    def _on_end(self, error: HostError | None) -> None:
        unanswered: list[asyncio.Future[Any]] = [self.ready, *(fork.started for fork in self._forking)]
        for fork in self._forking:
            fork.far_ends.close()
        for waiting in unanswered:
            if not waiting.done():
                waiting.set_exception(HostError("the template process ended unexpectedly", "worker_lost"))
        self.ready.exception()  # nobody may be waiting for it
        for child in self._children.values():
            child.send_signal()
            child.exited.set_result(-signal.SIGKILL)
        self._children.clear()
        self.ended.set()


class ForkTemplate:
    """Starts a template when one is first needed, and again if it has died or was ended for being idle."""

    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        self._server: ForkServer | None = None
        self._reapers = Tasks()
        self._listeners: list[Callable[[str], None]] = []
        self._closed = False

    @property
    def has_started(self) -> bool:
        return self._server is not None

    @property
    def is_ready(self) -> bool:
        """Whether a fork would have nothing to wait for."""
        server = self._server
        return bool(server and server.ready.done() and not server.ready.exception() and not server.ended.is_set())

    def start(self) -> ForkServer:
        """Begin loading, without waiting for it."""
        if self._closed:
            raise HostError("the session is closed", "host_gone")
        if self._server is None or self._server.ended.is_set():
            self._server = self._spawn()
        self._server.used = time.monotonic()
        return self._server

    async def server(self, on_step: Callable[[str], None] | None = None) -> ForkServer:
        server = self.start()
        if not server.ready.done():
            self._listeners.append(listener := on_step or (lambda step: None))
            try:
                if server.step:
                    listener(server.step)
                await asyncio.wait([server.ready])
            finally:
                self._listeners.remove(listener)
        if server.ready.exception() and self._server is server:
            self._server = None
        server.ready.result()
        return server

    async def close(self) -> None:
        self._closed = True
        if self._server:
            self._server.hang_up()
        await self._reapers.wait()

    def _spawn(self) -> ForkServer:
        system.allow_many_descriptors()
        process, control, folder = spawn(self._recipe)
        server = ForkServer(control, folder, self._tell_listeners)
        self._reapers.spawn(self._see_out(process, server))
        return server

    async def _see_out(self, process: subprocess.Popen[bytes], server: ForkServer) -> None:
        while not server.ended.is_set() and (left_s := IDLE_S - server.idle_s()) > 0:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(server.ended.wait(), left_s)
        if self._server is server:
            self._server = None
        server.hang_up()
        await _reap(process, server)

    def _tell_listeners(self, step: str) -> None:
        for listener in self._listeners:
            listener(step)


async def _reap(process: subprocess.Popen[bytes], server: ForkServer) -> None:
    await server.ended.wait()
    system.kill_group(process.pid)
    await in_thread(process.wait)
    # Left only by a template that was killed. Its dying children may still be writing for a moment.
    for _ in range(20):
        with contextlib.suppress(OSError):
            await in_thread(lambda: remove_tree(server.folder))
            break
        await asyncio.sleep(0.05)
