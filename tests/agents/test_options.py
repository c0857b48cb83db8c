"""The options of one call. The model is scripted; the code that it is made to say really runs."""

import shlex

import pytest

from hostbridge import HostError
from hostbridge.testing import Code, ScriptedModel
from model_server import Say
from support import chatty, cli, failure, obedient, value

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


@pytest.mark.slow
async def test_sub_model_must_be_allowed_and_holds_for_the_whole_subtree(open_session):
    models = {"allowed": ["other:big"]}
    session = await open_session(model=obedient(), models=models, agents=IN_GUESTS | {"sub_model": "other:big"})
    names = "finish((await host.model.info())['id'])"
    nested = f"finish(await rlm.ask({f'finish(await rlm.ask({names!r}))'!r}))"
    assert await session.ask(nested, sub_model="scripted:model") == "scripted:model"
    assert (await failure(session, "await rlm.ask('1', sub_model='unknown')"))[0] == "denied"


@pytest.mark.slow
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


OPTIONS = "instructions='Be brief.', temperature=0.25, max_turns=7, sub_model='scripted:model', tools=[double], "
OPTIONS += "budget={'calls': 9}, skills=[skill]"
FLAGS = "--instructions 'Be brief.' --temperature 0.25 --max-turns 7 --sub-model scripted:model --tools double "
FLAGS += "--budget calls=9"


@pytest.fixture
def skill(tmp_path):
    (folder := tmp_path / "my skills" / "tidy").mkdir(parents=True)
    (folder / "SKILL.md").write_text("---\nname: tidy\ndescription: Tidies tables.\n---\nDrop empty rows.")
    return folder


@pytest.mark.slow
async def test_every_option_reaches_the_agent_through_every_interface(open_session, skill):
    model = ScriptedModel(
        lambda prompt: Code("finish([double(2), await rlm.llm('Hi.')])") if prompt.with_tool else "Hi"
    )
    agents = IN_GUESTS | {"sub_model": "other:unreachable"}  # so the plain call needs the option
    session = await open_session(model=model, agents=agents, models={"allowed": ["other:unreachable"]})
    await value(session, definitions := f"skill = {str(skill)!r}\ndef double(n: int):\n    return 2 * n")
    exec(definitions, names := {"session": session})
    cases = "[{'prompt': 'Go.', 'expected': 0}]"

    async def program(code):
        exec(f"async def main():\n    return {code}", names)
        return await names["main"]()

    async def cell(code):
        return await value(session, code)

    for run, code in (
        (cell, f"await rlm.ask('Go.', {OPTIONS})"),
        (cell, f"await (await rlm.run('Go.', {OPTIONS})).result()"),
        (cell, f"(await rlm.map('Go.', [1], {OPTIONS}))[0]"),
        (cell, f"await (await rlm.agent({OPTIONS})).send('Go.')"),
        (cell, f"await (await rlm.agent(skills=skill)).send('Go.', {OPTIONS.removesuffix(', skills=[skill]')})"),
        (cell, f"(await rlm.evaluate({cases}, {{'a': dict({OPTIONS})}})).rows[0]['answer']"),
        (cell, f"%%ask {FLAGS} --skills '{skill}'\nGo."),
        (cell, f"%%chat {FLAGS}\nGo."),
        (program, f"await session.ask('Go.', {OPTIONS})"),
        (program, f"await (await session.agent({OPTIONS})).send('Go.')"),
        (program, f"(await session.evaluate({cases}, {OPTIONS})).rows[0]['answer']"),
    ):
        assert await run(code) == [4, "Hi"], code
        prompt = model.prompts[-2]
        assert prompt.temperature == 0.25, code
        for words in ("Be brief.", "7 replies", "9 model calls", *["Tidies tables."] * ("%%chat" not in code)):
            assert words in prompt.system, code


@pytest.mark.slow
async def test_the_command_takes_options_and_a_resume_takes_its_tools_again(server, skill, tmp_path):
    source = "def double(n: int):\r\n    print('called')\r\n    return 2 * n\r\n"
    (tools := tmp_path / "my tools.py").write_bytes(source.encode("utf-8-sig"))
    replies = iter([Say(code="n = double(2)"), Say(code="finish(double(21))")])
    server.script = lambda asked: next(replies)
    ask = ["ask", "Go.", "--model", "openai-chat:scripted", "--runtime", "sandbox", "--set", "budget.calls=1"]
    options = ["--skill", skill, "--instructions", "Be brief.", "--temperature", "0.25", "--max-turns", "7"]
    code, out, err = await cli(*ask, *options, "--sub-model", "openai-chat:scripted", "--tool", f"{tools}:double")
    assert (code, out) == (1, "") and "called" in err
    advice = shlex.split(err.partition("To go on: hostbridge")[2].splitlines()[0])
    assert (await cli(*advice))[:2] == (0, "42\n")
    assert server.requests[-1].body["temperature"] == 0.25
    for words in ("Be brief.", "7 replies", "Tidies tables.", "You can call, in a cell: double."):
        assert words in server.requests[-1].system
    code, _, err = await cli(*ask, "--tool", f"{tools}:triple")
    assert code == 2 and "has no function 'triple'" in err
