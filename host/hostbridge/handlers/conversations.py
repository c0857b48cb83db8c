"""`rlm.agent`, `rlm.send` and what else a caller does with one child between its messages."""

import contextlib
from collections.abc import AsyncIterator, Callable, Mapping
from functools import partial
from typing import Annotated, Any

from pydantic import Field

from hostbridge_protocol.client.tools import is_name
from hostbridge_protocol.errors import HostError
from hostbridge_protocol.text import without_surrogates

from ..agents.admission import Admission, Changes, ChildOptions, ContextOptions
from ..agents.agent import Agent, Turn
from ..agents.briefing import Briefings
from ..agents.family import Family
from ..agents.keeping import Keeper
from ..agents.lives import Letter
from ..agents.states import State
from ..agents.tree import Tree
from ..broker.context import Context
from ..broker.handler import handler
from ..records.agents import ContextRef
from ..records.events import Events
from ..store.history import History
from ..store.store import Store
from .children import ChildFacts, Text, facts, own_child, see_through

Schema = dict[str, Any] | bool
Variables = Annotated[dict[str, str], Field(max_length=1000)]


class Conversations(Family):
    def __init__(
        self,
        tree: Tree,
        admission: Admission,
        briefings: Briefings,
        keeper: Keeper,
        store: Store,
        events: Events,
        folder: str,
        record: Callable[[str, History], dict[str, Any]],
    ) -> None:
        super().__init__(tree.agents)
        self.folder = folder
        self._tree = tree
        self._admission = admission
        self._briefings = briefings
        self._keeper = keeper
        self._store = store
        self._events = events
        self._record = record

    @handler("rlm.agent")
    async def agent(self, ctx: Context, kwargs: ChildOptions | None = None) -> ChildFacts:
        """Make a sub-agent that waits for messages, and keeps its history and its variables between them."""
        return facts(await self.open(kwargs or ChildOptions(), self.caller(ctx), ctx), self._store, ctx)

    @handler("rlm.send", timeout_s=None)
    async def send(
        self,
        target: str,
        prompt: Text,
        ctx: Context,
        variables: Variables | None = None,
        output_schema: Schema | None = None,
        show: bool = False,
        kwargs: Changes | None = None,
    ) -> Any:
        """Send a child its next message, and wait for the answer. Cancelling the request ends only this turn.

        `variables` has a handle from `context.put` for each name. With `show` a person is sent its steps, as events.
        The options in `kwargs` hold from now on.
        """
        child = own_child(self._tree, ctx, target)
        async with self.floor(child, ctx), self.copies(child, variables or {}) as copies:
            if output_schema is not None:
                await self._admission.check_schema(output_schema)
            text = self._briefings.message(without_surrogates(prompt), copies, output_schema)
            letter = Letter(text, Turn(text=text, output_schema=output_schema), copies)
            return await self.turn(child, prompt, letter, ctx, show, kwargs)

    @handler("rlm.get", effect="pure", timeout_s=None)
    async def get(self, target: str, name: str, ctx: Context) -> Any:
        """A copy of one of a child's variables, once the child is at rest."""
        child = own_child(self._tree, ctx, target)
        async with self.floor(child, ctx):
            with ctx.waiting():
                return self._lent(await self._tree.get(child, name), ctx)

    @handler("rlm.files", effect="pure", timeout_s=None)
    async def files(self, target: str, ctx: Context) -> Any:
        """Copies of the files that a child has left in its working folder."""
        child = own_child(self._tree, ctx, target)
        await self._tree.saved(child)
        return self._lent(await self._keeper.files(child), ctx)

    @handler("rlm.close", timeout_s=None)
    async def close_child(self, target: str, ctx: Context) -> ChildFacts:
        """Stop a child, save its variables and end its runtime. It can still take another message."""
        child = own_child(self._tree, ctx, target)
        await self._tree.dismiss(child)
        return facts(child, self._store, ctx)

    @handler("rlm.record", effect="pure")
    async def record(self, target: str, ctx: Context) -> dict[str, Any]:
        """A child's `messages`, `cells`, `model_calls` and `children`, each child with the same."""
        child = own_child(self._tree, ctx, target)
        if child.state is State.NEW:
            return {
                "id": child.id,
                "name": child.name,
                **{key: [] for key in ("messages", "cells", "model_calls", "children")},
            }
        return await self._store.read(partial(self._record, child.id))

    async def open(self, options: ChildOptions, parent: Agent | None, ctx: Context | None) -> Agent:
        with self._admission.contexts.offered([options.context_handle]) as offer:
            spec = await self._admission.admit("", options, parent, ctx)
            self._tree.check_room(parent, [options.name])
            spec = await self._admission.with_context(spec, options, offer, parent)
            folder = self.folder if ctx is None or ctx.caller.is_person else None
            agent = self._tree.create(
                spec.model_copy(update={"conversation": True, "folder": folder}), parent, options.name
            )
            if spec.context:
                self._admission.contexts.lend(agent.id, spec.context.handle)
        return agent

    @contextlib.asynccontextmanager
    async def floor(self, child: Agent, ctx: Context) -> AsyncIterator[None]:
        """Inside, the child is at rest until the caller starts it."""
        self._admission.toolboxes.payer(ctx, child)
        async with contextlib.AsyncExitStack() as exits:
            with ctx.waiting():
                await exits.enter_async_context(child.floor)
                while child.life:
                    await child.wait()
            yield

    @contextlib.asynccontextmanager
    async def copies(self, child: Agent, handles: Mapping[str, str]) -> AsyncIterator[dict[str, ContextRef]]:
        assert child.spec is not None
        with self._admission.contexts.offered(handles.values()) as offer:
            copies = {}
            for name, handle in handles.items():
                if not is_name(name):
                    raise HostError(f"an agent cannot have a variable named {name!r}; rename it", "invalid_arguments")
                sent = await self._admission.with_context(
                    child.spec, ContextOptions(context_handle=handle), offer, child.parent
                )
                assert sent.context is not None
                copies[name] = sent.context
            yield copies

    async def turn(
        self, child: Agent, prompt: str, letter: Letter, ctx: Context, show: bool, changes: Changes | None
    ) -> Any:
        """With the floor."""
        assert child.spec is not None
        spec = await self._admission.changed(child.spec, changes, child.parent, ctx) if changes else child.spec
        if child.deleted:
            raise HostError(f"the agent {child.name} was deleted", "not_found")
        self._tree.check_room(child.parent, [None])
        if child.state is State.NEW:
            spec = spec.model_copy(update={"prompt": without_surrogates(prompt)})
        self._tree.change(child, spec, self._admission.toolboxes.payer_of_an_agent(ctx, child))
        for reference in letter.variables.values():
            self._admission.contexts.lend(child.id, reference.handle)
        self._tree.start(child, letter)
        await see_through(self._events, [child], ctx, turn=show)
        return await self._tree.result(child)

    def _lent(self, reply: Any, ctx: Context) -> Any:
        self._admission.contexts.lend_reply(self.caller(ctx).id, reply)
        return reply
