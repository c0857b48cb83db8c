"""The option `tools`: where each function that an agent was given runs, and the handler through which it is called."""

import asyncio
import contextlib
import contextvars
import inspect
import logging
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

from hostbridge_protocol import envelopes
from hostbridge_protocol.client.functions import Function
from hostbridge_protocol.client.requests import payer
from hostbridge_protocol.client.tools import is_name
from hostbridge_protocol.envelopes import Envelope
from hostbridge_protocol.errors import Effects, HostError, raising

from ..broker.context import Context
from ..broker.handler import Handler
from ..broker.table import Table
from ..config import AgentsConfig
from ..records.agents import ToolSpec
from ..store.contexts import Contexts
from ..util.threads import ThreadLimit
from .agent import Agent
from .tools import Tool, checked_value, data_handler, facts_of

_PERSON = ""
_THREADS_OF_A_TOOL = 64  # for each agent
_MOST_LEVELS = 32  # of agents that wait for a person's tool, which waits for an agent

_log = logging.getLogger("hostbridge")


@dataclass
class _Box:
    """A kernel's standing request, which carries the calls of its functions."""

    ctx: Context
    calls: dict[str, asyncio.Future[Envelope | None]] = field(default_factory=dict)


class _Source(NamedTuple):
    giver: str
    key: str
    holder: Agent  # the one that it was given to, which may have passed it on


class Toolboxes:
    def __init__(self, table: Table, stored: Contexts, config: AgentsConfig) -> None:
        self._table = table
        self._contexts = stored
        self._config = config
        self._boxes: dict[tuple[str, str], _Box] = {}  # by giver and id
        self._calls: dict[tuple[str, str], tuple[Agent, asyncio.Future[Envelope | None]]] = {}
        self._callers: dict[tuple[str, str], Agent] = {}  # the agents that have called a tool, by its giver
        self._own: dict[str, Function] = {}  # of the program that has the Session
        self._id = os.urandom(8).hex()

    def add(self, name: str, function: Callable[..., Any]) -> dict[str, Any]:
        """A function of this process. As a cell's toolbox does, it returns what a request says of the tool."""
        if (key := f"{self._id}/{name}/{id(function):x}") not in self._own:
            self._own[key] = Function(name, function, partial(_log.warning, "%s"))
        return facts_of(self._own[key]) | {"key": key, "digest": self._own[key].given()}

    def attend(self) -> None:
        """This process serves its tools all the time."""

    def admit(self, tools: Sequence[ToolSpec], parent: Agent | None, ctx: Context | None) -> None:
        if tools and ctx and ctx.run_id:
            raise HostError("a Run has no tools to give to an agent", "denied")
        sources: dict[str, str | None] = {}
        for tool in tools:
            if not is_name(tool.name) or sources.setdefault(tool.type, tool.key) != tool.key:
                raise HostError(f"an agent cannot have a tool named {tool.name!r}; rename it", "invalid_arguments")
            if tool.key is None:
                if not (parent and parent.spec and ctx) or tool.type not in ctx.handlers or self._is_built_in(tool):
                    raise HostError(f"the caller has no tool {tool.type} to pass on", "denied")
            elif not self._has(_giver(ctx), tool.key):
                raise HostError(f"{tool.name} cannot be a tool: nothing here would run its calls", "not_available")
            elif self._is_built_in(tool) or (tool.takes_data and tool.type in self._table.plan.handlers):
                how = f'pass tools={{"another_name": {tool.name}}}'
                raise HostError(f'a handler is named "{tool.type}" already; {how}', "invalid_arguments")

    def handlers(self, agent: Agent) -> list[Handler]:
        """They are for the person's audience, so that no Plan that is narrowed from the agent's has them."""
        tools = agent.spec.tools or () if agent.spec else ()
        return [replace(self._handler(agent, tool), audience="person") for tool in tools]

    def gone(self, agent: Agent) -> list[str]:
        """The names of its tools that can no longer be called."""
        tools = agent.spec.tools or () if agent.spec else ()
        return [tool.name for tool in tools if self._source(agent, tool) is None]

    def why_it_stopped(self, agent: Agent) -> str:
        """For one with tools that are `gone`."""
        how = f'run its map again, or `await rlm.resume("{agent.id}", tools=[{", ".join(self.gone(agent))}])`'
        return f"the kernel that had its tools has ended. To go on, define them, and {how}"

    def payer(self, ctx: Context | None, target: Agent | None = None) -> Agent | None:
        """The agent whose call of a tool makes this request. `target` is an agent that the request will wait for."""
        agent_id = ctx.payer if ctx else payer.get()
        agent = self._callers.get((_giver(ctx), agent_id)) if agent_id else None
        if agent and target and target in agent.upwards():
            raise HostError("a tool cannot wait for the agent that is waiting for it; use another agent", "conflict")
        return agent

    def payer_of_an_agent(self, ctx: Context | None, target: Agent | None = None) -> Agent | None:
        """For a request that sets one to work, a level below."""
        agent, limit = self.payer(ctx, target), self._config.max_depth if _giver(ctx) else _MOST_LEVELS
        if agent and agent.level >= limit:
            raise HostError(f"agents that tools start may go {limit} deep; do this part otherwise", "depth_exceeded")
        return agent

    @contextlib.contextmanager
    def serving(self, box_id: str, ctx: Context) -> Iterator[None]:
        if (place := (_giver(ctx), box_id)) in self._boxes:
            raise HostError("that toolbox is being served already", "conflict")
        box = self._boxes[place] = _Box(ctx)
        try:
            yield
        finally:
            del self._boxes[place]
            for reply in box.calls.values():
                if not reply.done():
                    reply.set_result(None)

    def done(self, call_id: str, reply: Envelope, stopped: bool, ctx: Context) -> None:
        agent, future = self._calls.get((_giver(ctx), call_id), (None, None))
        if agent and future and not future.done():
            future.set_result(reply)
            if stopped:
                agent.cancel("its call of a tool was stopped")

    def _is_built_in(self, tool: ToolSpec) -> bool:
        return tool.type in self._table.built_in

    def _has(self, giver: str, key: str) -> bool:
        return (giver, key.partition("/")[0]) in self._boxes or (giver == _PERSON and key in self._own)

    def _source(self, agent: Agent, tool: ToolSpec) -> _Source | Handler | None:
        """None if it is gone. For one that an interpreter has passed on, the interpreter's handler."""
        above = agent.parent
        giver = above.id if above and above.spec else _PERSON
        if tool.key:
            return _Source(giver, tool.key, agent) if self._has(giver, tool.key) else None
        assert above and above.spec
        if given := next((one for one in above.spec.tools or () if one.type == tool.type), None):
            return self._source(above, given)
        return above.broker.plan.handlers.get(tool.type) if above.broker else None

    def _handler(self, agent: Agent, tool: ToolSpec) -> Handler:
        async def gone(call: Any, agent_id: str) -> None:
            why = "the kernel or the program that defined it has ended. Do without it, or say that you cannot"
            raise HostError(f"{tool.name} is gone: {why}", "not_available")

        source = self._source(agent, tool)
        if not isinstance(source, _Source):
            return source or data_handler(tool.type, gone, is_timed=True)
        if source.giver == _PERSON and (own := self._own.get(source.key)):
            call = partial(self._call_own, agent, own, ThreadLimit(_THREADS_OF_A_TOOL))
            return Tool(own, call).handler(lambda: self._contexts, is_timed=False)
        return data_handler(tool.type, partial(self._call_kernel, agent, tool.name, source), is_timed=False)

    async def _call_own(
        self, agent: Agent, function: Function, threads: ThreadLimit, bound: Callable[[], Any], is_async: bool
    ) -> Any:
        self._callers[_PERSON, agent.id] = agent
        payer.set(agent.id)
        try:
            in_context = partial(contextvars.copy_context().run, bound)
            result = bound() if is_async else await threads.run(in_context, partial(asyncio.sleep, 0))
            return await result if inspect.isawaitable(result) else result
        except (Exception, SystemExit) as error:
            function.report(error)
            raise

    async def _call_kernel(self, agent: Agent, name: str, source: _Source, call: Any, agent_id: str) -> Any:
        giver, call_id = source.giver, os.urandom(8).hex()
        if (box := self._boxes.get((giver, source.key.partition("/")[0]))) is None:
            raise self._stop(source.holder, "not_started")
        giver_id = box.ctx.agent_id or ""
        checked_value(self._contexts, call, agent_id, giver_id)
        box.calls[call_id] = future = asyncio.get_running_loop().create_future()
        self._calls[giver, call_id], self._callers[giver, agent_id] = (agent, future), agent
        payers = [one.payer.id for one in agent.upwards() if one.payer]
        try:
            box.ctx.emit("call", id=call_id, key=source.key, name=name, call=call, agent=agent_id, payers=payers)
            reply = await future
        finally:
            del box.calls[call_id], self._calls[giver, call_id]
            if future.cancelled():
                box.ctx.emit("cancel", id=call_id)
        if reply is None:
            raise self._stop(source.holder, "ambiguous")
        return checked_value(self._contexts, raising(envelopes.outcome(reply)), giver_id, agent_id)

    def _stop(self, holder: Agent, effects: Effects) -> HostError:
        """Its kernel has ended meanwhile. To work on without it would spend money on a worse answer."""
        holder.cancel(self.why_it_stopped(holder))
        return HostError("the kernel that had this tool has ended", "not_available", effects)


def _giver(ctx: Context | None) -> str:
    return _PERSON if ctx is None or ctx.caller.is_person else ctx.run_id or ctx.agent_id or ""
