"""Holds the first requests of a person's cell until the configuration and the handlers are what their files say."""

import asyncio
from collections.abc import Callable
from typing import NamedTuple

from hostbridge_protocol import envelopes, values
from hostbridge_protocol.envelopes import Envelope
from hostbridge_protocol.errors import HostError, describe

from ..broker.backlog import Send
from ..broker.port import Port
from ..handlers.settings import Settings
from ..util.secrets import redact
from .edits import Edits

_NEVER_HELD = ("host.trust", "host.cut_writes", "rlm.end_cell")  # the first asks for itself; the others follow a Stop
_REPORTS_MISTAKES = ("host.status", "status")
_RELOADS = ("host.reload", "reload")
_REMEMBERED_CELLS = 10_000


class _Held(NamedTuple):
    calls: dict[str, tuple[Envelope, Send]]
    task: asyncio.Task[None]


class Gate:
    """A cell that has passed is not held again, so an edit never stops the tasks that it has left running."""

    def __init__(
        self, person: Port, settings: Settings, edits: Edits, problems: Callable[[], list[str]], follows: bool
    ) -> None:
        """Unless it `follows`, an edit is only told of: none must change or break a program that is under way."""
        self._follows = follows
        self._person = person
        self._edits = edits
        self._problems = problems
        self._settings = settings
        self._passed: dict[str | None, None] = {}
        self._held: dict[str | None, _Held] = {}
        self._told: list[str] = []

    def submit(self, call_id: str, data: Envelope, send: Send) -> None:
        cell_id = str(cell.get("id")) if isinstance(cell := data.get("cell"), dict) else None
        if cell_id not in self._passed and data.get("type") not in _NEVER_HELD:
            if cell_id not in self._held and self._is_current():
                self._pass(cell_id)
            else:
                if cell_id not in self._held:
                    self._held[cell_id] = _Held({}, asyncio.create_task(self._follow(cell_id, data.get("type"))))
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

    def _is_current(self) -> bool:
        if not self._follows:
            self._settings.note_an_edit()
        return (not self._follows or self._settings.are_current()) and self._edits.are_current()

    def _pass(self, cell_id: str | None) -> None:
        self._passed[cell_id] = None
        if len(self._passed) > _REMEMBERED_CELLS:
            del self._passed[next(iter(self._passed))]

    async def _follow(self, cell_id: str | None, first: object) -> None:
        notes, failure = list[str](), None
        try:
            is_behind = self._follows and not self._settings.are_current()
            if is_behind and (news := await self._settings.follow(cell_id)) and news != self._told:
                notes, self._told = list(news), news
                self._settings.hint_for(cell_id)  # it is among them, so this cell has had it
            if first not in _RELOADS:
                notes += self._edits.follow(self._follows)
            self._pass(cell_id)
        except Exception as error:
            text = str(error) if isinstance(error, HostError) else f"the configuration failed: {describe(error)}"
            failure = values.pack(envelopes.failure(HostError(redact(text), "config_error")))
        in_its_reply = self._problems() if first in (*_REPORTS_MISTAKES, *_RELOADS) else []
        said = "".join(f"{note}\n" for note in dict.fromkeys(notes) if note not in in_its_reply)
        for call_id, (data, send) in self._held.pop(cell_id).calls.items():
            if said:
                send(call_id, values.pack(envelopes.event(envelopes.PRINTED, {"name": "stderr", "text": redact(said)})))
                said = ""
            if failure and data.get("type") not in _REPORTS_MISTAKES:
                send(call_id, failure)
            else:
                self._person.submit(call_id, data, send)
