"""The option `budget`. The model is scripted; the code that it is made to say really runs."""

import asyncio
import contextlib
import random

import pytest

from hostbridge import HostError
from hostbridge.config import BudgetConfig
from hostbridge.models.ledger import Ledger
from hostbridge.models.purses import CallPurse
from hostbridge.records.agents import CallBudget
from hostbridge.records.usage import Usage
from hostbridge.testing import Code, ScriptedModel
from support import chatty, failure, value

pytestmark = pytest.mark.usefixtures("guest")
IN_GUESTS = {"runtime": "sandbox"}


def stepping():
    """The task "steps N" is answered at the N-th step. Another is run as code, and a plain prompt is echoed."""

    def script(prompt):
        task = prompt.messages[0].text.partition("\n\n")[0]
        step = 1 + sum(message.role == "assistant" for message in prompt.messages)
        if not prompt.with_tool:
            return task
        if task.startswith("steps"):
            return Code("finish(context)" if step >= int(task.split()[1]) else f"print({step})")
        return Code(task if step == 1 else f"print({step})")

    return ScriptedModel(script)


@pytest.mark.parametrize("seed", range(5))
async def test_no_budget_is_exceeded_however_calls_overlap(seed):
    chance, ledger = random.Random(seed), Ledger(BudgetConfig(tokens=60_000))
    outer, one, other = (
        CallPurse(CallBudget(**limits), "it", "{}") for limits in ({"usd": 0.03}, {"calls": 7}, {"tokens": 9000})
    )

    async def call(purses):
        with contextlib.suppress(HostError):
            size = chance.randrange(100, 1000)
            held = await ledger.reserve(size, 2000, lambda read, written: (read + 2 * written) / 1e6, also=purses)
            await asyncio.sleep(chance.random() / 1000)
            written = chance.randrange(held.max_tokens + 1)
            ledger.settle(held, Usage(1, size, written, (size + 2 * written) / 1e6))

    await asyncio.gather(*(call(chance.choice([[], [outer], [one, outer], [other, outer], [one]])) for _ in range(150)))
    assert 55_000 < ledger.usage.tokens <= 60_000
    assert 0 < outer.usage.usd <= 0.03
    assert 0 < one.usage.calls <= 7
    assert 0 < other.usage.tokens <= 9000


async def test_a_budget_holds_for_the_whole_subtree_and_an_agent_cannot_widen_it(open_session):
    session = await open_session(model=(model := stepping()), agents=IN_GUESTS, kernel=False)
    task = "await rlm.llm(['a', 'b']); await rlm.ask('steps 99', budget={'calls': 50})"
    with pytest.raises(HostError) as caught:
        await session.ask(task, budget={"calls": 6})
    assert str(caught.value).endswith(
        "the budget of the agent root is spent: all 6 model calls are used (the option budget.calls). "
        'To go on, whoever set it can give it a new one: `await session.resume(budget={"calls": 12})`'
    )
    assert session.usage.calls == 6
    assert session.roots[0].spent_its_budget
    assert "may use 6 model calls in all" in model.prompts[0].system
    assert await session.ask("steps 2", context=1) == 1


async def test_the_sessions_budget_is_named_when_that_is_the_one_that_ran_out(open_session):
    session = await open_session(model=stepping(), agents=IN_GUESTS, budget={"calls": 2}, kernel=False)
    with pytest.raises(HostError, match=r"\(budget\.calls\).*host\.budget\.set"):
        await session.ask("steps 9", budget={"calls": 5})
    assert not session.roots[0].spent_its_budget


async def test_dollars_need_a_price_and_are_never_exceeded(open_session):
    unpriced = stepping()
    unpriced.cost = lambda reply: None
    session = await open_session(model=unpriced, agents=IN_GUESTS, kernel=False)
    with pytest.raises(HostError, match="the price of scripted:model is not known"):
        await session.ask("steps 1", budget={"usd": 1})
    prices = {"scripted:model": {"input": 1, "output": 1}}
    session = await open_session(model=stepping(), agents=IN_GUESTS, models={"prices": prices}, kernel=False)
    with pytest.raises(HostError, match=r'the option budget\.usd.*budget=\{"usd": 0\.0\d+\}'):
        await session.ask("steps 29", budget={"usd": 0.01})
    assert 0.005 < session.usage.usd <= 0.01


@pytest.mark.slow
async def test_a_map_shares_one_budget_and_goes_on_under_the_next(open_session):
    session = await open_session(model=stepping(), agents=IN_GUESTS)
    code, _, message = await failure(session, "await rlm.map('steps 2', [1, 2, 3, 4], budget={'calls': 5})")
    assert code == "budget_exceeded"
    assert "the budget of the whole map is spent" in message
    assert session.usage.calls == 5
    assert await value(session, "await rlm.map('steps 2', [1, 2, 3, 4], budget={'calls': 3})") == [1, 2, 3, 4]
    assert session.usage.calls == 8
    assert "budget.usd" in (await failure(session, "await rlm.ask('steps 1', budget={'usd': -1})"))[2]
    assert "budget.dollars" in (await failure(session, "await rlm.ask('steps 1', budget={'dollars': 1})"))[2]


@pytest.mark.slow
async def test_what_is_spent_stays_spent_after_a_resume_until_a_new_budget_is_given(open_session):
    session = await open_session(model=chatty(), agents=IN_GUESTS)
    await value(session, "agent = await rlm.agent(budget={'calls': 1}); await agent.send('Say: one')")
    assert "agent.send(message, budget=" in (await failure(session, "await agent.send('Say: two')"))[2]
    assert await value(session, "await agent.send('Say: two', budget={'calls': 2})") == "two"
    await session.__aexit__()
    resumed = await open_session(model=chatty(), resume=session.id)
    assert await value(resumed, "[agent] = await rlm.list_subagents(); await agent.send('Say: three')") == "three"
    assert (await failure(resumed, "await agent.send('Say: four')"))[0] == "budget_exceeded"
    assert (await failure(resumed, "await (await rlm.resume(agent)).result()"))[0] == "budget_exceeded"
    assert resumed.usage.calls == 3
    await value(resumed, "await (await rlm.resume(agent, budget={'calls': 5})).result()")
    assert resumed.usage.calls > 3
