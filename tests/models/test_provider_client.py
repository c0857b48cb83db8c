"""One attempt against the simulated provider: every way in which a reply ends or fails."""

import json

import genai_prices
import pytest

from hostbridge.models.base import ModelError
from hostbridge.models.cleaning import clean_reply
from hostbridge.models.prices import ListPrice
from hostbridge.models.provider import ProviderModel
from hostbridge.records.messages import Message, Prompt, Reply
from model_server import OLLAMA, Dialect, Limits, Refuse, Say

ANTHROPIC, RESPONSES, CHAT = "anthropic:scripted", "openai:gpt-6-sol", "openai-chat:scripted"
either_way = pytest.mark.parametrize("streamed", [True, False], ids=["streamed", "whole"])


@pytest.fixture
def attempt(server):
    async def attempt(name, reply, streamed=True, text="Go.", **options):
        server.script, model = (lambda asked: reply), ProviderModel(name)
        prompt = Prompt("", [Message("user", text)], with_tool=True, **options)
        try:
            return clean_reply(await model.complete(prompt, [].append if streamed else None), prompt)
        except ModelError as error:
            return error
        finally:
            await model.close()

    return attempt


def outcome(result):
    if isinstance(result, ModelError):
        return result.code if result.retry_after is None else "again"
    return "truncated" if result.message.truncated else "interim" if result.message.interim else "whole"


@either_way
@pytest.mark.parametrize(
    ("name", "stop", "expected"),
    [
        (ANTHROPIC, "pause_turn", "again"),
        (ANTHROPIC, "model_context_window_exceeded", "context_overflow"),
        (RESPONSES, "max_output_tokens", "truncated"),
        (RESPONSES, "max_messages", "again"),
        (CHAT, "eos", "whole"),
        (CHAT, "STOP", "whole"),
        (CHAT, "max_tokens", "truncated"),
        (CHAT, "model_length", "context_overflow"),
        (CHAT, "sensitive", "refused"),
        (CHAT, "abort", "again"),
        (CHAT, "error", "again"),
    ],
)
@pytest.mark.slow
async def test_only_a_reply_that_ended_by_itself_is_whole(attempt, server, name, stop, expected, streamed):
    result = await attempt(name, Say("The total is 1", stop=stop), streamed)
    assert outcome(result) == expected
    assert getattr(result, "counts", result).output_tokens == server.bill.output_tokens


@either_way
@pytest.mark.parametrize("name", [ANTHROPIC, RESPONSES, CHAT])
@pytest.mark.parametrize("fault", [{"cut": True}, {"reset": True}, {"error": Refuse(529, "Overloaded")}], ids=min)
async def test_a_reply_that_breaks_off_is_tried_again(attempt, name, fault, streamed):
    error = await attempt(name, Say("A reply of several pieces, which will not end.", **fault), streamed)
    assert outcome(error) == "again"
    assert error.billed == (streamed or "error" not in fault)


@pytest.mark.parametrize(
    "name", ["anthropic:claude-sonnet-4-5", "openai:gpt-4o", "google:gemini-2.5-pro", "perplexity:sonar"]
)
@pytest.mark.parametrize("inputs", [0, 10, 4096, 150_000, 200_001, 600_000])
def test_a_kept_rate_gives_the_listed_price_in_every_tier(name, inputs):
    provider, model = name.split(":")
    counts = {"output_tokens": 700, "cache_read_tokens": inputs // 2, "cache_write_tokens": inputs // 5}
    listed = genai_prices.calc_price(genai_prices.Usage(input_tokens=inputs, **counts), model, provider_id=provider)
    assert ListPrice(model, provider).usd(Reply(Message("assistant"), inputs, **counts)) == pytest.approx(
        float(listed.total_price)
    )


async def test_commentary_with_no_call_is_interim(attempt):
    assert outcome(await attempt(RESPONSES, Say(commentary="I will look."))) == "interim"
    assert outcome(await attempt(RESPONSES, Say(code="1", commentary="I will look."))) == "whole"


@pytest.mark.parametrize(
    "quirk",
    [
        {"calls_word": "stop"},
        {"calls_word": "eos"},
        {"call_index": lambda n: 0},
        {"call_index": lambda n: 0, "whole_calls": True},
        {"call_index": lambda n: None},
        {"call_index": lambda n: n + 1},
        {"repeats_call_head": True},
        {"object_arguments": True},
        {"running_usage": True},
        {"null_last_delta": True},
    ],
    ids="+".join,
)
@pytest.mark.parametrize("call_id", [None, "same"])
@pytest.mark.slow
async def test_a_quirk_of_a_stream_changes_nothing(attempt, server, quirk, call_id):
    server.dialect, codes = Dialect(**quirk), ["first = {'a': 1}", "second = first['a']"]
    reply = await attempt(CHAT, Say("Two calls.", codes, call_id=call_id))
    calls = [(call.name, json.loads(call.arguments)["code"]) for call in reply.message.calls]
    assert calls == [("python", code) for code in codes]
    assert (reply.input_tokens, reply.output_tokens) == (server.input_tokens, server.output_tokens)


async def test_a_character_that_a_stream_splits_is_joined(attempt):
    assert (await attempt(CHAT, "elevenchars\ud83d\ude00")).message.text == "elevenchars\N{GRINNING FACE}"


@pytest.mark.parametrize(
    ("status", "message", "expected"),
    [
        (500, "Context size has been exceeded.", "context_overflow"),
        (400, "The number of tokens to keep from the initial prompt is greater than the context length", "context_overflow"),
        (400, "Trying to keep the first 5000 tokens when context the overflows. The model is loaded with context length of only 4096", "context_overflow"),
        (400, "The input (9000 tokens) is longer than the model's context length (8192 tokens).", "context_overflow"),
        (422, "Input validation error: `inputs` tokens + `max_new_tokens` must be <= 4096.", "context_overflow"),
        (400, "The input token count (1200000) exceeds the maximum number of tokens allowed (1048576).", "context_overflow"),
        (400, "This model's maximum prompt length is 131072 but the request contains 200000 tokens.", "context_overflow"),
        (400, "input length and `max_tokens` exceed context limit: 190000 + 20000 > 200000", "context_overflow"),
        (500, "no user query found in messages", "context_overflow"),
        (400, "Invalid prompt: your prompt was flagged as potentially violating our usage policy.", "refused"),
        (400, "The response was filtered due to the prompt triggering Azure OpenAI's content management policy.", "refused"),
        (400, "Output blocked by content filtering policy", "refused"),
        (503, "The content filter service is unavailable.", "again"),
        (429, "Too many tokens, please wait before trying again.", "again"),
        (500, "The server had an error.", "again"),
        (501, "Not implemented.", "model_error"),
        (400, "Unknown parameter.", "model_error"),
    ],
)  # fmt: skip
async def test_an_error_is_known_by_its_words(attempt, status, message, expected):
    error = await attempt(CHAT, Refuse(status, message))
    assert (outcome(error), error.billed) == (expected, False)
    assert message in str(error)


@pytest.mark.parametrize("code", ["bio_policy", "misalignment_policy_violation"])
async def test_a_policy_that_ends_a_stream_is_a_refusal_with_its_counts(attempt, server, code):
    error = await attempt(RESPONSES, Say("A reply that is stopped.", error=Refuse(400, "It was blocked.", code)))
    assert (outcome(error), error.counts.output_tokens) == ("refused", server.bill.output_tokens)


async def test_an_error_that_no_wait_mends_is_not_tried_again(attempt, server):
    assert outcome(await attempt(CHAT, Refuse(429, "No credit.", "insufficient_quota"))) == "model_error"
    assert outcome(await attempt(CHAT, Refuse(500, headers={"x-should-retry": "false"}))) == "model_error"
    server.limits = Limits(tokens=100)
    assert outcome(await attempt(CHAT, "ok", max_tokens=1000)) == "model_error"


@pytest.mark.parametrize(
    ("name", "refuse", "advice"),
    [
        (CHAT, Refuse(500, "tools param requires --jinja flag"), 'agents.action = "fence"'),
        (CHAT, Refuse(404, "This model is only supported in v1/responses."), '"openai:scripted"'),
        ("openai:qwen3", Refuse(404, "Not Found"), '"openai-chat:NAME"'),
    ],
)
async def test_a_wrong_setting_is_named(attempt, name, refuse, advice):
    error = await attempt(name, refuse)
    assert outcome(error) == "model_error"
    assert advice in str(error)


@either_way
@pytest.mark.parametrize("name", ["ollama:qwen3", CHAT])
async def test_ollamas_silent_cut_is_an_overflow(attempt, server, name, streamed):
    server.dialect = OLLAMA
    assert outcome(await attempt(name, "ok", streamed, "the cat " * 1900)) == "whole"
    error = await attempt(name, "ok", streamed, "the cat " * 2100)
    assert outcome(error) == "context_overflow"
    assert "OLLAMA_CONTEXT_LENGTH" in str(error)
