"""All that decided an answer is on the record, and no secret is."""

import contextlib
import hashlib
import json
import platform

import pytest

from hostbridge import ModelError, Session
from hostbridge.reports import record
from hostbridge.store.database import Database
from hostbridge.store.history import History
from hostbridge.testing import Code, ScriptedModel
from support import chatty, value

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("guest")]


def shown(session, **how):
    with contextlib.closing(Database()) as database:
        return json.loads("".join(record.pieces(History(database), session.id, **how)))


async def test_an_agents_record_has_its_system_prompt_its_options_and_the_templates_that_were_used(tmp_path):
    (template := tmp_path / "system.j2").write_bytes(first := b"Version one.")
    async with Session(model=(model := chatty()), kernel=False, agents={"templates": tmp_path}) as session:
        agent = await session.agent(runtime="sandbox", temperature=0.5, instructions="Be brief.")
        await agent.send("Say: a")
        template.write_text("Version two.")
        await agent.send("Say: b")
        await agent.send("Say: c", temperature=1)
        own = await agent.record()
    assert own["system_prompt"] == model.prompts[-1].system
    assert own["system_prompt"].startswith("Version one.")
    assert own["templates"]["system.j2"] == hashlib.sha256(first).hexdigest()
    assert "task.j2" in own["templates"]
    assert own["versions"]["python"] == platform.python_version()
    assert own["task"]["instructions"] == "Be brief."
    assert [call["prompt"]["temperature"] for call in own["model_calls"]] == [0.5, 0.5, 1]
    assert [one["options"]["temperature"] for one in own["earlier"]] == [0.5]
    assert shown(session)["agents"][1] == {key: own[key] for key in own.keys() - {"model_calls", "children"}}


async def test_each_failed_attempt_and_each_unanswered_prompt_has_its_cause():
    def script(prompt):
        if prompt.with_tool:
            return Code("await rlm.llm(['flaky', 'words'], output_schema={'type': 'integer'}, return_exceptions=True); finish()")  # fmt: skip
        if [sent.messages[0].text for sent in model.prompts[1:]] == ["flaky"]:
            raise ModelError("the connection broke", retry_after=0)
        return "7" if prompt.messages[0].text == "flaky" else "seven"

    model = ScriptedModel(script)
    async with Session(model=model, kernel=False, agents={"max_model_calls_in_flight": 1}) as session:
        await session.ask("Go.", runtime="sandbox")
    whole = shown(session)
    failed, answered = whole["model_calls"][1:3]
    assert (failed["reply"], failed["error"]) == (None, {"code": "model_error", "message": "the connection broke"})
    assert (answered["prompt"]["messages"][0]["text"], answered["reply"]["text"]) == ("flaky", "7")
    (unanswered,) = whole["agents"][1]["failed_prompts"]
    assert [unanswered[key] for key in ("position", "prompt", "code")] == [1, "words", "invalid_result"]


async def test_a_named_model_is_spelled_out_and_a_batchs_prompts_are_whole_but_for_secrets(server):
    server.script, address = lambda asked: "Done.", server.environment()["OPENAI_BASE_URL"]
    named = {
        "cheap": {
            "model": "openai-chat:scripted",
            "base_url": address,
            "api_key_env": "OPENAI_API_KEY",
            "temperature": 0.25,
        }
    }
    async with Session(model="cheap", models={"named": named}) as session:
        await value(session, "await rlm.llm(['Shared.\\n' * 900 + f'db://me:hidden-{n}@db' for n in range(2)])")
    prompt = shown(session)["model_calls"][0]["prompt"]
    assert (prompt["endpoint"], prompt["temperature"]) == ({"model": "openai-chat:scripted", "base_url": address}, 0.25)
    assert prompt["messages"][0]["text"] == "Shared.\n" * 900 + "db://me:[redacted]@db"
    assert "hidden-" not in json.dumps(shown(session))
    assert shown(session, redacted=False)["model_calls"][0]["prompt"]["messages"][0]["text"].endswith("@db")
    assert "hidden-1" in json.dumps(shown(session, redacted=False))
