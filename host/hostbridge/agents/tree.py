"""The session's agents: their names and places, and the owner of each one's life."""

import asyncio
import itertools
from collections.abc import Sequence
from functools import partial
from typing import Any

from hostbridge_protocol.errors import HostError

from ..broker.broker import Broker
from ..models.purses import CallPurse
from ..records.agents import AgentSpec
from ..records.events import Activity, CellEnded, ModelCallEnded
from ..records.usage import Usage
from ..store import conversations
from ..store.store import Store
from .agent import Agent, Turn, new_agent_id
from .lives import Letter, Lives
from .prompting import Prompts
from .states import State

MAX_WAITING = 20_000


class Tree:
    def __init__(self, person: Broker, lives: Lives, store: Store, prompts: Prompts) -> None:
        self.agents: dict[str, Agent] = {}
        self._broker = person
        self._events = person.events
        self._lives = lives
        self._store = store
        self._prompts = prompts
        self._living: dict[asyncio.Task[None], Agent] = {}
        self._purses: dict[str, CallPurse] = {}
        self._events.listen(ModelCallEnded, lambda event: self.agents[event.agent_id].charge(event.usage))
        self._events.listen(Activity, self._note_activity)
        self._events.listen(CellEnded, self._note_files)

    @property
    def person(self) -> Agent:
        return self.agents[self._broker.caller.agent_id or ""]

    @property
    def roots(self) -> list[Agent]:
        """The person too."""
        return [agent for agent in self.agents.values() if agent.parent is None]

    async def open(self, resumed: bool) -> None:
        """With `resumed`, load every agent of the session, none of them working yet."""
        if resumed:
            await self._store.claim()
            session_id = self._store.session_id
            rows = await self._store.read(lambda past: [(row, past.state(row.id)) for row in past.agents(session_id)])
            for row, kept in rows:
                self._add(Agent.restored(row, kept, self.agents.get(row.parent_id or ""), self._events)).charge(
                    row.usage
                )
            for agent in self.agents.values():
                if agent.purse and agent.spec and agent.spec.budget:
                    agent.purse.usage += agent.tree_usage - (agent.spec.budget.before or Usage())
        if (person_id := self._broker.caller.agent_id or "") not in self.agents:
            self._add(Agent(person_id, "you", None, None, self._events))
        self.person.broker = self._broker
        self.person.announce()

    def check_room(self, parent: Agent | None, names: Sequence[str | None]) -> None:
        if parent and not parent.listening:
            raise HostError("the calling agent has ended", "cancelled")
        if len(self._living) + len(names) > MAX_WAITING:
            raise HostError(f"at most {MAX_WAITING:,} agents may be unfinished at once", "overloaded")
        for name in names:
            if parent and name and (_is_at_work(parent, name) or name in self.agents):
                why = f"a child named {name!r} is at work"
                raise HostError(f"{why}; wait for it, cancel it or choose another name", "name_taken")

    def item_names(self, parent: Agent, name: str | None, count: int) -> list[str]:
        """For the children of a map. Of two maps without a name that run at once, the later is `item2`."""
        for number in itertools.count(1):
            names = [f"{name or ('item' if number == 1 else f'item{number}')}-{at}" for at in range(count)]
            if name or not any(_is_at_work(parent, one) for one in names):
                break
        return names

    def create(self, spec: AgentSpec, parent: Agent | None, name: str | None = None) -> Agent:
        """One that is not yet at work."""
        self.check_room(parent, [name])
        if name is None:
            number = len(parent.children) + 1 if parent else 0
            while parent and f"child-{number}" in parent.named:
                number += 1
            name = f"child-{number}" if parent else "root"
        return self._add(Agent(new_agent_id(), name, parent, spec, self._events))

    def spawn(self, spec: AgentSpec, parent: Agent | None, name: str | None = None) -> Agent:
        """An agent that was stopped, and asks again for what it had asked for, gets the child that it had."""
        agent = (parent and parent.claim(spec)) or self.create(spec, parent, name)
        if agent.state is State.NEW:
            self.start(agent)
        else:
            self.take_up(agent, spec)
        return agent

    def take_up(self, agent: Agent, spec: AgentSpec) -> None:
        """An earlier call began this one's task. Its agent goes on, with this call's budget and tools."""
        if agent.can_go_on and agent.spec:
            spec = agent.spec.model_copy(update={"budget": spec.budget, "tools": spec.tools, "payer": spec.payer})
            self.change(agent, spec, self.agents.get(spec.payer or ""))
            self.revive(agent)

    def change(self, agent: Agent, spec: AgentSpec, payer: Agent | None) -> None:
        """Give it other options, just before it starts. A new budget counts from now."""
        if (budget := spec.budget) and agent.spec and budget is not agent.spec.budget and agent.tree_usage.calls:
            spec = spec.model_copy(update={"budget": budget.model_copy(update={"before": agent.tree_usage})})
        agent.spec, agent.payer = spec, payer
        agent.purse = self._purse(agent)

    def start(self, agent: Agent, letter: Letter | None = None) -> None:
        life = self._lives.begin(agent, letter)
        self._living[life] = agent
        life.add_done_callback(self._living.pop)

    def revive(self, agent: Agent, letter: Letter | None = None) -> None:
        """Set the agent to work again, and whatever was unfinished below it. No recorded cell or call is repeated."""
        recent = agent.children_since_its_answer() if agent.can_go_on else []
        spent = [child for child in recent if child.is_out_of_budget and not (child.purse and child.spent_its_budget)]
        if agent.spec:
            self.start(agent, letter)
        for child in dict.fromkeys([*spent, *(child for child in agent.children.values() if child.is_suspended)]):
            if agent.spec is None and (advice := self._why_not_by_itself(child)):
                child.come_to_rest("cancelled", advice)
            elif not child.load(Turn).here:  # the cell that ran its code has ended
                self.revive(child)

    async def adopt(self, earlier: conversations.Earlier, spec: AgentSpec, parent: Agent, name: str) -> Agent:
        """A copy of another session's agent, at rest, with its history and its saved variables."""
        agent = self.create(spec, parent, name)
        agent.status = "queued"
        agent.announce()
        try:
            kept = await self._store.read(partial(conversations.copy, earlier, self._store.session_id, agent.id))
            agent.kept |= kept
            await self._lives.inherit(agent, earlier.session_id, earlier.id)
        except BaseException:
            agent.come_to_rest("failed")
            self.retire(agent)
            raise
        agent.come_to_rest("completed" if earlier.status == "completed" else "cancelled")
        return agent

    def mend(self, agent: Agent, problem: str) -> None:
        """Send an answer back. If the agent is at work again already, another caller has done so."""
        if agent.state is State.COMPLETED:
            self.revive(agent, Letter(self._prompts.notice("misfit", problem=problem)))

    def child(self, parent: Agent, target: str, deleted: bool = False) -> Agent:
        """The person may also name a root agent by its id."""
        child = parent.named.get(target) or self.agents.get(target)
        is_own = child and child.spec and (child.parent or self.person) is parent
        if child is None or not is_own or (child.deleted and not deleted):
            raise HostError(f"there is no child {target!r}; rlm.list_subagents() shows them", "not_found")
        return child

    async def get(self, agent: Agent, name: str) -> Any:
        return await self._lives.get(agent, name)

    async def saved(self, agent: Agent) -> None:
        """Until what it had at the end of its last turn is saved."""
        await self._lives.resting.saved(agent)

    async def dismiss(self, agent: Agent) -> None:
        """Stop it, save its variables and end its runtime."""
        agent.cancel("it was closed")
        await agent.wait()
        self._lives.resting.dismiss(agent)
        await self._lives.resting.closed(agent)

    async def result(self, agent: Agent) -> Any:
        await agent.wait()
        if agent.state is State.NEW:
            raise HostError(f"the agent {agent.name} has had no message yet; `send` it one", "not_found")
        if agent.error:
            raise HostError(str(agent.error), agent.error.code)
        return await self._store.read(lambda history: history.answer(agent.id))

    def retire(self, child: Agent) -> None:
        """Free its name. Its record stays."""
        if parent := child.parent:
            del parent.children[child.id]
            if parent.named.get(child.name) is child:
                del parent.named[child.name]
        self._lives.resting.dismiss(child, save=False)
        child.deleted = True
        child.cancel("it was deleted")
        child.announce()

    def suspend(self) -> None:
        """The session is about to close."""
        for root in self.roots:
            root.suspend_below()

    async def wait(self) -> None:
        while self._living:
            await asyncio.wait(self._living)

    async def close(self) -> None:
        for agent in self._living.values():
            agent.cancel("the session closed")
        await self.wait()
        await self._lives.resting.close()
        for root in self.roots:
            await root.tasks.close()

    def _add(self, agent: Agent) -> Agent:
        self.agents[agent.id], agent.purse = agent, self._purse(agent)
        if agent.spec and agent.spec.payer:
            agent.payer = self.agents.get(agent.spec.payer)
        if agent.parent and not agent.deleted:
            agent.parent.children[agent.id] = agent.parent.named[agent.name] = agent
        return agent

    def _why_not_by_itself(self, child: Agent) -> str | None:
        """A child of the person's that went on at a resume without its tools would spend money on a worse answer."""
        if child.payer:
            return ", as was the tool that started it"
        toolboxes = self._lives.toolboxes
        return f", and {toolboxes.why_it_stopped(child)}" if toolboxes.gone(child) else None

    def _purse(self, agent: Agent) -> CallPurse | None:
        if not (agent.spec and (budget := agent.spec.budget)):
            return None
        if budget.id not in self._purses:
            owner, step = f"the agent {agent.name}", f'await rlm.resume("{agent.id}", {{}})'
            if agent.converses:
                step = "await agent.send(message, {})"
            elif agent.parent is None:
                step = "await session.resume({})"
            advice = f"can give it a new one: `{step}`"
            if budget.of_a_map:
                work = "experiment" if agent.is_a_trial else "map"
                owner, advice = (
                    f"the whole {work}",
                    f"can run the {work} again, which pays only for what is missing: `{{}}`",
                )
            elif agent.is_a_trial:  # its failure is a result, in the same words for all of its variant
                owner, advice = "this trial", "can run the experiment with a larger one in the variant: `{}`"
            self._purses[budget.id] = CallPurse(budget, owner, advice)
        return self._purses[budget.id]

    def _note_files(self, event: CellEnded) -> None:
        self.agents[event.agent_id].new_files.update(dict.fromkeys(event.cell.files))

    def _note_activity(self, event: Activity) -> None:
        agent = self.agents[event.agent_id]
        agent.step, agent.text = event.step, event.text


def _is_at_work(parent: Agent, name: str) -> bool:
    return name in parent.named and parent.named[name].listening
