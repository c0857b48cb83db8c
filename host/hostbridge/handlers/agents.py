"""`rlm.*`, `model.info`, and what an agent's own runtime needs of the host."""

import asyncio
import contextlib
import weakref
from collections.abc import AsyncIterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import Field

from hostbridge_protocol import contexts, envelopes
from hostbridge_protocol.envelopes import Envelope
from hostbridge_protocol.errors import HostError
from hostbridge_protocol.text import clip

from ..agents import resume
from ..agents.agent import Agent, Status
from ..agents.family import Family, Fields
from ..agents.tree import MAX_WAITING, ChildOptions, ContextOptions
from ..broker.context import Context
from ..broker.handler import Handler, handler
from ..models.base import Message, Prompt, Thinking, Usage
from ..reports.live import CellViews, View

if TYPE_CHECKING:
    from ..app.host import Host

Text = Annotated[str, Field(min_length=1)]
_MAX_PROMPTS = 100_000
_CELLS_SHOWN = 50
_FREE_CALLS = 100  # of one agent, before its share is looked at


class ChildFacts(Fields):
    rlm_child_id: str
    name: str
    session_dir: str
    model: str
    status: Status


class Subagents(Fields):
    subagents: list[ChildFacts]


class Deleted(Fields):
    subagent: ChildFacts


class Agents(Family):
    def __init__(self, host: "Host") -> None:
        super().__init__(host)
        self._views = CellViews()
        self._queues: weakref.WeakKeyDictionary[Agent, asyncio.Semaphore] = weakref.WeakKeyDictionary()

    def handlers(self) -> list[Handler]:
        # A context's handle is its digest already, and hashing each piece again would double the cost.
        return [replace(entry, digests=not entry.name.startswith("context.")) for entry in super().handlers()]

    @handler("rlm.run")
    async def run(self, prompt: Text, ctx: Context, kwargs: ChildOptions | None = None) -> ChildFacts:
        """Start a sub-agent, and reply as soon as it is admitted."""
        return self._facts(await self._spawn(prompt, kwargs, ctx), ctx)

    @handler("rlm.result", effect="pure", timeout_s=None)
    async def result(self, target: str, ctx: Context) -> Any:
        """Wait for a child's answer."""
        child = self.host.tree.child(self.caller(ctx), target)
        with ctx.waiting(), self._views.showing(ctx, [child]):
            return await self.host.tree.result(child)

    @handler("rlm.ask", timeout_s=None)
    async def ask(self, prompt: Text, ctx: Context, kwargs: ChildOptions | None = None, with_id: bool = False) -> Any:
        """Start a sub-agent and wait for its answer. Cancelling the request cancels the child.

        With `with_id` the reply is `answer` and `rlm_child_id`.
        """
        child = await self._spawn(prompt, kwargs, ctx)
        await self._see_through([child], ctx)
        answer = await self.host.tree.result(child)
        return {"answer": answer, "rlm_child_id": child.id} if with_id else answer

    @handler("rlm.mend", timeout_s=None)
    async def mend(self, target: str, problem: Annotated[str, Field(max_length=10_000)], ctx: Context) -> Any:
        """Send a child's answer back to it with what is wrong, and wait for the next one."""
        caller = self.caller(ctx)
        child = self.host.tree.child(caller, target)
        self.host.tree.check_room(caller, [None])
        if ctx.run_id and (child.task is None or not set(child.task.ceiling or ["*"]) <= set(ctx.broker.plan.handlers)):
            raise HostError("a Run can set to work only an agent that has no more than its own grants", "denied")
        resume.mend(self.host, child, problem)
        await self._see_through([child], ctx)
        return await self.host.tree.result(child)

    @handler("rlm.map", timeout_s=None)
    async def map(
        self,
        prompt: Text,
        items: Annotated[list[ContextOptions], Field(max_length=MAX_WAITING)],
        ctx: Context,
        kwargs: ChildOptions | None = None,
    ) -> list[dict[str, Any]]:
        """Start one sub-agent per item, and reply with each one's `ok` or `error` envelope, in order."""
        tree, parent, options = self.host.tree, self.caller(ctx), kwargs or ChildOptions()
        if options.context is not None or options.context_handle:
            raise HostError("in a map each item is the context; kwargs cannot hold one", "invalid_arguments")
        task = await tree.admit(prompt, options, parent, ctx)
        tasks = [await tree.with_context(task, item) for item in items]
        names = [options.name and f"{options.name}-{index}" for index in range(len(items))]
        tree.check_room(parent, names)  # all of them start, or none
        children = [tree.spawn(task, parent, name) for task, name in zip(tasks, names, strict=True)]
        await self._see_through(children, ctx)
        return [
            (envelopes.failure(child.error) if child.error else envelopes.success(await tree.result(child)))
            | {"rlm_child_id": child.id}
            for child in children
        ]

    @handler("rlm.llm", effect="external_read", timeout_s=None)
    async def llm(
        self,
        prompts: Annotated[list[Text], Field(max_length=_MAX_PROMPTS)],
        ctx: Context,
        model: str | None = None,
        system: str | None = None,
        thinking: Thinking | None = None,
    ) -> list[dict[str, Any]]:
        """One plain model call per prompt. Replies with each one's `ok` or `error` envelope, in order."""
        host, agent = self.host, self.caller(ctx)
        name = host.catalog.choose(model or (agent.task.model if agent.task else None))
        replies: list[Envelope] = [{}] * len(prompts)
        waiting = iter(enumerate(prompts))

        async def work(view: View) -> None:
            def charge(spent: Usage) -> None:
                agent.charge(spent)
                view.usage += spent

            for index, text in waiting:
                prompt = Prompt(system or "", [Message("user", text)], thinking=thinking)
                try:
                    async with self._share(agent):
                        reply = await host.models.complete(name, prompt, agent.id, charge)
                    replies[index] = envelopes.success(_whole_text(reply.message))
                except HostError as error:
                    replies[index] = envelopes.failure(error)
                view.calls_done += 1

        with ctx.waiting(), self._views.showing(ctx, unless=len(prompts) < 2) as view:
            view.calls_asked += len(prompts)
            async with asyncio.TaskGroup() as workers:
                for _ in range(min(len(prompts), host.config.agents.max_model_calls_in_flight)):
                    workers.create_task(work(view))
        return replies

    @handler("rlm.cancel")
    async def cancel(self, target: str, ctx: Context) -> ChildFacts:
        """Stop a child and everything below it."""
        child = self.host.tree.child(self.caller(ctx), target)
        child.cancel("its parent asked")
        await child.wait()
        return self._facts(child, ctx)

    @handler("rlm.list_subagents", effect="pure")
    async def list_subagents(self, ctx: Context) -> Subagents:
        """The caller's children, oldest first."""
        return Subagents(subagents=[self._facts(child, ctx) for child in self.caller(ctx).children.values()])

    @handler("rlm.delete_subagent")
    async def delete_subagent(self, target: str, ctx: Context) -> Deleted:
        """Cancel a child and free its name. Its record stays in the store."""
        child = self.host.tree.child(self.caller(ctx), target)
        await self.host.tree.delete(child)
        return Deleted(subagent=self._facts(child, ctx))

    @handler("rlm.inspect", effect="pure")
    async def inspect(self, target: str, ctx: Context) -> dict[str, Any]:
        """A child's task, last cells with their outputs, usage and outcome."""
        child = self.host.tree.child(self.caller(ctx), target)
        record = {
            **{key: getattr(child, key) for key in ("id", "name", "status")},
            "usage": vars(child.tree_usage),
            "task": child.task and child.task.model_dump(),
            "error": child.error and {"message": str(child.error)},
        }
        return self.host.history.view(record, _CELLS_SHOWN)

    @handler("rlm.find_models", effect="pure")
    async def find_models(
        self, query: str | None = None, limit: Annotated[int, Field(gt=0)] | None = None
    ) -> dict[str, list[dict[str, str]]]:
        """The models that this session may use, narrowed to names that contain `query`."""
        names = [name for name in self.host.catalog.names if (query or "").lower() in name.lower()]
        return {"models": [_model_facts(name) for name in names[:limit]]}

    @handler("model.info", effect="pure")
    async def model_info(self, ctx: Context) -> dict[str, Any]:
        """The model that drives the caller; for a person, the default one. All null if none is set."""
        task = self.caller(ctx).task
        if name := task.model if task else self.host.catalog.default:
            return {**_model_facts(name), "input": ["text"]}
        return {"id": None, "provider": None, "name": None, "input": []}

    @handler("agent.finish", effect="pure")
    async def finish(self, ctx: Context, value: Any = None) -> None:
        """Give the calling agent's answer. `finish(value)` calls this."""
        await self.conversation(ctx, "finish()").finish(value)

    @handler("context.put", effect="pure")
    async def put_context(
        self,
        kind: contexts.Kind,
        data: bytes,
        description: str,
        more: bool = False,
        upload: str | None = None,
        preview: str = "",
        whole: bool = False,
    ) -> str:
        """Store a piece of a context. Replies with the next piece's `upload`, or at the end with the handle."""
        self.host.recorder.claim()
        return await self.host.tree.contexts.take(kind, data, description, preview, whole, more, upload)

    @handler("context.read", effect="pure")
    async def read_context(self, handle: str, offset: Annotated[int, Field(ge=0)], ctx: Context) -> dict[str, Any]:
        """A piece of the calling agent's own context."""
        task = self.caller(ctx).task
        if task is None or task.context is None or task.context.handle != handle:
            raise HostError("that is not the caller's context", "not_found")
        data = self.host.tree.contexts.read(task.context, offset)
        return {"kind": task.context.kind, "size": task.context.size, "data": data}

    @contextlib.asynccontextmanager
    async def _share(self, agent: Agent) -> AsyncIterator[None]:
        """An agent that floods the host with plain calls neither queues ahead of the others nor spends their calls."""
        config = self.host.config
        if agent.task is None:
            yield
            return
        if agent not in self._queues:
            self._queues[agent] = asyncio.Semaphore(config.agents.max_model_calls_in_flight)
        async with self._queues[agent]:
            left = self.host.ledger.budget.calls - self.host.ledger.usage.calls
            if agent.usage.calls >= max(left, _FREE_CALLS):
                why = f"it has made {agent.usage.calls:,} model calls, and only {left:,} are left for all other agents"
                raise HostError(f"this agent's share is spent: {why} (budget.calls)", "budget_exceeded")
            yield

    async def _spawn(self, prompt: str, options: ChildOptions | None, ctx: Context) -> Agent:
        tree, parent, options = self.host.tree, self.caller(ctx), options or ChildOptions()
        task = await tree.with_context(await tree.admit(prompt, options, parent, ctx), options)
        return tree.spawn(task, parent, options.name)

    async def _see_through(self, children: Sequence[Agent], ctx: Context) -> None:
        with ctx.waiting(), self._views.showing(ctx, children):
            try:
                for child in children:
                    await child.wait()
            finally:
                for child in children:
                    child.cancel("the request that waited for it was cancelled")

    def _facts(self, child: Agent, ctx: Context) -> ChildFacts:
        assert child.task is not None
        folder = self.host.recorder.folder
        return ChildFacts(
            rlm_child_id=child.id,
            name=child.name,
            # Relative to the state folder for an agent, which is told no host path.
            session_dir=f"sessions/{folder.name}" if ctx.broker.delegated else str(folder),
            model=child.task.model,
            status=child.status,
        )


def _model_facts(name: str) -> dict[str, str]:
    provider, _, bare = name.partition(":")
    return {"id": name, "provider": provider, "name": bare or name}


def _whole_text(message: Message) -> str:
    if message.truncated:
        cut = "the reply was cut off at the length limit (models.max_output_tokens, or what the budget had left)"
        raise HostError(f"{cut}: {clip(message.text, 8000)}", "output_truncated")
    if not message.text.strip():
        raise HostError("the model's reply was empty", "model_error")
    return message.text
