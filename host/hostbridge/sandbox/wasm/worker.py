"""The process around a guest. It holds one guest at a time, so ending a guest is killing a process."""

import collections
import os
import select
import socket
import sys
import threading
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import wasmtime

from hostbridge_protocol import packets, values
from hostbridge_protocol.errors import describe

from ...processes.forkserver import ChildMain, read_packet
from ...util.files import remove_tree
from ..workspace.quota import Quota
from .engine import THREAD_STACK_BYTES
from .machine import Instance, Machine, load

_MAX_WAIT_S = 86_400.0
_UNTOUCHED = (2**31 - 1, 0)  # a read leaves so late an access time alone, and any write moves the other
_PIECE_BYTES = 1 << 19
_MAX_UNREAD_BYTES = 512 << 20
# The system often wakes the host on this core, where it would wait until the next guest is made. So a worker that
# is not in demand steps aside first.
_IDLE_S, _ASIDE_S = 0.005, 0.0003


def preload(args: list[str], report: Callable[[str], None]) -> tuple[dict[str, Any], ChildMain]:
    cache, *packages = args
    machine, sha256 = load(Path(cache), packages, report)
    return {"artifact_sha256": sha256}, partial(_main, machine)


def _main(machine: Machine, channel: socket.socket, setup: dict[str, Any]) -> None:
    worker = Worker(machine, channel, setup)
    threading.stack_size(THREAD_STACK_BYTES)
    threading.Thread(target=worker.serve).start()
    worker.quota.watch()


class Worker:
    def __init__(self, machine: Machine, channel: socket.socket, setup: dict[str, Any]) -> None:
        self._machine = machine
        self._channel = channel
        self._setup = setup
        self._folders: dict[str, str] = setup["folders"]
        self._tmp = self._folders["/tmp"]
        self._image = setup["image"] or machine.packages_image("/workspace" in self._folders, setup["memory_bytes"])
        self._early: collections.deque[bytes] = collections.deque()  # replies that came between two cells
        self.quota = Quota(list(self._folders.values()), setup["max_bytes"], setup["max_files"])
        machine.send, machine.receive = self._send, self._receive

    def serve(self) -> None:
        try:
            self._make_tmp()
            while True:
                self._host_one_guest()
        except (EOFError, ConnectionError):
            os._exit(0)
        except wasmtime.WasmtimeError as error:
            self._fault("trap", f"the guest crashed: {str(error).strip().splitlines()[-1].strip()}")
        except BaseException:
            sys.excepthook(*sys.exc_info())
        finally:
            os._exit(1)

    def _host_one_guest(self) -> None:
        guest = Instance(self._machine, self._setup["memory_bytes"], self._folders, self._image)
        guest.warm("/workspace" if "/workspace" in self._folders else "/tmp")
        if self._setup["rehearses"] and not (self._image or guest.restored or self._has_packet(0)):
            guest.execute(packets.REHEARSAL)
        fresh, unread, ready = True, 0, time.monotonic()
        while True:
            packet = read_packet(self._channel)
            was_idle = time.monotonic() - ready > _IDLE_S
            _, kind, after, _ = packets.HEADER.unpack_from(packet)
            if kind == packets.SNAPSHOT:
                self._send_memory(guest)
                continue
            if kind == packets.SETUP:  # this guest's agent has ended
                returned = packets.encode(packets.RETURNED)
                break
            if kind != packets.EXECUTE:
                if not fresh:  # else it answers the guest before this one
                    unread += len(packet)
                    if unread <= _MAX_UNREAD_BYTES:
                        self._early.append(packet)
                continue
            if unread > _MAX_UNREAD_BYTES:  # said only now, when the host listens
                self._fault("trap", f"it left more than {_MAX_UNREAD_BYTES >> 20} MiB of replies unread")
            fresh = False
            self.quota.allow_cpu(self._setup["cpu_s"])
            returned = self._checked(guest.execute(packet), (packets.RETURNED,))
            del packet
            if after == packets.REPLACE:
                break
            self.quota.enforce()
            self._channel.sendall(returned)
            unread = sum(map(len, self._early))
        self._wipe()
        self._channel.sendall(returned)
        if was_idle:
            time.sleep(_ASIDE_S)
        self.quota.allow_cpu(float("inf"))
        self._early.clear()
        guest.close()

    def _send_memory(self, guest: Instance) -> None:
        self.quota.allow_cpu(float("inf"))
        contents = guest.to_image()
        for at in range(0, len(contents), _PIECE_BYTES):
            self._channel.sendall(packets.encode(packets.SNAPSHOT, 0, bytes(contents[at : at + _PIECE_BYTES])))
        self._channel.sendall(packets.encode(packets.RETURNED))

    def _make_tmp(self) -> None:
        os.mkdir(self._tmp)
        os.utime(self._tmp, _UNTOUCHED)
        self._stamps = _stamps(self._tmp)

    def _wipe(self) -> None:
        """The next guest gets the same /tmp only if this one has left no trace on it."""
        if _stamps(self._tmp) == self._stamps and not os.listdir(self._tmp):
            return
        self.quota.enforce()
        try:
            remove_tree(self._tmp)
            self._make_tmp()
        except OSError as error:
            self._fault("cleanup_failed", f"cannot remove the guest's /tmp: {describe(error)}")

    def _send(self, packet: bytes) -> None:
        try:
            self._channel.sendall(self._checked(packet, (packets.CALL, packets.CANCEL)))
        except OSError:
            os._exit(0)

    def _receive(self, seconds: float) -> bytes:
        try:
            if self._early:
                return self._early.popleft()
            if seconds >= 0 and not self._has_packet(min(seconds, _MAX_WAIT_S)):
                return b""
            return read_packet(self._channel)
        except (EOFError, OSError):
            os._exit(0)

    def _has_packet(self, seconds: float) -> bool:
        return bool(select.select([self._channel], [], [], seconds)[0])  # macOS has no dependable `poll`

    def _checked(self, packet: bytes, kinds: tuple[int, ...]) -> bytes:
        """One whole packet of a kind that a guest may send, so that it can never speak as the worker."""
        total, kind, _, _ = packets.HEADER.unpack_from(packet.ljust(packets.HEADER.size, b"\xff"))
        if total != len(packet) or kind not in kinds:
            self._fault("trap", "the guest broke the protocol")
        return packet

    def _fault(self, code: str, message: str) -> NoReturn:
        try:
            self._channel.sendall(packets.encode(packets.FAULT, 0, *values.pack({"code": code, "error": message})))
        finally:
            os._exit(1)


def _stamps(folder: str) -> tuple[int, ...]:
    status = os.stat(folder)
    return status.st_atime_ns, status.st_mtime_ns, status.st_ctime_ns, status.st_size
