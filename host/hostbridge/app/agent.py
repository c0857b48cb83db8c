"""`Session.agent`'s Child: the one that cells have, with its requests made inside the host's own process."""

import itertools
from functools import partial
from pathlib import Path
from typing import Any

from hostbridge_protocol import contexts, values
from hostbridge_protocol.client.child import Child
from hostbridge_protocol.client.requests import Client, OnEvent, Pending, deliver
from hostbridge_protocol.envelopes import Envelope

from ..agents.agent import Agent
from ..broker.broker import Broker
from ..handlers.children import facts
from .host import Host


class _Transport:
    def __init__(self, broker: Broker, on_event: OnEvent | None) -> None:
        self._broker = broker
        self._on_event = on_event
        self._ids = itertools.count()

    def cell(self) -> None:
        return None

    def open(self, pending: Pending) -> None:
        def hear(call_id: str, packed: values.Packed) -> None:
            deliver(self, pending, values.unpack(*packed))

        pending.id = f"session-{next(self._ids)}"
        self._broker.submit(pending.id, values.unpack(*pending.packed), hear)

    def cancel(self, pending: Pending) -> None:
        self._broker.cancel(pending.id)

    def wait(self, pending: Pending, timeout: float | None) -> Envelope | None:
        raise RuntimeError("a blocking request would stop the loop that has to serve it")

    def show(self, pending: Pending, event: Envelope) -> None:
        if self._on_event:
            self._on_event(event)

    def interrupted(self) -> bool:
        return False


class SessionClient(Client):
    def __init__(self, host: Host, on_event: OnEvent | None = None) -> None:
        # A broker of its own, since a restart of the person's kernel cancels all that is on theirs.
        super().__init__(_Transport(host.broker.delegate(host.broker.caller, ["*"]), on_event))
        self.toolbox = host.toolboxes
        self._stored = host.contexts

    async def host_request(self, type: str, payload: dict[str, Any] | None = None, *rest: Any, **more: Any) -> Any:
        if type.startswith("context."):  # which spares large values two copies
            return await self._stored.request(type, payload or {})
        return await super().host_request(type, payload, *rest, **more)


class SessionChild(Child):
    """It cannot block, so it reads its state directly, and fetches its files after each turn."""

    def __init__(self, agent: Agent, host: Host, output_schema: Any) -> None:
        self._facts = partial(facts, agent, host.store, None)
        self._agent = agent
        self._files: list[Path] = []
        super().__init__(SessionClient(host), self._facts().model_dump(), output_schema)

    @property
    def files(self) -> list[Path]:
        return list(self._files)

    async def send(self, prompt: str, **options: Any) -> Any:
        answer = await super().send(prompt, **options)
        if self._agent.new_files:  # else there is no need to wait for its save
            await self.fetch_files()
        return answer

    async def fetch_files(self) -> None:
        request = self._client.host_request
        self._files = await contexts.received(request, await request("rlm.files", {"target": self}))

    def _look(self, request: str) -> Any:
        return self._facts().model_dump()

    def _repr_mimebundle_(self, **_: Any) -> None:
        return None
