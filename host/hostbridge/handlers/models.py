"""`rlm.llm`, `rlm.find_models` and `model.info`: models, with no runtime."""

import asyncio
import json
import weakref
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Annotated, Any

from pydantic import Field

from hostbridge_protocol import envelopes
from hostbridge_protocol.envelopes import Envelope
from hostbridge_protocol.errors import HostError

from ..agents.agent import Agent, Fields
from ..agents.family import Family
from ..agents.prompting import Prompts
from ..agents.toolboxes import Toolboxes
from ..broker.context import Context
from ..broker.handler import handler
from ..models import plain
from ..models.calls import Account, ModelCalls
from ..models.catalog import Catalog
from ..models.ledger import Ledger
from ..processes.schemas import SchemaChecker
from ..records.events import Events, ItemSettled, PromptFailed
from ..records.messages import Prompt, Reply, Thinking
from ..store.batches import Batch
from .batches import KeptWork
from .waits import waiting

_MAX_PROMPTS = 100_000
_MAX_IMAGES = 100
_FREE_CALLS = 100  # of one agent, before its share is looked at


class Rejected(Fields):
    """An earlier answer to the prompt, which the caller's own validators have refused."""

    answer: Any
    problem: Annotated[str, Field(max_length=10_000)]


class Models(Family):
    def __init__(
        self,
        agents: Mapping[str, Agent],
        catalog: Catalog,
        calls: ModelCalls,
        ledger: Ledger,
        events: Events,
        schemas: SchemaChecker,
        prompts: Prompts,
        kept: KeptWork,
        toolboxes: Toolboxes,
    ) -> None:
        super().__init__(agents)
        self._catalog = catalog
        self._calls = calls
        self._ledger = ledger
        self._events = events
        self._schemas = schemas
        self._prompts = prompts
        self._kept = kept
        self._toolboxes = toolboxes
        self._queues: weakref.WeakKeyDictionary[Agent, asyncio.Semaphore] = weakref.WeakKeyDictionary()

    @handler("rlm.llm", effect="external_read", timeout_s=None)
    async def llm(
        self,
        prompts: Annotated[list[Annotated[str, Field(min_length=1)]], Field(max_length=_MAX_PROMPTS)],
        ctx: Context,
        model: str | None = None,
        system: str | None = None,
        thinking: Thinking | None = None,
        temperature: Annotated[float, Field(ge=0, le=2)] | None = None,
        max_tokens: Annotated[int, Field(gt=0)] | None = None,
        output_schema: dict[str, Any] | bool | None = None,
        attachments: Annotated[list[bytes], Field(max_length=_MAX_IMAGES)] | None = None,
        fresh: bool = False,
        checked: bool = False,
        rejected: Rejected | None = None,
    ) -> list[dict[str, Any]]:
        """One plain model call per prompt. Replies with each one's `ok` or `error` envelope, in order."""
        agent = self.caller(ctx)
        name = self._catalog.for_callee(model, agent.spec)
        misfit, system = None, system or ""
        if output_schema is not None:
            if problem := await self._schemas.check_schema(output_schema):
                raise HostError(f"output_schema is not usable: {problem}", "invalid_arguments")
            misfit = partial(self._schemas.check_value, output_schema, formats=True)
            system = f"{system}\n\n{self._prompts.notice('schema', schema=json.dumps(output_schema))}".lstrip()
        common = Prompt(system, [], False, thinking, temperature, max_tokens, output_schema=output_schema)
        prompt_at = plain.prompts(common, prompts, list(map(plain.image, attachments or ())))
        replies: list[Envelope] = [{}] * len(prompts)

        def request() -> list[Any]:
            options = [self._catalog.identity(name), system, thinking, temperature, max_tokens]
            return ["llm", options, *(attachments or ()), *prompts]

        async def work(account: Account, left: Iterator[int], batch: Batch | None) -> None:
            for at in left:
                prompt, failure = prompt_at(at), None
                if rejected:
                    prompt = plain.with_objection(prompt, rejected.answer, self._objection(rejected.problem))
                try:
                    answer = await plain.answer(
                        partial(self._call, agent, name, account), prompt, misfit, self._objection
                    )
                except HostError as error:
                    replies[at], failure = envelopes.failure(error), error
                    self._events.publish(PromptFailed(agent.id, at, prompts[at], error, account.agent_id))
                else:
                    replies[at] = envelopes.success(answer)
                    if batch:
                        batch.answered(at, answer)
                if account.wait:
                    self._events.publish(ItemSettled(account.wait, at, prompts[at], failure))

        async with self._kept.keeping(ctx, replies, request, fresh, checked) as batch:
            for at, answer in batch.answers.items() if batch else ():
                replies[at] = envelopes.success(answer)
            missing = [at for at, reply in enumerate(replies) if not reply]
            with waiting(self._events, ctx, calls=len(missing), kept=len(prompts) - len(missing), fresh=fresh) as wait:
                left, account = iter(missing), (self._toolboxes.payer(ctx) or agent).account(wait)
                async with asyncio.TaskGroup() as workers:
                    for _ in missing[: self._calls.most_in_flight]:
                        workers.create_task(work(account, left, batch))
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
            return {**_model_facts(name), "input": ["text", "image"] if self._catalog.takes_images(name) else ["text"]}
        return {"id": None, "provider": None, "name": None, "input": []}

    def _objection(self, problem: str) -> str:
        return self._prompts.notice("misfit_reply", problem=problem)

    async def _call(self, agent: Agent, name: str, account: Account, prompt: Prompt) -> Reply:
        """An agent that floods the host with plain calls neither queues ahead of the others nor spends their calls."""
        if agent.spec is None:
            return await self._calls.complete(name, account, prompt)
        if agent not in self._queues:
            self._queues[agent] = asyncio.Semaphore(self._calls.most_in_flight)
        async with self._queues[agent]:
            left = self._ledger.budget.calls - self._ledger.usage.calls
            if agent.usage.calls >= max(left, _FREE_CALLS):
                why = f"it has made {agent.usage.calls:,} model calls, and only {left:,} are left for all other agents"
                raise HostError(f"this agent's share is spent: {why} (budget.calls)", "budget_exceeded")
            return await self._calls.complete(name, account, prompt)


def _model_facts(name: str) -> dict[str, str]:
    provider, _, bare = name.partition(":")
    return {"id": name, "provider": provider, "name": bare or name}
