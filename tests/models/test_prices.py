"""What work costs at a simulated provider: its cache, and a budget that must not cripple the model."""

import asyncio
import json
import re
import shlex

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hostbridge import HostError
from hostbridge.models import prefixes
from model_server import Refuse, Say
from model_server.billing import Bill
from model_server.models import model_named
from support import cli, failure, until, value

SONNET, BINDING, GPT = "anthropic:claude-sonnet-4-6", "anthropic:claude-sonnet-5-6", "openai:gpt-6-sol"
LONG = "A rule that every item is judged by.\n" * 600
pytestmark = [pytest.mark.usefixtures("guest"), pytest.mark.slow]


def priced(model, *counts):
    bill = Bill(*counts)
    bill.price(model_named(model.partition(":")[2]))
    return bill.usd


@pytest.mark.parametrize("model", [SONNET, GPT])
@pytest.mark.slow
async def test_an_agent_of_twenty_steps_pays_for_each_token_of_its_history_once(open_session, server, model):
    server.script = lambda asked: Say(code="finish(1)" if asked.step == 19 else f"print('{asked.step % 10}' * 8000)")
    session = await open_session(model=model, kernel=False, agents={"runtime": "sandbox"})
    await session.ask("Go.")
    bill, last = server.bill, server.requests[-1].tokens
    assert bill.usd < 1.05 * priced(model, bill.input_tokens, bill.output_tokens, bill.input_tokens - last, last)
    assert bill.usd < 0.25 * priced(model, bill.input_tokens, bill.output_tokens)
    assert session.usage.usd == pytest.approx(bill.usd)
    assert session.usage.cache_read_tokens == bill.cache_read_tokens


@pytest.mark.parametrize("model", [SONNET, GPT, "openai:gpt-4o"])
@pytest.mark.parametrize(
    "work",
    [
        "await rlm.map(LONG, range(12), runtime='sandbox')",
        "await rlm.llm([f'{LONG}Item {n}' for n in range(12)])",
        "await rlm.llm([f'Item {n}' for n in range(12)], system=LONG)",
    ],
)
@pytest.mark.slow
async def test_items_that_begin_alike_pay_for_that_once(open_session, server, model, work):
    server.script, server.delay_s = (lambda asked: "Fine."), 0.05
    session = await open_session(model=model)
    assert await value(session, f"LONG = {LONG!r}\n{work}") == ["Fine."] * 12
    assert server.bill.cache_read_tokens > 11 * 0.97 * len(LONG) / 4
    assert all(LONG.strip() in asked.system + asked.task for asked in server.requests)


@pytest.mark.slow
async def test_a_single_call_writes_no_cache_until_its_system_prompt_comes_again(open_session, server):
    server.script = lambda asked: "Fine."
    session, counts = await open_session(model=SONNET), []
    for _ in range(3):
        await value(session, f"await rlm.llm('Item', system={LONG!r})")
        counts.append((server.bill.cache_write_tokens > 0, server.bill.cache_read_tokens > 0))
    assert counts == [(False, False), (True, False), (True, True)]


@settings(max_examples=200, derandomize=True, deadline=None)
@given(
    st.lists(st.lists(st.sampled_from(["a" * 2000, "b" * 2000, "\n", " ", "c"]), min_size=1).map("".join), max_size=6)
)
@pytest.mark.slow
def test_a_common_start_is_really_common_and_leaves_no_blank_part(texts):
    for text, end in zip(texts, prefixes.common_lengths(texts), strict=True):
        assert not end or sum(other.startswith(text[:end]) for other in texts) > 1
        assert not end or all(part.strip() for part in (text[:end], text[end:]) if part)


def test_each_group_of_a_batch_has_its_own_common_start():
    texts = [f"{document * 4000}\nQuestion {n}" for n in range(3) for document in "xy"] + ["Alone."]
    assert prefixes.common_lengths(texts) == [4001] * 6 + [0]


@pytest.mark.slow
async def test_goals_notes_and_a_resume_with_other_settings_leave_the_prefix_as_it_was(open_session, server):
    steps = ["await host.goal.create(objective='Go on')", "await host.goal.complete(); finish(1)", "finish(2)"]
    server.script = lambda asked: Say(code=steps[asked.step], thinking="Hmm.")
    assert (await cli("ask", "Go.", "--model", BINDING))[1] == "1\n"
    assert (await cli("sessions", "resume", "last", "More.", "--set", "agents.max_turns=7"))[1] == "2\n"
    assert len({asked.system for asked in server.requests}) == 1
    assert len(server.requests[-1].thoughts) == 2
    assert "You have 7 replies" in server.requests[-1].last


@pytest.mark.slow
async def test_own_prices_know_cached_tokens(open_session, server):
    server.script = lambda asked: "Fine."
    price = {"input": 3, "output": 15, "cache_read": 0.3}
    session = await open_session(model="anthropic:claude-sonnet-4-6", models={"prices": {"claude-sonnet-4-6": price}})
    await value(session, f"await rlm.llm(['a', 'b', 'c'], system={LONG!r})")
    assert session.usage.usd == pytest.approx(server.bill.usd)


@pytest.mark.parametrize(("tokens", "calls"), [(6000, 1), (25_000, 2)])
@pytest.mark.slow
async def test_under_a_budget_a_step_may_think_for_long(open_session, server, tokens, calls):
    server.script = lambda asked: Say(code="finish(1)", thinking="Hmm " * tokens)
    session = await open_session(model=SONNET, budget={"usd": 2}, kernel=False, agents={"runtime": "sandbox"})
    assert await session.ask("Go.") == 1
    assert session.usage.calls == calls


@pytest.mark.slow
async def test_a_level_of_thinking_is_sent_whole_under_a_budget(open_session, server):
    server.script = ["Fine."]
    session = await open_session(model="anthropic:claude-haiku-4-5", budget={"usd": 2})
    await value(session, "await rlm.llm('Go.', thinking='high')")
    assert server.requests[0].body["thinking"]["budget_tokens"] == 16_384


@pytest.mark.parametrize("usd", [0.05, 0.4, 1])
@pytest.mark.slow
async def test_many_who_think_for_long_never_exceed_the_budget(open_session, server, usd):
    server.script = lambda asked: Say("Fine.", thinking="Hmm " * 6000)
    session = await open_session(model=SONNET, budget={"usd": usd})
    results = await value(session, "[one == 'Fine.' for one in await rlm.llm(['Go.'] * 20, return_exceptions=True)]")
    assert server.bill.usd <= usd
    assert sum(results) == int(usd / priced(SONNET, 10, 6010))


@pytest.mark.slow
async def test_a_cap_that_the_model_does_not_allow_is_lowered_for_free(open_session, server):
    too_large = Refuse(400, "max_tokens is too large: this model supports at most 4096 completion tokens")
    server.script = lambda asked: too_large if asked.max_tokens > 4096 else "Fine."
    session = await open_session(model="openai-chat:scripted", budget={"tokens": 10**6})
    assert await value(session, "await rlm.llm('Go.')") == "Fine."
    assert session.usage.calls == 1


@pytest.mark.parametrize(("options", "in_flight"), [("", 8), (", max_tokens=1000", 64)])
@pytest.mark.slow
async def test_stop_costs_little_and_what_it_may_have_cost_is_shown(open_session, server, options, in_flight):
    server.script = lambda asked: asyncio.sleep(600)
    session = await open_session(model=SONNET, budget={"usd": 2})
    running = asyncio.create_task(session.execute(f"await rlm.llm([f'Short {{n}}' for n in range(64)]{options})"))
    await until(lambda: server.in_flight >= in_flight)
    await session.interrupt()
    await running
    await until(lambda: session.usage.calls >= in_flight)
    assert 0 < session.usage.unconfirmed_usd < 0.1
    shown = f"${session.usage.unconfirmed_usd:.4f} more unconfirmed"
    assert shown in (await session.execute("%host")).transcript()
    assert shown in (await cli("sessions", "list"))[1]


async def stop_at(session, server, code, requests):
    """The usage, once the cell was stopped with so many requests at the provider."""
    running = asyncio.create_task(session.execute(f"LONG = {LONG!r}\n{code}"))
    await until(lambda: len(server.requests) >= requests)
    await session.interrupt()
    await running
    await until(lambda: session.usage.calls >= requests)
    return session.usage


@pytest.mark.parametrize("model", [SONNET, GPT])
@pytest.mark.parametrize(
    ("code", "answered", "stopped"),
    [
        ("await rlm.llm([f'{LONG}Item {n}' for n in range(4)])", 1, 3),
        ("await rlm.map(LONG, range(3), runtime='sandbox')", 1, 2),
        ("await rlm.ask('Go.', runtime='sandbox')", 4, 1),
    ],
    ids=["batch", "map", "conversation"],
)
async def test_a_stopped_call_is_charged_for_what_is_cached_as_a_read(
    open_session, server, model, code, answered, stopped
):
    def script(asked):
        if len(server.requests) > answered:
            return asyncio.sleep(600)
        return "Fine." if LONG.strip() in asked.task else Say(code=f"print('a' * {7000 * (asked.step < 3)})")

    server.script = script
    usage = await stop_at(await open_session(model=model), server, code, answered + stopped)
    tokens = server.requests[-1].tokens
    as_reads = stopped * priced(model, tokens, 0, tokens)
    assert as_reads < usage.unconfirmed_usd < 2 * as_reads


async def test_a_stopped_call_is_charged_for_its_prompt_as_its_stream_had_counted_it(open_session, server):
    server.script, server.piece_delay_s = (lambda asked: "word " * 10_000), 0.01
    session = await open_session(model=SONNET, kernel=False, agents={"runtime": "sandbox"})
    asking = asyncio.create_task(session.ask(LONG * 4))
    await until(lambda: session.roots and "word" in session.roots[0].text)
    asking.cancel()
    await until(lambda: session.usage.calls)
    assert 0 < session.usage.unconfirmed_tokens - server.bill.input_tokens < 2000


async def test_a_call_that_the_budget_leaves_no_room_to_think_is_not_made(open_session, server):
    server.script = lambda asked: Say("Deep.", thinking="Hmm " * 6000)
    session, call = await open_session(model=SONNET, budget={"usd": 0.05}), "await rlm.llm('Go.', thinking='high')"
    code, _, message = await failure(session, call)
    assert (code, server.requests) == ("budget_exceeded", [])
    assert await value(session, f"{re.search('`(await .*?)`', message)[1]}\n{call}") == "Deep."


@pytest.mark.parametrize("budget", [{"usd": 0.05}, {"tokens": 3000}, {"tokens": 15_000}])
async def test_a_reply_that_the_budget_cuts_off_names_it_and_is_not_tried_with_less(open_session, server, budget):
    server.script = lambda asked: Say("Deep.", thinking="Hmm " * 9000)
    code, _, message = await failure(await open_session(model=SONNET, budget=budget), "await rlm.llm('Go.')")
    assert (code, len(server.requests)) == ("budget_exceeded", 1)
    assert f"await host.budget.set({min(budget)}=" in message


async def test_a_reply_that_max_tokens_cuts_off_while_it_thinks_says_so(open_session, server):
    server.script = [Say("Deep.", thinking="Hmm " * 6000)]
    _, _, message = await failure(await open_session(model=SONNET), "await rlm.llm('Go.', max_tokens=200)")
    assert message.endswith("before any answer; raise max_tokens or models.max_output_tokens, or lower `thinking`")


async def test_the_command_that_is_printed_after_a_spent_budget_goes_on(server):
    server.script = [Say(code="finish(1)")]
    _, _, err = await cli("ask", LONG, "--model", SONNET, "--runtime", "sandbox", "--set", "budget.tokens=100")
    command = shlex.split(re.search("To go on: hostbridge (.*)", err)[1])
    assert (await cli(*command))[1] == "1\n"


@pytest.mark.slow
async def test_a_person_can_raise_the_budget_and_go_on_but_an_agent_cannot(open_session, server):
    steps = ["try: await host.budget.set(calls=9)\nexcept HostError as error: print(error.code)", "finish(2)"]
    server.script = lambda asked: Say(code=steps[asked.step])
    session = await open_session(model=SONNET, budget={"calls": 1}, agents={"grants": ["*"]})
    code, _, message = await failure(session, "await rlm.ask('Go.', name='kid')")
    assert code == "budget_exceeded"
    assert "await host.budget.set(calls=2)" in message
    assert await value(session, "await host.budget.set(calls=2); await (await rlm.resume('kid')).result()") == 2
    assert "denied" in json.dumps(server.requests[1].messages)
    assert json.loads((await cli("sessions", "show", "last", "--json"))[1])["settings"]["budget"] == {"calls": 2}
    with pytest.raises(HostError, match="budget"):
        await session.ask("Go.")
