"""The options of one call. The model is scripted; the code that it is made to say really runs."""

import pytest

from hostbridge import HostError
from hostbridge.testing import Code, ScriptedModel
from support import chatty, failure, obedient, value

pytestmark = pytest.mark.usefixtures("guest")
IN_GUESTS = {"runtime": "sandbox"}


def refusal(call):
    return f"try:\n    await {call}\nexcept HostError as error:\n    finish([error.code, str(error)])"


async def test_instructions_and_temperature_are_that_agents_alone(open_session, tmp_path):
    (tmp_path / "system.j2").write_text("A template that knows of no options.")
    model = obedient()
    session = await open_session(model=model, agents=IN_GUESTS | {"templates": tmp_path}, kernel=False)
    assert await session.ask("finish(await rlm.ask('finish(1)'))", instructions="Be {{ brief }}.", temperature=0) == 1
    own, childs = model.prompts
    assert own.system.startswith("A template that knows") and own.system.endswith("\nBe {{ brief }}.")
    assert own.temperature == 0
    assert childs.system == "A template that knows of no options."
    assert childs.temperature is None


async def test_a_person_sets_max_turns_freely_and_an_agent_only_lowers_it(open_session):
    def script(prompt):
        task = prompt.messages[0].text
        return Code(f"print({len(prompt.messages)})" if task == "loop" else task)

    model = ScriptedModel(script)
    session = await open_session(model=model, agents=IN_GUESTS | {"max_turns": 3}, kernel=False)
    with pytest.raises(HostError, match=r"no answer in 5 model calls \(the option max_turns\)"):
        await session.ask("loop", max_turns=5)
    assert "You have 5 replies" in model.prompts[0].system
    code, message = await session.ask(refusal("rlm.ask('loop', max_turns=4)"), max_turns=9)
    assert (code, message) == ("denied", "max_turns can be 3 at most here (agents.max_turns)")
    code, message = await session.ask(refusal("rlm.ask('loop', max_turns=3)"), max_turns=2)
    assert (code, message) == ("denied", "max_turns can be 2 at most here (the caller's own max_turns)")
    code, message = await session.ask(refusal("rlm.ask('loop')"), max_turns=2)
    assert "no answer in 2 model calls" in message


async def test_max_depth_counts_the_levels_below_and_only_narrows(open_session):
    model = obedient()
    session = await open_session(model=model, agents=IN_GUESTS, kernel=False)
    too_deep = refusal("rlm.ask('finish(1)')")
    assert (await session.ask(too_deep, max_depth=0))[0] == "depth_exceeded"
    assert "rlm.ask" not in model.prompts[0].system
    assert (await session.ask(f"finish(await rlm.ask({too_deep!r}))", max_depth=1))[0] == "depth_exceeded"
    assert (await session.ask(refusal("rlm.ask('finish(1)', max_depth=1)"), max_depth=1))[0] == "denied"
    with pytest.raises(HostError, match=r"2 at most here, since agents\.max_depth is 2"):
        await session.ask("finish(1)", max_depth=3)


async def test_sub_model_must_be_allowed_and_holds_for_the_whole_subtree(open_session):
    models = {"allowed": ["other:big"]}
    session = await open_session(model=obedient(), models=models, agents=IN_GUESTS | {"sub_model": "other:big"})
    names = "finish((await host.model.info())['id'])"
    nested = f"finish(await rlm.ask({f'finish(await rlm.ask({names!r}))'!r}))"
    assert await session.ask(nested, sub_model="scripted:model") == "scripted:model"
    assert (await failure(session, "await rlm.ask('1', sub_model='unknown')"))[0] == "denied"


async def test_options_hold_for_later_messages_and_after_a_resume(open_session):
    session = await open_session(model=chatty(), agents=IN_GUESTS)
    await value(session, "agent = await rlm.agent(name='a', instructions='Be brief.', temperature=0.5, max_turns=1)")
    assert await value(session, "await agent.send('Say: one')") == "one"
    task = await value(session, "(await agent.record())['task']")
    assert (task["instructions"], task["temperature"], task["max_turns"]) == ("Be brief.", 0.5, 1)
    assert "sub_model" not in task
    await session.__aexit__()
    resumed = await open_session(model=(model := chatty()), resume=session.id)
    assert (await failure(resumed, "await (await rlm.list_subagents())[0].send('1 + 1')"))[0] == "max_turns"
    assert model.prompts[0].system.endswith("Be brief.")
    assert model.prompts[0].temperature == 0.5
