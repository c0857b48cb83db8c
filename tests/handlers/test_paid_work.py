"""Work that was paid for outlasts a Stop, a failure, a signal and a crash."""

import asyncio
import json
import signal

import pytest

from hostbridge import HostError, ModelError, Session
from hostbridge.testing import Code, ScriptedModel
from model_server import Say
from support import cli, failure, spawn, until, value

pytestmark = [pytest.mark.usefixtures("guest"), pytest.mark.slow]
WORK = {
    "batch": "await rlm.llm([f'Item {{n}}' for n in range(6)]{})",
    "map": "await rlm.map('Say it.', [f'Item {{n}}' for n in range(6)], runtime='sandbox', name='item'{})",
}
ANSWERS = list("012345")
both_kinds = pytest.mark.parametrize("kind", WORK)


class Flaky(ScriptedModel):
    """Answers with its item's number. While there is `trouble`, item 4 meets it."""

    def __init__(self, trouble):
        super().__init__(self.reply)
        self.trouble = trouble

    async def reply(self, prompt):
        number = prompt.messages[0].text.rpartition("Item ")[2][0]
        if number == "4" and self.trouble == "fail":
            raise ModelError("no luck")
        if number == "4" and self.trouble == "hang":
            await asyncio.sleep(600)
        return number


async def stopped(session, model, code):
    running = asyncio.create_task(session.execute(code))
    await until(lambda: session.usage.calls == 5 and len(model.prompts) == 6)
    await until(lambda: sum(agent.life is not None for agent in session._host.tree.agents.values()) <= 1)
    await session.interrupt()
    assert (await running).status == "interrupted"
    await session.wait()
    model.trouble = None


@both_kinds
@pytest.mark.parametrize("replay_cache", [False, True])
@pytest.mark.slow
async def test_work_that_was_stopped_goes_on_with_what_is_missing_and_says_so(open_session, kind, replay_cache):
    session = await open_session(model=(model := Flaky("hang")), models={"replay_cache": replay_cache})
    await stopped(session, model, WORK[kind].format(""))
    cell = await session.execute(WORK[kind].format(""))
    assert (cell.text, len(model.prompts)) == (repr(ANSWERS), 7)
    assert "5 of 6 answers are kept" in cell.transcript()
    assert "6/6" in cell.transcript()


@both_kinds
@pytest.mark.slow
async def test_work_that_partly_failed_goes_on_in_a_later_session_and_then_is_sampled_afresh(open_session, kind):
    first = await open_session(model=Flaky("fail"))
    await failure(first, WORK[kind].format(""))
    later = await open_session(model=(model := Flaky(None)))
    await asyncio.sleep(0.2)  # the first is still open, and its records go out unhurried
    assert await value(later, WORK[kind].format("")) == ANSWERS
    assert len(model.prompts) == 1
    assert await value(await open_session(model=model), WORK[kind].format("")) == ANSWERS
    assert len(model.prompts) == 7


@both_kinds
@pytest.mark.parametrize("change", ["fresh", "option", "folder"])
@pytest.mark.slow
async def test_work_that_has_changed_starts_anew(open_session, kind, change, tmp_path):
    async with Session(model=Flaky("fail")) as first:
        await failure(first, WORK[kind].format(""))
    later = await open_session(model=(model := Flaky(None)), cwd=tmp_path if change == "folder" else None)
    await value(later, WORK[kind].format({"fresh": ", fresh=True", "option": ", thinking='low'"}.get(change, "")))
    assert len(model.prompts) == 6


def in_steps(prompt):
    """A root that maps until that works, over children that take three steps."""
    step = sum(message.role == "assistant" for message in prompt.messages)
    if prompt.messages[0].text.startswith("Root."):
        return Code(f"finish({IN_STEPS})")
    return Code(["total = context", "total += 10", "finish(total)"][step])


IN_STEPS = "await rlm.map('Add.', [1, 2, 3], runtime='sandbox')"


@pytest.mark.parametrize("restart", [False, True])
async def test_the_children_of_a_map_that_ran_out_of_budget_go_on_from_their_last_step(open_session, restart):
    session = await open_session(model=(model := ScriptedModel(in_steps)), budget={"calls": 5})
    assert (await failure(session, IN_STEPS))[0] == "budget_exceeded"
    if restart:
        await session._host.store.committed()
        session = await open_session(model=model)
    await value(session, "_ = await host.budget.set(calls=99)")
    assert await value(session, IN_STEPS) == [11, 12, 13]
    assert len(model.prompts) == 9


async def test_a_resumed_root_that_repeats_its_map_pays_for_no_step_twice(open_session):
    async with Session(model=(model := ScriptedModel(in_steps)), kernel=False, budget={"calls": 8}) as first:
        with pytest.raises(HostError, match="budget"):
            await first.ask("Root.", runtime="sandbox")
    later = await open_session(model=model, kernel=False, resume=first.id, budget={"calls": 99})
    assert await later.resume() == [11, 12, 13]
    assert len(model.prompts) == 2 + 9
    assert await later.resume("Again.") == [11, 12, 13]  # after an answer, the same call is a new sample
    assert len(model.prompts) == 3 + 18


@pytest.mark.slow
@pytest.mark.parametrize("restart", [False, True])
async def test_a_conversation_that_repeats_a_failed_map_in_a_later_turn_pays_only_for_the_rest(open_session, restart):
    def script(prompt):
        last = prompt.messages[-1]
        if prompt.messages[0].text.startswith("Root."):
            return "It failed." if last.role == "tool" else Code(f"finish({IN_STEPS})")
        if broken and len(prompt.messages) > 3 and "\n2\n" in prompt.messages[0].text:
            raise ModelError("no luck")
        return in_steps(prompt)

    broken, model = True, ScriptedModel(script)
    async with Session(model=model) as session:
        await session.execute("%%chat\nRoot.")
        broken, paid = False, len(model.prompts)
        if not restart:
            assert (await session.execute("%%chat\nGo on.")).text == "[11, 12, 13]"
    if restart:
        await (session := await open_session(model=model)).execute("%chat resume")
        assert (await session.execute("%%chat\nGo on.")).text == "[11, 12, 13]"
    assert len(model.prompts) == paid + 2


@pytest.mark.slow
async def test_a_child_that_used_up_its_turns_starts_anew(open_session):
    session = await open_session(model=(model := ScriptedModel(in_steps)), agents={"max_turns": 1})
    for _ in range(2):
        assert (await failure(session, IN_STEPS))[0] == "max_turns"
    assert [len(prompt.messages) for prompt in model.prompts] == [1] * 6


@pytest.mark.slow
async def test_a_map_starts_anew_once_a_skill_has_changed(open_session, tmp_path):
    (skill := tmp_path / "SKILL.md").write_text("---\nname: count\ndescription: Counts.\n---\nOne.")
    session = await open_session(model=(model := Flaky("fail")), skills=[tmp_path])
    await failure(session, code := WORK["map"].format("").replace(", name='item'", ""))
    skill.write_text(skill.read_text().replace("One", "Two"))
    await failure(session, code)
    assert len(model.prompts) == 12


@pytest.mark.slow
async def test_two_equal_batches_at_once_are_two_samples(open_session):
    session = await open_session(model=(model := ScriptedModel(["One."], delay_s=0.05)))
    await value(session, "import asyncio; await asyncio.gather(rlm.llm(['a', 'b']), rlm.llm(['a', 'b']))")
    assert len(model.prompts) == 4


@pytest.mark.slow
async def test_only_the_items_that_a_pydantic_model_refused_are_paid_for_again(open_session):
    replies = {"good": ["2"], "mended": ["1", "4"], "hopeless": ["1", "1", "1", "6"]}
    model = ScriptedModel(lambda prompt: f'{{"n": {replies[prompt.messages[0].text].pop(0)}}}')
    session = await open_session(model=model)
    schema = "import pydantic\nclass Even(pydantic.BaseModel):\n    n: int\n    @pydantic.field_validator('n')\n"
    await value(session, f"{schema}    def even(cls, n):\n        assert n % 2 == 0\n        return n")
    work = f"[one.n for one in await rlm.llm({list(replies)}, output_schema=Even)]"
    assert (await failure(session, work))[0] == "invalid_result"
    assert await value(session, work) == [2, 4, 6]


@pytest.mark.slow
async def test_a_batch_outlasts_a_crash(server, tmp_path):
    hang = True
    server.script = lambda asked: asyncio.sleep(600) if hang and asked.task == "Item 4" else asked.task[-1]
    program = f"""
import asyncio, hostbridge
async def main():
    async with hostbridge.Session(model="openai-chat:scripted") as session:
        print((await session.execute({WORK["batch"].format("")!r})).text)
asyncio.run(main())
"""
    host = await spawn("-c", program, cwd=tmp_path)
    await until(lambda: len(server.requests) == 6 and server.in_flight == 1)
    await asyncio.sleep(0.5)
    host.kill()
    await host.wait()
    hang = False
    out, err = await (await spawn("-c", program, cwd=tmp_path)).communicate()
    assert (out.decode().strip(), len(server.requests)) == (repr(ANSWERS), 7), err


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.slow
async def test_after_a_signal_a_resume_lets_the_children_go_on(server, number):
    hang = True
    steps = [
        "await (await rlm.run('unwanted')).cancel(); await rlm.map('child', ['quick', 'slow'])",
        "finish([(one.status != 'cancelled' and await one.result()) for one in await rlm.list_subagents()])",
    ]

    def script(asked):
        if asked.task.startswith("Root."):
            return Say(code=steps[asked.step])
        return asyncio.sleep(600) if "unwanted" in asked.task or (hang and "slow" in asked.task) else "Done."

    server.script = script
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job would pass on "ignore"
    host = await spawn("-m", "hostbridge", "ask", "Root.", "--model", "openai-chat:scripted", "--runtime", "sandbox")
    signal.signal(signal.SIGINT, inherited)
    await until(lambda: sum(asked.task.startswith("child") for asked in server.requests) == 2)
    await asyncio.sleep(0.5)
    host.send_signal(number)
    assert b"To go on: hostbridge sessions resume" in (await host.communicate())[1]
    hang = False
    assert json.loads((await cli("sessions", "resume", "last"))[1]) == [False, "Done.", "Done."]
    assert sum("quick" in asked.task for asked in server.requests) == 1


@pytest.mark.slow
async def test_after_a_resume_new_samples_are_new_calls(open_session):
    numbers = iter(range(9))
    model = ScriptedModel(
        lambda prompt: Code("finish(await rlm.llm('Pick.'))") if prompt.with_tool else str(next(numbers))
    )
    async with Session(model=model) as session:
        assert [await value(session, "await rlm.llm('Pick.')"), await session.ask("Go.")] == ["0", "1"]
    resumed = await open_session(model=model, resume=session.id)
    assert [await value(resumed, "await rlm.llm('Pick.')"), await resumed.resume("Again.")] == ["2", "3"]


@pytest.mark.slow
async def test_a_replay_is_marked_with_its_nominal_cost_and_a_cut_reply_is_not_replayed(open_session, server):
    server.script = ["Whole.", Say("Cut", length=True), "Whole now."]
    settings = {"model": "anthropic:claude-sonnet-4-6", "models": {"replay_cache": True}}
    async with Session(**settings) as session:
        await value(session, "await rlm.llm('One.')")
        usd = session.usage.usd
        await failure(session, "await rlm.llm('Two.')")
    async with Session(**settings) as session:
        assert await value(session, "await rlm.llm('One.'), await rlm.llm('Two.')") == ("Whole.", "Whole now.")
    assert (session.usage.calls, session.usage.replayed_calls, session.usage.replayed_usd) == (1, 1, usd)
    calls = json.loads((await cli("sessions", "show", session.id, "--json"))[1])["model_calls"]
    assert [call.get("replayed") for call in calls] == [True, None]
