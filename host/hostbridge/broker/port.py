"""The broker as a runtime sees it."""

from typing import NamedTuple, Protocol

from hostbridge_protocol.envelopes import CellRef, Envelope

from .backlog import Send


class Port(Protocol):
    """Where a runtime passes the requests of its code."""

    def submit(self, call_id: str, data: Envelope, send: Send) -> None:
        """Start a request. `send` is given its events, and then its one reply."""

    def cancel(self, call_id: str) -> None:
        """Its caller no longer waits for that request."""

    def cancel_all(self) -> None:
        """The runtime has gone."""


class Origin(NamedTuple):
    """What the host knows of the code that makes a request."""

    cell: CellRef | None = None  # for a request that names none
    incomplete: bool = False  # its source is still arriving, so it may not write
    payer: str | None = None  # as the request says: the agent whose call of a tool makes it


class Requests(Protocol):
    def submit(self, call_id: str, data: Envelope, send: Send, origin: Origin = ...) -> None: ...

    def cancel(self, call_id: str) -> None: ...

    def cancel_all(self) -> None: ...


class OriginPort:
    """The port of one runtime. Its owner keeps `origin` current as cells come and go."""

    def __init__(self, broker: Requests) -> None:
        self.origin = Origin()
        self._broker = broker

    def submit(self, call_id: str, data: Envelope, send: Send) -> None:
        self._broker.submit(call_id, data, send, self.origin)

    def cancel(self, call_id: str) -> None:
        self._broker.cancel(call_id)

    def cancel_all(self) -> None:
        self._broker.cancel_all()
