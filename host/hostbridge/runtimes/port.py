"""The port of a runtime that outlives its brokers."""

from collections.abc import Awaitable, Callable
from typing import Any

from hostbridge_protocol import envelopes, values
from hostbridge_protocol.envelopes import Envelope
from hostbridge_protocol.errors import HostError, describe
from hostbridge_protocol.keeping import STEP

from ..broker.backlog import Send
from ..broker.port import Origin, Requests
from ..util.tasks import Tasks

Serve = Callable[[Any], Awaitable[Any]]


class RunnerPort:
    """`serve` answers the steps of the operation that is under way, one at a time. They ask for no authority, being
    part of a reply to the host. All else goes to the broker."""

    def __init__(self, broker: Requests) -> None:
        self.broker = broker
        self.origin = Origin()
        self.serve: Serve | None = None
        self.steps = Tasks()
        self._stepping = False

    def submit(self, call_id: str, data: Envelope, send: Send) -> None:
        if data.get("type") != STEP:
            self.broker.submit(call_id, data, send, self.origin)
        elif self.serve and not self._stepping:
            self._stepping = True
            self.steps.spawn(self._step(self.serve, call_id, data.get("payload"), send))
        else:
            send(call_id, values.pack(envelopes.failure(HostError("no save or load is under way", "not_available"))))

    def cancel(self, call_id: str) -> None:
        self.broker.cancel(call_id)

    def cancel_all(self) -> None:
        self.broker.cancel_all()

    async def _step(self, serve: Serve, call_id: str, payload: Any, send: Send) -> None:
        try:
            reply = envelopes.success(await serve(payload))
        except Exception as error:
            reply = envelopes.failure(error if isinstance(error, HostError) else HostError(describe(error)))
        finally:
            self._stepping = False
        send(call_id, values.pack(reply))
