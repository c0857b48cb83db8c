"""`Interpreter` and `AsyncInterpreter`: confined Python with state, for anybody's agent.

All of a process's interpreters live on one loop in a thread of ours, where they share what they are forked from.
"""

import asyncio
import contextvars
import inspect
import os
import weakref
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from functools import partial
from pathlib import Path
from typing import Any, Self, TypeVar

from hostbridge_protocol.errors import HostError
from hostbridge_protocol.runs import RuntimeName

from ..agents.external import ExternalAgent
from ..agents.tools import Tools, named
from ..broker.approval import ApprovalRequest, Approver
from ..config import sources
from ..records.cells import Cell
from ..records.usage import Usage
from ..util import home, threads
from ..util.door import Door
from ..util.files import file_name
from ..util.tasks import Tasks
from .interpreting import Files, Interpreting

T = TypeVar("T")
# Calls a function of the user's in the place that they would expect. It is told whether that is async.
Place = Callable[[Callable[[], Any], bool], Awaitable[Any]]

_serving: contextvars.ContextVar[tuple["_Core", ...]] = contextvars.ContextVar("serving", default=())
_abandoned = Tasks()  # closing the interpreters that nobody closed


class _Core:
    """All that happens on our loop."""

    def __init__(
        self,
        tools: Tools,
        files: Files,
        runtime: RuntimeName | None,
        approver: Approver | None,
        config: str | os.PathLike[str] | None,
        settings: dict[str, Any],
    ) -> None:
        layers = [settings, {"agents": {"runtime": runtime}} if runtime else {}]
        self._loaded = sources.load(Path(config) if config else None, layers)
        self._tools = named(tools, self._call)
        self._files = files
        self._approver = approver
        self._place: Place | None = None
        self._opening: asyncio.Task[Interpreting] | None = None
        self._uses: set[asyncio.Task[Any]] = set()
        self._closed = False
        self._pid = os.getpid()
        self._opens_folders = bool({"read", "write", "network"} & set(settings.get("agents") or ()))

    @property
    def usage(self) -> Usage:
        opened = self._opened()
        return opened.host.ledger.usage if opened else Usage()

    def check_caller(self) -> None:
        if self._opening is None:
            self._pid = os.getpid()
        if self._pid != os.getpid():
            raise RuntimeError("an interpreter that has started belongs to one process; make one in each")
        if self in _serving.get():
            raise RuntimeError("a tool cannot use the interpreter whose cell is waiting for it; use a second one")

    async def use(self, work: Callable[[ExternalAgent], Awaitable[T]], place: Place) -> T:
        """`place` is where tools run meanwhile."""
        interpreting = await self._open()
        self._uses.add(task := _current_task())
        try:
            async with interpreting.using() as agent:
                self._place = place
                try:
                    return await work(agent)
                finally:
                    self._place = None
        except asyncio.CancelledError:
            if self._closed:
                raise RuntimeError("the interpreter was closed meanwhile") from None
            raise
        finally:
            self._uses.discard(task)

    async def run(self, code: str, variables: Mapping[str, Any] | None, timeout: float | None, place: Place) -> Cell:
        if not isinstance(code, str):
            raise TypeError(f"code must be a str, not {type(code).__name__}")
        if timeout is not None and not (isinstance(timeout, int | float) and 0 < timeout < 1e9):
            raise ValueError(f"timeout must be a number of seconds above 0, not {timeout!r}")
        if bad := [name for name in variables or () if not (isinstance(name, str) and name.isidentifier())]:
            raise ValueError(f"{bad[0]!r} cannot be the name of a variable")
        return await self.use(lambda agent: agent.run(code, variables or {}, timeout), place)

    async def describe(self) -> str:
        return await (await self._open()).describe()

    async def close(self) -> None:
        was_closed, self._closed = self._closed, True
        if self._opening and not was_closed:
            for task in self._uses:
                task.cancel()
            await asyncio.wait([self._opening, *self._uses])
            if opened := self._opened():
                await opened.close()

    def close_soon(self) -> None:
        _abandoned.spawn(self.close())

    def _opened(self) -> Interpreting | None:
        opening = self._opening
        return opening.result() if opening and opening.done() and not opening.exception() else None

    async def _open(self) -> Interpreting:
        async def start() -> Interpreting:
            grants = self._loaded.config.agents.grants
            interpreting = Interpreting(self._loaded, self._tools, self._approver and self._approve, grants)
            await interpreting.open(self._files, self._opens_folders)
            return interpreting

        if self._closed:
            raise RuntimeError("the interpreter is closed")
        self._opening = self._opening or asyncio.create_task(start())
        return await asyncio.shield(self._opening)

    async def _approve(self, request: ApprovalRequest) -> bool:
        assert self._approver is not None
        return await self._call(partial(self._approver, request), inspect.iscoroutinefunction(self._approver)) is True

    async def _call(self, function: Callable[[], Any], is_async: bool) -> Any:
        if self._place is None:
            raise HostError("a tool can be called only while a cell runs", "denied")

        async def in_a_task() -> Any:
            _serving.set((*_serving.get(), self))
            return await function()

        def in_a_thread() -> Any:
            token = _serving.set((*_serving.get(), self))
            try:
                return function()
            finally:
                _serving.reset(token)

        return await self._place(in_a_task if is_async else in_a_thread, is_async)


class _Base:
    def __init__(
        self,
        tools: Tools = (),
        files: Files = (),
        runtime: RuntimeName | None = None,
        *,
        approver: Approver | None = None,
        config: str | os.PathLike[str] | None = None,
        **settings: Any,
    ) -> None:
        """`tools` are typed functions that cells call by name. Copies of `files` are in the working folder.

        `config` is a configuration file, and the other keywords are its keys.
        """
        self._core = core = _Core(tools, files, runtime, approver, config, settings)
        weakref.finalize(self, home.door().post, core.close_soon).atexit = False

    @property
    def usage(self) -> Usage:
        """Of the model calls that its cells have made."""
        return self._core.usage


class Interpreter(_Base):
    """Runs untrusted Python one cell after another, and keeps its variables. Any thread may use it."""

    def __enter__(self) -> Self:
        try:
            self._use(ExternalAgent.ready)
        except BaseException:
            self.close()
            raise
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def run(self, code: str, variables: Mapping[str, Any] | None = None, timeout: float | None = None) -> Cell:
        """Run a cell, after copying `variables` in. Whatever the code does, the outcome is a Cell."""
        return self._block(partial(self._core.run, code, variables, timeout))

    def get(self, name: str) -> Any:
        """A copy of a variable."""
        return self._use(lambda agent: agent.get(name))

    def read(self, name: str | os.PathLike[str]) -> bytes:
        """A file of the working folder."""
        return self._use(lambda agent: agent.read(file_name(name)))

    def write(self, name: str | os.PathLike[str], data: bytes | str) -> None:
        """Put a file into the working folder."""
        self._use(lambda agent: agent.write(file_name(name), _encoded(data)))

    def reset(self) -> None:
        """Begin again, with no variables and only the first `files`."""
        self._use(ExternalAgent.reset)

    def describe(self) -> str:
        """What a model needs to know to write its cells: for a prompt, or as a tool's description."""
        return self._block(lambda place: self._core.describe())

    def close(self) -> None:
        """End the runtime, and remove its working folder. Leaving a `with` block does this."""
        self._block(lambda place: self._core.close())

    def _use(self, work: Callable[[ExternalAgent], Awaitable[T]]) -> T:
        return self._block(partial(self._core.use, work))

    def _block(self, work: Callable[[Place], Coroutine[Any, Any, T]]) -> T:
        """Plain tools run in this thread, so they can use what belongs to it, such as a SQLite connection."""
        self._core.check_caller()
        errands = home.Errands()

        async def place(function: Callable[[], Any], is_async: bool) -> Any:
            return await (function() if is_async else home.errand(errands, function))

        return home.block(work(place), errands=errands)


class AsyncInterpreter(_Base):
    """`Interpreter`, awaited. Async tools run on the loop of whoever awaits the cell, and plain ones in threads."""

    async def __aenter__(self) -> Self:
        try:
            await self._use(ExternalAgent.ready)
        except BaseException:
            await self.close()
            raise
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def run(self, code: str, variables: Mapping[str, Any] | None = None, timeout: float | None = None) -> Cell:
        """As `Interpreter.run`. Cancelling this interrupts the cell."""
        return await self._await(partial(self._core.run, code, variables, timeout))

    async def get(self, name: str) -> Any:
        """A copy of a variable."""
        return await self._use(lambda agent: agent.get(name))

    async def read(self, name: str | os.PathLike[str]) -> bytes:
        """A file of the working folder."""
        return await self._use(lambda agent: agent.read(file_name(name)))

    async def write(self, name: str | os.PathLike[str], data: bytes | str) -> None:
        """Put a file into the working folder."""
        await self._use(lambda agent: agent.write(file_name(name), _encoded(data)))

    async def reset(self) -> None:
        """Begin again, with no variables and only the first `files`."""
        await self._use(ExternalAgent.reset)

    async def describe(self) -> str:
        """As `Interpreter.describe`."""
        return await self._await(lambda place: self._core.describe())

    async def close(self) -> None:
        """As `Interpreter.close`."""
        await asyncio.shield(self._await(lambda place: self._core.close()))

    async def _use(self, work: Callable[[ExternalAgent], Awaitable[T]]) -> T:
        return await self._await(partial(self._core.use, work))

    async def _await(self, work: Callable[[Place], Coroutine[Any, Any, T]]) -> T:
        self._core.check_caller()
        back = Door()

        async def place(function: Callable[[], Any], is_async: bool) -> Any:
            if is_async:
                return await back.run(function())
            return await threads.in_thread(partial(contextvars.copy_context().run, function))

        return await home.door().run(work(place))


def _encoded(data: bytes | str) -> bytes:
    return data.encode() if isinstance(data, str) else bytes(memoryview(data))


def _current_task() -> asyncio.Task[Any]:
    task = asyncio.current_task()
    assert task is not None
    return task
