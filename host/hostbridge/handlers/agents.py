"""`rlm.*`: sub-agents."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Annotated, Any

from pydantic import Field

from hostbridge_protocol import envelopes
from hostbridge_protocol.contexts import marker
from hostbridge_protocol.envelopes import Envelope
from hostbridge_protocol.errors import HostError

from ..agents.admission import Admission, Changes, ChildOptions, ContextOptions
from ..agents.agent import DEAD_ENDS, Agent, Fields
from ..agents.family import Family
from ..agents.tree import MAX_WAITING, Tree
from ..broker.context import Context
from ..broker.handler import handler
from ..records.agents import AgentSpec
from ..records.events import Events
from ..store import conversations
from ..store.batches import Batch
from ..store.store import Store
from .batches import KeptWork
from .children import ChildFacts, Text, facts, own_child, see_through
from .waits import waiting

_CELLS_SHOWN = 50


class Subagents(Fields):
    subagents: list[ChildFacts]


class Deleted(Fields):
    subagent: ChildFacts


class Agents(Family):
    def __init__(
        self, tree: Tree, admission: Admission, store: Store, events: Events, kept: KeptWork, tools: Callable[[], bytes]
    ) -> None:
        """`tools` gives a hash of the skills and handlers that agents have."""
        super().__init__(tree.agents)
        self._tree = tree
        self._admission = admission
        self._store = store
        self._events = events
        self._kept = kept
        self._tools = tools

    @handler("rlm.run")
    async def run(self, prompt: Text, ctx: Context, kwargs: ChildOptions | None = None) -> ChildFacts:
        """Start a sub-agent, and reply as soon as it is admitted."""
        return facts(await self._spawn(prompt, kwargs, ctx), self._store, ctx)

    @handler("rlm.result", effect="pure", timeout_s=None)
    async def result(self, target: str, ctx: Context) -> Any:
        """Wait for a child's answer."""
        child = self._tree.child(self.caller(ctx), target)
        self._admission.toolboxes.payer(ctx, child)
        with waiting(self._events, ctx, [child]):
            return await self._tree.result(child)

    @handler("rlm.ask", timeout_s=None)
    async def ask(
        self, prompt: Text, ctx: Context, kwargs: ChildOptions | None = None, with_id: bool = False, show: bool = False
    ) -> Any:
        """Start a sub-agent and wait for its answer. Cancelling the request cancels the child.

        With `with_id` the reply is `answer` and `rlm_child_id`. With `show` a person is sent its steps, as events.
        """
        child = await self._spawn(prompt, kwargs, ctx)
        await see_through(self._events, [child], ctx, turn=show)
        answer = await self._tree.result(child)
        return {"answer": answer, "rlm_child_id": child.id} if with_id else answer

    @handler("rlm.mend", timeout_s=None)
    async def mend(self, target: str, problem: Annotated[str, Field(max_length=10_000)], ctx: Context) -> Any:
        """Send a child's answer back to it with what is wrong, and wait for the next one."""
        child = own_child(self._tree, ctx, target)
        self._tree.check_room(child.parent, [None])
        self._tree.mend(child, problem)
        await see_through(self._events, [child], ctx)
        return await self._tree.result(child)

    @handler("rlm.map", timeout_s=None)
    async def map(
        self,
        prompt: Text,
        items: Annotated[list[ContextOptions], Field(max_length=MAX_WAITING)],
        ctx: Context,
        kwargs: ChildOptions | None = None,
        fresh: bool = False,
        checked: bool = False,
    ) -> list[dict[str, Any]]:
        """Start one sub-agent per item, and reply with each one's `ok` or `error` envelope, in order."""
        tree, parent, options = self._tree, self.caller(ctx), kwargs or ChildOptions()
        replies: list[Envelope] = [{}] * len(items)
        async with contextlib.AsyncExitStack() as exits:
            offered = exits.enter_context(self._admission.contexts.offered(item.context_handle for item in items))
            if options.context is not None or options.context_handle:
                raise HostError("in a map each item is the context; kwargs cannot hold one", "invalid_arguments")
            common = await self._admission.admit(prompt, options, parent, ctx)
            if common.budget:
                common = common.model_copy(update={"budget": common.budget.model_copy(update={"of_a_map": True})})
            tree.check_room(parent, [None] * len(items))
            specs = [await self._admission.with_context(common, item, offered, parent) for item in items]
            request = partial(self.sameness, common, specs, options.name)
            batch = await exits.enter_async_context(self._kept.keeping(ctx, replies, request, fresh, checked))
            kept = batch.answers if batch else {}
            missing = {at: spec for at, spec in enumerate(specs) if at not in kept}
            children = await self.children_of(batch, parent, missing, tree.item_names(parent, options.name, len(items)))
            for at, answer in kept.items():
                if found := marker(answer):
                    self._admission.contexts.lend(parent.id, found.handle, as_reply=True)
                replies[at] = envelopes.success(answer) | {"rlm_child_id": batch and batch.agents.get(at)}
            await see_through(self._events, list(children.values()), ctx, len(kept), fresh=fresh)
            answers = await self._store.read(lambda history: [history.answer(one.id) for one in children.values()])
            for (at, child), answer in zip(children.items(), answers, strict=True):
                outcome = envelopes.failure(child.error) if child.error else envelopes.success(answer)
                replies[at] = outcome | {"rlm_child_id": child.id}
        return replies

    @handler("rlm.resume", audience="cells")
    async def resume(self, target: str, ctx: Context, kwargs: Changes | None = None) -> ChildFacts:
        """Let a child that has failed or was cancelled go on from where it stopped, with its history."""
        child = self._tree.child(self.caller(ctx), target)
        assert child.spec is not None
        spec = kwargs and await self._admission.changed(child.spec, kwargs, child.parent, ctx)
        if child.life is None and child.error:
            self._tree.check_room(child.parent, [None])
            self._tree.change(child, spec or child.spec, self._admission.toolboxes.payer_of_an_agent(ctx, child))
            self._tree.revive(child)
        elif spec and child.life:
            raise HostError(f"the agent {child.name} is at work; cancel it before you change its options", "conflict")
        return facts(child, self._store, ctx)

    @handler("rlm.status", effect="pure")
    async def status(self, target: str, ctx: Context) -> ChildFacts:
        """A child's status, and its usage with that of all below it."""
        return facts(self._tree.child(self.caller(ctx), target, deleted=True), self._store, ctx)

    @handler("rlm.cancel")
    async def cancel(self, target: str, ctx: Context) -> ChildFacts:
        """Stop a child and everything below it."""
        child = self._tree.child(self.caller(ctx), target)
        child.cancel("its parent asked")
        await child.wait()
        return facts(child, self._store, ctx)

    @handler("rlm.list_subagents", effect="pure")
    async def list_subagents(self, ctx: Context) -> Subagents:
        """The caller's children, oldest first."""
        return Subagents(subagents=[facts(child, self._store, ctx) for child in self.caller(ctx).children.values()])

    @handler("rlm.delete_subagent")
    async def delete_subagent(self, target: str, ctx: Context) -> Deleted:
        """Cancel a child and free its name. Its record stays in the store."""
        child = self._tree.child(self.caller(ctx), target)
        self._tree.retire(child)
        await child.wait()
        return Deleted(subagent=facts(child, self._store, ctx))

    @handler("rlm.inspect", effect="pure")
    async def inspect(self, target: str, ctx: Context) -> dict[str, Any]:
        """A child's task, last cells with their outputs, usage and outcome."""
        child = self._tree.child(self.caller(ctx), target)
        row = child.row()._replace(usage=child.tree_usage)
        return await self._store.read(lambda history: history.view(row, _CELLS_SHOWN))

    def sameness(self, common: AgentSpec, specs: list[AgentSpec], name: str | None) -> list[Any]:
        """All that makes a map the same map."""
        catalog, contexts = self._admission.catalog, [spec.context and spec.context.handle for spec in specs]
        models = [catalog.identity(model) for model in (common.model, catalog.for_callee(None, common))]
        return ["map", common.identity(), name, models, contexts, self._tools()]

    async def _spawn(self, prompt: str, options: ChildOptions | None, ctx: Context) -> Agent:
        parent, options = self.caller(ctx), options or ChildOptions()
        with self._admission.contexts.offered([options.context_handle]) as offered:
            spec = await self._admission.admit(prompt, options, parent, ctx)
            self._tree.check_room(parent, [None if parent.unclaimed else options.name])
            return self._tree.spawn(
                await self._admission.with_context(spec, options, offered, parent), parent, options.name
            )

    async def children_of(
        self, batch: Batch | None, parent: Agent, specs: Mapping[int, AgentSpec], names: Sequence[str]
    ) -> dict[int, Agent]:
        """A child of an earlier run that was stopped goes on from its last step, here or as a copy."""
        tree, before = self._tree, {at: batch.agents[at] for at in specs if batch and at in batch.agents}
        for earlier in filter(None, map(tree.agents.get, batch.agents.values() if batch else ())):
            parent.note_claimed(earlier)
        children = {at: tree.agents[one] for at, one in before.items() if one in tree.agents}
        if foreign := [one for at, one in before.items() if at not in children]:
            found = await self._store.read(partial(conversations.with_progress, foreign))
            for at, one in before.items():
                if batch and one in found and found[one].error not in DEAD_ENDS:
                    children[at] = await tree.adopt(found[one], specs[at], parent, names[at])
                    batch.assigned(at, children[at].id)
        for child in children.values():
            if not child.listening:
                await child.wait()  # a Stop may still be ending it
        children = {at: child for at, child in children.items() if child.is_of_use}
        new = [at for at in specs if at not in children]
        tree.check_room(parent, [None] * len(children) + [None if parent.unclaimed else names[at] for at in new])
        for at, child in children.items():  # from here on all of them start, or none
            tree.take_up(child, specs[at])
        for at in new:
            children[at] = tree.spawn(specs[at], parent, names[at])
            if batch:
                batch.assigned(at, children[at].id)
        return children
