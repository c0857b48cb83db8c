"""A wrong setting of a model is named, before its first use and at it."""

import pytest

from hostbridge import HostError, Session
from hostbridge.config import Config, ConfigError, sources
from hostbridge.models.catalog import Catalog
from hostbridge.records.agents import AgentSpec
from hostbridge_protocol import attachments
from support import cli, value

SONNET = "anthropic:claude-sonnet-4-6"
CALLER = AgentSpec(prompt="Go.", model=SONNET, runtime="kernel")
CHEAP = {"model": "openai-chat:tiny", "base_url": "http://127.0.0.1:1/v1"}


async def error_of(catalog, name):
    with pytest.raises(HostError) as raised:
        await catalog.open(name)
    await catalog.close()
    return str(raised.value)


@pytest.mark.parametrize(
    ("sub_model", "cheap", "words"),
    [
        ("chaep", CHEAP, f'agents.sub_model has "chaep", which is no model; use "{SONNET}", "cheap", or a name'),
        ("cheap", CHEAP | {"api_key_env": "NO_SUCH_KEY"}, "models.named.cheap.api_key_env names NO_SUCH_KEY"),
        ("cheap", CHEAP | {"model": "tiny"}, 'cheap.model names no provider; write it as "openai-chat:tiny"'),
    ],
    ids=["misspelled", "no key", "no provider"],
)
async def test_a_model_that_cannot_work_is_a_problem_and_its_use_says_the_same(sub_model, cheap, words):
    config = Config(model=SONNET, agents={"sub_model": sub_model}, models={"named": {"cheap": cheap}})
    catalog = Catalog(config, None, "")
    (problem,) = catalog.problems()
    assert words in problem
    assert await error_of(catalog, catalog.for_callee(None, CALLER)) == problem


def test_a_sub_model_may_leave_out_the_provider_of_an_allowed_one():
    config = Config(model=SONNET, agents={"sub_model": "gpt-4o"}, models={"allowed": ["openai:gpt-4o"]})
    catalog = Catalog(config, None, "")
    assert (catalog.problems(), catalog.for_callee(None, CALLER)) == ([], "openai:gpt-4o")


@pytest.mark.slow
async def test_the_status_has_a_models_problem(open_session, server):
    session = await open_session(model=SONNET, agents={"sub_model": "chaep"})
    assert "agents.sub_model" in await value(session, "(await host.host.status())['problems'][0]")


@pytest.mark.slow
@pytest.mark.usefixtures("guest")
async def test_the_doctor_tries_every_model(server):
    settings = [f"model={SONNET}", "agents.sub_model=antropic:x", "models.allowed=['openai-chat:tiny']", "budget.usd=1"]
    _, out, _ = await cli("doctor", *(word for setting in settings for word in ("--set", setting)))
    (line,) = (line for line in out.splitlines() if line.startswith("FAIL model"))
    assert "antropic:x (agents.sub_model)" in line
    assert "the price of openai-chat:tiny is not known" in line


@pytest.mark.parametrize("address", ["localhost:8000/v1", "127.0.0.1:1/v1"])
async def test_an_address_with_no_scheme_is_named(server, monkeypatch, address):
    with pytest.raises(ConfigError, match=r"models\.named\.cheap\.base_url: it must begin with http://"):
        Session(models={"named": {"cheap": CHEAP | {"base_url": address}}})
    monkeypatch.setenv("OLLAMA_BASE_URL", address)
    assert "OLLAMA_BASE_URL must begin with http://" in await error_of(Catalog(Config(), None, ""), "ollama:tiny")


def test_a_bad_setting_is_blamed_on_where_it_came_from(tmp_path, monkeypatch):
    (file := tmp_path / "hostbridge.toml").write_text("models.retries = 1")
    with pytest.raises(ConfigError, match=r"^a setting given as a keyword .*models\.nmaed: no such setting"):
        Session(config=file, models={"nmaed": {}})
    monkeypatch.setenv("HOSTBRIDGE_MODELS__RETRIES", "many")
    with pytest.raises(ConfigError, match=r"^a HOSTBRIDGE_\* variable .*models\.retries"):
        sources.load(file, [{"model": SONNET}])


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('# Models\r\nmodel =\N{NO-BREAK SPACE}"a:b"', "NO-BREAK SPACE"),
        ("model = \N{LEFT DOUBLE QUOTATION MARK}a:b", "LEFT DOUBLE QUOTATION MARK"),
        ('```toml\nmodel = "a:b"\n```', "remove the lines with ```"),
    ],
)
def test_what_a_paste_brought_into_the_file_is_named(tmp_path, text, words):
    (file := tmp_path / "hostbridge.toml").write_bytes(text.encode())
    with pytest.raises(ConfigError, match=words):
        sources.load(file)


def test_a_missing_attachment_is_named_with_where_it_was_looked_for(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(FileNotFoundError) as raised:
        attachments.encoded(["no.png"])
    assert f"cannot read the attachment {tmp_path.resolve() / 'no.png'}" in repr(raised.value)
