"""The broker: every call from a kernel or a guest passes it on the way to a handler.

    received -> [Plan, identity, schema, budget] -> [approval] -> [commit] -> dispatched -> settled

A call may be settled at any point, and exactly once. `receipt.dispatched` is set in the same turn of the
loop in which the handler starts, so a call settled without it has provably not run.
"""

import asyncio
import contextvars
import hashlib
import inspect
import logging
import sys
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any, Final

from hostbridge_protocol import envelopes, values
from hostbridge_protocol.envelopes import Envelope
from hostbridge_protocol.errors import Code, Effects, ForeignCode, HostError, describe
from hostbridge_protocol.runs import Receipt
from hostbridge_protocol.text import clip

from ..records.events import CallDispatching, CallSettled, Commit, Events
from ..util.clock import Clock, Winder
from ..util.door import Door
from ..util.secrets import redact
from ..util.threads import ThreadLimit
from . import loading, printing
from .approval import ApprovalRequest, Approvals, with_defaults
from .backlog import Backlog, Send
from .caller import Caller
from .context import Context
from .handler import Handler, place_of
from .plan import Plan
from .port import Origin
from .table import Table

MAX_IN_FLIGHT = 100_000
CLOSE_GRACE_S = 5.0
_REMEMBERED_IDS = 65_536
_THREADS_OF_A_CALLER = 64
_THREADS_OF_ALL_AGENTS = 256
_UNWIND_S = 1.0
# A handler that never waits is then answered within this turn of the loop.
_EAGER: dict[str, Any] = {"eager_start": True} if sys.version_info >= (3, 12) else {}

_SOMEONE, _ANYWHERE = Caller(), Origin()

_log = logging.getLogger("hostbridge")


class _Call:
    __slots__ = ("clock", "receipt", "send", "size", "task", "timer", "waits_for", "writes")

    def __init__(self, call_id: str, send: Send, clock: Clock) -> None:
        self.receipt = Receipt("", call_id)
        self.send = send
        self.clock = clock
        self.size = 0
        self.waits_for: str | None = None
        self.writes = False
        self.task: asyncio.Task[None] | None = None
        self.timer: asyncio.TimerHandle | None = None


class Broker:
    """Serves one caller: a person's kernel, an agent or a Run. Who that is, and its Plan, never change."""

    def __init__(
        self,
        table: Table,
        approvals: Approvals,
        caller: Caller = _SOMEONE,
        events: Events | None = None,
        commit: Commit | None = None,
        *,
        plan: Plan | None = None,
        clock: Clock | None = None,
        parent: "Broker | None" = None,
    ) -> None:
        self.caller: Final = caller
        self.events: Final = events or Events()
        self.approvals: Final = approvals
        self.calls: Final[dict[str, _Call]] = {}
        self._table = table
        self._plan = plan
        self._commit = commit
        self._clock = clock
        self._winder = Winder()
        self._door: Door | None = None
        self._effects: Effects = "not_started"
        # A delegate cannot renew its budgets by delegating further; a person's Runs each have their own.
        self._lineage: list[Broker] = [self, *(parent._lineage if parent and not parent.caller.is_person else ())]
        self._spent: Counter[str] = Counter()
        self._total = 0
        self._seen: set[str] = set()
        self._seen_before: set[str] = set()
        self._unwinding: set[asyncio.Task[None]] = set()
        self._cut_at: dict[str, float] = parent._cut_at if parent else {}
        self._agents_threads: ThreadLimit = parent._agents_threads if parent else ThreadLimit(_THREADS_OF_ALL_AGENTS)
        if parent and caller.run_id:  # a thread can outlive the Run that it served
            self._threads: ThreadLimit = parent._threads
        else:
            self._threads = ThreadLimit(_THREADS_OF_A_CALLER, self._agents_threads if parent else None)
        self._closed = False

    @property
    def plan(self) -> Plan:
        """The person has the whole table, as it is now."""
        return self._plan or self._table.plan

    @property
    def calls_made(self) -> int:
        return self._total

    @property
    def awaited(self) -> Iterator[_Call]:
        """Its calls in flight that will have a reply, the oldest first."""
        return (call for call in self.calls.values() if call.receipt.capability != envelopes.STANDING)

    @property
    def effects(self) -> Effects:
        """Of all its calls together."""
        return self._effects

    def delegate(
        self,
        caller: Caller,
        *grants: Iterable[str],
        max_calls: int | None = None,
        clock: Clock | None = None,
        events: Events | None = None,
        tools: Sequence[Handler] = (),
    ) -> "Broker":
        """The broker of a Run or a child that this caller starts. It gets what each of the `grants` names.

        `clock` stands still while one of its calls waits for a person or a child. `tools` are given to it alone.
        """
        plan = self.plan
        for granted in grants or [()]:
            plan = plan.narrow(granted, max_calls, caller.audiences)
        if tools:
            plan = Plan({**{entry.name: entry for entry in tools}, **plan.handlers}, plan.max_calls)
        events = events or self.events
        return Broker(self._table, self.approvals, caller, events, self._commit, plan=plan, clock=clock, parent=self)

    def submit(self, call_id: str, data: Envelope, send: Send, origin: Origin = _ANYWHERE) -> None:
        if self._repeats(call_id):
            self._record(Receipt(str(data.get("type"))[:256], call_id, "denied", code="duplicate_call"))
            return
        call = self.calls[call_id] = _Call(call_id, send, Clock(self._clock, self._winder))
        try:
            request = envelopes.read_request(data)
            call.receipt.capability = request.type
            handlers = self.plan.handlers
            named = handlers.get(request.type) or handlers.get(f"host.{request.type}")  # as in `host.status()`
            if named and request.args:
                named.name_arguments(request.args, request.payload)
            packed = values.pack(request.payload)
            call.receipt.arguments_sha256 = _digest(packed) if named is None or named.digests else None
            entry = self._admit(request.type, named, origin)
            if request.cell or request.payer:
                origin = Origin(request.cell or origin.cell, origin.incomplete, request.payer)
            self._door = door = self._door or Door()
            context = Context(self, self.caller, handlers, origin, call.clock, partial(self._emit, call), door)
            context.kernel_pid = send.pid if type(send) is Backlog else None
            arguments = entry.signature.arguments(request.payload, packed, context)
            self._spend(entry)
        except HostError as error:
            self._fail(call, error)
            return
        except Exception as error:  # from a validator of the user's, or a number that JSON cannot hold
            self._fail(call, HostError(describe(error), "invalid_arguments"))
            return
        call.writes, call.size = entry.writes, values.size(packed)
        loop = door.loop
        task = asyncio.Task(self._serve(call, entry, arguments, request.payload, context), loop=loop, **_EAGER)
        if call_id in self.calls:  # one that is settled already would be left in a cycle with its task
            call.task = task
            if request.timeout is not None:
                call.timer = loop.call_later(request.timeout, self._time_out, call, request.timeout)

    def cancel(self, call_id: str) -> None:
        if call := self.calls.get(call_id):
            call.send = lambda call_id, packed: None  # the caller has stopped listening
            self._cut(call, "cancelled", "was cancelled")

    def cancel_all(self) -> None:
        for call_id in list(self.calls):
            self.cancel(call_id)
        self._seen, self._seen_before = set(), set()  # the next runtime counts its calls from the start

    async def cut_writes(self, seconds: float) -> list[str]:
        """The writing handlers, called by anyone in its session, that were cancelled midway in the last `seconds`."""
        since = time.monotonic() - seconds
        if self._unwinding:  # a Run or an agent that is being stopped has calls of its own
            await asyncio.wait(self._unwinding, timeout=_UNWIND_S)
        return [name for name, at in self._cut_at.items() if at >= since and name not in self._table.built_in]

    async def close(self, grace_s: float = CLOSE_GRACE_S, only_writes: bool = False) -> None:
        """Refuse new calls, give those in flight `grace_s` to end, and cancel the rest.

        With `only_writes` the grace is just for writing handlers that have begun, to learn their outcome.
        """
        self._closed = True
        for call in list(self.calls.values()) if only_writes else ():
            if not (call.writes and call.receipt.dispatched):
                self.cancel(call.receipt.call_id)
        if grace_s and (tasks := [call.task for call in self.awaited if call.task]):
            await asyncio.wait(tasks, timeout=grace_s)
        for call in list(self.calls.values()):
            self._cut(call, "cancelled", "was cancelled because its caller is closing")
        if self._unwinding:
            await asyncio.wait(self._unwinding, timeout=_UNWIND_S)

    def _repeats(self, call_id: str) -> bool:
        if call_id in self._seen or call_id in self._seen_before or call_id in self.calls:
            return True
        if len(self._seen) >= _REMEMBERED_IDS:
            self._seen_before, self._seen = self._seen, set()
        self._seen.add(call_id)
        return False

    def _admit(self, name: str, entry: Handler | None, origin: Origin) -> Handler:
        if self._closed:
            raise HostError("the session is closing", "host_gone")
        if entry is None:
            raise self._why_not(name)
        if origin.incomplete and entry.writes:
            raise HostError(f'"{name}" writes, which is denied until the source is complete', "denied")
        if len(self.calls) > MAX_IN_FLIGHT:
            raise HostError(f"{MAX_IN_FLIGHT:,} requests are in flight; await some first", "overloaded")
        return entry

    def _why_not(self, name: str) -> HostError:
        entry = self._table.plan.handlers.get(name)
        if entry is None or (entry.audience == "top" and self.caller.depth):
            causes = self._table.absences.items() if self.caller.is_person else ()
            why = "".join(f": {cause}" for start, cause in causes if name.startswith(start))
            why += f". {self._table.hint}" if self._table.hint and self.caller.is_person else ""
            return HostError(f'host request type "{name}" is not available in this session{why}', "not_available")
        if entry.audience not in self.caller.audiences:
            whom = "the person's own cells" if entry.audience == "person" else "cells, and not for a Run"
            return HostError(f'"{name}" is not granted to this caller: it is for {whom}', "denied")
        setting = "sandbox.grants" if self.caller.run_id else "agents.grants"
        return HostError(f'"{name}" is not granted to this caller; the host\'s {setting} decides', "denied")

    def _spend(self, entry: Handler) -> None:
        for broker in self._lineage:
            if (limit := broker.plan.max_calls) is not None and broker._total >= limit:
                raise HostError(f"all {limit:,} host calls of this Plan are used", "budget_exceeded")
            if entry.max_calls is not None and broker._spent[entry.name] >= entry.max_calls:
                raise HostError(f'all {entry.max_calls:,} calls of "{entry.name}" are used', "budget_exceeded")
        for broker in self._lineage:
            broker._total += 1
            if entry.max_calls is not None:
                broker._spent[entry.name] += 1

    async def _serve(
        self,
        call: _Call,
        entry: Handler,
        arguments: dict[str, Any],
        payload: dict[str, Any],
        context: Context,
    ) -> None:
        printing.during(context)
        try:
            if entry.approval:
                await self._approve(entry, payload, context)
            caller = self.caller
            self.events.publish(
                CallDispatching(caller.agent_id, caller.run_id, call.receipt, call.writes, context.payer)
            )
            if call.writes and not caller.is_person:
                self._table.note_lent(entry)
            if call.writes and self._commit:
                await self._commit()
            if entry.timeout_s is not None:
                call.clock.start(entry.timeout_s, partial(self._time_out, call, entry.timeout_s))
            if entry.is_async:
                if type(call.send) is Backlog and call.send.full:
                    await self._dispatch(call)
                call.receipt.dispatched = True
                result = await entry.function(**arguments)
            else:
                call.waits_for = "a thread, and earlier sync handlers still hold them all"
                work = partial(contextvars.copy_context().run, entry.function, **arguments)
                result = await self._threads.run(work, partial(self._dispatch, call))
                if inspect.isawaitable(result):
                    result = await result
            packed = entry.signature.reply(result)
        except HostError as error:
            if error.code == "invalid_result" and self.caller.is_person and entry.name in self._table.own:
                error = HostError(f'{error}, in "{entry.name}"{place_of(entry)}', error.code, error.effects)
            self._fail(call, error, finished=error.effects != "ambiguous")
        except asyncio.CancelledError:
            self._fail(call, HostError(f'"{entry.name}" was cancelled', "cancelled"))
        except (Exception, SystemExit) as error:
            _log.info("the handler %s raised", entry.name, exc_info=True)
            self._fail(call, HostError(f'"{entry.name}" raised {describe(error)}{self._where(entry, error)}'))
        else:
            if self.calls.get(call.receipt.call_id) is call:
                call.receipt.outcome = "ok"
                self._settle(call, packed, "settled" if call.writes else "not_started", entry.digests)

    def _where(self, entry: Handler, error: BaseException) -> str:
        """An author's files and lines are for the person only, who finds those of others' calls in `%host`."""
        if entry.name not in self._table.own:
            return ""
        lines = loading.authors_lines(error)
        if self.caller.is_person:
            return lines
        self._table.failures[entry.name] = redact(f"{'a Run' if self.caller.run_id else 'an agent'}:{lines}")
        return ""

    async def _dispatch(self, call: _Call) -> None:
        """The last step before a handler starts."""
        if isinstance(call.send, Backlog) and call.send.full:
            call.waits_for = "its caller to read earlier replies"
            await call.send.wait(call.size)
        call.receipt.dispatched, call.waits_for = True, None

    async def _approve(self, entry: Handler, payload: dict[str, Any], context: Context) -> None:
        caller, arguments = self.caller, with_defaults(payload, entry.signature.input_schema)
        who = caller.agent_id, caller.run_id, context.cell_source, str(caller), context.cell_id
        try:
            with context.waiting():
                await self.approvals.obtain(ApprovalRequest(entry.name, arguments, *who))
        except BaseException:
            for broker in self._lineage:  # it has not run, so it has used up nothing
                broker._total -= 1
                broker._spent[entry.name] -= entry.max_calls is not None
            raise

    def _emit(self, call: _Call, packed: values.Packed) -> None:
        if self.calls.get(call.receipt.call_id) is call:
            call.send(call.receipt.call_id, packed)

    def _time_out(self, call: _Call, seconds: float) -> None:
        why = f": it was waiting for {call.waits_for}" if call.waits_for else ""
        self._cut(call, "timeout", f"did not finish within {seconds:g} s{why}")

    def _cut(self, call: _Call, code: Code, what: str) -> None:
        """Settle first: a handler that ignores its cancellation cannot hold up the caller."""
        task = call.task
        self._fail(call, HostError(f'"{call.receipt.capability}" {what}', code))
        if task and task.cancel():
            self._unwinding.add(task)
            task.add_done_callback(self._unwinding.discard)

    def _fail(self, call: _Call, error: HostError, finished: bool = False) -> None:
        receipt = call.receipt
        if self.calls.get(receipt.call_id) is not call:
            return
        effects: Effects = "not_started"
        if call.writes and receipt.dispatched:
            effects = "settled" if finished else "ambiguous"
        receipt.outcome = "ambiguous" if effects == "ambiguous" else "error" if receipt.dispatched else "denied"
        receipt.code = error.code
        if receipt.capability == envelopes.STANDING and error.code == "cancelled":  # which is how it ends
            receipt.outcome, receipt.code = "ok", None
        if effects == "ambiguous" and error.code == "cancelled":
            self._cut_at[receipt.capability] = time.monotonic()
        reply = envelopes.failure(HostError(clip(redact(str(error)), 20_000), ForeignCode(str(error.code)), effects))
        self._settle(call, values.pack(reply), effects)

    def _settle(self, call: _Call, packed: values.Packed, effects: Effects, digests: bool = False) -> None:
        del self.calls[call.receipt.call_id]
        call.send(call.receipt.call_id, packed)
        if digests:  # while the caller already has its reply
            call.receipt.result_sha256 = _digest(packed)
        call.task = None
        call.clock.stop()
        if call.timer:
            call.timer.cancel()
        if effects != "not_started" and self._effects != "ambiguous":
            self._effects = effects
        self._record(call.receipt)

    def _record(self, receipt: Receipt) -> None:
        self.events.publish(CallSettled(self.caller.agent_id, self.caller.run_id, receipt))


def _digest(packed: values.Packed) -> str:
    digest = hashlib.sha256(packed[0])
    for buffer in packed[1]:
        digest.update(buffer)
    return digest.hexdigest()
