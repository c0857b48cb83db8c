"""The broker: every call from a kernel or a guest passes it on the way to a handler.

    received -> [Plan, identity, schema, budget] -> [approval] -> [journal] -> dispatched -> settled

A call may be settled at any point, and exactly once. `receipt.dispatched` is set in the same turn of the
loop in which the handler starts, so a call settled without it has provably not run.
"""

import asyncio
import hashlib
import inspect
import logging
import sys
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from typing import Any, Protocol

from hostbridge_protocol import envelopes, values
from hostbridge_protocol.envelopes import CellRef, Envelope
from hostbridge_protocol.errors import Effects, HostError, describe
from hostbridge_protocol.runs import Receipt
from hostbridge_protocol.text import clip

from ..util.clock import Clock
from ..util.secrets import redact
from ..util.threads import ThreadLimit
from .approval import ApprovalRequest, Approvals
from .backlog import Backlog
from .backlog import Send as Send
from .context import Context
from .handler import Handler
from .plan import Plan

MAX_IN_FLIGHT = 100_000
CLOSE_GRACE_S = 5.0
_REMEMBERED_IDS = 65_536
_THREADS_OF_A_CALLER = 64
_THREADS_OF_ALL_AGENTS = 256
_UNWIND_S = 1.0
# A handler that never waits is then answered within this turn of the loop.
_EAGER: dict[str, Any] = {"eager_start": True} if sys.version_info >= (3, 12) else {}

_log = logging.getLogger("hostbridge")


class Port(Protocol):
    """The broker as a runtime sees it."""

    def submit(self, call_id: str, data: Envelope, send: Send) -> None: ...

    def cancel(self, call_id: str) -> None: ...

    def cancel_all(self) -> None:
        """The runtime has gone."""


class Journal(Protocol):
    def dispatching(self, broker: "Broker", receipt: Receipt, writes: bool) -> Awaitable[None] | None:
        """The handler is about to start. It does not if this fails."""

    def settled(self, broker: "Broker", receipt: Receipt) -> None: ...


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
    """Serves one caller: a person's kernel, an agent or a Run."""

    def __init__(
        self,
        table: Mapping[str, Handler],
        plan: Plan,
        approvals: Approvals,
        journal: Journal | None,
        agent_id: str | None = None,
        run_id: str | None = None,
        clock: Clock | None = None,
        parent: "Broker | None" = None,
    ) -> None:
        self.table = table
        self.plan = plan
        self.approvals = approvals
        self.journal = journal
        self.agent_id = agent_id
        self.run_id = run_id
        self.clock = clock or Clock()
        self.cell: CellRef | None = None  # the active cell, else the last: for requests that name none
        self.refusal: Callable[[Handler], HostError | None] | None = None
        self.effects: Effects = "not_started"
        self.delegated = parent is not None
        self.calls: dict[str, _Call] = {}
        # A delegate cannot renew its budgets by delegating further; a person's Runs each have their own.
        self._lineage: list[Broker] = [self, *(parent._lineage if parent and parent.delegated else ())]
        self._spent: Counter[str] = Counter()
        self._total = 0
        self._seen: set[str] = set()
        self._seen_before: set[str] = set()
        self._unwinding: set[asyncio.Task[None]] = set()
        self._agents_threads: ThreadLimit = parent._agents_threads if parent else ThreadLimit(_THREADS_OF_ALL_AGENTS)
        if parent and run_id:  # a thread can outlive the Run that it served
            self._threads: ThreadLimit = parent._threads
        else:
            self._threads = ThreadLimit(_THREADS_OF_A_CALLER, self._agents_threads if parent else None)
        self._closed = False

    def delegate(
        self,
        plan: Plan,
        journal: Journal | None,
        agent_id: str | None,
        run_id: str | None,
        clock: Clock | None,
    ) -> "Broker":
        """The broker of a Run or a child that this caller starts."""
        return Broker(self.table, plan, self.approvals, journal, agent_id, run_id, clock, self)

    def submit(self, call_id: str, data: Envelope, send: Send) -> None:
        if self._repeats(call_id):
            self._record(Receipt(str(data.get("type"))[:256], call_id, "denied", code="duplicate_call"))
            return
        call = self.calls[call_id] = _Call(call_id, send, Clock(self.clock))
        try:
            request = envelopes.read_request(data)
            call.receipt.capability = request.type
            named = self.plan.handlers.get(request.type)
            if named and request.args:
                named.name_arguments(request.args, request.payload)
            packed = values.pack(request.payload)
            call.receipt.arguments_sha256 = _digest(packed) if named is None or named.digests else None
            entry = self._look_up(request.type)
            context = Context(self, request.cell or self.cell, call.clock, partial(self._emit, call))
            arguments = entry.signature.arguments(request.payload, packed, context)
            self._spend(entry)
        except HostError as error:
            self._fail(call, error)
            return
        except Exception as error:  # from a validator of the user's, or a number that JSON cannot hold
            self._fail(call, HostError(describe(error), "invalid_arguments"))
            return
        call.writes, call.size = entry.writes, values.size(packed)
        loop = asyncio.get_running_loop()
        call.task = asyncio.Task(self._serve(call, entry, arguments, request.payload, context), loop=loop, **_EAGER)
        if request.timeout is not None and call_id in self.calls:
            call.timer = loop.call_later(request.timeout, self._time_out, call, request.timeout)

    def cancel(self, call_id: str) -> None:
        if call := self.calls.get(call_id):
            call.send = lambda call_id, packed: None  # the caller has stopped listening
            self._cut(call, "cancelled", "was cancelled")

    def cancel_all(self) -> None:
        for call_id in list(self.calls):
            self.cancel(call_id)
        self._seen, self._seen_before = set(), set()  # the next runtime counts its calls from the start

    def announce(self, data: Envelope) -> str | None:
        """Send an event on the caller's oldest request, and return its id; None if there is none."""
        call = next(iter(self.calls.values()), None)
        if call:
            self._emit(call, values.pack(data))
        return call.receipt.call_id if call else None

    async def close(self, grace_s: float = CLOSE_GRACE_S, only_writes: bool = False) -> None:
        """Refuse new calls, give those in flight `grace_s` to end, and cancel the rest.

        With `only_writes` the grace is just for writing handlers that have begun, to learn their outcome.
        """
        self._closed = True
        for call in list(self.calls.values()) if only_writes else ():
            if not (call.writes and call.receipt.dispatched):
                self.cancel(call.receipt.call_id)
        if grace_s and self.calls:
            await asyncio.wait([call.task for call in self.calls.values() if call.task], timeout=grace_s)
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

    def _look_up(self, name: str) -> Handler:
        if self._closed:
            raise HostError("the session is closing", "host_gone")
        entry = self.plan.handlers.get(name)
        if entry is None:
            if name not in self.table:
                raise HostError(f'host request type "{name}" is not available in this session', "not_available")
            setting = "sandbox.grants" if self.run_id else "agents.grants"
            raise HostError(f'"{name}" is not granted to this caller; the host\'s {setting} decides', "denied")
        if self.refusal and (error := self.refusal(entry)):
            raise error
        if len(self.calls) > MAX_IN_FLIGHT:
            raise HostError(f"{MAX_IN_FLIGHT:,} requests are in flight; await some first", "overloaded")
        return entry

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
        try:
            if entry.approval:
                await self.approve(entry.name, payload, context)
            if self.journal and (recording := self.journal.dispatching(self, call.receipt, call.writes)):
                await recording
            if entry.timeout_s is not None:
                call.clock.start(entry.timeout_s, partial(self._time_out, call, entry.timeout_s))
            if entry.is_async:
                await self._dispatch(call)
                result = await entry.function(**arguments)
            else:
                call.waits_for = "a thread, and earlier sync handlers still hold them all"
                result = await self._threads.run(partial(entry.function, **arguments), partial(self._dispatch, call))
                if inspect.isawaitable(result):
                    result = await result
            packed = entry.signature.reply(result)
        except HostError as error:
            self._fail(call, error, finished=error.effects != "ambiguous")
        except asyncio.CancelledError:
            self._fail(call, HostError(f'"{entry.name}" was cancelled', "cancelled"))
        except (Exception, SystemExit) as error:
            _log.info("the handler %s raised", entry.name, exc_info=True)
            self._fail(call, HostError(f'"{entry.name}" raised {describe(error)}', "handler_error"))
        else:
            if self.calls.get(call.receipt.call_id) is call:
                call.receipt.outcome, call.receipt.result_sha256 = "ok", _digest(packed) if entry.digests else None
                self._settle(call, packed, "settled" if call.writes else "not_started")

    async def _dispatch(self, call: _Call) -> None:
        """The last step before a handler starts."""
        if isinstance(call.send, Backlog) and call.send.full:
            call.waits_for = "its caller to read earlier replies"
            await call.send.wait(call.size)
        call.receipt.dispatched, call.waits_for = True, None

    async def approve(self, name: str, payload: dict[str, Any], context: Context) -> None:
        caller = "Sandboxed code" if self.run_id else f"The agent {self.agent_id}" if self.delegated else "Your cell"
        with context.waiting():
            await self.approvals.obtain(
                ApprovalRequest(name, payload, self.agent_id, self.run_id, context.cell_source, caller)
            )

    def _emit(self, call: _Call, packed: values.Packed) -> None:
        if self.calls.get(call.receipt.call_id) is call:
            call.send(call.receipt.call_id, packed)

    def _time_out(self, call: _Call, seconds: float) -> None:
        why = f": it was waiting for {call.waits_for}" if call.waits_for else ""
        self._cut(call, "timeout", f"did not finish within {seconds:g} s{why}")

    def _cut(self, call: _Call, code: str, what: str) -> None:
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
        reply = envelopes.failure(HostError(clip(redact(str(error)), 20_000), str(error.code), effects))
        self._settle(call, values.pack(reply), effects)

    def _settle(self, call: _Call, packed: values.Packed, effects: Effects) -> None:
        del self.calls[call.receipt.call_id]
        call.send(call.receipt.call_id, packed)
        call.task = None
        call.clock.stop()
        if call.timer:
            call.timer.cancel()
        if effects != "not_started" and self.effects != "ambiguous":
            self.effects = effects
        self._record(call.receipt)

    def _record(self, receipt: Receipt) -> None:
        if self.journal:
            self.journal.settled(self, receipt)


def _digest(packed: values.Packed) -> str:
    digest = hashlib.sha256(packed[0])
    for buffer in packed[1]:
        digest.update(buffer)
    return digest.hexdigest()
