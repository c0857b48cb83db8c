"""Calls between the host and one node, in order, as batches of packets. Ray only ever pickles those bytes."""

import asyncio
import inspect
import itertools
from typing import Any

from hostbridge_protocol import envelopes, packets, values
from hostbridge_protocol.errors import HostError, describe

from ..util.tasks import Tasks


class Peer:
    """The other side's calls go to the methods of `served` whose names begin with `on_`."""

    def __init__(self, served: object) -> None:
        self.lost: HostError | None = None
        self._served = served
        self._outgoing: list[bytes] = []
        self._has_outgoing = asyncio.Event()
        self._numbers = itertools.count(1)
        self._waiting: dict[int, asyncio.Future[envelopes.Envelope]] = {}
        self.tasks = Tasks()  # whoever holds the peer closes these

    def tell(self, method: str, **arguments: Any) -> None:
        self._send(packets.CALL, 0, {"method": method, "arguments": arguments})

    async def ask(self, method: str, **arguments: Any) -> Any:
        if self.lost:
            raise self.lost
        self._waiting[number := next(self._numbers)] = answer = asyncio.get_running_loop().create_future()
        try:
            self._send(packets.CALL, number, {"method": method, "arguments": arguments})
            outcome = envelopes.outcome(await answer)
        finally:
            del self._waiting[number]
        if isinstance(outcome, HostError):
            raise outcome
        return outcome

    async def next_batch(self) -> list[bytes]:
        await self._has_outgoing.wait()
        self._has_outgoing.clear()
        batch, self._outgoing = self._outgoing, []
        return batch

    def hear(self, batch: list[bytes]) -> None:
        for kind, number, text, buffers in map(packets.decode, batch):
            data = values.unpack(text, buffers)
            if kind == packets.REPLY:
                if (answer := self._waiting.get(number)) and not answer.done():
                    answer.set_result(data)
            elif inspect.isawaitable(work := getattr(self._served, f"on_{data['method']}")(**data["arguments"])):
                self.tasks.spawn(self._answer(number, work))

    def lose(self, error: HostError) -> None:
        self.lost = error
        for answer in self._waiting.values():
            if not answer.done():
                answer.set_exception(error)

    async def _answer(self, number: int, work: Any) -> None:
        try:
            self._send(packets.REPLY, number, envelopes.success(await work))
        except Exception as error:
            failure = error if isinstance(error, HostError) else HostError(describe(error), "worker_lost")
            self._send(packets.REPLY, number, envelopes.failure(failure))

    def _send(self, kind: int, number: int, data: dict[str, Any]) -> None:
        if self.lost is None:
            self._outgoing.append(packets.encode(kind, number, *values.pack(data)))
            self._has_outgoing.set()
