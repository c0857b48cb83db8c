"""The agent loop with a scripted model and a real guest, and no host around them."""

import asyncio
import contextlib

import pytest

import tools
from hostbridge import Session, handler
from hostbridge.agents.briefing import Briefing
from hostbridge.agents.conversation import Conversation
from hostbridge.agents.states import STATUS, TRANSITIONS, State
from hostbridge.broker.approval import Approvals
from hostbridge.broker.broker import Broker
from hostbridge.broker.handler import collect
from hostbridge.broker.table import Table
from hostbridge.config import SandboxConfig
from hostbridge.processes.schemas import SchemaChecker
from hostbridge.runtimes.guest import GuestRuntime
from hostbridge.runtimes.runner import CellRunner
from hostbridge.sandbox.run.service import Sandboxes
from hostbridge.testing import Code, ScriptedModel
from support import failure, obedient, until, value

pytestmark = pytest.mark.usefixtures("guest")


@pytest.fixture
async def converse():
    """Starts conversations, which borrow one runtime in turn."""
    started = []

    @handler("agent.finish")
    async def finish(value: object = None) -> None:
        await started[-1].finish(value)

    def converse(*replies):
        started.append(Conversation(ScriptedModel(replies).complete, runner, Briefing("System.", "Task.")))
        return started[-1]

    async with contextlib.AsyncExitStack() as exits:
        guests = Sandboxes(SandboxConfig(), SchemaChecker())
        runner = CellRunner(lambda: GuestRuntime(guests, 10), Broker(Table(collect([finish])), Approvals()))
        exits.push_async_callback(guests.close)
        exits.push_async_callback(runner.close)
        yield converse


async def test_a_conversation_takes_another_message_with_its_history_and_variables(converse):
    conversation = converse(Code("n = 20; finish(n)"), Code("finish(n + 1)"), "It was 21.")
    answers = [await conversation.send(text) for text in (None, "One more.", "What was it?")]
    assert answers == [20, 21, "It was 21."]
    asked = [message.text for message in conversation.messages if message.role == "user"]
    assert asked == ["Task.", "One more.", "What was it?"]


async def test_the_runtime_outlives_a_conversation_that_borrowed_it(converse):
    await converse(Code("kept = 'here'; finish()")).send()
    assert await converse(Code("finish(kept)")).send() == "here"


def test_every_state_leads_to_an_end_that_users_can_see():
    ends = {State.COMPLETED, State.FAILED, State.CANCELLED}
    for state in State:
        reached = {state}
        for _ in State:
            reached |= {moves[one] for moves in TRANSITIONS.values() for one in reached if one in moves}
        assert ends <= reached, state
    assert ends <= STATUS.keys()


@pytest.mark.slow
async def test_a_closed_session_leaves_no_task_of_whatever_it_had_begun():
    before = asyncio.all_tasks()
    async with Session([tools], model=obedient(), agents={"grants": ["slow.*"]}) as session:
        task = "await host.sandbox.open(code='1'); await host.slow.read(600)"
        await value(session, f"await host.sandbox.open(code='1'); await rlm.run({task!r}); await rlm.run({task!r}, runtime='sandbox'); None")  # fmt: skip
        await until(lambda: len(tools.seen) == 2)
    assert asyncio.all_tasks() - before == set()


@pytest.mark.parametrize(
    ("audience", "codes"),
    [
        ("anyone", ["ok", "ok", "ok"]),
        ("cells", ["ok", "ok", "denied"]),
        ("top", ["ok", "not_available", "ok"]),
        ("person", ["denied", "denied", "denied"]),
    ],
)
@pytest.mark.slow
async def test_no_grant_gives_a_handler_to_a_caller_outside_its_audience(open_session, audience, codes):
    @handler("mine", effect="pure", audience=audience)
    async def mine() -> str:
        return "ok"

    everything = {"grants": ["*"]}
    session = await open_session([mine], model=obedient(), agents=everything, sandbox=everything)
    attempt = "try: result = await host.mine()\nexcept HostError as error: result = error.code\n"
    as_root = await session.ask(f"{attempt}finish(result)")
    as_child = await value(session, f"await rlm.ask({attempt + 'finish(result)'!r})")
    assert [as_root, as_child, (await session.sandbox.run(attempt)).result] == codes
    assert await value(session, "await host.mine()") == "ok"
    assert (await failure(session, "await host.yours()"))[0] == "not_available"
