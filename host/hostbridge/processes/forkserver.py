"""A template process: it loads a module once, then forks a child for each request of the host's.

    python -m hostbridge.processes.forkserver ROLE FD MODULE FOLDER [ARG ...]

`MODULE.preload(args, report)` returns facts for the host and the function that each child runs.
The socket FD is also the lifeline. When the host closes it or dies, the template kills every child's
process group and removes FOLDER. A child reads its own settings from its own socket after the fork,
so nothing of one child's is in the memory of the next.

ROLE is `fork`; or `exec`, where a bare fork is not safe and each child becomes a new Python with the ROLE `child`.
"""

import contextlib
import gc
import importlib
import os
import select
import signal
import socket
import sys
import threading
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NoReturn

from hostbridge_protocol import packets, values

from ..util.files import remove_tree
from . import spawning, system

ChildMain = Callable[[socket.socket, dict[str, Any]], None]
ChildStart = Callable[[int], None]  # given the descriptor of the child's socket


def read_packet(channel: socket.socket) -> bytes:
    """The next whole packet from the host; EOFError once it has gone."""
    packet = channel.recv(packets.HEADER.size, socket.MSG_WAITALL)
    total = packets.HEADER.unpack(packet)[0] if len(packet) == packets.HEADER.size else packets.HEADER.size
    while len(packet) < total:
        if not (more := channel.recv(total - len(packet), socket.MSG_WAITALL)):
            raise EOFError
        packet += more
    return packet


def tell(host: socket.socket, **news: Any) -> None:
    host.sendall(packets.encode(packets.REPLY, 0, *values.pack(news)))


def serve(host: socket.socket, start: ChildStart) -> None:
    """Fork on request until the host goes, and leave no child behind."""
    children: set[int] = set()
    woken, wake = socket.socketpair()
    wake.setblocking(False)
    signal.set_wakeup_fd(wake.fileno(), warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    signal.signal(signal.SIGTERM, lambda *_: host.shutdown(socket.SHUT_RD))
    gc.freeze()  # a collection in a child would otherwise copy every page
    try:
        while True:
            ready, _, _ = select.select([host, woken], [], [])
            if woken in ready:
                woken.recv(4096)
                _reap(host, children)
            if host in ready:
                request, fds, _, _ = socket.recv_fds(host, 1, 3)
                if not request:
                    return
                _fork(host, fds, children, start, [host, woken, wake])
    except ConnectionError:
        pass
    finally:
        for pid in children:
            system.kill_group(pid)
        for pid in children:
            os.waitpid(pid, 0)


def _fork(host: socket.socket, fds: list[int], children: set[int], start: ChildStart, own: list[socket.socket]) -> None:
    try:
        pid = os.fork()
    except OSError as error:
        tell(host, refused=str(error))
    else:
        if pid == 0:
            _become_child(fds, start, own)
        with contextlib.suppress(OSError):
            os.setpgid(pid, pid)  # on both sides, so that the group exists whichever runs first
        children.add(pid)
        tell(host, started=pid)
    for fd in fds:
        os.close(fd)


def _become_child(fds: list[int], start: ChildStart, own: list[socket.socket]) -> None:
    with _then_exit():
        os.setpgid(0, 0)
        system.die_with_parent()
        signal.set_wakeup_fd(-1)
        for number in (signal.SIGCHLD, signal.SIGTERM):
            signal.signal(number, signal.SIG_DFL)
        for inherited in own:
            inherited.close()
        channel, *outputs = fds
        for target, fd in enumerate(outputs, start=1):
            os.dup2(fd, target)
            os.close(fd)
        start(channel)


def _run(main: ChildMain, channel: int) -> None:
    os.set_inheritable(channel, False)
    link = socket.socket(fileno=channel)
    main(link, values.unpack(packets.decode(read_packet(link)).text))


def _exec(arguments: list[str], channel: int) -> NoReturn:
    os.set_inheritable(channel, True)
    os.execv(sys.executable, [*spawning.command("child", channel), *arguments])


@contextlib.contextmanager
def _then_exit() -> Iterator[None]:
    code = 1
    try:
        yield
        code = 0
    except (EOFError, ConnectionError):
        code = 0
    except BaseException:
        sys.excepthook(*sys.exc_info())
    finally:
        os._exit(code)


def _reap(host: socket.socket, children: set[int]) -> None:
    while True:
        try:
            pid, status = os.waitpid(-1, os.WNOHANG)
        except ChildProcessError:
            return
        if pid == 0:
            return
        if pid in children:
            children.remove(pid)
            system.kill_group(pid)
            tell(host, exited=pid, code=os.waitstatus_to_exitcode(status))


@contextlib.contextmanager
def _dying_with(host: socket.socket) -> Iterator[None]:
    """Loading can be a long build. The watcher has ended by the time of the first fork."""
    stop, stopped = socket.socketpair()

    def watch() -> None:
        if stopped not in select.select([host, stopped], [], [])[0]:
            os.killpg(0, signal.SIGKILL)

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield
    finally:
        stop.close()
        watcher.join()
        stopped.close()


@contextlib.contextmanager
def _collecting_seldom() -> Iterator[None]:
    """Imports make many objects and little garbage."""
    usual = gc.get_threshold()
    gc.set_threshold(100_000)
    try:
        yield
    finally:
        gc.set_threshold(*usual)


def main() -> None:
    role, fd, module, folder, *args = sys.argv[1:]
    if role == "child":
        with _then_exit():
            _run(importlib.import_module(module).preload(args, lambda step: None)[1], int(fd))
    host = socket.socket(fileno=int(fd))
    host.set_inheritable(False)
    try:
        with _dying_with(host), _collecting_seldom():
            facts, child_main = importlib.import_module(module).preload(args, lambda step: tell(host, step=step))
        os.mkdir(folder, 0o700)
    except Exception as error:
        tell(host, refused=str(error) or repr(error))
        return
    system.adopt_orphans()
    try:
        tell(host, ready=facts)
        serve(host, partial(_run, child_main) if role == "fork" else partial(_exec, [module, folder, *args]))
    finally:
        remove_tree(folder)
        os._exit(0)


if __name__ == "__main__":
    main()
