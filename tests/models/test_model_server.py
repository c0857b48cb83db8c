"""The simulated provider itself, as the providers' own SDKs see it."""

import asyncio
import json

import anthropic
import httpx2
import openai
import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from model_server import KEY, LLAMA_CPP, OLLAMA, VLLM, Limits, Refuse, Say

MESSAGES, RESPONSES, CHAT = "messages", "responses", "chat/completions"
every_api = pytest.mark.parametrize("api", [MESSAGES, RESPONSES, CHAT])
SDK_TYPES = {
    MESSAGES: (TypeAdapter(anthropic.types.Message), TypeAdapter(anthropic.types.RawMessageStreamEvent)),
    RESPONSES: (TypeAdapter(Response), TypeAdapter(ResponseStreamEvent)),
    CHAT: (TypeAdapter(ChatCompletion), TypeAdapter(ChatCompletionChunk)),
}
TOOL = {"name": "python", "parameters": {"type": "object"}}
MARKER = {"cache_control": {"type": "ephemeral"}}
ENCRYPTED = {"include": ["reasoning.encrypted_content"]}


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **more):
    return {"role": "assistant", "content": content, **more}


def text(words, **more):
    return {"type": "text", "text": words, **more}


def of_tokens(count):
    """A text that makes a message of so many tokens."""
    return "word" * (count - 3)


@pytest.fixture(scope="module")
async def http():
    async with httpx2.AsyncClient() as client:
        yield client


@pytest.fixture
def post(server, http):
    server.script = lambda asked: "ok"

    async def post(api, messages="Hi.", key=KEY, **body):
        messages = [user(messages)] if isinstance(messages, str) else messages
        body = {"model": "scripted", "input" if api == RESPONSES else "messages": messages} | body
        body = ({"max_tokens": 2000} if api == MESSAGES else {}) | body
        headers = {"x-api-key": key, "authorization": f"Bearer {key}"}
        return await http.post(f"{server.url}/v1/{api}", content=json.dumps(body), headers=headers)

    return post


@pytest.fixture
def claude(post, http):
    return anthropic.AsyncAnthropic(max_retries=0, http_client=http).messages


@pytest.fixture
def gpt(post, http):
    return openai.AsyncOpenAI(max_retries=0, http_client=http)


@pytest.fixture
def wait(server):
    """Stops the server's clock, and moves it on by so many seconds."""
    waited = []
    server.clock = lambda: sum(waited)
    return waited.append


async def claude_says(claude, messages, model="scripted", **options):
    return await claude.create(model=model, messages=messages, **{"max_tokens": 2000} | options)


@every_api
@pytest.mark.parametrize(
    "say",
    [
        Say("An answer in several pieces.", thinking="A thought.", commentary="One moment."),
        Say("Two calls.", ["x = 1", "print(x)"]),
        Say(refusal="I cannot help with that."),
        Say("The total is", filtered=True),
        Say(code="x = 1", length=True),
    ],
    ids=["text", "calls", "refusal", "filter", "length"],
)
async def test_what_it_sends_has_the_sdks_types(server, post, api, say):
    server.script = lambda asked: say
    whole, event = SDK_TYPES[api]
    options = ENCRYPTED | {"reasoning": {"summary": "auto"}, "stream_options": {"include_usage": True}}
    whole.validate_json((await post(api, **options)).text, strict=True, extra="forbid")
    lines = (await post(api, stream=True, **options)).text.splitlines()
    events = [line.removeprefix("data: ") for line in lines if line.startswith("data: {") and '"ping"' not in line]
    assert len(events) >= 3
    for data in events:
        event.validate_json(data, strict=True, extra="forbid")


@pytest.mark.slow
async def test_the_sdks_put_streams_together_again(server, claude, gpt):
    server.script = lambda asked: Say("An answer that takes several pieces.", "print('a line of code')", thinking="Hm.")
    expected = ("An answer that takes several pieces.", {"code": "print('a line of code')"})
    async with claude.stream(model="scripted", max_tokens=99, messages=[user("Hi.")]) as stream:
        assert len([piece async for piece in stream.text_stream]) == 3
        _, said, call = (await stream.get_final_message()).content
    assert (said.text, call.input) == expected
    async with gpt.responses.stream(model="scripted", input="Hi.") as stream:
        response = await stream.get_final_response()
    assert (response.output_text, json.loads(response.output[-1].arguments)) == expected
    async with gpt.chat.completions.stream(model="scripted", messages=[user("Hi.")]) as stream:
        message = (await stream.get_final_completion()).choices[0].message
    assert (message.content, json.loads(message.tool_calls[0].function.arguments)) == expected


@every_api
async def test_a_wrong_key_and_a_lone_surrogate_are_turned_away(server, post, api):
    assert (await post(api, key="sk-wrong")).status_code == 401
    assert (await post(api, "caf\udce9")).status_code == 400
    assert (await post(api, "a whole pair: \N{GRINNING FACE}")).status_code == 200
    assert (len(server.rejected), len(server.requests)) == (2, 1)


def exchange(api, calls, results):
    if api == MESSAGES:
        uses = [{"type": "tool_use", "id": one, "name": "python", "input": {}} for one in calls]
        answers = [{"type": "tool_result", "tool_use_id": one, "content": "1"} for one in results]
        return [user("Hi."), assistant(uses), user([*answers, text("Go on.")])]
    function = {"name": "python", "arguments": "{}"}
    if api == RESPONSES:
        uses = [{"type": "function_call", "call_id": one, **function} for one in calls]
        answers = [{"type": "function_call_output", "call_id": one, "output": "1"} for one in results]
    else:
        uses = [assistant(None, tool_calls=[{"id": one, "type": "function", "function": function} for one in calls])]
        answers = [{"role": "tool", "tool_call_id": one, "content": "1"} for one in results]
    return [user("Hi."), *uses, *answers, user("Go on.")]


@every_api
@pytest.mark.parametrize(
    ("calls", "results", "status"), [("ab", "ab", 200), ("ab", "a", 400), ("a", "ab", 400), ("aa", "aa", 400)]
)
async def test_every_call_needs_its_own_id_and_one_result(post, api, calls, results, status):
    assert (await post(api, exchange(api, calls, results))).status_code == status


@pytest.mark.parametrize(
    ("api", "body", "words"),
    [
        (MESSAGES, {"messages": ""}, "non-empty"),
        (MESSAGES, {"messages": [user("Hi."), assistant([text(" \n")]), user("So?")]}, "non-whitespace"),
        (MESSAGES, {"messages": [user([text("Hi.", **MARKER)] * 5)]}, "maximum of 4"),
        (MESSAGES, {"thinking": {"type": "enabled", "budget_tokens": 2000}}, "max_tokens"),
        (MESSAGES, {"thinking": {"type": "adaptive"}, "temperature": 0}, "temperature"),
        (RESPONSES, {"model": "gpt-6-sol", "temperature": 0}, "temperature"),
        (CHAT, {"model": "gpt-6-sol", "max_tokens": 50}, "max_completion_tokens"),
        (CHAT, {"model": "gpt-6-sol", "tools": [{"type": "function", "function": TOOL}]}, "/v1/responses"),
    ],
)
async def test_it_refuses_what_the_provider_refuses(post, api, body, words):
    response = await post(api, **body)
    assert response.status_code == 400
    assert words in response.json()["error"]["message"]


async def thought_and_called(server, claude, **options):
    server.script = lambda asked: Say(code="1", thinking="A plan.")
    thought, call = (block.to_dict() for block in (await claude_says(claude, [user("Hi.")], **options)).content)
    return thought, call, user([{"type": "tool_result", "tool_use_id": call["id"], "content": "1"}])


async def test_a_thinking_block_must_come_back_unchanged(server, claude):
    thinking = {"type": "enabled", "budget_tokens": 1024}
    thought, call, result = await thought_and_called(server, claude, thinking=thinking)
    await claude_says(claude, [user("Hi."), assistant([thought, call]), result], thinking=thinking)
    assert server.requests[-1].thoughts == ["A plan."]
    for content, words in [([thought | {"thinking": "Another."}, call], "signature"), ([call], "Expected `thinking`")]:
        with pytest.raises(anthropic.BadRequestError, match=words):
            await claude_says(claude, [user("Hi."), assistant(content), result], thinking=thinking)


async def test_a_current_claude_refuses_thinking_from_under_another_system_prompt(server, claude):
    model = "claude-sonnet-5-6"
    thought, call, result = await thought_and_called(server, claude, model=model, system="One.")
    messages = [user("Hi."), assistant([thought, call]), result]
    await claude_says(claude, messages, model, system="One.")
    with pytest.raises(anthropic.BadRequestError, match="bound to a different conversation"):
        await claude_says(claude, messages, model, system="Two.")


async def test_encrypted_reasoning_must_come_back_unchanged_and_in_place(server, gpt):
    server.script = lambda asked: Say("So.", thinking="A plan.")
    first = await gpt.responses.create(model="gpt-6-sol", input="Hi.", **ENCRYPTED)
    thought, said = (item.to_dict() for item in first.output)
    await gpt.responses.create(model="gpt-6-sol", input=[user("Hi."), thought, said, user("And?")])
    assert server.requests[-1].thoughts == ["A plan."]
    forged = thought | {"encrypted_content": "x" + thought["encrypted_content"][1:]}
    for items, words in [([forged, said], "verified"), ([thought], "following item"), ([said], "'reasoning' item")]:
        with pytest.raises(openai.BadRequestError, match=words):
            await gpt.responses.create(model="gpt-6-sol", input=[user("Hi."), *items, user("And?")])


async def cached(claude, content, **options):
    usage = (await claude_says(claude, [user(content)], **options)).usage
    return usage.input_tokens, usage.cache_creation_input_tokens, usage.cache_read_input_tokens


async def test_anthropic_bills_a_marked_prefix_as_a_write_and_then_as_a_read(server, claude):
    prefix = text(of_tokens(2000), **MARKER)
    assert await cached(claude, [prefix, text(of_tokens(10))]) == (10, 2000, 0)
    assert await cached(claude, [prefix, text(of_tokens(20))]) == (20, 0, 2000)
    assert server.bill.usd == pytest.approx(((30 + 2000 * 1.25 + 2000 * 0.1) * 3 + 4 * 15) / 1e6)


@pytest.mark.parametrize(
    ("block", "model"), [(text(of_tokens(2000)), "scripted"), (text(of_tokens(2000), **MARKER), "claude-haiku-4-5")]
)
async def test_anthropic_caches_nothing_unmarked_or_under_the_models_minimum(claude, block, model):
    assert [await cached(claude, [block], model=model) for _ in range(2)] == [(2000, 0, 0)] * 2


@pytest.mark.parametrize(("added", "read"), [(19, 2000), (20, 0)])
async def test_anthropic_looks_twenty_blocks_back_from_a_marker(claude, added, read):
    await cached(claude, [text(of_tokens(2000))], **MARKER)
    assert (await cached(claude, [text(of_tokens(2000)), *[text("more")] * added], **MARKER))[2] == read


async def test_a_changed_system_prompt_voids_the_cache(claude):
    reads = [(await cached(claude, of_tokens(2000), system=system, **MARKER))[2] for system in ("A", "B", "A")]
    assert reads == [0, 0, 2004]


async def test_a_cache_entry_lasts_five_minutes_from_its_last_use(claude, wait):
    reads = []
    for seconds in (0, 299, 299, 301):
        wait(seconds)
        reads.append((await cached(claude, of_tokens(2000), **MARKER))[2])
    assert reads == [0, 2000, 2000, 0]


async def test_an_hours_entry_costs_twice_the_input_price(server, claude, wait):
    hour = {"cache_control": {"type": "ephemeral", "ttl": "1h"}}
    await cached(claude, of_tokens(2000), **hour)
    assert server.bill.usd == pytest.approx((2000 * 2 * 3 + 2 * 15) / 1e6)
    wait(3000)
    assert await cached(claude, of_tokens(2000), **hour) == (0, 0, 2000)


async def test_requests_sent_before_the_first_reply_all_miss_the_cache(server, claude):
    together = asyncio.Barrier(3)

    async def script(asked):
        await together.wait()
        return "ok"

    server.script = script
    await asyncio.gather(*(cached(claude, of_tokens(2000), **MARKER) for _ in range(3)))
    assert (server.bill.cache_write_tokens, server.bill.cache_read_tokens) == (6000, 0)


@pytest.mark.parametrize(("shared", "read"), [(1000, 0), (1100, 1024), (2000, 1920)])
async def test_openai_reads_a_shared_prefix_by_itself_in_steps(server, gpt, shared, read):
    await gpt.responses.create(model="gpt-5", input=of_tokens(shared) + "a" * 800)
    reply = await gpt.chat.completions.create(model="gpt-5", messages=[user(of_tokens(shared) + "b" * 800)])
    assert reply.usage.prompt_tokens_details.cached_tokens == read
    assert server.bill.usd == pytest.approx(((2 * (shared + 200) - 0.9 * read) * 1.25 + 4 * 10) / 1e6)


@pytest.mark.parametrize(("marker", "read"), [({}, 0), ({"prompt_cache_breakpoint": {"mode": "explicit"}}, 2000)])
async def test_a_current_openai_model_shares_a_prefix_only_at_a_breakpoint(gpt, marker, read):
    for item in (of_tokens(10), of_tokens(20)):
        messages = [user([text(of_tokens(2000), **marker), text(item)])]
        usage = (await gpt.chat.completions.create(model="gpt-6-sol", messages=messages)).usage.prompt_tokens_details
    assert (usage.cached_tokens, usage.cache_write_tokens) == (read, 2020 - read)


@every_api
async def test_a_limit_on_requests_says_when_to_come_back(server, post, wait, api):
    server.limits = Limits(requests=2)
    left = "anthropic-ratelimit-requests-remaining" if api == MESSAGES else "x-ratelimit-remaining-requests"
    responses = [await post(api) for _ in range(3)]
    assert [(one.status_code, one.headers[left]) for one in responses] == [(200, "1"), (200, "0"), (429, "0")]
    assert responses[2].headers["retry-after"] == "30"
    wait(29)
    assert (await post(api)).status_code == 429
    wait(1.01)
    assert (await post(api)).status_code == 200
    assert server.bill.output_tokens == 3 * 2


async def test_a_gateway_limits_without_saying_for_how_long(server, post):
    server.limits = Limits(requests=1, headers=False)
    _, refused = await post(CHAT), await post(CHAT)
    assert refused.status_code == 429
    assert not [name for name in refused.headers if "retry" in name or "ratelimit" in name]


async def test_anthropics_limit_on_tokens_leaves_out_cache_reads(server, claude, wait):
    server.limits = Limits(tokens=3000)
    for _ in range(3):
        await cached(claude, of_tokens(2000), **MARKER)
    with pytest.raises(anthropic.RateLimitError, match="3,000 input tokens") as refused:
        await cached(claude, of_tokens(2000))
    assert refused.value.response.headers["retry-after"] == "20"


async def test_anthropic_limits_output_by_what_was_written(server, claude, wait):
    server.script, server.limits = (lambda asked: "word" * 150), Limits(output_tokens=100)
    await cached(claude, "Hi.")
    with pytest.raises(anthropic.RateLimitError, match="100 output tokens"):
        await cached(claude, "Hi.")


async def test_openais_limit_on_tokens_counts_the_longest_reply(server, gpt, wait):
    server.limits = Limits(tokens=1000)
    await gpt.responses.create(model="scripted", input="Hi.", max_output_tokens=600)
    for longest, words in [(600, "try again in 12.48s"), (2000, "Request too large")]:
        with pytest.raises(openai.RateLimitError, match=words):
            await gpt.responses.create(model="scripted", input="Hi.", max_output_tokens=longest)


@pytest.mark.parametrize(("api", "status"), [(MESSAGES, 529), (RESPONSES, 503), (CHAT, 503)])
async def test_an_overload_passes(server, post, wait, api, status):
    server.overload(5)
    assert (await post(api)).status_code == status
    wait(5)
    assert (await post(api)).status_code == 200


async def test_an_error_can_arrive_inside_a_stream(server, claude):
    server.script = [Say("A reply that will not end.", error=Refuse(529, "Overloaded"))]
    stream = await claude_says(claude, [user("Hi.")], stream=True)
    with pytest.raises(anthropic.APIStatusError, match="overloaded_error"):
        [event async for event in stream]


async def test_a_reply_ends_at_max_tokens_or_at_the_end_of_the_context(server, claude):
    server.script, server.context_tokens = (lambda asked: "word" * 500), 100
    endings = [await claude_says(claude, [user(of_tokens(60))], max_tokens=longest) for longest in (20, 200)]
    assert [(reply.stop_reason, reply.usage.output_tokens) for reply in endings] == [
        ("max_tokens", 20),
        ("model_context_window_exceeded", 40),
    ]


@pytest.mark.parametrize(
    ("api", "dialect", "words"),
    [
        (MESSAGES, None, "prompt is too long: 200 tokens > 100"),
        (RESPONSES, None, "context_length_exceeded"),
        (CHAT, None, "context_length_exceeded"),
        (CHAT, LLAMA_CPP, "exceed_context_size_error"),
        (CHAT, VLLM, "maximum model length of 100"),
    ],
)
async def test_each_server_words_an_overflow_in_its_own_way(server, post, api, dialect, words):
    server.dialect, server.context_tokens = dialect or server.dialect, 100
    response = await post(api, of_tokens(200))
    assert response.status_code == 400
    assert words in response.text


async def test_ollama_drops_old_messages_and_ignores_max_completion_tokens(server, gpt):
    server.script, server.dialect = (lambda asked: "word" * 49), OLLAMA
    messages = [user(of_tokens(3000)), assistant(of_tokens(10)), user(of_tokens(2000))]
    usage = (await gpt.chat.completions.create(model="m", messages=messages, max_completion_tokens=5)).usage
    assert (usage.prompt_tokens, usage.completion_tokens) == (2010, 50)
