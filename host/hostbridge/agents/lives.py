"""One stretch of an agent's work: what it is lent, and how all of that is ended."""

import asyncio
import collections
import logging
import time
from collections.abc import Sequence
from functools import partial
from typing import Any

from hostbridge_protocol.errors import HostError, describe

from ..broker.broker import CLOSE_GRACE_S, Broker
from ..broker.caller import Caller
from ..broker.table import Table
from ..config import AgentsConfig
from ..models.calls import Account, ModelCalls
from ..models.ledger import Ledger
from ..processes.schemas import SchemaChecker
from ..records.agents import AgentSpec
from ..records.messages import Message
from ..records.rows import CellRow
from ..runtimes.runner import CellRunner
from ..runtimes.runtime import Runtimes, RuntimeSpec
from ..skills.catalog import Skills
from ..store.history import History
from ..store.store import Store
from ..util.clock import Clock
from ..util.tasks import despite_cancellation
from .agent import Agent
from .briefing import Briefings
from .conversation import Conversation
from .family import Family
from .states import State
from .turns import Turns

_log = logging.getLogger("hostbridge")


class Lives:
    def __init__(
        self,
        config: AgentsConfig,
        person: Broker,
        table: Table,
        runtimes: Runtimes,
        skills: Skills,
        models: ModelCalls,
        ledger: Ledger,
        schemas: SchemaChecker,
        briefings: Briefings,
        store: Store,
        families: Sequence[Family],
    ) -> None:
        self._config = config
        self._person = person
        self._table = table
        self._runtimes = runtimes
        self._skills = skills
        self._models = models
        self._ledger = ledger
        self._schemas = schemas
        self._briefings = briefings
        self._store = store
        self._families = families
        # Each depth has its own slots. An agent waits only for deeper ones, so the deepest can always finish.
        self._slots: dict[int, asyncio.Semaphore] = collections.defaultdict(lambda: asyncio.Semaphore(config.max_live))

    def begin(self, agent: Agent, follow_up: str | None = None, restarted: bool = False) -> asyncio.Task[None]:
        """`restarted` says that it last worked under another host."""
        spec, clock, is_new = agent.spec, Clock(), agent.state is State.NEW
        assert spec is not None
        above = agent.parent.broker if agent.parent else self._person
        assert above is not None
        grants = [[*self._table.built_in, *self._config.grants]]
        if spec.ceiling is not None:
            grants.append([*spec.ceiling, "agent.finish", "agent.wants_json", "context.*"])
        agent.broker = broker = above.delegate(Caller("agent", agent.id, depth=agent.depth), *grants, clock=clock)
        new_runtime, described = partial(self._runtimes.new, spec.runtime), partial(self._runtime_spec, spec, broker)
        runner = CellRunner(new_runtime, broker, described, clock, self._store.committed)
        agent.revived = None if agent.state in (State.NEW, State.COMPLETED) else time.time()
        agent.move("start")
        agent.life = asyncio.create_task(self._live(agent, runner, follow_up, None if is_new else restarted))
        return agent.life

    async def _live(self, agent: Agent, runner: CellRunner, follow_up: str | None, restarted: bool | None) -> None:
        holds_slot, outcome = False, None
        try:
            holds_slot = await self._slots[agent.depth].acquire()
            async with self._ledger.working():
                agent.move("begin")
                runner.start()  # while the model writes its first reply
                turns = Turns(agent, self._families)
                agent.conversation = conversation = await self._conversation(agent, runner, turns)
                if restarted is not None:
                    past = await self._store.read(partial(_past, agent.id))
                    await conversation.restore(*past, restarted)
                await turns.run(conversation, follow_up)
        except asyncio.CancelledError:
            outcome = agent.error or HostError(f"the agent {agent.name} was cancelled", "cancelled")
        except HostError as error:
            outcome = HostError(f"the agent {agent.name} failed: {error}", error.code)
        except Exception as error:
            _log.exception("the agent %s failed", agent.name)
            outcome = HostError(f"the agent {agent.name} failed: {describe(error)}", "handler_error")
        agent.move("end", outcome)
        if outcome:
            agent.suspend_below()
        try:
            await despite_cancellation(_release(agent, runner))
        finally:
            agent.broker = agent.conversation = agent.life = None
            agent.move(
                "completed" if not outcome else "cancelled" if outcome.code == "cancelled" else "failed", outcome
            )
            if holds_slot:
                self._slots[agent.depth].release()

    async def _conversation(self, agent: Agent, runner: CellRunner, turns: Turns) -> Conversation:
        spec, broker = agent.spec, agent.broker
        assert spec and broker

        async def misfit(value: Any) -> str | None:
            return await self._schemas.check_value(spec.output_schema, value, formats=True)

        return Conversation(
            partial(self._models.complete, spec.model, Account(agent.id, revived=agent.revived)),
            runner,
            await self._briefings.of(spec, agent.depth, agent.parent is not None, broker.plan),
            limits=self._config,
            prompts=self._briefings.prompts,
            misfit=None if spec.output_schema is None else misfit,
            hooks=turns,
            events=broker.events,
            agent_id=agent.id,
        )

    def _runtime_spec(self, spec: AgentSpec, broker: Broker) -> RuntimeSpec:
        skills = self._skills.index() if "skills.files" in broker.plan.handlers else []
        return RuntimeSpec(spec.context.handle if spec.context else None, skills, spec.image)


def _past(agent_id: str, history: History) -> tuple[list[Message], list[CellRow], tuple[str, bool] | None]:
    return history.messages(agent_id), history.cells(agent_id), history.system_prompt(agent_id)


async def _release(agent: Agent, runner: CellRunner) -> None:
    assert agent.broker is not None
    try:
        for child in agent.children.values():
            child.cancel("its parent was cancelled or failed" if agent.error else "its parent finished first")
        await agent.broker.close(0 if agent.error else CLOSE_GRACE_S, only_writes=True)
        await agent.tasks.close()
        if working := agent.working_children():
            await asyncio.wait(working)
        await runner.close()
    except (OSError, HostError) as error:
        _log.warning("the runtime of %s was not cleaned up: %s", agent.name, error)
