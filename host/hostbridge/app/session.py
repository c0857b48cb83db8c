"""`Session`: a host and a kernel of your own, driven from Python."""

import asyncio
import contextlib
import os
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from hostbridge_protocol import answers, contexts
from hostbridge_protocol.client.child import Child
from hostbridge_protocol.client.rlm import Rlm
from hostbridge_protocol.client.tools import offered
from hostbridge_protocol.errors import HostError

from ..agents.admission import Changes, ChildOptions
from ..agents.agent import Agent, Turn
from ..agents.lives import Letter
from ..broker.approval import Approver
from ..config import sources, validated
from ..records.cells import Cell
from ..records.usage import Usage
from ..runtimes.person import PersonRuntime
from ..runtimes.runner import CellRunner
from ..runtimes.runtime import Runtime, RuntimeSpec
from ..store.database import Database
from ..store.history import History
from ..util.threads import in_thread
from .agent import SessionChild, SessionClient
from .gate import Gate
from .host import Host, Resumed
from .sandbox import Sandbox

if TYPE_CHECKING:
    from hostbridge_protocol.experiments.report import Report

_NOT_OPEN = "use the Session inside `async with Session(...) as session:`"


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
        file, base, folder = (Path(path) if path else None for path in (config, base_config, cwd))
        own = list(handlers)

        def make_host(resumed: Resumed | None) -> Host:
            loaded = sources.load(file, [resumed.session.settings if resumed else {}, settings], base, folder)
            return Host(loaded, own, approver, model, resumed, cwd)

        self._make_host = make_host
        self._resume = resume
        # A resumed session's settings are in the store, which is read on entry, in a thread.
        self._made = make_host(None) if resume is None else None
        self._with_kernel = kernel
        self._turn = asyncio.Lock()
        self._open = False

    @property
    def _host(self) -> Host:
        if self._made is None:
            raise RuntimeError(_NOT_OPEN)
        return self._made

    @property
    def id(self) -> str:
        """What `hostbridge sessions` calls this session."""
        return self._host.store.session_id

    @property
    def usage(self) -> Usage:
        """Of the whole tree."""
        return self._host.ledger.usage if self._made else Usage()

    @property
    def waiting(self) -> list[str]:
        """What its model calls are waiting for just now, such as a rate limit."""
        return self._host.stalls.lines()

    @property
    def sandbox(self) -> Sandbox:
        """Runs under this session's `[sandbox]` settings and grants, with no cell."""
        return Sandbox.of(self._host.sandboxes, self._host.broker)

    @property
    def roots(self) -> list[Agent]:
        """The agents that `ask` and `agent` have started, oldest first."""
        return [agent for agent in self._host.tree.roots if agent.spec and not agent.spec.payer] if self._made else []

    async def __aenter__(self) -> Self:
        if self._made is None and self._resume is not None:
            self._made = self._make_host(await in_thread(partial(_look_up, self._resume)))
        host = self._host
        gate = partial(Gate, settings=host.settings, edits=host.edits, problems=host.problems, follows=False)
        self._runner = CellRunner(
            partial(self._new_runtime, host.kernel_template, host.folder, host.key_variables, host.here, gate),
            host.broker,
            lambda: RuntimeSpec(skills=host.skills.index(with_folders=True)),
        )
        if self._with_kernel:
            host.kernel_template.start()
        await host.__aenter__()
        self._open = True
        try:
            if host.resumed:
                self._runner.count = await host.store.read(lambda history: history.cell_count(host.tree.person.id))
                host.tree.revive(host.tree.person)
            if self._with_kernel:
                await self._runner.ready()
            host.warm_up()
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *exception: object) -> None:
        self._open = False
        try:
            self._host.tree.suspend()
            await self._host.broker.close()
            await self._runner.close()
        finally:
            await self._host.__aexit__()

    async def execute(self, code: str, timeout: float | None = None) -> Cell:
        """Run a cell. After `timeout` seconds it is interrupted, and its kernel is ended if it will not stop.

        A cell that finds the kernel dead has the status `died`, and the next one gets a new kernel.
        """
        self._check_open()
        async with self._turn:
            await self._runner.ready()
            running = asyncio.create_task(self._runner.execute(code, timeout))
            try:
                await asyncio.wait([running])
            finally:
                if not running.done():  # the caller was cancelled, and the cell goes with it
                    await self._runner.interrupt()
                cell = await running
            return cell

    async def interrupt(self) -> None:
        """Stop the running cell, if there is one."""
        await asyncio.sleep(0)  # a cell whose task was only just created counts as running
        if self._turn.locked():
            await asyncio.sleep(0)
            await self._runner.interrupt()

    async def restart(self) -> None:
        """Get a new kernel. Children, goals, messages and usage are the host's, and stay."""
        self._check_open()
        await self.interrupt()
        async with self._turn:
            await self._runner.close()
            await self._runner.ready()

    async def ask(self, prompt: str, *, context: Any = None, output_schema: Any = None, **options: Any) -> Any:
        """Start a root agent in a runtime of its own, and return its answer. The options are `rlm.run`'s."""
        checked, admission = await self._options(context, output_schema, options, "ask()"), self._host.admission
        with admission.contexts.offered([checked.context_handle]) as offer:
            spec = await admission.admit(prompt, checked, None, None)
            root = self._host.tree.spawn(await admission.with_context(spec, checked, offer), None, checked.name)

        async def send_back(problem: str) -> Any:
            self._host.tree.mend(root, problem)
            return await self._see_through(root)

        return await answers.mended(await self._see_through(root), output_schema, send_back)

    async def agent(self, *, context: Any = None, output_schema: Any = None, **options: Any) -> Child:
        """A root agent that waits for messages: `await agent.send(prompt, variables={"df": df})`."""
        checked, host = await self._options(context, output_schema, options, "agent()"), self._host
        root = await host.conversations.open(checked, None, None)
        return SessionChild(root, host, output_schema)

    async def llm(self, prompt: str | Iterable[str], **options: Any) -> Any:
        """A plain model call, or a list of them, as `rlm.llm` makes."""
        self._check_open()
        return await Rlm(SessionClient(self._host)).llm(prompt, **options)

    async def evaluate(
        self,
        cases: Any,
        variants: Mapping[str, Mapping[str, Any]] | None = None,
        score: Callable[..., Any] | None = None,
        repeats: int = 1,
        *,
        fresh: bool = False,
        **options: Any,
    ) -> "Report":
        """Run an experiment as `rlm.evaluate` does, and return its Report. A terminal shows its progress."""
        from hostbridge_protocol.experiments.design import Design

        from .experiment import evaluate

        self._check_open()
        return await evaluate(self._host, Design(cases, variants, score, repeats, options), fresh)

    async def resume(self, prompt: str | None = None, **options: Any) -> Any:
        """Let the last root agent go on from where it stopped, or with a new `prompt`, and return its answer.

        In a session that has none, such as a notebook's, the last conversation goes on. The options are `Child.send`'s.
        """
        self._check_open()
        changes = validated(Changes, self._with_tools(options), "resume()")
        chats = [child for child in self._host.tree.person.children.values() if child.converses]
        if not (begun := [agent for agent in self.roots or chats if agent.status != "idle"]):
            raise HostError("this session has no root agent and no conversation; `ask` starts one", "not_found")
        root = begun[-1]
        if root.listening and (options or (prompt and root.parent is None)):
            raise HostError("the root agent is still at work", "conflict")
        async with root.floor:
            if prompt or not root.listening:
                await root.wait()
            assert root.spec is not None
            spec = await self._host.admission.changed(root.spec, changes, root.parent, None)
            if not root.life and (prompt or root.status != "completed"):
                self._host.tree.change(root, spec, None)
                self._host.tree.revive(root, Letter(prompt, Turn(text=prompt)) if prompt else None)
            return await self._see_through(root)

    async def wait(self) -> None:
        """Until every agent has ended."""
        await self._host.tree.wait()

    async def _options(self, context: Any, output_schema: Any, options: dict[str, Any], method: str) -> ChildOptions:
        self._check_open()
        options = self._with_tools(options) | {"output_schema": answers.json_schema(output_schema)}
        checked = validated(ChildOptions, options, method)
        if context is not None:
            checked.context_handle = (await self._host.contexts.put(context)).handle
        return checked

    def _with_tools(self, options: dict[str, Any]) -> dict[str, Any]:
        tools = options.get("tools")
        return options if tools is None else options | {"tools": offered(self._host.toolboxes, tools)}

    async def _see_through(self, root: Agent) -> Any:
        try:
            return await contexts.received(self._host.contexts.request, await self._host.tree.result(root))
        finally:
            root.cancel("its caller was cancelled")

    def _new_runtime(self, *arguments: Any) -> Runtime:
        return PersonRuntime(*arguments)

    def _check_open(self) -> None:
        if not self._open:
            raise RuntimeError(_NOT_OPEN)


def _look_up(name: str) -> Resumed:
    with contextlib.closing(Database()) as database:
        history = History(database)
        session_id = history.find(name)
        return Resumed(history.session(session_id), history.person_id(session_id))
