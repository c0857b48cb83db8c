"""`Session`: a host and a kernel of your own, driven from Python."""

import asyncio
import contextlib
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Self

from hostbridge_protocol import answers
from hostbridge_protocol.envelopes import CellRef
from hostbridge_protocol.environment import without_keys
from hostbridge_protocol.errors import HostError

from ..agents import resume
from ..agents.agent import Agent
from ..agents.tree import ChildOptions
from ..broker.approval import Approver
from ..config import sources, validated
from ..kernels.kernel import Kernel
from ..models.base import Usage
from ..records.cells import Cell
from ..store.database import Database
from ..store.history import History
from .host import Host
from .sandbox import Sandbox


class Session:
    """Use it as `async with Session(...) as session`.

    `handlers` are `@handler` functions, modules, objects or files. `config` is a configuration file, and
    the other keywords are its keys; `model` may also be a model object. `resume` is the id of a recorded
    session to go on with. `cwd` is the kernel's folder.
    With `kernel=False` the kernel starts only when a cell needs it.
    """

    def __init__(
        self,
        handlers: Iterable[object] = (),
        approver: Approver | None = None,
        *,
        config: str | os.PathLike[str] | None = None,
        base_config: str | os.PathLike[str] | None = None,
        cwd: str | os.PathLike[str] | None = None,
        resume: str | None = None,
        kernel: bool = True,
        **settings: Any,
    ) -> None:
        model = settings.pop("model") if hasattr(settings.get("model"), "complete") else None
        recorded: dict[str, Any] = {}
        if resume is not None:
            with contextlib.closing(Database()) as database:
                resume = History(database).find(resume)
                recorded = History(database).session(resume)["settings"]
        file, base = (Path(path) if path else None for path in (config, base_config))
        self._host = Host(sources.load(file, [recorded, settings], base), handlers, approver, model, resume)
        self._with_kernel = kernel
        self._cwd = os.path.abspath(cwd or os.curdir)
        self._kernel: Kernel | None = None
        self._turn = asyncio.Lock()
        self._cells = 0
        self._open = False

    @property
    def id(self) -> str:
        """What `hostbridge sessions` calls this session."""
        return self._host.recorder.session_id

    @property
    def usage(self) -> Usage:
        """Of the whole tree."""
        return self._host.ledger.usage

    @property
    def sandbox(self) -> Sandbox:
        """Runs under this session's `[sandbox]` settings and grants, with no cell."""
        return Sandbox.of(self._host.sandboxes, self._host.broker)

    @property
    def roots(self) -> list[Agent]:
        """The agents that `ask` has started, oldest first."""
        return [agent for agent in self._host.tree.agents.values() if agent.parent is None and agent.task]

    async def __aenter__(self) -> Self:
        host = self._host
        if self._with_kernel:
            host.kernel_template.start()
        await host.__aenter__()
        self._open = True
        try:
            if host.resumed:
                self._cells = len(host.history.cells(host.person.id))
                resume.revive(host, host.person)
            if self._with_kernel:
                await self._start_kernel()
            host.warm_up()
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *exception: object) -> None:
        self._open = False
        try:
            await self._host.broker.close()
            await self._stop_kernel()
        finally:
            await self._host.__aexit__()

    async def execute(self, code: str, timeout: float | None = None) -> Cell:
        """Run a cell. After `timeout` seconds it is interrupted, and its kernel is ended if it will not stop.

        A cell that finds the kernel dead has the status `died`, and the next one gets a new kernel.
        """
        self._check_open()
        async with self._turn:
            kernel = self._kernel or await self._start_kernel()
            running = asyncio.create_task(self._run(kernel, code))
            try:
                if not (await asyncio.wait([running], timeout=timeout))[0]:
                    await kernel.stop_cell("timeout")
            finally:
                if not running.done():  # the caller was cancelled, and the cell goes with it
                    await kernel.stop_cell("interrupted")
                cell = await running
            return cell

    async def interrupt(self) -> None:
        """Stop the running cell, if there is one."""
        await asyncio.sleep(0)  # a cell whose task was only just created counts as running
        if self._kernel and self._turn.locked():
            await asyncio.sleep(0)
            await self._kernel.stop_cell("interrupted")

    async def restart(self) -> None:
        """Get a new kernel. Children, goals, messages and usage are the host's, and stay."""
        self._check_open()
        await self.interrupt()
        async with self._turn:
            await self._stop_kernel()
            await self._start_kernel()

    async def ask(self, prompt: str, *, context: Any = None, output_schema: Any = None, **options: Any) -> Any:
        """Start a root agent in a runtime of its own, and return its answer. The options are `rlm.run`'s."""
        self._check_open()
        tree = self._host.tree
        checked = validated(ChildOptions, {**options, "output_schema": answers.json_schema(output_schema)}, "ask()")
        task = await tree.admit(prompt, checked, None, None)
        if context is not None:
            checked.context_handle = (await tree.contexts.put(context)).handle
        root = tree.spawn(await tree.with_context(task, checked), None, checked.name)

        async def send_back(problem: str) -> Any:
            resume.mend(self._host, root, problem)
            return await self._see_through(root)

        return await answers.mended(await self._see_through(root), output_schema, send_back)

    async def resume(self, prompt: str | None = None) -> Any:
        """Let the last root agent go on from where it stopped, or with a new `prompt`, and return its answer."""
        self._check_open()
        if not self.roots:
            raise HostError("this session has no root agent; only `ask` starts one", "not_found")
        root = self.roots[-1]
        if root.life and prompt:
            raise HostError("the root agent is still at work", "conflict")
        if not root.life and (prompt or root.status != "completed"):
            resume.revive(self._host, root, prompt)
        return await self._see_through(root)

    async def wait(self) -> None:
        """Until every agent has ended."""
        await self._host.tree.wait()

    async def _see_through(self, root: Agent) -> Any:
        try:
            return await self._host.tree.result(root)
        finally:
            root.cancel("its caller was cancelled")

    async def _run(self, kernel: Kernel, code: str) -> Cell:
        host = self._host
        self._cells = number = self._cells + 1
        host.broker.cell = CellRef(str(number), code)
        host.recorder.cell_started(host.person.id, number, None, code)
        cell = await kernel.execute(code)
        host.recorder.cell_ended(host.person.id, number, cell)
        if cell.lost_state:
            await self._stop_kernel()
        return cell

    async def _start_kernel(self) -> Kernel:
        kernel = Kernel(self._host.kernel_template, {"env": without_keys(os.environ), "cwd": self._cwd})
        try:
            await kernel.launch()
            await kernel.attach(self._host.broker, self._host.greeting())
        except BaseException:
            await kernel.close()
            raise
        self._kernel = kernel
        return kernel

    async def _stop_kernel(self) -> None:
        kernel, self._kernel = self._kernel, None
        if kernel:
            await kernel.close(graceful=True)

    def _check_open(self) -> None:
        if not self._open:
            raise RuntimeError("use the Session inside `async with Session(...) as session:`")
