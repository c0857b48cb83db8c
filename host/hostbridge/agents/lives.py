"""One stretch of an agent's work: what it is lent, and how all of that is ended or put by for the next."""

import asyncio
import logging
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from hostbridge_protocol.errors import HostError, describe

from ..broker.broker import CLOSE_GRACE_S, Broker
from ..broker.caller import Caller
from ..broker.table import Table
from ..config import MB, AgentsConfig
from ..models.calls import ModelCalls
from ..models.ledger import Ledger
from ..processes.schemas import SchemaChecker
from ..records.agents import AgentSpec, ContextRef
from ..records.events import Briefed, Commit, MessageAdded
from ..records.messages import Image
from ..runtimes.libraries import hints
from ..runtimes.runner import CellRunner
from ..runtimes.runtime import Runtime, Runtimes, RuntimeSpec
from ..skills.catalog import Skills
from ..store import conversations, locks
from ..store.contexts import Contexts
from ..store.store import Store
from ..util.clock import Clock
from ..util.tasks import despite_cancellation
from .agent import Agent, Turn
from .briefing import Briefings
from .conversation import Conversation
from .family import Family
from .keeping import Keeper
from .resting import Belongings, Resting
from .states import State
from .toolboxes import Toolboxes
from .transcript import Transcript
from .turns import Turns
from .variables import Elsewhere, Given, Variables

_SAVED_OF_A_CHILD = MB  # there may be thousands, and few get another message
_AT_REST = ["context.*", "skills.files"]  # so that code that is still running between turns can spend nothing

_log = logging.getLogger("hostbridge")


class Letter(NamedTuple):
    """A message for an agent that has stopped. Without a `turn` it belongs to the turn before."""

    text: str
    turn: Turn | None = None
    variables: Mapping[str, ContextRef] = {}
    images: Sequence[Image] = ()
    here: Callable[[], Runtime] | None = None  # where its cells run, if not in its own runtime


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
        contexts: Contexts,
        keeper: Keeper,
        families: Sequence[Family],
        toolboxes: Toolboxes,
    ) -> None:
        self.toolboxes = toolboxes
        self.resting = Resting(config.max_live, config.saved_mb * MB)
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
        self._contexts = contexts
        self._keeper = keeper
        self._families = families
        self._last_root: Agent | None = None  # the one that `Session.resume` means
        # Each level has its own slots. An agent waits only for deeper ones, so the deepest can always finish.
        self._slots: dict[tuple[int, int], asyncio.Semaphore] = {}  # a new limit is for those that come after it

    def begin(self, agent: Agent, letter: Letter | None = None) -> asyncio.Task[None]:
        clock, is_new, restarted = Clock(), agent.state is State.NEW, agent.is_restored
        agent.broker, agent.is_restored = self._broker(agent, clock), False
        if not (agent.parent or agent.payer) and agent.spec and not agent.spec.conversation and (is_new or restarted):
            if self._last_root:
                self.resting.dismiss(self._last_root, save=False)
            self._last_root = agent
        agent.move("start")
        agent.life = asyncio.create_task(self._live(agent, clock, letter, is_new, restarted))
        return agent.life

    def lend(self, agent: Agent, grants: Sequence[str]) -> tuple[Broker, CellRunner]:
        """For an agent that someone else's model drives. Whoever borrows them closes them."""
        agent.broker = self._person.delegate(Caller("agent", agent.id), grants, clock=(clock := Clock()))
        return agent.broker, self._runner(agent, agent.broker, clock, commit=None)

    async def get(self, agent: Agent, name: str) -> Any:
        """A copy of a variable of an agent that is not at work."""
        belongings = await self.resting.take(agent)
        variables = belongings.variables if belongings else self._variables(agent, is_new=False)
        was_whole = await variables.check()
        try:
            return await variables.get(name)
        finally:
            if not was_whole:  # its next turn recovers them again, and tells the model
                await despite_cancellation(variables.close(None))
            if belongings:
                self.resting.add(agent, belongings)

    async def inherit(self, agent: Agent, session_id: str, earlier_id: str) -> None:
        """Make the variables of another session's agent its own."""
        await self._keeper.adopt(agent, session_id, earlier_id)
        self._skills.adopt(locks.session_folder(session_id), agent.spec.skills if agent.spec else None)
        for reference, _ in agent.load(Given).variables.values():
            self._contexts.lend(agent.id, (await self._contexts.adopt(session_id, reference)).handle)

    async def _live(self, agent: Agent, clock: Clock, letter: Letter | None, is_new: bool, restarted: bool) -> None:
        holds_slot, outcome, belongings, here, most = False, None, None, None, self._config.max_live
        slots = self._slots.setdefault((agent.level, most), asyncio.Semaphore(most))
        assert agent.broker and agent.spec
        try:
            holds_slot = await slots.acquire()
            async with self._ledger.working():
                agent.move("begin")
                belongings = await self.resting.take(agent) or Belongings(self._variables(agent, is_new), None)
                variables, runner = belongings.variables, belongings.variables.runner
                if letter and letter.here:
                    here = runner = CellRunner(letter.here, agent.broker, commit=self._store.committed)
                else:
                    runner.rebind(agent.broker, clock)
                    runner.tools = {tool.name: tool.model_dump(exclude={"key"}) for tool in agent.spec.tools or ()}
                is_whole = is_new or await variables.check()
                runner.start()  # while the model writes its first reply
                transcript = belongings.transcript or await self._transcript(agent, is_new)
                belongings, variables.runner.count = Belongings(variables, transcript), transcript.cell_count
                turns = Turns(agent, self._families, variables)
                agent.conversation = conversation = await self._conversation(agent, runner, transcript, turns, letter)
                if is_new:
                    await variables.furnish()
                else:
                    await conversation.go_on(is_whole or bool(here), restarted)
                    if agent.is_a_trial and not letter:  # else Stop would give it more steps than its rivals have
                        conversation.count_earlier_steps()
                if letter:
                    await variables.give(letter.variables)
                await turns.run(conversation, *((letter.text, letter.images) if letter else ()))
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
            await despite_cancellation(self._release(agent, belongings, here))
        finally:
            agent.broker = agent.conversation = agent.life = None
            agent.move(
                "completed" if not outcome else "cancelled" if outcome.code == "cancelled" else "failed", outcome
            )
            if holds_slot:
                slots.release()

    async def _release(self, agent: Agent, belongings: Belongings | None, here: CellRunner | None) -> None:
        try:
            await end_its_work(agent)
            if here:
                await here.close()
            if belongings is None:
                return
            if here:
                belongings.variables.write_off(belongings.variables.runner.count, here.count)
            belongings.variables.runner.rebind(self._broker_at_rest(agent), Clock())
            if self._rests(agent):
                self.resting.add(agent, belongings)
                return
            for child in agent.children.values():
                self.resting.dismiss(child)
            is_busy = agent.deleted or (agent.conversation and agent.conversation.execution.left_a_cell)
            await belongings.variables.close(None if is_busy else _SAVED_OF_A_CHILD)
        except (OSError, HostError) as error:
            _log.warning("the runtime of %s was not cleaned up: %s", agent.name, error)

    def _rests(self, agent: Agent) -> bool:
        """Whether it keeps its runtime when it stops."""
        return (agent.converses or agent is self._last_root) and not agent.deleted

    async def _transcript(self, agent: Agent, is_new: bool) -> Transcript:
        events, notice = self._person.events, self._briefings.prompts.notice
        transcript = Transcript(lambda message: events.publish(MessageAdded(agent.id, message)))
        if not is_new:
            messages, cells, transcript.system = await self._store.read(partial(conversations.past, agent.id))
            transcript.restore(messages, cells, notice("cut_cell"), notice("not_run"))
            for number in agent.load(Elsewhere).cells:
                transcript.sources.pop(number, None)
        return transcript

    async def _conversation(
        self, agent: Agent, runner: CellRunner, transcript: Transcript, turns: Turns, letter: Letter | None
    ) -> Conversation:
        spec, broker, here = agent.spec, agent.broker, bool(letter and letter.here)
        assert spec and broker
        turn = before = agent.load(Turn) if agent.converses else None
        turn = (letter and letter.turn) or turn
        if turn and (turn is not before or turn.here != here):
            agent.save(turn.model_copy(update={"here": here}))
        if transcript.messages and bool(before and before.here) != here:
            transcript.to_tell.append(self._briefings.prompts.notice("here" if here else "back"))
        schema = spec.output_schema if turn is None or turn.output_schema is None else turn.output_schema

        async def misfit(value: Any) -> str | None:
            return await self._schemas.check_value(schema, value, formats=True)

        gone = self.toolboxes.gone(agent)
        briefing = await self._briefings.of(spec, agent.depth, agent.parent is not None, broker.plan, here, gone)
        broker.events.publish(Briefed(agent.id, spec, self._briefings.prompts.hashes))
        return Conversation(
            partial(self._models.complete, spec.model, agent.account()),
            runner,
            briefing._replace(request=turn.text or spec.prompt if turn else ""),
            transcript=transcript,
            limits=self._config,
            prompts=self._briefings.prompts,
            misfit=None if schema is None else misfit,
            hooks=turns,
            events=broker.events,
            agent_id=agent.id,
            stops_gently=self._rests(agent),
        )

    def _broker(self, agent: Agent, clock: Clock) -> Broker:
        above = agent.parent.broker if agent.parent else self._person
        assert above is not None and agent.spec is not None
        grants = [[*self._table.built_in, *self._config.grants]]
        if agent.spec.ceiling is not None:
            grants.append([*agent.spec.ceiling, "agent.finish", "agent.wants_json", "context.*"])
        caller = Caller("agent", agent.id, depth=agent.depth, name=agent.name)
        return above.delegate(caller, *grants, clock=clock, tools=self.toolboxes.handlers(agent))

    def _broker_at_rest(self, agent: Agent) -> Broker:
        return self._person.delegate(Caller("agent", agent.id, depth=agent.depth), _AT_REST)

    def _variables(self, agent: Agent, is_new: bool) -> Variables:
        runner = self._runner(agent, agent.broker or self._broker_at_rest(agent), None, self._store.committed)
        return Variables(agent, runner, self._keeper, is_new)

    def _runner(self, agent: Agent, broker: Broker, clock: Clock | None, commit: Commit | None) -> CellRunner:
        spec = agent.spec
        assert spec is not None
        new_runtime, described = partial(self._runtimes.new, spec.runtime), partial(self._runtime_spec, agent, spec)
        return CellRunner(new_runtime, broker, described, clock, commit)

    def _runtime_spec(self, agent: Agent, spec: AgentSpec) -> RuntimeSpec:
        skills = self._skills.index(spec.skills) if "skills.files" in (spec.ceiling or ["skills.files"]) else []
        stays = self._rests(agent) or agent.answering is not None
        return RuntimeSpec(
            spec.context.handle if spec.context else None, skills, spec.image, stays, *hints(spec.prompt, spec.context)
        )


async def end_its_work(agent: Agent) -> None:
    """Its children, its calls and its tasks."""
    assert agent.broker is not None
    for child in agent.children.values():
        child.cancel("its parent was cancelled or failed" if agent.error else "its parent finished first")
    await agent.broker.close(0 if agent.error else CLOSE_GRACE_S, only_writes=True)
    await agent.tasks.close()
    if working := agent.working_children():
        await asyncio.wait(working)
