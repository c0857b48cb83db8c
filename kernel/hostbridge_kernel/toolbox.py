"""The functions that this kernel's cells have given to agents as tools, and the calls of them that the host brings.

The control thread queues each call. The kernel's loop starts them one at a time; so does a request that blocks that
loop to wait for agents.
"""

import asyncio
import contextlib
import contextvars
import inspect
import os
import re
import signal
import sys
import threading
import time
import types
from collections.abc import Awaitable, Callable, Generator, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

from hostbridge_protocol import envelopes
from hostbridge_protocol.client.requests import Client, payer
from hostbridge_protocol.envelopes import Envelope
from hostbridge_protocol.errors import HostError, describe

from .loops import aside
from .transport import KernelTransport

if TYPE_CHECKING:
    from hostbridge_protocol.client.functions import Function

_WAITS_FOR_AGENTS = {"rlm.ask", "rlm.map", "rlm.send", "rlm.result", "rlm.mend", "rlm.evaluate", "chat.send"}
_PAUSE_S = 1.0  # after a Stop, in which the host withdraws the calls of the agents that it cancels
_STOPPED = HostError("the tool was stopped", "cancelled", "ambiguous")
_NOT_RUN = HostError("the tool was stopped before it began", "cancelled")


class _OnlyTheTool(KeyboardInterrupt):
    """The kernel has its own way to stop the cell, if there is one."""


class KernelToolbox:
    def __init__(self, client: Client, transport: KernelTransport, kernel: Any) -> None:
        self._client = client
        self._transport = transport
        self._kernel = kernel
        self._id = os.urandom(8).hex()
        self._functions: dict[str, Function] = {}
        self._serving = False
        self._loop: asyncio.AbstractEventLoop | None = None  # these two are those of the last cell that attended
        self._context = contextvars.Context()
        self._queued: dict[str, Envelope] = {}
        self._running: dict[str, asyncio.Task[Any]] = {}
        self._stopped_at = -_PAUSE_S
        self._lock = threading.RLock()

    def add(self, name: str, function: Callable[..., Any]) -> dict[str, Any]:
        from hostbridge_protocol.client.functions import Function

        if (key := f"{self._id}/{name}/{id(function):x}") not in self._functions:
            _refuse_if_it_needs_the_host(name, function)
            self._functions[key] = Function(name, function, self._tell)
        self.attend()
        return self._functions[key].facts | {"key": key, "digest": self._functions[key].given()}

    def attend(self) -> None:
        if not self._functions:
            return
        self._context = contextvars.copy_context()
        with contextlib.suppress(RuntimeError):  # a magic has no loop
            self._loop = asyncio.get_running_loop()
        if not self._serving:
            self._serving, self._transport.while_blocked = True, self._serve_blocked
            self._transport.listen(envelopes.STANDING, {"box": self._id}, self._hear)
        self._wake()

    def _hear(self, data: Envelope) -> None:
        """On the control thread."""
        with self._lock:
            if data["status"] != "event":
                self._serving, ended = False, [*self._queued, *self._running]
            elif data["kind"] == "call":
                self._queued[data["id"]], ended = data | {"heard": time.monotonic()}, []
            else:
                ended = [data["id"]]
            for call_id in ended:
                self._queued.pop(call_id, None)
                if task := self._running.get(call_id):
                    task.get_loop().call_soon_threadsafe(task.cancel)
        self._wake()

    def _wake(self) -> None:
        if self._queued:
            self._transport.nudge()
            main = self._kernel.io_loop.asyncio_loop
            for loop in {main, self._loop or main}:
                with contextlib.suppress(RuntimeError):  # it has closed
                    loop.call_soon_threadsafe(self._start_next)

    def _start_next(self) -> None:
        loop = asyncio.get_running_loop()
        with self._lock:
            if (pause := self._stopped_at + _PAUSE_S - time.monotonic()) > 0:
                loop.call_later(pause, self._start_next)
            elif call := self._take(None):
                self._start(call, loop, self._context.copy())
                loop.call_soon(self._start_next)

    def _serve_blocked(self, request: str) -> None:
        """A tool that blocks serves only the agents that it has set to work: others would nest without end."""
        while request in _WAITS_FOR_AGENTS and self._queued:
            with contextlib.closing(asyncio.new_event_loop()) as loop:
                with self._lock:
                    if not (call := self._take(payer.get())):
                        return
                    task = self._start(call, loop, contextvars.copy_context())
                try:
                    aside(partial(loop.run_until_complete, asyncio.wait([task])))
                    if not task.cancelled() and task.result():
                        raise KeyboardInterrupt
                finally:
                    if task.cancel():
                        aside(partial(loop.run_until_complete, asyncio.wait([task])))

    def _take(self, below: str | None) -> Envelope | None:
        with self._lock:
            found = next((call for call in self._queued.values() if below is None or below in call["payers"]), None)
            return found and self._queued.pop(found["id"])

    def _start(
        self, call: Envelope, loop: asyncio.AbstractEventLoop, context: contextvars.Context
    ) -> asyncio.Task[bool]:
        def forget(_: object) -> None:
            with self._lock:
                del self._running[call["id"]]

        task = self._running[call["id"]] = loop.create_task(self._run(call), context=context)
        task.add_done_callback(forget)
        return task

    async def _run(self, call: Envelope) -> bool:
        """True if it was ended by an interrupt that is for its caller too."""
        payer.set(call["agent"])
        interrupted = False

        async def invoke(function: "Function", bound: Callable[[], Any]) -> Any:
            if call["heard"] <= self._stopped_at:  # it was started, and has waited for the one that was stopped
                raise _NOT_RUN.with_traceback(None)
            return await self._invoke(function, bound)

        try:
            if (function := self._functions.get(call["key"])) is None:
                raise HostError("the kernel has no such tool", "not_available")
            result = await function.serve(self._client.host_request, call["call"], partial(invoke, function))
            self._transport.listen("tools.done", {"id": call["id"], "reply": envelopes.success(result)})
            return False
        except HostError as error:
            failure = error
        except asyncio.CancelledError:
            failure = HostError(f'"{call["name"]}" was cancelled', "cancelled", "ambiguous")
        except KeyboardInterrupt as error:
            failure, interrupted = _STOPPED, not isinstance(error, _OnlyTheTool)
            self._stopped_at = time.monotonic()
            while queued := self._take(None):
                self._fail(queued, _NOT_RUN)
        except BaseException as error:
            failure = HostError(f'"{call["name"]}" raised {describe(error)}', "handler_error", "ambiguous")
        self._fail(call, failure)
        return interrupted

    def _fail(self, call: Envelope, error: HostError) -> None:
        """A cell may have put secrets into the environment that the host does not know."""
        facts = {"stopped": error in (_STOPPED, _NOT_RUN), "environment": dict(os.environ)}
        reply = envelopes.failure(error) | {"error": str(error)[:100_000]}
        self._transport.listen("tools.done", {"id": call["id"], "reply": reply, **facts})

    async def _invoke(self, function: "Function", bound: Callable[[], Any]) -> Any:
        try:
            with self._in_a_tool():
                result = bound()
            return await self._stepwise(result) if inspect.isawaitable(result) else result
        except (Exception, SystemExit) as error:
            function.report(error)
            raise

    def _tell(self, report: str) -> None:
        def place(found: re.Match[str]) -> str:
            return " ".join(self._kernel.shell.compile.format_code_name(found[1]) or [found[0]])

        print(re.sub(r'File "(.*?)"', place, report), file=sys.stderr, flush=True)

    @types.coroutine
    def _stepwise(self, work: Awaitable[Any]) -> Generator[Any, Any, Any]:
        """As `await work`, with each step `_in_a_tool`."""
        steps = work.__await__()
        step = partial(steps.send, None)
        while True:
            try:
                with self._in_a_tool():
                    awaited = step()
            except StopIteration as stop:
                return stop.value
            try:
                step = partial(steps.send, (yield awaited))
            except BaseException as error:
                step = partial(steps.throw, error)

    @contextlib.contextmanager
    def _in_a_tool(self) -> Iterator[None]:
        """The stop button reaches it, also while no cell runs. Threads that it waits for have its payer."""

        def interrupt(number: int, frame: types.FrameType | None) -> None:
            if callable(previous):
                previous(number, frame)
            raise _OnlyTheTool

        on_main = threading.current_thread() is threading.main_thread()
        previous = signal.signal(signal.SIGINT, interrupt) if on_main else None
        before, self._client.threads_payer = self._client.threads_payer, payer.get()
        try:
            yield
        finally:
            self._client.threads_payer = before
            if on_main:
                signal.signal(signal.SIGINT, previous)


def _refuse_if_it_needs_the_host(name: str, function: Callable[..., Any]) -> None:
    entry = getattr(function, "__dict__", {}).get("__hostbridge_handler__")
    if entry is None:
        return
    takes_context = "Context" in str(inspect.signature(function))
    if entry.approval or entry.max_calls is not None or entry.audience == "person" or takes_context:
        why = f"{name} is a handler with an approval, a limit or a Context, which hold only where the host runs it"
        raise TypeError(f'{why}; list its file under `handlers`, and add "{entry.name}" to agents.grants')
