"""Model calls over the wire, and the ledger that pays for them. The model is scripted."""

import asyncio

import pytest

from hostbridge import HostError
from model_server import KEY, Refuse, Say
from support import failure, value

OPENAI, ANTHROPIC = "openai-chat:scripted", "anthropic:scripted"
both_formats = pytest.mark.parametrize("model", [OPENAI, ANTHROPIC])


@both_formats
@pytest.mark.slow
async def test_an_agent_uses_its_tool_and_usage_is_the_providers_count(open_session, server, model):
    server.script = [Say(code="n = len(context); print('\\x1b[31mred', n)"), Say(code="finish({'n': n})")]
    session = await open_session(model=model, kernel=False)
    assert await session.ask("Count.", context="x" * 50_000 + "hidden" + "x" * 50_000) == {"n": 100_006}
    first, second = server.requests
    assert first.body["stream"]
    assert "hidden" not in first.task
    assert second.last == "red 100006"
    usage = session.usage
    assert (usage.calls, usage.input_tokens, usage.output_tokens) == (2, server.input_tokens, server.output_tokens)


@both_formats
@pytest.mark.slow
async def test_retries_are_ours_and_a_refused_attempt_is_free(open_session, server, model):
    server.script = [Refuse(429), Refuse(503), "at last"]
    session = await open_session(model=model, kernel=False)
    assert await session.ask("Hello.") == "at last"
    assert (session.usage.calls, len(server.requests), session.usage.unconfirmed_tokens) == (1, 3, 0)


@both_formats
@pytest.mark.parametrize("fault", ["cut", "reset", "length"])
@pytest.mark.slow
async def test_nothing_runs_from_a_reply_that_was_cut_off(open_session, server, model, fault):
    server.script = [Say(code="finish('partial')", **{fault: True}), Say(code="finish('whole')")]
    session = await open_session(model=model, kernel=False)
    assert await session.ask("Go.") == "whole"
    assert (session.usage.calls, session.usage.unconfirmed_tokens > 0) == (2, fault != "length")


@both_formats
@pytest.mark.slow
async def test_a_refusal_is_not_retried_and_never_shows_the_key(open_session, server, model):
    server.script = [Refuse(401, f"bad key {KEY}")]
    session = await open_session(model=model, kernel=False)
    with pytest.raises(HostError, match=r"bad key \[redacted\]"):
        await session.ask("Hello.")
    assert len(server.requests) == 1


@pytest.mark.slow
async def test_fenced_mode_runs_closed_blocks_only(open_session, server):
    server.script = [
        "```python\nfinish('open')",
        "So:\n```python\nx = 2\n```\n```\n4\n```",
        "```py\nfinish(x * 3)\n```",
    ]
    session = await open_session(model=OPENAI, kernel=False, agents={"action": "fence"})
    assert await session.ask("Go.") == 6
    assert "tools" not in server.requests[0].body
    assert "cut off" in server.requests[1].last


@pytest.mark.slow
async def test_a_stalled_server_is_a_timeout_and_the_next_call_works(open_session, server):
    server.script = lambda asked: asyncio.sleep(600) if asked.task == "stall" else "fine"
    session = await open_session(model=OPENAI, models={"timeout_s": 0.5, "retries": 0})
    assert (await failure(session, "await rlm.llm('stall')"))[0] == "timeout"
    assert await value(session, "await rlm.llm('next')") == "fine"


@both_formats
@pytest.mark.slow
async def test_batches_keep_their_order_and_their_connections(open_session, server, model):
    server.script, server.delay_s = (lambda asked: asked.task.upper()), 0.05
    session = await open_session(model=model, agents={"max_model_calls_in_flight": 8})
    for _ in range(3):
        assert await value(session, "await rlm.llm([f'p{n}' for n in range(24)])") == [f"P{n}" for n in range(24)]
    assert server.most_in_flight == 8
    assert server.connections <= 16


@pytest.mark.slow
async def test_one_failure_in_a_batch_is_an_error_for_that_item_and_the_rest_is_kept(open_session, server):
    server.script = lambda asked: {"bad": Refuse(400), "empty": "", "long": Say("half", length=True)}.get(
        asked.task, "ok"
    )
    session = await open_session(model=OPENAI)
    expected = ["ok", "model_error", "model_error", "output_truncated"]
    call, shown = "await rlm.llm(['a', 'bad', 'empty', 'long']{})", "[getattr(item, 'code', item) for item in results]"
    assert await value(session, f"results = {call.format(', return_exceptions=True')}\n{shown}") == expected
    raised = f"del results\ntry: {call.format('')}\nexcept HostError as error: results = error.results\n{shown}"
    assert await value(session, raised) == expected


@pytest.mark.slow
async def test_the_calls_budget_is_never_exceeded(open_session, server):
    server.script, server.delay_s = (lambda asked: "ok"), 0.02
    session = await open_session(model=OPENAI, budget={"calls": 10})
    results = await value(session, "[getattr(r, 'code', r) for r in await rlm.llm(['p'] * 50, return_exceptions=True)]")
    assert (results.count("ok"), results.count("budget_exceeded"), len(server.requests)) == (10, 40, 10)
    assert (await failure(session, "await rlm.run('more')"))[0] == "budget_exceeded"


@pytest.mark.parametrize("budget", [{"tokens": 3000}, {"usd": 0.003}])
@pytest.mark.slow
async def test_tokens_and_dollars_are_reserved_before_a_fan_out(open_session, server, budget):
    server.script = lambda asked: "word" * (min(200, asked.body["max_completion_tokens"]) - 1)
    session = await open_session(model=OPENAI, budget=budget, models={"prices": {OPENAI: {"input": 1, "output": 1}}})
    await value(session, "results = await rlm.llm(['p' * 400] * 100, return_exceptions=True)")
    assert 2400 < server.input_tokens + server.output_tokens == session.usage.tokens <= 3000
    assert session.usage.usd == pytest.approx(session.usage.tokens / 1e6)


@pytest.mark.slow
async def test_a_dollar_budget_needs_a_known_price(open_session, server):
    server.script = lambda asked: "ok"
    session = await open_session(model=OPENAI, budget={"usd": 1}, models={"allowed": ["openai-chat:gpt-4o"]})
    for call in ("await rlm.llm('p')", "await rlm.run('p')"):
        assert (await failure(session, call))[0] == "price_unknown"
    assert not server.requests
    await value(session, "await rlm.llm('p', model='gpt-4o')")
    assert session.usage.usd > 0


@pytest.mark.slow
async def test_the_time_budget_ends_work_but_ignores_idleness(open_session, server):
    server.script = lambda asked: "quick" if asked.task == "first" else Say(code="import time; time.sleep(600)")
    session = await open_session(model=OPENAI, budget={"seconds": 1.5})
    await value(session, "await rlm.llm('first')")
    await asyncio.sleep(1.6)
    await value(session, "await rlm.llm('first')")
    assert (await failure(session, "await rlm.ask('slow')"))[0] == "budget_exceeded"
    assert (await failure(session, "await rlm.llm('first')"))[0] == "budget_exceeded"


@pytest.mark.slow
async def test_the_replay_cache_reruns_a_notebook_for_free(open_session, server):
    server.script = lambda asked: (
        Say(code="finish(context * 2)") if asked.body.get("tools") else str(len(server.requests))
    )
    cell = "[await rlm.llm('sample') for _ in range(2)], await rlm.ask('Double.', context=4)"
    for paid in (3, 0):
        session = await open_session(model=OPENAI, models={"replay_cache": True})
        assert await value(session, cell) == (["1", "2"], 8)
        assert session.usage.calls == paid
    assert await value(await open_session(model=OPENAI), "await rlm.llm('sample')") == "4"


@pytest.mark.slow
async def test_the_host_decides_which_models_exist(open_session, server):
    server.script = lambda asked: asked.body["model"]
    session = await open_session(model=OPENAI, models={"allowed": ["anthropic:other"]})
    assert await value(session, "[model['id'] for model in await rlm.find_models('OTHER')]") == ["anthropic:other"]
    assert await value(session, "(await host.model.info())['id']") == OPENAI
    assert await value(session, "await rlm.ask('Who?', model='anthropic:other', thinking='off')") == "other"
    assert (await failure(session, "await rlm.run('Who?', model='openai-chat:dear')"))[0] == "denied"


async def test_with_no_model_the_error_says_what_to_set(session):
    code, _, message = await failure(session, "await rlm.ask('Hello.')")
    assert code == "no_model"
    assert "HOSTBRIDGE_MODEL" in message


async def test_with_no_key_the_error_names_the_variable(open_session):
    assert "ANTHROPIC_API_KEY" in (await failure(await open_session(model=ANTHROPIC), "await rlm.llm('Hello.')"))[2]
