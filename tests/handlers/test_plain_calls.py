"""`rlm.llm`'s options, and models with names of their own, at a simulated provider."""

import base64
import io
import json
import re

import pytest
from PIL import Image

from hostbridge import HostError
from model_server import KEY, ModelServer, Refuse, Say
from support import failure, value

ANTHROPIC, RESPONSES, CHAT = "anthropic:claude-sonnet-4-6", "openai:gpt-4o", "openai-chat:scripted"
every_format = pytest.mark.parametrize("model", [ANTHROPIC, RESPONSES, CHAT])
SCHEMA = {"type": "object", "properties": {"n": {"type": "integer", "minimum": 3}}, "required": ["n"]}
pytestmark = pytest.mark.usefixtures("guest")


@every_format
@pytest.mark.slow
async def test_a_schema_goes_to_the_provider_and_a_misfit_goes_back(open_session, server, model):
    server.script = ['{"n": 1}', '```json\n{"n": 4}\n```']
    assert await value(await open_session(model=model), f"await rlm.llm('Pick.', output_schema={SCHEMA})") == {"n": 4}
    first, second = server.requests
    assert "json_schema" in json.dumps(first.body)
    assert "less than the minimum of 3" in second.last


@pytest.mark.slow
async def test_a_schema_that_the_provider_cannot_hold_to_is_only_asked_for(open_session, server):
    server.script = [Refuse(400, "Invalid schema for response_format 'answer'"), '{"n": 4}', '"7"', "7"]
    session = await open_session(model=RESPONSES)
    assert await value(session, f"await rlm.llm('Pick.', output_schema={SCHEMA})") == {"n": 4}
    assert await value(session, "await rlm.llm('Pick.', output_schema={'type': 'string'})") == "7"
    assert await value(session, "await rlm.llm('Pick.', output_schema={'type': 'integer'})") == 7
    assert session.usage.calls == 3


@pytest.mark.slow
async def test_a_reply_that_never_fits_is_an_error_that_quotes_it(open_session, server):
    server.script = lambda asked: "No idea."
    code, _, message = await failure(await open_session(model=CHAT), f"await rlm.llm('Pick.', output_schema={SCHEMA})")
    assert (code, len(server.requests)) == ("invalid_result", 3)
    assert message.endswith("No idea.")


@every_format
@pytest.mark.slow
async def test_a_calls_own_temperature_and_cap_come_before_the_configured_ones(open_session, server, model):
    server.script = lambda asked: "Fine."
    session = await open_session(model=model, models={"temperature": 0.7, "max_output_tokens": 900})
    await value(session, "await rlm.llm('Go.', temperature=0, max_tokens=50), await rlm.llm('Go.')")
    assert [(asked.body["temperature"], asked.max_tokens) for asked in server.requests] == [(0, 50), (0.7, 900)]


@every_format
@pytest.mark.slow
async def test_paths_bytes_and_figures_arrive_as_images_of_a_fit_size(open_session, server, model, tmp_path):
    server.script = ["Three."]
    Image.new("RGB", (5000, 1000)).save(tmp_path / "wide.jpg")
    Image.new("RGB", (8, 8)).save(tmp_path / "small.bmp")
    code = "from matplotlib.figure import Figure\n"
    code += "await rlm.llm('How many?', attachments=['wide.jpg', open('small.bmp', 'rb').read(), Figure((1, 2))])"
    assert await value(await open_session(model=model, cwd=tmp_path), code) == "Three."
    sent = re.findall(r'[",]((?:iVBOR|/9j/)[\w+/=]+)"', json.dumps(server.requests[0].body))
    assert [Image.open(io.BytesIO(base64.b64decode(one))).size for one in sent] == [(2000, 400), (8, 8), (100, 200)]


@pytest.mark.slow
async def test_an_attachment_that_is_no_image_is_refused_before_any_call(open_session, server):
    code, _, _ = await failure(await open_session(model=CHAT), "await rlm.llm('Read.', attachments=[b'%PDF-1.7'])")
    assert (code, server.requests) == ("invalid_arguments", [])


@pytest.mark.slow
async def test_an_agents_calls_and_children_go_to_the_sub_model_at_its_own_endpoint(open_session, server, monkeypatch):
    server.script = [Say(code="finish([await rlm.llm('Plain.'), await rlm.ask('Child.')])"), "Strong."]
    monkeypatch.setenv("CHEAP", KEY)
    async with ModelServer(lambda asked: "Cheap.") as other:
        cheap = {"model": CHAT, "base_url": f"{other.url}/v1", "api_key_env": "CHEAP", "temperature": 0.1}
        named = {"cheap": cheap | {"price": {"input": 1e6, "output": 0}, "context_tokens": 20_000}}
        session = await open_session(model=ANTHROPIC, models={"named": named}, agents={"sub_model": "cheap"})
        assert await session.ask("Go.") == ["Cheap.", "Cheap."]
        assert await value(session, "import os; await rlm.llm('Mine.'), 'CHEAP' in os.environ") == ("Strong.", False)
    assert [asked.body["temperature"] for asked in other.requests] == [0.1, 0.1]
    assert session.usage.usd == pytest.approx(server.bill.usd + other.input_tokens)
    assert 'use the model "cheap"' in server.requests[0].system
    assert "about 40,000 characters" in server.requests[0].system


async def test_another_server_is_not_given_the_providers_key(open_session, server):
    async with ModelServer(["Never."]) as other:  # it takes only the key that the environment holds
        named = {"other": {"model": CHAT, "base_url": f"{other.url}/v1"}}
        session = await open_session(model="other", models={"named": named}, kernel=False)
        with pytest.raises(HostError, match=r"models\.named\.other\.api_key_env"):
            await session.ask("Go.")


@pytest.mark.slow
async def test_a_named_models_own_limit_on_calls_in_flight_holds(open_session, server):
    server.script, server.delay_s = (lambda asked: "Fine."), 0.02
    session = await open_session(models={"named": {"slow": {"model": CHAT, "max_in_flight": 2}}})
    await value(session, "await rlm.llm(['Go.'] * 9, model='slow')")
    assert server.most_in_flight == 2
