"""An agent that takes one message after another."""

import asyncio
import json

import pandas as pd
import pydantic
import pytest

import tools
from hostbridge import HostError, ModelError, Session
from hostbridge.testing import Code, ScriptedModel
from support import chatty, failure, told, until, value

pytestmark = [pytest.mark.usefixtures("guest"), pytest.mark.slow]
both_runtimes = pytest.mark.parametrize("runtime", ["kernel", "sandbox"])


@both_runtimes
async def test_history_and_variables_stay_and_what_is_given_is_a_copy(open_session, runtime):
    session = await open_session(model=(model := chatty()), kernel=False)
    agent, numbers = await session.agent(runtime=runtime), [1, 2]
    assert agent.status == "idle"
    first = "numbers.append(3); once = (n for n in numbers)"
    await agent.send(first, variables={"numbers": numbers})
    (opening,) = model.prompts[0].messages
    assert opening.text.startswith(first)
    assert "`numbers` is now a copy" in opening.text
    assert await agent.send("finish(sum(once))") == 6  # no save could have kept a generator
    assert await agent.get("numbers") == [1, 2, 3]
    assert numbers == [1, 2]
    assert (agent.status, agent.usage.calls) == ("completed", 3)
    earlier, last = model.prompts[1], model.prompts[-1]
    assert (last.system, last.messages[: len(earlier.messages)]) == (earlier.system, earlier.messages)


@both_runtimes
async def test_a_stop_ends_the_turn_and_keeps_the_conversation(open_session, runtime):
    session = await open_session(model=(model := chatty()))
    await value(session, f"agent = await rlm.agent(runtime={runtime!r}); _ = await agent.send('kept = 41')")
    await value(session, "agent.files")  # waits for the save
    running = asyncio.create_task(
        session.execute("await agent.send('print(\"began\", flush=True)\\nwhile True: pass')")
    )
    (agent,) = session._host.tree.person.children.values()
    await until(lambda: agent.step == "cell 2")
    await asyncio.sleep(0.2)
    await session.interrupt()
    assert (await running).status == "interrupted"
    assert await value(session, "await agent.send('finish(kept + 1)')") == 42
    assert "This cell was stopped before its end, and may have done part of its work. Its output:\nbegan" in told(model)
    assert ("Your runtime is new" in told(model)) == (runtime == "sandbox")
    assert len(model.prompts) == 4


async def test_a_stop_during_a_reply_runs_nothing_of_that_turn_later(open_session):
    model = ScriptedModel(lambda prompt: asyncio.sleep(600) if len(model.prompts) == 1 else "Fine.")
    agent = await (await open_session(model=model, kernel=False)).agent(runtime="sandbox")
    first = asyncio.create_task(agent.send("Slow."))
    await until(lambda: model.prompts)
    first.cancel()
    assert await agent.send("Next.") == "Fine."
    assert [message.text[:16] for message in model.prompts[-1].messages] == ["Slow.", "You were stopped", "Next."]


@both_runtimes
async def test_any_child_takes_a_message_after_it_has_ended(open_session, runtime):
    session = await open_session(model=chatty())
    await value(session, f"child = await rlm.run('total = 20; finish(1)', runtime={runtime!r}); await child.result()")
    assert await value(session, "await child.get('total'), await child.send('finish(total + 1)')") == (20, 21)
    assert await value(session, "await child.result()") == 21


async def test_messages_that_are_sent_at_once_get_their_own_answers(open_session):
    agent = await (await open_session(model=chatty(), kernel=False)).agent(runtime="sandbox")
    assert await asyncio.gather(*(agent.send(f"finish({n})") for n in range(4))) == [0, 1, 2, 3]


async def test_a_schema_holds_for_one_message(open_session):
    class Even(pydantic.BaseModel):
        n: int = pydantic.Field(multiple_of=2)

    model = ScriptedModel(['{"n": 1}', '{"n": 2}', "Plain words."])
    agent = await (await open_session(model=model, kernel=False)).agent(runtime="sandbox")
    assert await agent.send("Pick.", output_schema=Even) == Even(n=2)
    assert await agent.send("Talk.") == "Plain words."


async def test_a_frame_goes_in_and_comes_back_with_the_files_that_were_left(open_session):
    agent = await (await open_session(model=chatty(), kernel=False)).agent()
    frame = pd.DataFrame({"mass": [1.5, None]}, index=pd.Index(["a", "b"], name="bird"))
    await agent.send("clean = df.dropna(); clean.to_csv('clean.csv')", variables={"df": frame})
    pd.testing.assert_frame_equal(await agent.get("clean"), frame.dropna())
    await agent.close()
    assert [(file.name, file.read_text()) for file in agent.files] == [("clean.csv", "bird,mass\na,1.5\n")]
    assert await agent.send("finish([len(clean), open('clean.csv').readline()])") == [1, "bird,mass\n"]


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        ("await agent.get('absent')", "absent"),
        ("await agent.send('1', variables={'finish': 1})", "cannot have a variable named 'finish'"),
        ("await agent.send('1', variables={'a b': 1})", "cannot have a variable named 'a b'"),
        ("await agent.send('1', output_schema={'type': 'whole'})", "output_schema is not usable"),
        ("await agent.result()", "has had no message yet"),
    ],
)
async def test_a_mistake_is_named_and_costs_nothing(shared_tree, mistake, words):
    await value(shared_tree, "agent = await rlm.agent(runtime='sandbox')")
    assert words in (await failure(shared_tree, mistake))[2]
    assert await value(shared_tree, "agent.status, agent.usage['calls']") == ("idle", 0)


async def test_code_that_runs_on_between_turns_can_spend_nothing(open_session):
    session = await open_session([tools], model=chatty(), kernel=False, agents={"grants": ["math.*"]})
    agent = await session.agent()
    later = "async def later():\n    await asyncio.sleep(0.2)\n    await rlm.llm('Say: Paid.')"
    await agent.send(f"import asyncio\n{later}\ntask = asyncio.create_task(later()); finish()")
    await asyncio.sleep(0.5)
    assert await agent.send("finish([task.exception().code, await host.math.add(a=2)])") == ["denied", 2]
    assert session.usage.calls == 2


async def test_a_long_conversation_compacts_and_keeps_the_message_at_hand(open_session):
    def script(prompt):
        if not prompt.with_tool:
            return "The summary."
        if prompt.messages[-1].role == "user" and "Work" in prompt.messages[-1].text:
            return Code("print('x' * 7000)")
        return "Done."

    model = ScriptedModel(script)
    model.context_tokens = 9000
    agent = await (await open_session(model=model, kernel=False)).agent(runtime="sandbox")
    for turn in range(5):
        assert await agent.send(f"Work {turn}.") == "Done."
    first = next(prompt for prompt in model.prompts if prompt.messages[0].role == "summary")
    assert first.messages[0].text.endswith("The summary.\n\nYou are answering this message:\nWork 3.")


async def test_resume_in_a_live_session_keeps_the_runtime(open_session):
    session = await open_session(model=(model := chatty()), kernel=False)
    await session.ask("once = iter([1, 2]); next(once); lines = (n for n in once); finish()")
    assert await session.resume("finish(list(lines))") == [2]
    assert "Your runtime is new" not in told(model)


@both_runtimes
async def test_a_resumed_session_has_the_variables_and_runs_nothing_again(open_session, runtime):
    async with Session([tools], model=chatty(), kernel=False, agents={"grants": ["math.*"]}) as first:
        await first.ask("total = await host.math.add(a=20); lazy = (n for n in [1]); finish()", runtime=runtime)
    later = await open_session([tools], model=(model := chatty()), kernel=False, resume=first.id)
    assert await later.resume("finish(total + 1)") == 21
    assert "These variables are back, with your files: total." in told(model)
    assert "`lazy` is gone" in told(model)


async def test_a_lost_runtime_gets_the_last_save_and_what_was_given_since(open_session):
    session = await open_session(model=(model := chatty()), kernel=False)
    agent = await session.agent()
    await agent.send("early = [1]; finish()")
    await session._host.tree.saved(session.roots[0])
    await agent.send("import os; early.append(2); late = 3; os._exit(1)", variables={"given": 5})
    assert "What your last cell did to variables and files is undone, so these variables are gone: os, late." in told(
        model
    )
    assert await agent.send("finish([early, given])") == [[1], 5]


async def test_only_so_many_conversations_keep_a_runtime_and_the_others_lose_nothing(open_session):
    session = await open_session(model=(model := chatty()), kernel=False, agents={"max_live": 1})
    agents = [await session.agent(runtime="sandbox") for _ in range(2)]
    for number, agent in enumerate(agents):
        await agent.send(f"own = {number}; finish()")
    assert await agents[0].send("finish(own)") == 0
    assert "Your runtime is new" in told(model)


async def test_status_and_usage_are_current_and_a_name_is_free_once_its_child_has_ended(open_session):
    def script(prompt):
        if "Fail" in prompt.messages[0].text:
            raise ModelError("no luck")
        return "Fine."

    session = await open_session(model=ScriptedModel(script), agents={"runtime": "sandbox"})
    await failure(session, "old = await rlm.run('Fail.', name='kid'); await old.result()")
    await value(session, "new = await rlm.run('Work.', name='kid'); await rlm.map('Work.', [1, 2])")
    await session.wait()
    assert await value(session, "old.status, new.status, new.usage.calls") == ("failed", "completed", 1)
    assert await value(session, "[one.name for one in await rlm.list_subagents()]") == [
        "kid",
        "kid",
        "item-0",
        "item-1",
    ]


async def test_a_record_is_plain_data_with_children_and_without_secrets(open_session, monkeypatch):
    monkeypatch.setenv("SOME_API_KEY", secret := "sk-0123456789abcdefghij")
    agent = await (await open_session(model=chatty(), kernel=False)).agent(runtime="sandbox")
    await agent.send(f"""finish(await rlm.ask("finish(len({secret!r}))"))""")
    record = await agent.record()
    (child,) = record["children"]
    assert [len(record[key]) for key in ("messages", "cells", "model_calls")] == [3, 1, 1]
    assert (child["answer"], len(child["model_calls"]), child["children"]) == (len(secret), 1, [])
    assert secret not in json.dumps(record)


async def test_a_run_cannot_reach_into_the_persons_conversation(open_session):
    session = await open_session(model=chatty(), sandbox={"grants": ["rlm.*"]})
    await value(session, "agent = await rlm.agent(name='mine', runtime='sandbox'); await agent.send('secret = 1')")
    for call in ("get(target='mine', name='secret')", "send(target='mine', prompt='1')", "record(target='mine')"):
        run = await session.sandbox.run(
            f"try: await host.rlm.{call}\nexcept HostError as error: code = error.code\ncode"
        )
        assert run.result == "denied"


async def test_a_conversation_goes_on_after_its_budget_is_raised(open_session):
    session = await open_session(model=chatty(), budget={"calls": 1})
    agent = await session.agent(runtime="sandbox")
    with pytest.raises(HostError, match="budget"):
        await agent.send("kept = 7")
    await value(session, "_ = await host.budget.set(calls=5)")
    assert await agent.send("finish(kept)") == 7
