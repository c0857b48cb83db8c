"""`host_request` and `host_request_sync`, over whichever transport the runtime has."""

import asyncio
import contextvars
import time
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from .. import envelopes, values
from ..envelopes import Envelope
from ..errors import HostError, raising

OnEvent = Callable[[Envelope], object]

# The host enforces a timeout, because only it knows the effects. This covers a reply that never comes.
_GRACE_S = 0.2

# Inside a tool: the agent that called it, against whose budget its model calls count.
payer: contextvars.ContextVar[str | None] = contextvars.ContextVar("payer", default=None)


class Pending:
    """One request, from its packing to its reply."""

    __slots__ = ("future", "id", "on_event", "packed", "state", "type")

    def __init__(self, type: str, packed: values.Packed, on_event: OnEvent | None) -> None:
        self.type = type
        self.packed = packed
        self.on_event = on_event
        self.future: asyncio.Future[Envelope] | None = None
        self.id: Any = None  # these two are the transport's
        self.state: Any = None


class Transport(Protocol):
    """Carries requests to the host. It hands what comes back for an awaited one to `deliver`."""

    def cell(self) -> dict[str, str] | None:
        """The id and source of the calling cell."""

    def open(self, pending: Pending) -> None: ...

    def cancel(self, pending: Pending) -> None: ...

    def wait(self, pending: Pending, timeout: float | None) -> Envelope | None:
        """Block until the next event or the reply of a request that nobody awaits."""

    def show(self, pending: Pending, event: Envelope) -> None:
        """Present an event that the caller did not ask to handle."""

    def interrupted(self) -> bool:
        """Whether a person has stopped the calling cell."""


class Toolbox(Protocol):
    """Runs the functions that a caller has given to agents."""

    def add(self, name: str, function: Callable[..., Any]) -> dict[str, Any]:
        """What a request says of that tool."""

    def attend(self) -> None:
        """The caller is about to wait for an agent, so tools are to run where it waits."""


def deliver(transport: Transport, pending: Pending, data: Envelope) -> None:
    """Hand an event or the reply to an awaited request, on the loop that awaits it."""
    future = pending.future
    if future is None or future.done():
        return
    if data.get("status") != "event":
        future.set_result(data)
        return
    try:
        _notify(transport, pending, data)
    except Exception as error:
        future.set_exception(error)


def _notify(transport: Transport, pending: Pending, event: Envelope) -> None:
    if pending.on_event is None or event.get("kind") == envelopes.PRINTED:
        transport.show(pending, event)
    else:
        pending.on_event(event)


def _no_reply(pending: Pending, timeout: float) -> HostError:
    return HostError(f'no reply to "{pending.type}" within {timeout:g} s', "timeout", "ambiguous")


class Client:
    def __init__(self, transport: Transport) -> None:
        self.transport = transport
        self.toolbox: Toolbox | None = None  # a guest has none
        self.threads_payer: str | None = None  # for threads, which do not inherit `payer`

    async def host_request(
        self,
        type: str,
        payload: dict[str, Any] | None = None,
        timeout: float | None = None,
        *,
        on_event: OnEvent | None = None,
        args: Sequence[Any] = (),
    ) -> Any:
        """Ask the host to run the handler `type`, and return its result or raise HostError.

        `timeout` is in seconds; without it the handler's own limit holds. `on_event` receives each
        progress event, and `args` fill the handler's fields by position.
        `await host_request("host.describe")` lists the types of this session.
        """
        pending = self._prepare(type, payload, timeout, on_event, args)
        loop = asyncio.get_running_loop()
        pending.future = future = loop.create_future()
        timer = None
        if timeout is not None:
            timer = loop.call_later(
                timeout + _GRACE_S, lambda: None if future.done() else future.set_exception(_no_reply(pending, timeout))
            )
        try:
            self.transport.open(pending)
            reply = await future
        except BaseException:
            self.transport.cancel(pending)
            raise
        finally:
            if timer:
                timer.cancel()
        return raising(envelopes.outcome(reply))

    def host_request_sync(
        self,
        type: str,
        payload: dict[str, Any] | None = None,
        timeout: float | None = None,
        *,
        on_event: OnEvent | None = None,
        args: Sequence[Any] = (),
        convert: values.Convert | None = None,
    ) -> Any:
        """`host_request` for plain functions and threads: it blocks until the reply.

        `convert` is given each object that cannot be sent, and may return one that can.
        """
        pending = self._prepare(type, payload, timeout, on_event, args, convert)
        deadline = None if timeout is None else time.monotonic() + timeout + _GRACE_S
        try:
            self.transport.open(pending)
            while True:
                left = None if deadline is None else max(0.0, deadline - time.monotonic())
                data = self.transport.wait(pending, left)
                if data is None:
                    raise _no_reply(pending, timeout or 0)
                if data.get("status") != "event":
                    break
                _notify(self.transport, pending, data)
        except BaseException:
            self.transport.cancel(pending)
            raise
        return raising(envelopes.outcome(data))

    def _prepare(
        self,
        name: object,
        payload: object,
        timeout: object,
        on_event: OnEvent | None,
        args: Sequence[Any] = (),
        convert: values.Convert | None = None,
    ) -> Pending:
        if not isinstance(name, str) or not name:
            raise TypeError(f'type must be a non-empty str such as "host.describe", not {name!r}')
        if payload is not None and not isinstance(payload, dict):
            raise TypeError(f"payload must be a dict or None, not {type(payload).__name__}")
        data: Envelope = {"type": name, "payload": payload or {}}
        if args:
            data["args"] = args
        if timeout is not None:
            if isinstance(timeout, bool) or not isinstance(timeout, int | float) or not 0 <= timeout < 1e9:
                raise TypeError(f"timeout must be a number of seconds or None, not {timeout!r}")
            data["timeout"] = timeout
        if cell := self.transport.cell():
            data["cell"] = cell
        if agent := payer.get() or self.threads_payer:
            data["payer"] = agent
        packed = values.pack(data, convert)
        if (size := values.size(packed)) > values.MAX_MESSAGE_BYTES:
            limit = values.MAX_MESSAGE_BYTES
            raise HostError(f"the request is {size:,} bytes and the limit is {limit:,}; split it", "too_large")
        return Pending(name, packed, on_event)
