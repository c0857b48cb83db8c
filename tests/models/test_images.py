"""Images in a prompt: how they are sent and billed, and what a model gets that cannot take them."""

import io
import itertools
import json
import os

import PIL.Image
import pytest

from hostbridge import HostError
from hostbridge.config import Config
from hostbridge.models import plain
from hostbridge.models.calls import Account, ModelCalls
from hostbridge.models.catalog import Catalog
from hostbridge.models.ledger import Ledger
from hostbridge.models.vision import Vision
from hostbridge.records.events import Events
from hostbridge.records.messages import Image, Message, Prompt, Text, ToolCall
from hostbridge.records.pixels import dimensions
from model_server import NO_VISION, Dialect, Refuse, Say
from model_server.script import images_in

ANTHROPIC, RESPONSES, CHAT = "anthropic:claude-sonnet-4-6", "openai:gpt-6-sol", "openai-chat:gpt-4o"
every_format = pytest.mark.parametrize("name", [ANTHROPIC, RESPONSES, CHAT])


def picture(shade=0, size=(640, 480), kind="png", **options):
    PIL.Image.new("RGB", size, (shade, 0, 0)).save(file := io.BytesIO(), kind, **options)
    return Image(f"image/{kind}", file.getvalue())


def step(number, *shown, fenced=False):
    """A reply with a call for each list of images, and the results."""
    calls = [ToolCall(f"call_{number}_{at}", "python", json.dumps({"code": "plot()"})) for at in range(len(shown))]
    results = [
        Message("tool", parts=[Text(f"out\n{call.id}"), *images], call_id=call.id, fenced=fenced)
        for call, images in zip(calls, shown, strict=True)
    ]
    return [Message("assistant", "Plotting.", calls, fenced=fenced), *results]


def conversation(*messages):
    return Prompt("", [Message("user", "Plot."), *messages], with_tool=True, cache="all")


class Models:
    """The models layer of one session."""

    def __init__(self, name, **settings):
        config, self.name = Config(model=name, **settings), name
        self.catalog, self.ledger = Catalog(config, None, ""), Ledger(config.budget)
        self._calls = ModelCalls(config, self.catalog, self.ledger, Events(), self._commit, None)

    async def _commit(self):
        pass

    async def ask(self, prompt):
        return (await self._calls.complete(self.name, Account("agent"), prompt, [].append)).message


@pytest.fixture
async def open_models(server):
    server.script, opened = (lambda asked: "Seen."), []
    yield lambda *args, **settings: opened.append(Models(*args, **settings)) or opened[-1]
    for models in opened:
        await models.catalog.close()


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("png", {}),
        ("gif", {}),
        ("jpeg", {}),
        ("jpeg", {"progressive": True, "comment": b"\xff\xc0" * 50}),
        ("webp", {}),
        ("webp", {"lossless": True}),
        ("webp", {"icc_profile": b"profile"}),
    ],
)
def test_the_size_of_an_image_is_read_from_its_header(kind, options):
    data = picture(size=(321, 123), kind=kind, **options).data
    assert dimensions(data) == (321, 123)
    assert dimensions(data[:9]) is None


@every_format
@pytest.mark.parametrize("fenced", [False, True], ids=["tool", "fenced"])
async def test_images_arrive_in_order_and_each_with_its_call(open_models, server, name, fenced):
    a, b, c, d = picture(1), picture(2, kind="jpeg"), picture(3), picture(4)
    last = Message("user", parts=[d, Text("\n")])
    await open_models(name).ask(conversation(*step(0, [a, b], [], [c], fenced=fenced), last))
    (asked,) = server.requests
    assert asked.images == [a.data, b.data, c.data, d.data]
    assert all(any(f"out\ncall_0_{at}" in block.text for block in asked.blocks) for at in range(3))
    if name == CHAT and not fenced:
        assert asked.last.split("\n")[::3] == ["Displayed by call 1:", "Displayed by call 3:"]
    elif not fenced:
        results = asked.messages[-1]["content"][:3] if name == ANTHROPIC else asked.messages[-4:-1]
        assert [list(images_in(result)) for result in results] == [[a.data, b.data], [], [c.data]]


@every_format
async def test_earlier_images_are_read_from_the_cache(open_models, server, name):
    models, first = open_models(name), step(0, [picture(1, (1500, 1500))])
    await models.ask(conversation(*first))
    await models.ask(conversation(*first, *step(1, [picture(2)])))
    assert server.bill.cache_read_tokens > server.requests[0].tokens - 128 > 2800
    assert models.ledger.usage.usd == pytest.approx(server.bill.usd)


async def test_an_image_counts_by_its_pixels_and_not_by_its_bytes(open_models, server):
    PIL.Image.frombytes("L", (900, 900), os.urandom(810_000)).save(noise := io.BytesIO(), "png")
    prompts = [
        Prompt("", [Message("user", "What?", parts=[image])], max_tokens=20)
        for image in (Image("image/png", noise.getvalue()), picture(size=(900, 900)), picture(size=(2000, 2000)))
    ]
    models = open_models(ANTHROPIC, budget={"tokens": 5000})
    await models.ask(prompts[0])
    assert prompts[0].size() // 4 == prompts[1].size() // 4 == pytest.approx(server.bill.input_tokens, rel=0.1)
    with pytest.raises(HostError, match="budget"):
        await models.ask(prompts[2])
    assert len(server.requests) == 1


async def test_a_model_that_counts_images_many_times_over_stays_within_the_budget(open_models, server):
    with pytest.raises(HostError, match="budget"):
        await open_models("openai-chat:gpt-4o-mini", budget={"tokens": 10_000}).ask(conversation(*step(0, [picture()])))


@pytest.mark.parametrize("refusal", NO_VISION.values(), ids=NO_VISION)
async def test_a_server_that_refuses_images_gets_text_from_then_on_and_the_refusal_is_free(
    open_models, server, refusal
):
    server.dialect, models = Dialect(no_vision=refusal), open_models(CHAT, models={"retries": 0})
    assert models.catalog.takes_images(CHAT)
    for shade in range(2):
        await models.ask(conversation(*step(0, [picture(shade)]), Message("user", "And?", parts=[picture(9)])))
    assert len(server.rejected) == 1
    assert [message["content"].count("cannot see images") for message in server.requests[1].messages] == [0, 0, 1, 1]
    usage = models.ledger.usage
    assert (usage.calls, usage.tokens) == (2, server.input_tokens + server.output_tokens)
    assert not models.catalog.takes_images(CHAT)


@pytest.mark.parametrize(
    ("dialect", "settings", "image", "advice"),
    [
        (Dialect(no_vision=NO_VISION["openrouter"]), {}, picture(), "cannot see images"),
        (Dialect(), {"images": False}, picture(), "`images` is false"),
        (Dialect(most_images=1), {}, picture(), "fewer attachments"),
        (Dialect(), {}, Image("image/png", b"\x89PNG\r\n"), "a whole PNG"),
    ],
    ids=["no vision", "turned off", "too many", "unreadable"],
)
async def test_a_question_about_an_image_is_never_asked_without_it(
    open_models, server, dialect, settings, image, advice
):
    server.dialect, models = dialect, open_models(CHAT, models=settings)
    for _ in range(2):
        with pytest.raises(HostError, match=advice):
            await models.ask(plain.prompts(Prompt("", []), ["What is this?"], [image, image])(0))
    assert (server.requests, models.ledger.usage.calls) == ([], 0)


def test_a_local_model_takes_no_images():
    assert not Catalog(Config(model="local:any"), None, "").takes_images("local:any")


async def test_an_error_that_is_not_about_images_takes_none_away(open_models, server):
    server.script = [Refuse(400, "llama3.2-vision does not support tools"), Refuse(400, "qwen-image: bad parameter")]
    models = open_models(CHAT)
    for words in ("agents.action", "bad parameter"):
        with pytest.raises(HostError, match=words):
            await models.ask(conversation(*step(0, [picture()])))
    assert [len(asked.images) for asked in server.requests] == [1, 1]


@every_format
async def test_an_unreadable_image_ends_no_conversation(open_models, server, name):
    models, messages = open_models(name), []
    for number, image in enumerate([picture(1), Image("image/png", b"\x89PNG\r\n"), picture(2)]):
        messages += step(number, [image])
        await models.ask(conversation(*messages))
    assert server.requests[-1].images == [picture(1).data, picture(2).data]
    assert "could not read it" in server.requests[1].last
    assert len(server.rejected) == 1


async def test_a_servers_limit_on_images_is_learned_and_the_latest_are_kept(open_models, server):
    server.dialect, models, messages = Dialect(most_images=4), open_models(CHAT), []
    for number in range(8):
        messages += step(number, [image := picture(number, (8, 8))])
        await models.ask(conversation(*messages))
        assert server.requests[-1].images[-1] == image.data
    assert [len(asked.images) for asked in server.requests] == [1, 2, 3, 4, 2, 3, 4, 2]
    assert len(server.rejected) == 1


@pytest.mark.parametrize(("each", "image_bytes", "most", "changes"), [(3, 1, 100, 2), (1, 1 << 20, 20, 4)])
def test_a_long_conversation_stays_within_the_limits_and_seldom_changes_its_start(each, image_bytes, most, changes):
    image, vision = Image("image/png", bytes(image_bytes)), Vision(True)
    steps = [step(number, [image] * each) for number in range(60)]
    sent = [vision.shown(conversation(*itertools.chain(*steps[:end]))) for end in range(1, 61)]
    assert most - each < max(len(prompt.images) for prompt in sent) <= most
    assert sum(new.messages[:-2] != old.messages for old, new in itertools.pairwise(sent)) == changes


@pytest.mark.filterwarnings("ignore:.* rejected a replayed thinking block")
async def test_dropping_images_does_not_stop_a_model_whose_thinking_is_bound_to_them(open_models, server):
    server.script = lambda asked: Say(thinking=f"Step {asked.step}.", code="plot()")
    models, messages = open_models("anthropic:claude-sonnet-5-6"), []
    for number in range(6):
        reply = await models.ask(conversation(*messages))
        messages += [reply, Message("tool", "out", parts=[picture(number, (8, 8))] * 40, call_id=reply.calls[0].id)]
    assert [len(asked.images) for asked in server.requests] == [0, 40, 80, 50, 90, 50]


async def test_a_server_that_takes_no_user_after_a_tool_gets_a_turn_between_them(open_models, server):
    server.dialect, models = Dialect(user_after_tool=False), open_models(CHAT)
    for shade in range(2):
        await models.ask(conversation(*step(0, [picture(shade)])))
    assert ([len(asked.images) for asked in server.requests], len(server.rejected)) == ([1, 1], 1)
