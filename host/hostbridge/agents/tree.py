"""The session's agents: their names and places, and the owner of each one's life."""

import asyncio
from collections.abc import Sequence
from typing import Any

from hostbridge_protocol.errors import HostError

from ..broker.broker import Broker
from ..records.agents import AgentSpec
from ..records.events import Activity, ModelCallEnded
from ..store.store import Store
from .agent import Agent, new_agent_id
from .lives import Lives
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
        self._events.listen(ModelCallEnded, lambda event: self.agents[event.agent_id].charge(event.usage))
        self._events.listen(Activity, self._note_activity)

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
                self._add(Agent.restored(row, kept, self.agents.get(row.parent_id or ""), self._events))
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
            if parent and name and (name in parent.children or name in self.agents):
                raise HostError(f"a child is named {name!r} already; delete it or choose another name", "name_taken")

    def spawn(self, spec: AgentSpec, parent: Agent | None, name: str | None = None) -> Agent:
        self.check_room(parent, [name])
        if name is None:
            number = len(parent.children) + 1 if parent else 0
            while parent and f"child-{number}" in parent.children:
                number += 1
            name = f"child-{number}" if parent else "root"
        agent = self._add(Agent(new_agent_id(), name, parent, spec, self._events))
        self._start(agent)
        return agent

    def revive(self, agent: Agent, follow_up: str | None = None, restarted: bool = True) -> None:
        """Set the agent to work again, and whatever was unfinished below it. No recorded cell or call is repeated."""
        if agent.spec:
            self._start(agent, follow_up, restarted)
        for child in agent.children.values():
            if child.is_suspended:
                self.revive(child, restarted=restarted)

    def mend(self, agent: Agent, problem: str) -> None:
        """Send an answer back. If the agent is at work again already, another caller has done so."""
        if agent.state is State.COMPLETED:
            self.revive(agent, self._prompts.notice("misfit", problem=problem), restarted=False)

    def child(self, parent: Agent, target: str) -> Agent:
        child = parent.children.get(target) or self.agents.get(target)
        if child is None or child.parent is not parent or child.deleted:
            raise HostError(f"there is no child {target!r}; rlm.list_subagents() shows them", "not_found")
        return child

    async def result(self, agent: Agent) -> Any:
        await agent.wait()
        if agent.error:
            raise HostError(str(agent.error), agent.error.code)
        return await self._store.read(lambda history: history.answer(agent.id))

    def retire(self, child: Agent) -> None:
        """Free its name. Its record stays."""
        assert child.parent is not None
        del child.parent.children[child.name]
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
        for root in self.roots:
            await root.tasks.close()

    def _add(self, agent: Agent) -> Agent:
        self.agents[agent.id] = agent
        if agent.parent and not agent.deleted:
            agent.parent.children[agent.name] = agent
        return agent

    def _start(self, agent: Agent, follow_up: str | None = None, restarted: bool = False) -> None:
        life = self._lives.begin(agent, follow_up, restarted)
        self._living[life] = agent
        life.add_done_callback(self._living.pop)

    def _note_activity(self, event: Activity) -> None:
        agent = self.agents[event.agent_id]
        agent.step, agent.text = event.step, event.text
