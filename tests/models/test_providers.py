"""An agent's main paths through each wire format, and what providers do to them. The provider is simulated."""

import json
import os
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from hostbridge import HostError
from model_server import LLAMA_CPP, OLLAMA, VLLM, Refuse, Say
from support import failure, value

ANTHROPIC, RESPONSES, CHAT = "anthropic:claude-sonnet-5-6", "openai:gpt-6-sol", "openai-chat:scripted"
every_format = pytest.mark.parametrize("model", [ANTHROPIC, RESPONSES, CHAT])
RESULTS = "[getattr(one, 'code', one) for one in await rlm.llm({!r}, system={!r}, return_exceptions=True)]"


@pytest.fixture
def start(open_session, server, guest):
    """Opens a session with no kernel, whose agents run in guests."""

    async def start(model, agents=None, **settings):
        return await open_session(model=model, kernel=False, agents={"runtime": "sandbox"} | (agents or {}), **settings)

    return start


def stored(sql):
    with closing(sqlite3.connect(Path(os.environ["HOSTBRIDGE_HOME"], "store.sqlite"))) as store, store:
        return store.execute(sql).fetchall()


def assert_charged_as_billed(session, server):
    usage, bill = session.usage, server.bill
    assert (usage.input_tokens, usage.output_tokens) == (bill.input_tokens, bill.output_tokens)
    assert usage.unconfirmed_tokens == 0


async def test_an_agent_is_asked_again_after_commentary_alone(start, server):
    server.script = [Say(commentary="The sum comes next."), Say("3")]
    assert await (await start(RESPONSES)).ask("Add.") == "3"


@pytest.mark.parametrize("listed", [{"meta": {"n_ctx": 4096}}, {"max_model_len": 4096}])
async def test_a_compatible_servers_context_size_is_read_from_its_list_of_models(start, server, listed):
    server.script, server.listed = [Say(code="finish((await host.compact.status())['context_tokens'])")], listed
    assert await (await start(CHAT)).ask("Go.") == 4096


@every_format
async def test_calls_run_in_order_and_the_last_finishes(start, server, model):
    server.script = [Say("Two steps.", ["n = len(context)", "print(n + 1)"]), Say(code="finish({'n': n})")]
    session = await start(model)
    assert await session.ask("Count.", context="x" * 300) == {"n": 300}
    assert "301" in server.requests[1].last
    assert_charged_as_billed(session, server)
    assert session.usage.usd == pytest.approx(0 if model == CHAT else server.bill.usd)


@every_format
async def test_fenced_code_runs(start, server, model):
    server.script = [Say("So:\n```python\nprint(6 * 7)\n```", thinking="Hm."), "```python\nfinish('done')\n```"]
    assert await (await start(model, {"action": "fence"})).ask("Go.") == "done"
    assert "tools" not in server.requests[0].body
    assert "42" in server.requests[1].last


@every_format
@pytest.mark.slow
async def test_a_plain_answer_is_mended_to_fit_its_schema(start, server, model):
    server.script = ['{"n": "three"}', '{"n": 3}']
    schema = {"type": "object", "properties": {"n": {"type": "integer"}}}
    assert await (await start(model)).ask("Go.", output_schema=schema) == {"n": 3}


@every_format
@pytest.mark.slow
async def test_an_agent_asks_children_and_plain_models(start, server, model):
    root = "finish([await rlm.map('Child.', [1, 2]), await rlm.ask('Plain.'), await rlm.llm(['a', 'b'])])"
    replies = {
        "Root.": Say(code=root),
        "Child": Say(code="finish(context * 10)"),
        "Plain": "a text",
        "a": "A",
        "b": "B",
    }
    server.script = lambda asked: replies[asked.task[:5]]
    session = await start(model)
    assert await session.ask("Root.") == [[10, 20], "a text", ["A", "B"]]
    assert_charged_as_billed(session, server)


@pytest.mark.parametrize("model", [ANTHROPIC, "anthropic:claude-haiku-4-5", RESPONSES, CHAT])
@pytest.mark.slow
async def test_thinking_goes_back_to_the_model_also_after_a_resume(start, server, model):
    server.dialect, server.context_tokens = LLAMA_CPP, 100_000
    server.script = [Say(code="1", thinking="First."), Say("One.", thinking="Second."), Say("Two.", thinking="Third.")]
    async with await start(model) as session:
        assert await session.ask("Go.", thinking="low") == "One."
    assert await (await start(model, resume="last")).resume("More.") == "Two."
    assert [asked.thoughts for asked in server.requests] == [[], ["First."], ["First.", "Second."]]
    assert not server.rejected


@every_format
@pytest.mark.parametrize(
    "long", [Say(code="finish('cut')\n" + "#" * 999), Say(code="finish('cut')", thinking="m" * 999)]
)
@pytest.mark.slow
async def test_a_reply_that_reaches_the_cap_does_not_run(start, server, model, long):
    server.script = [long, Say(code="finish('whole')")]
    assert await (await start(model, models={"max_output_tokens": 50})).ask("Go.") == "whole"


@pytest.mark.parametrize(
    ("model", "dialect"),
    [(ANTHROPIC, None), (RESPONSES, None), (CHAT, None), (CHAT, LLAMA_CPP), (CHAT, VLLM), (CHAT, OLLAMA)],
    ids=["anthropic", "responses", "chat", "llama.cpp", "vllm", "ollama"],
)
@pytest.mark.slow
async def test_a_full_context_is_compacted(start, server, model, dialect):
    def script(asked):
        if not asked.body.get("tools"):
            return "The summary."
        return Say(code="finish('done')" if "The summary." in asked.task else "print('one, two. ' * 700)")

    server.script, server.dialect, server.context_tokens = script, dialect or server.dialect, 8192
    assert await (await start(model)).ask("Go.") == "done"


@pytest.mark.parametrize(("model", "dialect"), [(ANTHROPIC, None), (CHAT, LLAMA_CPP)], ids=["anthropic", "llama.cpp"])
@pytest.mark.slow
async def test_a_context_that_fills_during_the_reply_is_compacted(start, server, model, dialect):
    server.dialect, server.context_tokens = dialect or server.dialect, 8192

    def script(asked):
        if not asked.body.get("tools"):
            return "The summary."
        if "The summary." in asked.task:
            return "Done."
        return Say(code="print('x' * 7000)" if asked.tokens < 6000 else "finish('cut')\n" + "#" * 20_000)

    server.script = script
    session = await start(model)
    assert await session.ask("Go.") == "Done."
    assert sum(asked.tokens >= 6000 and "tools" in asked.body for asked in server.requests) == 1
    assert_charged_as_billed(session, server)


@every_format
@pytest.mark.parametrize(
    ("say", "reason"),
    [(Say(refusal="Not this."), "Not this."), (Say("It is 1", "finish(1)", filtered=True), "content_filter|refusal")],
    ids=["refusal", "filter"],
)
async def test_a_refusal_is_one_error_at_its_real_cost(start, server, model, say, reason):
    server.script = lambda asked: say
    async with await start(model) as session:
        with pytest.raises(HostError, match=f"refused the request: .*({reason})") as raised:
            await session.ask("Go.")
    assert (raised.value.code, len(server.requests)) == ("refused", 1)
    assert_charged_as_billed(session, server)
    ((usage, reply),) = stored("SELECT usage, reply FROM model_calls")
    assert (json.loads(usage)["output_tokens"], reply) == (server.bill.output_tokens, None)
    assert stored("SELECT code FROM cells") == []


@every_format
@pytest.mark.slow
async def test_a_plain_call_gives_a_clean_answer_or_an_error(open_session, server, model):
    replies = {
        "refusal": Say(refusal="No."),
        "filter": Say("It is 1", filtered=True),
        "tag": "Hm.\n</think>\n\n3",
        "mention": "Write `<think>x</think>`.",
        "surrogate": Say("\udce9", thinking="\udce9"),
    }
    server.script = lambda asked: replies[asked.task]
    session = await open_session(model=model)
    results = await value(session, RESULTS.format(list(replies), "caf\udce9"))
    assert results == ["refused", "refused", "3", "Write `<think>x</think>`.", "\\udce9"]
    assert server.requests[0].system == "caf\\udce9"
    assert_charged_as_billed(session, server)


@pytest.mark.slow
async def test_commentary_is_never_the_answer_of_a_plain_call(open_session, server):
    server.script = [Say(commentary="I will add them."), Say("3", commentary="Adding.")]
    session = await open_session(model=RESPONSES)
    assert await value(session, "await rlm.llm('Add.')") == "3"
    assert_charged_as_billed(session, server)


async def test_an_agents_commentary_goes_back_but_is_not_its_answer(start, server):
    server.script = [Say(code="1", commentary="Looking."), Say("3", commentary="Adding.")]
    assert await (await start(RESPONSES)).ask("Add.") == "3"
    assert server.requests[1].messages[1]["phase"] == "commentary"


@every_format
@pytest.mark.slow
async def test_lone_surrogates_are_survived_in_an_agents_conversation(start, server, model):
    first = Say("Hm \udcaf", "name = 'caf\udce9'; print(name)", thinking="A plan.")
    server.script = [first, Say(code="finish(name == 'caf' + chr(0xDCE9))")]
    assert await (await start(model)).ask("Go.") is True


@every_format
async def test_equal_call_ids_go_back_distinct(start, server, model):
    calls = [["x = 1", "x += 1"], "x *= 10", "finish(x)"]
    server.script = [Say(code=code, call_id="same", thinking="Hm.") for code in calls]
    assert await (await start(model)).ask("Go.") == 20
    assert not server.rejected


@every_format
async def test_a_blank_reply_is_not_sent_back_blank(start, server, model):
    server.script = [Say(thinking="Only this."), Say(" \n"), Say("\n", "1", thinking="Hm."), "Done."]
    assert await (await start(model)).ask("Go.") == "Done."


@pytest.mark.slow
async def test_a_reply_recorded_with_its_reasoning_is_clean_on_replay(open_session, server):
    server.script = ["3"]
    async with await open_session(model=CHAT, models={"replay_cache": True}) as session:
        await value(session, "await rlm.llm('Add.')")
    stored("UPDATE model_calls SET reply = json_set(reply, '$.message.text', 'Hm.</think>4')")
    assert await value(await open_session(model=CHAT, models={"replay_cache": True}), "await rlm.llm('Add.')") == "4"


async def test_a_current_openai_model_on_chat_is_told_its_right_name_at_once(start):
    session = await start("openai-chat:gpt-6-sol")
    with pytest.raises(HostError, match=r'"openai:gpt-6-sol".*"ollama:NAME"'):
        await session.ask("Go.")
    assert (session.usage.calls, session.usage.tokens) == (0, 0)


async def test_the_error_for_no_model_names_each_kind(session):
    message = (await failure(session, "await rlm.llm('Hello.')"))[2]
    assert [kind for kind in ("anthropic:", "openai:", "ollama:", "openai-chat:") if kind not in message] == []


async def test_an_error_that_quotes_a_lone_surrogate_can_be_encoded(start, server):
    server.script = [Say("A reply that fails.", error=Refuse(400, "bad \udce9", "invalid_image"))]
    with pytest.raises(HostError) as raised:
        await (await start(RESPONSES)).ask("Go.")
    assert b"bad \\udce9" in str(raised.value).encode()
