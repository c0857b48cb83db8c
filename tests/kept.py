"""An agent with a real runtime and no model, whose cells a test runs."""

import ast
import contextlib

from hostbridge import Session
from hostbridge.agents.agent import Agent, new_agent_id
from hostbridge.broker.caller import Caller
from hostbridge.config import MB
from hostbridge.records.agents import AgentSpec
from hostbridge.runtimes.runner import CellRunner
from hostbridge.runtimes.runtime import RuntimeSpec
from hostbridge_protocol import contexts
from support import obedient


class Kept:
    def __init__(self, session, runtime, context):
        self.session = session
        self.host = host = session._host
        self.keeper = host.keeper
        spec = AgentSpec(prompt="", model=host.catalog.default, runtime=runtime, context=context)
        self.agent = agent = Agent(new_agent_id(), "kept", None, spec, host.events)
        host.tree.agents[agent.id] = agent
        agent.move("start")
        agent.broker = host.broker.delegate(Caller("agent", agent.id), ["*"])
        described = RuntimeSpec(context and context.handle)
        self.runner = CellRunner(lambda: host.runtimes.new(runtime), agent.broker, lambda: described)

    async def run(self, code):
        cell = await self.runner.execute(code, 60)
        assert cell.status == "ok", cell.transcript()
        return ast.literal_eval(cell.text) if cell.text else None

    async def give(self, **values):
        references = {name: await self.host.contexts.put(value) for name, value in values.items()}
        await self.keeper.give(self.agent, self.runner, references)

    async def get(self, name):
        return await contexts.received(self.host.contexts.request, await self.keeper.get(self.agent, self.runner, name))

    async def files(self):
        return await contexts.received(self.host.contexts.request, await self.keeper.files(self.agent))

    async def save(self, most_bytes=512 * MB):
        await self.keeper.save(self.agent, self.runner, most_bytes)

    async def load(self):
        """Into a new runtime."""
        await self.runner.close()
        return await self.keeper.load(self.agent, self.runner)

    async def restart(self, most_bytes=512 * MB):
        await self.save(most_bytes)
        return await self.load()

    def stored(self):
        """The size of each of its files in the store."""
        found = (self.host.store.folder / "saves").glob(f"{self.agent.id}*/*")
        return {path.name: path.stat().st_size for path in found}


def new_session(*handlers, **settings):
    return Session(handlers, model=obedient(), kernel=False, **settings)


@contextlib.asynccontextmanager
async def kept_in(session, runtime, context=None):
    kept = Kept(session, runtime, None if context is None else await session._host.contexts.put(context))
    try:
        yield kept
    finally:
        await kept.runner.close()
        await kept.agent.broker.close(0)
