"""Limits, outages and failures of a simulated provider, and what the person is told of them."""

import asyncio
import socket

import pytest

from hostbridge import HostError
from model_server import Refuse, Say
from model_server.limits import Limits
from support import failure, until, value

ANTHROPIC, RESPONSES, CHAT = "anthropic:claude-sonnet-4-6", "openai:gpt-6-sol", "openai-chat:scripted"
pytestmark = [pytest.mark.usefixtures("guest"), pytest.mark.slow]


@pytest.mark.parametrize(
    ("model", "limits"),
    [
        (ANTHROPIC, {"requests": 20}),
        (ANTHROPIC, {"tokens": 200}),
        (RESPONSES, {"requests": 20}),
        (CHAT, {"requests": 20, "headers": False}),
    ],
)
@pytest.mark.slow
async def test_a_batch_under_a_limit_loses_nothing_and_is_seldom_refused(open_session, server, model, limits):
    server.script, server.limits = (lambda asked: asked.task), Limits(period_s=1, **limits)
    session = await open_session(model=model, budget={"calls": 70})
    prompts = [f"Prompt number {n:09}" for n in range(70)]
    assert await value(session, f"await rlm.llm({prompts})") == prompts
    assert len(server.rejected) < (len(server.rejected) + 70) / 4


@pytest.mark.slow
async def test_agents_under_a_limit_all_finish_and_those_that_started_go_first(open_session, server):
    server.script = lambda asked: Say(code="finish(context)" if asked.step == 2 else "1")
    server.limits = Limits(requests=4, period_s=0.25)
    session = await open_session(model=RESPONSES, agents={"runtime": "sandbox"})
    assert await value(session, "await rlm.map('Go.', range(16))") == list(range(16))
    steps = [asked.step for asked in server.requests]
    assert steps.index(2) < len(steps) - 1 - steps[::-1].index(0)


@pytest.mark.parametrize("model", [ANTHROPIC, RESPONSES])
@pytest.mark.slow
async def test_an_outage_is_waited_out_for_free_and_the_wait_is_shown(open_session, server, model):
    server.script = ["Back.", "Back."]
    session = await open_session(model=model, models={"retries": 0}, budget={"calls": 2})
    await value(session, "await rlm.llm('Hello.')")
    server.overload(1.5)
    running = asyncio.create_task(session.execute("await rlm.llm('Hello?')"))
    (line,) = await until(lambda: session.waiting)
    assert line.startswith(f"Waiting for {model} to be back")
    cell = await running
    assert (cell.text, session.usage.calls, session.waiting) == ("'Back.'", 2, [])
    assert cell.outputs[0]["data"]["text/plain"].startswith("Model calls · 1 call")
    assert len(server.rejected) > 2


@pytest.mark.slow
async def test_an_outage_that_outlasts_the_patience_fails_the_whole_batch_at_once(open_session, server):
    server.overload(600)
    session = await open_session(model=ANTHROPIC, models={"patience_s": 0.5})
    _, _, message = await failure(session, "await rlm.llm(['Hello?'] * 20)")
    assert "20 of 20 items failed" in message
    assert "models.patience_s" in message
    assert len(server.rejected) < 15


@pytest.mark.slow
async def test_a_request_that_is_always_refused_holds_up_no_other(open_session, server):
    server.script = lambda asked: Refuse(503) if asked.task == "cursed" else asked.task
    session = await open_session(model=CHAT, models={"patience_s": 3})
    results = "await rlm.llm(['cursed', *'abcdefghijkl'], return_exceptions=True)"
    assert await value(session, f"[getattr(one, 'code', one) for one in {results}]") == ["model_error", *"abcdefghijkl"]


@pytest.mark.slow
async def test_a_server_error_is_tried_only_as_often_as_retries_says(open_session, server):
    server.script = lambda asked: Refuse(500)
    session = await open_session(model=CHAT, models={"retries": 1}, kernel=False)
    with pytest.raises(HostError, match="after 2 attempts"):
        await session.ask("Go.")


@pytest.mark.parametrize(
    ("refuse", "advice"),
    [
        (Refuse(401), "set ANTHROPIC_API_KEY"),
        (Refuse(402), "out of credit"),
        (Refuse(403), "has no access to this model"),
        (Refuse(404), "Check the model's name"),
    ],
)
@pytest.mark.slow
async def test_a_failure_names_the_next_step(open_session, server, refuse, advice):
    server.script = [refuse]
    with pytest.raises(HostError, match=advice):
        await (await open_session(model=ANTHROPIC, kernel=False)).ask("Go.")


@pytest.mark.slow
async def test_a_server_that_was_never_up_is_named_and_not_waited_for(open_session, monkeypatch):
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))  # bound, but not listening
        monkeypatch.setenv("OPENAI_BASE_URL", f"http://127.0.0.1:{ours.getsockname()[1]}/v1")
        session = await open_session(model=CHAT, models={"retries": 1}, kernel=False)
        with pytest.raises(HostError, match=r"cannot reach .* OPENAI_BASE_URL"):
            await session.ask("Go.")
    assert session.usage.calls == 0
