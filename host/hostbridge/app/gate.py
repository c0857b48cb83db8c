"""Holds the first requests of a person's cell until the configuration in force is what its file says."""

import asyncio
from typing import NamedTuple

from hostbridge_protocol import envelopes, values
from hostbridge_protocol.envelopes import Envelope
from hostbridge_protocol.errors import HostError, describe

from ..broker.backlog import Send
from ..broker.port import Port
from ..handlers.settings import Settings
from ..util.secrets import redact

_NEVER_HELD = ("host.trust", "host.cut_writes", "rlm.end_cell")  # the first asks for itself; the others follow a Stop
_REPORTS_MISTAKES = ("host.status", "status")
_REMEMBERED_CELLS = 10_000


class _Held(NamedTuple):
    calls: dict[str, tuple[Envelope, Send]]
    task: asyncio.Task[None]


class Gate:
    """A cell that has passed is not held again, so an edit never stops the tasks that it has left running."""

    def __init__(self, person: Port, settings: Settings) -> None:
        self._person = person
        self._settings = settings
        self._passed: dict[str | None, None] = {}
        self._held: dict[str | None, _Held] = {}
        self._told: list[str] = []

    def submit(self, call_id: str, data: Envelope, send: Send) -> None:
        cell_id = str(cell.get("id")) if isinstance(cell := data.get("cell"), dict) else None
        if cell_id not in self._passed and data.get("type") not in _NEVER_HELD:
            if cell_id not in self._held and self._settings.are_current():
                self._pass(cell_id)
            else:
                if cell_id not in self._held:
                    self._held[cell_id] = _Held({}, asyncio.create_task(self._follow(cell_id)))
                self._held[cell_id].calls[call_id] = data, send
                return
        self._person.submit(call_id, data, send)

    def cancel(self, call_id: str) -> None:
        for cell_id, held in list(self._held.items()):
            if held.calls.pop(call_id, None) and not held.calls:
                self._held.pop(cell_id).task.cancel()
        self._person.cancel(call_id)

    def cancel_all(self) -> None:
        while self._held:
            self._held.popitem()[1].task.cancel()
        self._person.cancel_all()

    def _pass(self, cell_id: str | None) -> None:
        self._passed[cell_id] = None
        if len(self._passed) > _REMEMBERED_CELLS:
            del self._passed[next(iter(self._passed))]

    async def _follow(self, cell_id: str | None) -> None:
        notes, failure = [], None
        try:
            notes = await self._settings.follow(cell_id)
            self._pass(cell_id)
        except Exception as error:
            text = str(error) if isinstance(error, HostError) else f"the configuration failed: {describe(error)}"
            failure = values.pack(envelopes.failure(HostError(redact(text), "config_error")))
        for call_id, (data, send) in self._held.pop(cell_id).calls.items():
            if notes and notes != self._told:
                send(call_id, values.pack(envelopes.event("step", {"message": redact("\n".join(notes))})))
                self._told = notes
            if failure and data.get("type") not in _REPORTS_MISTAKES:
                send(call_id, failure)
            else:
                self._person.submit(call_id, data, send)
