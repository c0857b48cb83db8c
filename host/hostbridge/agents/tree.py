"""The session's agents: who may start one, with what authority, and how each ends."""

import asyncio
import collections
import contextlib
import logging
import time
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from hostbridge_protocol.errors import HostError, describe
from hostbridge_protocol.text import without_surrogates

from ..broker.broker import CLOSE_GRACE_S, Broker
from ..broker.context import Context
from ..config import RuntimeName
from ..models.base import Thinking
from ..processes import confinement
from .agent import Agent, ContextRef, Task
from .contexts import Contexts
from .conversation import Loop

if TYPE_CHECKING:
    from ..app.host import Host

MAX_WAITING = 20_000

_log = logging.getLogger("hostbridge")


class ContextOptions(BaseModel):
    model_config = ConfigDict(extra="forbid", defer_build=True)

    context: Any = None
    context_handle: str | None = None


class ChildOptions(ContextOptions):
    name: Annotated[str, Field(min_length=1, max_length=100, pattern=r"^[^\x00-\x1f\x7f]+$")] | None = None
    model: str | None = None
    thinking: Thinking | Literal["off"] | None = None
    runtime: RuntimeName | None = None
    output_schema: dict[str, Any] | bool | None = None
    image: str | None = None


class Tree:
    def __init__(self, host: "Host") -> None:
        self.host = host
        self.agents: dict[str, Agent] = {}
        self.loops: dict[str, Loop] = {}
        self.contexts = Contexts(host.recorder.folder)
        # Each depth has its own slots. An agent waits only for deeper ones, so the deepest can always finish.
        self._slots: dict[int, asyncio.Semaphore] = collections.defaultdict(
            lambda: asyncio.Semaphore(host.config.agents.max_live)
        )

    def default_runtime(self) -> RuntimeName:
        return self.host.config.agents.runtime or ("sandbox" if confinement.why_not() else "kernel")

    async def admit(self, prompt: str, options: ChildOptions, parent: Agent | None, ctx: Context | None) -> Task:
        """Check all that does not depend on the child's name or context."""
        host = self.host
        if parent and parent.depth >= (limit := host.config.agents.max_depth):
            raise HostError(f"agents may go {limit} deep (agents.max_depth); do this part yourself", "depth_exceeded")
        inherited = parent and parent.task
        model = host.catalog.choose(options.model or (inherited.model if inherited else None))
        from_run = bool(ctx and ctx.run_id)
        sandboxed = from_run or bool(inherited and inherited.runtime == "sandbox")
        runtime = options.runtime or ("sandbox" if sandboxed or options.image else self.default_runtime())
        if options.image and (runtime == "kernel" or not host.sandboxes.images.find(options.image)):
            raise HostError('an image needs runtime="sandbox"', "invalid_arguments")
        if runtime == "kernel" and sandboxed:
            raise HostError("sandboxed code can start only sandbox agents", "denied")
        if runtime == "kernel" and (reason := confinement.why_not()):
            raise HostError(f'the kernel runtime is not available: {reason}. Use runtime="sandbox"', "not_available")
        if options.output_schema is not None and (problem := await host.schemas.check_schema(options.output_schema)):
            raise HostError(f"output_schema is not usable: {problem}", "invalid_arguments")
        if host.ledger.usage.calls >= host.config.budget.calls and not host.config.models.replay_cache:
            raise HostError("the budget is spent: all model calls are used (budget.calls)", "budget_exceeded")
        if host.config.budget.usd is not None:
            await host.catalog.open(model)  # which refuses a model with no known price
        host.recorder.claim()
        return Task(
            prompt=without_surrogates(prompt),
            model=model,
            runtime=runtime,
            thinking=False if options.thinking == "off" else options.thinking,
            output_schema=options.output_schema,
            image=options.image,
            cell_id=ctx.cell_id if ctx else None,
            cell_source=ctx.cell_source if ctx else None,
            ceiling=list(ctx.broker.plan.handlers) if ctx and from_run else None,
        )

    async def with_context(self, task: Task, options: ContextOptions) -> Task:
        reference: ContextRef | None = None
        if options.context_handle is not None:
            reference = self.contexts.find(options.context_handle)
        elif options.context is not None:
            reference = await self.contexts.put(options.context)
        if reference and reference.kind == "dataframe" and task.runtime != "kernel":
            raise HostError('a DataFrame needs runtime="kernel"; or pass frame.to_dict("records")', "invalid_arguments")
        return task.model_copy(update={"context": reference})

    def check_room(self, parent: Agent | None, names: list[str | None]) -> None:
        if parent and parent.closing:
            raise HostError("the calling agent has ended", "cancelled")
        if len(self.loops) + len(names) > MAX_WAITING:
            raise HostError(f"at most {MAX_WAITING:,} agents may be unfinished at once", "overloaded")
        for name in names:
            if parent and name and (name in parent.children or name in self.agents):
                raise HostError(f"a child is named {name!r} already; delete it or choose another name", "name_taken")

    def spawn(self, task: Task, parent: Agent | None, name: str | None = None) -> Agent:
        self.check_room(parent, [name])
        if name is None:
            number = len(parent.children) + 1 if parent else 0
            while parent and f"child-{number}" in parent.children:
                number += 1
            name = f"child-{number}" if parent else "root"
        agent = self.add(Agent(name, parent, task))
        self.start(Loop(self.host, agent, task))
        return agent

    def add(self, agent: Agent) -> Agent:
        self.agents[agent.id] = agent
        if agent.parent and not agent.deleted:
            agent.parent.children[agent.name] = agent
        return agent

    def start(self, loop: Loop, follow_up: str | None = None) -> None:
        agent = loop.agent
        agent.status, agent.error, agent.ended, agent.closing = "queued", None, None, False
        agent.broker = self._broker(agent, loop.task)
        self.host.recorder.agent(agent)
        self.loops[agent.id] = loop  # only now that nothing can fail: closing waits for each of these
        agent.life = asyncio.create_task(self._live(loop, follow_up))

    def child(self, parent: Agent, target: str) -> Agent:
        child = parent.children.get(target) or self.agents.get(target)
        if child is None or child.parent is not parent or child.deleted:
            raise HostError(f"there is no child {target!r}; rlm.list_subagents() shows them", "not_found")
        return child

    async def result(self, agent: Agent) -> Any:
        await agent.wait()
        if agent.error:
            raise HostError(str(agent.error), agent.error.code)
        return self.host.history.answer(agent.id)

    async def delete(self, child: Agent) -> None:
        assert child.parent is not None
        del child.parent.children[child.name]
        child.deleted = True
        child.cancel("it was deleted")
        self.host.recorder.agent(child)
        await child.wait()

    async def close(self) -> None:
        for loop in self.loops.values():
            loop.agent.cancel("the session closed")
        await self.wait()

    async def wait(self) -> None:
        while self.loops:
            await next(iter(self.loops.values())).agent.wait()

    def _broker(self, agent: Agent, task: Task) -> Broker:
        host = self.host
        above = agent.parent.broker if agent.parent else host.broker
        withheld = [name for family in host.families for name in family.root_only if agent.depth]
        plan = above.plan.narrow([*host.built_in, *host.config.agents.grants], never=[*withheld, *host.person_only])
        if task.ceiling is not None:
            plan = plan.narrow([*task.ceiling, "agent.finish", "context.read"])
        broker = above.delegate(plan, host.recorder, agent.id, None, None)
        broker.table = {name: entry for name, entry in above.table.items() if name not in withheld}
        return broker

    async def _live(self, loop: Loop, follow_up: str | None) -> None:
        agent, holds_slot = loop.agent, False
        try:
            holds_slot = await self._slots[agent.depth].acquire()
            async with self.host.ledger.working():
                agent.status = "running"
                self.host.recorder.agent(agent)
                await loop.run(follow_up)
            outcome = None
        except asyncio.CancelledError:
            outcome = agent.error or HostError(f"the agent {agent.name} was cancelled", "cancelled")
        except HostError as error:
            outcome = HostError(f"the agent {agent.name} failed: {error}", error.code)
        except Exception as error:
            _log.exception("the agent %s failed", agent.name)
            outcome = HostError(f"the agent {agent.name} failed: {describe(error)}", "handler_error")
        agent.closing = True
        # A task of its own, which a cancellation that was already on its way cannot cut short.
        releasing = asyncio.create_task(self._release(loop, outcome, holds_slot))
        while not releasing.done():
            with contextlib.suppress(asyncio.CancelledError):
                await asyncio.wait([releasing])
        releasing.result()

    async def _release(self, loop: Loop, outcome: HostError | None, holds_slot: bool) -> None:
        agent = loop.agent
        try:
            for child in agent.children.values():
                child.cancel("its parent was cancelled or failed" if outcome else "its parent finished first")
            await agent.broker.close(0 if outcome else CLOSE_GRACE_S, only_writes=True)
            if working := agent.working_children():
                await asyncio.wait(working)
            await loop.bench.close()
        except (OSError, HostError) as error:
            _log.warning("the runtime of %s was not cleaned up: %s", agent.name, error)
        finally:
            agent.error, agent.ended, agent.step, agent.text = outcome, time.time(), "", ""
            agent.status = "completed" if not outcome else "cancelled" if outcome.code == "cancelled" else "failed"
            self.host.recorder.agent(agent)
            del self.loops[agent.id], agent.broker
            agent.life = None
            if holds_slot:
                self._slots[agent.depth].release()
