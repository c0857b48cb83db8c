"""`rlm.llm`, `rlm.find_models` and `model.info`: models, with no runtime."""

import asyncio
import contextlib
import weakref
from collections.abc import AsyncIterator, Mapping
from typing import Annotated, Any

from pydantic import Field

from hostbridge_protocol import envelopes
from hostbridge_protocol.envelopes import Envelope
from hostbridge_protocol.errors import HostError
from hostbridge_protocol.text import clip

from ..agents.agent import Agent
from ..agents.family import Family
from ..broker.context import Context
from ..broker.handler import handler
from ..models.calls import Account, ModelCalls
from ..models.catalog import Catalog
from ..models.ledger import Ledger
from ..records.events import Events, ItemSettled
from ..records.messages import Message, Prompt, Thinking
from .waits import waiting

_MAX_PROMPTS = 100_000
_FREE_CALLS = 100  # of one agent, before its share is looked at


class Models(Family):
    def __init__(
        self,
        agents: Mapping[str, Agent],
        catalog: Catalog,
        calls: ModelCalls,
        ledger: Ledger,
        events: Events,
        in_flight: int,
    ) -> None:
        super().__init__(agents)
        self._catalog = catalog
        self._calls = calls
        self._ledger = ledger
        self._events = events
        self._in_flight = in_flight
        self._queues: weakref.WeakKeyDictionary[Agent, asyncio.Semaphore] = weakref.WeakKeyDictionary()

    @handler("rlm.llm", effect="external_read", timeout_s=None)
    async def llm(
        self,
        prompts: Annotated[list[Annotated[str, Field(min_length=1)]], Field(max_length=_MAX_PROMPTS)],
        ctx: Context,
        model: str | None = None,
        system: str | None = None,
        thinking: Thinking | None = None,
    ) -> list[dict[str, Any]]:
        """One plain model call per prompt. Replies with each one's `ok` or `error` envelope, in order."""
        agent = self.caller(ctx)
        name = self._catalog.choose(model or (agent.spec.model if agent.spec else None))
        replies: list[Envelope] = [{}] * len(prompts)
        left = iter(enumerate(prompts))

        async def work(account: Account) -> None:
            for index, text in left:
                prompt = Prompt(system or "", [Message("user", text)], thinking=thinking)
                try:
                    async with self._share(agent):
                        reply = await self._calls.complete(name, account, prompt)
                    replies[index] = envelopes.success(_whole_text(reply.message))
                except HostError as error:
                    replies[index] = envelopes.failure(error)
                if account.wait:
                    self._events.publish(ItemSettled(account.wait))

        with waiting(self._events, ctx, calls=len(prompts)) as wait:
            async with asyncio.TaskGroup() as workers:
                for _ in range(min(len(prompts), self._in_flight)):
                    workers.create_task(work(Account(agent.id, wait)))
        return replies

    @handler("rlm.find_models", effect="pure")
    async def find_models(
        self, query: str | None = None, limit: Annotated[int, Field(gt=0)] | None = None
    ) -> dict[str, list[dict[str, str]]]:
        """The models that this session may use, narrowed to names that contain `query`."""
        names = [name for name in self._catalog.names if (query or "").lower() in name.lower()]
        return {"models": [_model_facts(name) for name in names[:limit]]}

    @handler("model.info", effect="pure")
    async def model_info(self, ctx: Context) -> dict[str, Any]:
        """The model that drives the caller; for a person, the default one. All null if none is set."""
        spec = self.caller(ctx).spec
        if name := spec.model if spec else self._catalog.default:
            return {**_model_facts(name), "input": ["text"]}
        return {"id": None, "provider": None, "name": None, "input": []}

    @contextlib.asynccontextmanager
    async def _share(self, agent: Agent) -> AsyncIterator[None]:
        """An agent that floods the host with plain calls neither queues ahead of the others nor spends their calls."""
        if agent.spec is None:
            yield
            return
        if agent not in self._queues:
            self._queues[agent] = asyncio.Semaphore(self._in_flight)
        async with self._queues[agent]:
            left = self._ledger.budget.calls - self._ledger.usage.calls
            if agent.usage.calls >= max(left, _FREE_CALLS):
                why = f"it has made {agent.usage.calls:,} model calls, and only {left:,} are left for all other agents"
                raise HostError(f"this agent's share is spent: {why} (budget.calls)", "budget_exceeded")
            yield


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
