"""The host's end of the bridge to one kernel: comms on control become calls of a broker."""

import asyncio
import json
from collections.abc import Callable, Mapping
from typing import Any

from hostbridge_protocol import envelopes, framing, values
from hostbridge_protocol.envelopes import Envelope
from hostbridge_protocol.errors import HostError

from ..broker.backlog import Backlog
from ..broker.port import Port
from .channel import Channel


class Bridge:
    """`end` ends a kernel that leaves too many replies unread, and is given the reason."""

    def __init__(
        self,
        info: Mapping[str, Any],
        port: Port,
        greeting: Mapping[str, Any],
        end: Callable[[str], None] | None = None,
        pid: int | None = None,
    ) -> None:
        self.attached = asyncio.Event()
        self.on_answer: Callable[[Envelope], None] = lambda data: None  # only a person's kernel is listened to
        self._port = port
        self._channel = Channel(info, "control", self._hear)
        self._replies = Backlog(self._reply, self._channel.unsent_bytes, end)
        self._replies.pid = pid
        self._channel.send("host_attach", json.dumps({"version": envelopes.VERSION, **greeting}).encode())

    def tell(self, event: Envelope) -> None:
        """An event that belongs to no request."""
        self._reply(envelopes.SESSION, values.pack(event))

    def close(self) -> None:
        """Nothing can hear a reply any more, so what is still in flight is cancelled."""
        self._channel.close(linger=True)
        self._port.cancel_all()

    def _hear(self, message: framing.Message) -> None:
        if message.type == "host_attach_reply":
            self.attached.set()
            return
        comm_id, content = framing.read_comm(message)
        if message.type == "comm_open" and content.get("target_name") == envelopes.TARGET:
            try:
                data = values.restore(content["data"], message.buffers)
            except HostError as error:
                self._replies(comm_id, values.pack(envelopes.failure(error)))
            else:
                self._port.submit(comm_id, data, self._replies)
        elif message.type == "comm_close":
            self._port.cancel(comm_id)
        elif message.type == "comm_msg":
            self.on_answer(content["data"])

    def _reply(self, comm_id: str, packed: values.Packed) -> None:
        self._channel.send("comm_msg", framing.comm_content(json.dumps(comm_id).encode(), packed[0]), packed[1])
