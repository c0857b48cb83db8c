"""Who may start an agent, and with what."""

import os
from collections.abc import Callable
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from hostbridge_protocol.client.skills import portable
from hostbridge_protocol.contexts import UNKNOWN
from hostbridge_protocol.errors import HostError
from hostbridge_protocol.runs import RuntimeName
from hostbridge_protocol.text import without_surrogates

from ..broker.context import Context
from ..config import Config, Count, Positive
from ..models.catalog import Catalog
from ..models.ledger import Ledger
from ..processes.schemas import SchemaChecker
from ..records.agents import AgentSpec, CallBudget, ContextRef, GivenBudget, SkillRef, ToolSpec
from ..records.messages import Thinking
from ..runtimes.admission import RuntimeAdmission
from ..skills.catalog import Skills
from ..store.contexts import Contexts
from .agent import Agent
from .toolboxes import Toolboxes


class ContextOptions(BaseModel):
    model_config = ConfigDict(extra="forbid", defer_build=True)

    context: Any = None
    context_handle: str | None = None


class Changes(BaseModel):
    """The options that an agent can also be given later, with a message or as it is resumed."""

    model_config = ConfigDict(extra="forbid", defer_build=True)

    instructions: str | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    sub_model: str | None = None
    max_turns: Positive | None = None
    budget: CallBudget | None = None
    tools: Annotated[list[ToolSpec], Field(max_length=1000)] | None = None


class ChildOptions(ContextOptions, Changes):
    name: Annotated[str, Field(min_length=1, max_length=100, pattern=r"^[^\x00-\x1f\x7f]+$")] | None = None
    model: str | None = None
    thinking: Thinking | Literal["off"] | None = None
    runtime: RuntimeName | None = None
    output_schema: dict[str, Any] | bool | None = None
    image: str | None = None
    max_depth: Count | None = None
    skills: Annotated[list[str], BeforeValidator(portable)] | None = None


class Admission(NamedTuple):
    config: Config
    catalog: Catalog
    ledger: Ledger
    schemas: SchemaChecker
    runtimes: RuntimeAdmission
    contexts: Contexts
    skills: Skills
    toolboxes: Toolboxes

    async def admit(self, prompt: str, options: ChildOptions, parent: Agent | None, ctx: Context | None) -> AgentSpec:
        """Check all that does not depend on the child's name or context."""
        inherited = parent.spec if parent else None
        max_depth = self._max_depth(options.max_depth, parent)
        model = await self.model(options.model, inherited)
        from_run = bool(ctx and ctx.run_id)
        sandboxed = from_run or bool(inherited and inherited.runtime == "sandbox")
        runtime = self.runtimes.admit(options.runtime, options.image, sandboxed)
        if options.output_schema is not None:
            await self.check_schema(options.output_schema)
        if self.ledger.usage.calls >= self.ledger.budget.calls and not self.config.models.replay_cache:
            raise self.ledger.spent()
        most_turns, payer = self._most_turns(parent), self.toolboxes.payer_of_an_agent(ctx)
        spec = AgentSpec(
            prompt=without_surrogates(prompt),
            model=model,
            runtime=runtime,
            thinking=False if options.thinking == "off" else options.thinking,
            output_schema=options.output_schema,
            context=None,
            image=options.image,
            cell_id=ctx.cell_id if ctx else None,
            cell_source=ctx.cell_source if ctx else None,
            ceiling=list(ctx.handlers) if ctx and from_run else None,
            sub_model=inherited.sub_model if inherited else None,
            max_turns=most_turns if most_turns < self.config.agents.max_turns else None,
            max_depth=max_depth,
            payer=payer.id if payer else None,
            skills=self._skills(options.skills, inherited, ctx),
        )
        return await self.changed(spec, options, parent, ctx)

    async def changed(self, spec: AgentSpec, options: Changes, parent: Agent | None, ctx: Context | None) -> AgentSpec:
        """With those of the options that are given."""
        given: dict[str, Any] = {}
        if options.instructions is not None:
            given["instructions"] = without_surrogates(options.instructions).strip() or None
        if options.temperature is not None:
            given["temperature"] = options.temperature
        if options.sub_model:
            given["sub_model"] = await self.model(options.sub_model, None)
        if options.max_turns:
            if ctx and not ctx.caller.is_person and options.max_turns > (most := self._most_turns(parent)):
                setting = "agents.max_turns" if most == self.config.agents.max_turns else "the caller's own max_turns"
                raise HostError(f"max_turns can be {most} at most here ({setting})", "denied")
            given["max_turns"] = options.max_turns
        if options.budget is not None:
            limits = options.budget.model_dump(include={*CallBudget.model_fields})
            given["budget"] = GivenBudget(id=os.urandom(6).hex(), **limits) if limits else None
        if options.tools or (options.tools is not None and spec.tools):
            self.toolboxes.admit(options.tools, parent, ctx)
            given["tools"] = options.tools
        spec = spec.model_copy(update=given) if given else spec
        if options.budget and options.budget.usd is not None:
            for model in (spec.model, self.catalog.for_callee(None, spec)):
                await self.catalog.open(model, priced=True)
        return spec

    async def model(self, wanted: str | None, caller: AgentSpec | None) -> str:
        model = self.catalog.for_callee(wanted, caller)
        if self.ledger.budget.usd is not None:
            await self.catalog.open(model, priced=True)
        return model

    async def check_schema(self, output_schema: Any) -> None:
        if problem := await self.schemas.check_schema(output_schema):
            raise HostError(f"output_schema is not usable: {problem}", "invalid_arguments")

    async def with_context(
        self, spec: AgentSpec, options: ContextOptions, offer: Callable[[str], None], parent: Agent | None = None
    ) -> AgentSpec:
        """`offer` is that of `Contexts.offered`. A `parent` can hand on only a blob that it holds."""
        reference: ContextRef | None = None
        if options.context_handle is not None:
            if parent and not self.contexts.holds(parent.id, options.context_handle):
                raise HostError(UNKNOWN, "invalid_arguments")
            reference = self.contexts.find(options.context_handle)
        elif options.context is not None:
            reference = await self.contexts.put(options.context)
            offer(reference.handle)
        if reference:
            self.contexts.check_fits(reference.handle, spec.runtime)
        return spec.model_copy(update={"context": reference})

    def _skills(self, wanted: list[str] | None, caller: AgentSpec | None, ctx: Context | None) -> list[SkillRef] | None:
        own = [] if ctx and "skills.read" not in ctx.handlers else caller.skills if caller else None
        chosen = self.skills.choose(wanted, own, is_person=ctx is None or ctx.caller.is_person)
        return chosen if chosen or wanted is not None or own is not None else None

    def _max_depth(self, wanted: int | None, parent: Agent | None) -> int | None:
        limit, own = self.config.agents.max_depth, parent.spec.max_depth if parent and parent.spec else None
        if parent and parent.depth >= limit:
            raise HostError(f"agents may go {limit} deep (agents.max_depth); do this part yourself", "depth_exceeded")
        if own == 0:
            raise HostError("this agent may have no sub-agents (max_depth); do this part yourself", "depth_exceeded")
        left = limit - (parent.depth + 1 if parent else 0)
        if wanted is None:
            return own and own - 1
        if wanted > (most := min(left, own - 1) if own else left):
            setting = f"agents.max_depth is {limit}" if most == left else f"the caller's own max_depth is {own}"
            raise HostError(f"max_depth can be {most} at most here, since {setting}", "denied")
        return wanted

    def _most_turns(self, caller: Agent | None) -> int:
        limit = self.config.agents.max_turns
        return min(limit, caller.spec.max_turns or limit) if caller and caller.spec else limit
