"""The only tests in which the model is real.

The first two need an OpenAI-compatible server: set HOSTBRIDGE_TEST_MODEL_URL, such as http://127.0.0.1:8089/v1.
The last needs the `local` extra, and downloads SmolLM2-135M-Instruct.
"""

import importlib.util
import os

import pytest

from support import ROOT, cli, value

URL = os.environ.get("HOSTBRIDGE_TEST_MODEL_URL")
MODEL = f"openai-chat:{os.environ.get('HOSTBRIDGE_TEST_MODEL_NAME', 'smol')}"
FILE = ROOT / "notebooks/data/penguins.csv"
QUESTION = "How many times does the word Gentoo occur in the text?"
needs_server = pytest.mark.skipif(not URL, reason="HOSTBRIDGE_TEST_MODEL_URL is not set")
pytestmark = pytest.mark.timeout(900)


@pytest.fixture(autouse=True)
def served(monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", URL or "http://127.0.0.1:1")
    monkeypatch.setenv("OPENAI_API_KEY", "none")


@needs_server
async def test_a_cell_gets_the_right_answer_from_code_that_the_model_wrote(open_session):
    session = await open_session(model=MODEL, agents={"action": "fence", "max_turns": 4}, models={"temperature": 0})
    cell = await session.execute(
        f"from pathlib import Path\nchild = await rlm.run({QUESTION!r}, context=Path({str(FILE)!r}))\nawait child.result()"
    )
    print((await session.execute("child")).text)
    assert cell.text == "124"


@needs_server
async def test_the_ask_command_answers_from_a_real_file():
    settings = ["--set", "models.temperature=0", "--set", "agents.max_turns=4"]
    code, out, err = await cli(
        "ask", "How many penguins are of the species Gentoo?", "--context", FILE, "--model", MODEL, *settings
    )
    assert (code, out) == (0, "124\n"), err


@pytest.mark.skipif(not importlib.util.find_spec("transformers"), reason="needs the local extra")
@pytest.mark.slow
async def test_a_local_model_runs_in_the_host_with_no_key(open_session):
    session = await open_session(model="local:HuggingFaceTB/SmolLM2-135M-Instruct", agents={"max_turns": 1})
    assert "Paris" in await value(session, "await rlm.llm('What is the capital of France? Answer in one sentence.')")
    before = session.usage
    # So small a model seldom solves a task. This checks the compact prompt, and that the loop reaches an end.
    await session.execute("await rlm.ask('How many words does the text have?', context='one two three')")
    assert session.usage.calls == before.calls + 1
    assert 50 < session.usage.input_tokens - before.input_tokens < 200
