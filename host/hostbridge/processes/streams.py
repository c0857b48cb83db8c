"""The host's ends of a child's socket and output pipes, read straight from the loop's selector."""

import asyncio
import codecs
import collections
import os
import socket
from collections.abc import Callable

from hostbridge_protocol import packets, values
from hostbridge_protocol.errors import HostError

_CHUNK = 1 << 16  # larger reads make malloc map and unmap memory each time
_CHUNKS_PER_TURN = 32
_MOST_UNSENT_BYTES = 2 * values.MAX_MESSAGE_BYTES

OnPacket = Callable[[packets.Packet], None]
OnEnd = Callable[[HostError | None], None]


class PacketStream:
    """Whole packets over a socket. Nothing is read, and so nothing is missed, before `listen`."""

    def __init__(self, sock: socket.socket, max_bytes: int = values.MAX_MESSAGE_BYTES) -> None:
        self.socket = sock
        self._splitter = packets.Splitter(max_bytes)
        self._unsent: collections.deque[memoryview] = collections.deque()
        self.unsent_bytes = 0
        self._loop = asyncio.get_running_loop()
        self._fd = sock.fileno()
        sock.setblocking(False)

    def listen(self, on_packet: OnPacket, on_end: OnEnd) -> None:
        """`on_end` is called once, with the reason if the peer broke a limit."""
        if not self.closed:
            self._loop.add_reader(self._fd, self._read, on_packet, on_end)

    @property
    def closed(self) -> bool:
        return self._fd < 0

    def send(self, packet: bytes) -> None:
        if not self.closed:
            self._unsent.append(memoryview(packet))
            self.unsent_bytes += len(packet)
            if self.unsent_bytes > _MOST_UNSENT_BYTES:  # a peer that asks and never reads; the reader sees the end
                self.socket.shutdown(socket.SHUT_RDWR)
                self._write()
                return
            if len(self._unsent) == 1 and not self._write():
                self._loop.add_writer(self._fd, self._write_more)

    def _read(self, on_packet: OnPacket, on_end: OnEnd) -> None:
        try:
            for _ in range(_CHUNKS_PER_TURN):
                if self.closed:
                    return
                if not (data := self.socket.recv(_CHUNK)):
                    raise ConnectionResetError
                for packet in self._splitter.feed(data):
                    if not self.closed:
                        on_packet(packets.decode(packet))
                if len(data) < _CHUNK:
                    return
        except BlockingIOError:
            pass
        except (ConnectionError, HostError) as error:
            self.close()
            on_end(error if isinstance(error, HostError) else None)

    def detach(self) -> socket.socket:
        self._loop.remove_reader(self._fd)
        self._loop.remove_writer(self._fd)
        self._fd = -1
        self._unsent.clear()
        return self.socket

    def close(self) -> None:
        if not self.closed:
            self.detach().close()

    def _write(self) -> bool:
        try:
            while self._unsent:
                sent = self.socket.send(self._unsent[0])
                self.unsent_bytes -= sent
                if sent < len(self._unsent[0]):
                    self._unsent[0] = self._unsent[0][sent:]
                    return False
                self._unsent.popleft()
        except BlockingIOError:
            return False
        except OSError:
            self._unsent.clear()  # the reader reports the end
            self.unsent_bytes = 0
        return True

    def _write_more(self) -> None:
        if self._write():
            self._loop.remove_writer(self._fd)


class TextPipe:
    """Text that a child writes to one of its standard streams."""

    def __init__(self, fd: int, on_text: Callable[[str], None]) -> None:
        self._fd = fd
        self._on_text = on_text
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._loop = asyncio.get_running_loop()
        os.set_blocking(fd, False)
        self._loop.add_reader(fd, self._read)

    def drain(self) -> None:
        """Take what a child that has stopped writing left in the pipe."""
        for _ in range(_CHUNKS_PER_TURN):
            if not self._read():
                break
        if rest := self._decoder.decode(b"", final=True):
            self._on_text(rest)

    def close(self) -> None:
        if self._fd >= 0:
            self._loop.remove_reader(self._fd)
            os.close(self._fd)
            self._fd = -1

    def _read(self) -> bool:
        if self._fd < 0:
            return False
        try:
            data = os.read(self._fd, _CHUNK)
        except BlockingIOError:
            return False
        if data:
            self._on_text(self._decoder.decode(data))
        else:
            self.close()
        return bool(data)
