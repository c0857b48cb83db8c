"""Goals, compaction, refinement, heartbeats, messages and observation, each from real cells."""

import asyncio
import json

import pytest

from hostbridge import HostError, Session
from hostbridge.testing import Code, ScriptedModel
from model_server import Refuse, Say
from support import cli, failure, obedient, stored, value

ALL_OFF = dict.fromkeys(("goals", "compact", "messages", "observe"), False)


def in_turn(*replies, reflections=()):
    """Gives its replies one after another, however the conversation is cut; plain calls get `reflections`."""
    replies, reflections = list(replies), list(reflections)
    return ScriptedModel(lambda prompt: (replies if prompt.with_tool else reflections).pop(0))


async def reply_of(model, prompt):
    message = (await model.complete(prompt, None)).message
    return Code(json.loads(message.calls[0].arguments)["code"]) if message.calls else message.text


def told(model):
    return [prompt.messages[-1].text for prompt in model.prompts]


@pytest.mark.slow
async def test_an_absent_family_is_absent_everywhere(open_session):
    model = ScriptedModel(["Done."])
    session = await open_session(model=model, features=ALL_OFF)
    await session.ask("Go.")
    types = await value(session, "list((await host.describe())['types'])")
    stubs = await value(session, "dir(host)")
    for name in (
        "goal.create",
        "compact.run",
        "refine.run",
        "rlm_heartbeat.list",
        "agent_message.send",
        "agent_observe.get",
        "mcp.config",
    ):
        _, _, message = await failure(session, f"await host_request({name!r})")
        assert message == f'host request type "{name}" is not available in this session'
        assert name not in types
        assert name.partition(".")[0] not in stubs
        assert name not in model.prompts[0].system


@pytest.mark.slow
async def test_a_persons_goal_counts_tokens_and_survives_a_restart_and_a_resume(open_session):
    async with Session(model=ScriptedModel(["Hello."])) as session:
        assert await value(session, "await host.goal.get()") == {"goal": None, "remaining_tokens": None}
        await value(session, "await host.goal.create(objective='Map it', token_budget=1000); await rlm.llm('Hi.')")
        assert (await failure(session, "await host.goal.create(objective='Other', token_budget=None)"))[0] == "conflict"
        await session.restart()
        reply = await value(session, "await host.goal.get()")
        assert reply["remaining_tokens"] == 1000 - session.usage.tokens < 1000
    resumed = await open_session(resume=session.id)
    assert await value(resumed, "await host.goal.get()") == reply
    assert (await value(resumed, "await host.goal.complete()"))["goal"]["status"] == "complete"


@pytest.mark.slow
async def test_an_agent_is_prompted_again_until_its_goal_is_complete(open_session):
    model = in_turn(
        Code("await host.goal.create(objective='Count to two')"), "One.", Code("await host.goal.complete()"), "Two."
    )
    assert await (await open_session(model=model, kernel=False)).ask("Go.") == "Two."
    assert "Your goal is not complete: Count to two" in told(model)[2]


@pytest.mark.slow
async def test_a_goal_ends_with_its_token_budget(open_session):
    model = in_turn(Code("await host.goal.create(objective='Never', token_budget=6000)"), *["Not yet."] * 20)
    assert await (await open_session(model=model, kernel=False)).ask("Go.") == "Not yet."
    assert 3 < len(model.prompts) < 8


@pytest.mark.slow
async def test_a_goal_holds_off_while_children_work(open_session):
    async def script(prompt):
        if prompt.messages[0].text == "child":
            await asyncio.sleep(0.7)
            return "Child done."
        first = Code("await host.goal.create(objective='Wait'); await rlm.run('child')")
        last = Code("await host.goal.complete(); finish((await rlm.list_subagents())[0].status)")
        return [first, "Waiting.", last][sum(message.role == "assistant" for message in prompt.messages)]

    assert await (await open_session(model=ScriptedModel(script), kernel=False)).ask("Go.") == "completed"


@pytest.mark.slow
async def test_compaction_keeps_variables_goal_and_children_and_the_store_keeps_the_transcript(open_session):
    model = in_turn(
        Code(
            "kept = 7; await rlm.run('child', name='kid'); await host.goal.create(objective='Stay'); print('noise', await host.compact.run(instructions='Be brief'))"
        ),
        Code(
            "await host.goal.complete(); (kid,) = await rlm.list_subagents(); finish([kept, await kid.result(), await host.compact.status()])"
        ),
        reflections=["We set kept."],
    )
    with_child = ScriptedModel(
        lambda prompt: "Mine." if prompt.messages[0].text == "child" else reply_of(model, prompt)
    )
    session = await open_session(model=with_child, kernel=False)
    kept, childs_answer, status = await session.ask("The task.")
    assert childs_answer == "Mine."
    assert (kept, status["compactions"], status["scheduled"]) == (7, 1, False)
    assert "Be brief" in told(model)[1]
    (summary,) = model.prompts[2].messages
    assert ("The task." in summary.text, "We set kept." in summary.text, "noise" in summary.text) == (True, True, False)
    assert "Your goal: Stay" in summary.text
    transcript = await stored(session, lambda history: history.messages(session.roots[0].id))
    assert "noise" in "".join(message.text for message in transcript)


@pytest.mark.slow
async def test_compaction_starts_by_itself_near_the_context_limit(open_session):
    model = in_turn(Code("print('x' * 6000)"), "Done.", reflections=["Printed."])
    await (await open_session(model=model, models={"context_tokens": 2000}, kernel=False)).ask("Go.")
    assert [prompt.with_tool for prompt in model.prompts] == [True, False, True]


@pytest.mark.slow
async def test_compaction_follows_a_providers_overflow(open_session, server):
    overflow = Refuse(400, "This model's maximum context length is 8 tokens.", "context_length_exceeded")
    server.script = [Say(code="print('x' * 6000)"), overflow, overflow, "A summary.", "Done."]
    assert await (await open_session(model="openai-chat:scripted", kernel=False)).ask("Go.") == "Done."
    assert len(server.requests[3].last) < len(server.requests[2].last)
    assert "A summary." in server.requests[4].task


@pytest.mark.parametrize(
    "call", ["compact.run()", "refine.run()", "rlm_heartbeat.create(instruction='x')", "agent.finish()"]
)
@pytest.mark.slow
async def test_a_person_is_told_what_needs_a_model(open_session, call):
    session = await open_session(features={"refine": True, "heartbeats": True})
    assert (await failure(session, f"await host.{call}"))[0] == "no_conversation"


@pytest.mark.slow
async def test_notes_enter_later_prompts_and_can_be_rolled_back(open_session):
    refine = Code("await host.refine.run(instructions='Keep lessons'); finish(await host.refine.status())")
    model = in_turn(refine, refine, "Third.", "Fourth.", reflections=["Lesson one.", "Lesson two."])
    session = await open_session(model=model, features={"refine": True})
    assert (await session.ask("First."))["scheduled"]
    await session.ask("Second.")
    await session.ask("Third.")
    assert "Lesson one." in told(model)[2]
    assert "Lesson two." in told(model)[4]
    notes = (await value(session, "await host.refine.rollback(version=2)"))["notes"]
    assert [(note["text"], note["rolled_back"]) for note in notes] == [("Lesson one.", False), ("Lesson two.", True)]
    await session.ask("Fourth.")
    assert told(model)[5].endswith("Lesson one.")


@pytest.mark.parametrize("approved", [True, False])
@pytest.mark.slow
async def test_global_notes_need_a_person_who_has_seen_them(open_session, approved):
    asked = []

    async def approver(request):
        asked.append(request.arguments)
        return approved

    model = in_turn(Code("await host.refine.run(global_=True); finish(1)"), "Later.", reflections=["For everyone."])
    for _ in range(2):
        await (await open_session(approver=approver, model=model, features={"refine": True}, kernel=False)).ask("Go.")
    assert ("For everyone." in told(model)[-1]) == approved
    assert asked == [{"global": True, "notes": "For everyone."}]
    if approved:
        assert (await cli("notes", "rollback", "1"))[0] == 0
        assert json.loads((await cli("notes", "list", "--json"))[1])[0]["rolled_back"]


@pytest.mark.slow
async def test_only_a_root_agent_can_refine(open_session):
    session = await open_session(model=obedient(), features={"refine": True})
    task = "try: await host.refine.status()\nexcept HostError as error: finish(error.code)"
    assert await value(session, f"await rlm.ask({task!r})") == "not_available"


@pytest.mark.slow
async def test_heartbeats_are_created_listed_updated_and_deleted(open_session):
    task = """
beats = host.rlm_heartbeat
made = (await beats.create(instruction='Look', interval='0 9 * * 1-5', label='daily'))['heartbeat']
paused = (await beats.update(id=made['id'], status='pause', instruction='Look again'))['heartbeat']
counts = [len((await beats.list(include_inactive=flag))['heartbeats']) for flag in (None, True)]
gone = (await beats.delete(id=made['id']))['heartbeat']
try:
    await beats.create(instruction='x', interval='sometimes')
except HostError as error:
    finish([paused['status'], paused['instruction'], counts, gone['status'], error.code])
"""
    session = await open_session(model=obedient(), features={"heartbeats": True}, kernel=False)
    assert await session.ask(task) == ["paused", "Look again", [0, 1], "deleted", "invalid_arguments"]


@pytest.mark.parametrize(("mode", "step"), [("steer", 1), ("follow_up", 2)])
@pytest.mark.slow
async def test_a_heartbeat_arrives_within_the_turn_or_after_it(open_session, mode, step):
    create = f"await host.rlm_heartbeat.create(instruction='Check', interval='1s', delivery_mode={mode!r})"
    model = in_turn(Code(f"{create}; import time; time.sleep(1.1)"), "Idle.", Code("finish('over')"))
    assert await (await open_session(model=model, features={"heartbeats": True}, kernel=False)).ask("Go.") == "over"
    assert told(model).index("Heartbeat: Check") == step


@pytest.mark.slow
async def test_heartbeats_stop_at_the_budget(open_session):
    model = in_turn(Code("await host.rlm_heartbeat.create(instruction='Check', interval='1s')"), *["Fine."] * 9)
    session = await open_session(model=model, features={"heartbeats": True}, budget={"calls": 3}, kernel=False)
    with pytest.raises(HostError, match="budget"):
        await session.ask("Go.")
    assert len(model.prompts) == 3


@pytest.mark.slow
async def test_messages_pass_between_parent_child_and_sibling(open_session):
    session = await open_session(model=obedient())
    listen = "letter = (await host.agent_message.receive())['messages'][0]\n"
    first = f"{listen}await host.agent_message.send(message=letter['message'] + '!', receiver_role='sibling'); finish()"
    second = f"{listen}await host.agent_message.send(message=letter['sender_role'] + letter['message'], receiver_role='parent'); finish()"
    await value(session, f"a, b = await rlm.run({first!r}, name='a'), await rlm.run({second!r}, name='b')")
    relatives = await value(
        session, "[(one['name'], one['role']) for one in (await host.agent_message.list_agents())['agents']]"
    )
    assert relatives == [("a", "child"), ("b", "child")]
    sent = await value(session, "await host.agent_message.send(message=' hi', receiver_role='child', receiver_name=a)")
    assert [receipt["status"] for receipt in sent["receipts"]] == ["queued"]
    await session.wait()
    await session.restart()
    (letter,) = (await value(session, "await host.agent_message.receive()"))["messages"]
    assert (letter["message"], letter["sender_name"]) == ("sibling hi!", "b")
    assert await value(session, "await host.agent_message.receive(wait_s=0)") == {"messages": []}
    late = "await host.agent_message.send(message='late', receiver_role='child', receiver_name='a')"
    assert (await failure(session, late))[0] == "agent_ended"
    sent = await value(session, "await host.agent_message.send(message='late', target='all')")
    assert [receipt["status"] for receipt in sent["receipts"]] == ["agent_ended"] * 2


@pytest.mark.slow
async def test_a_model_reads_a_message_that_came_while_it_was_answering(open_session):
    session = await open_session(model=ScriptedModel(lambda prompt: prompt.messages[-1].text, delay_s=0.5))
    code = "child = await rlm.run('Go.'); import asyncio; await asyncio.sleep(0.2)\n"
    code += "await host.agent_message.send(message='Change of plan', receiver_role='child'); await child.result()"
    assert await value(session, code) == "Message from your parent you:\nChange of plan"


@pytest.mark.slow
async def test_queues_and_rates_are_bounded(open_session, monkeypatch):
    monkeypatch.setattr("hostbridge.handlers.messages.MAX_UNREAD", 30)
    task = """
codes = []
for _ in range(110):
    try:
        codes.append((await host.agent_message.send(message='x', receiver_role='parent'))['receipts'][0]['status'])
    except HostError as error:
        codes.append(error.code)
finish(codes)
"""
    codes = await value(await open_session(model=obedient()), f"await rlm.ask({task!r})")
    assert codes == ["queued"] * 30 + ["queue_full"] * 70 + ["rate_limited"] * 10


@pytest.mark.slow
async def test_observation_is_bounded_and_stays_within_the_tree(open_session):
    session = await open_session(model=obedient())
    await value(session, "child = await rlm.run('print(\"y\" * 5000); finish(1)', name='kid'); await child.result()")
    listing = await value(session, "await host.agent_observe.list()")
    assert [(one["name"], one["status"]) for one in listing["agents"]] == [("you", "running"), ("kid", "completed")]
    recent = await value(session, "await host.agent_observe.recent(target='kid', limit=1, max_chars=10)")
    assert recent["messages"] == [{"role": "tool", "text": "y" * 10, "truncated": True}]
    peek = "try: finish((await host.agent_observe.get(target=context))['agent']['cell_source'])\nexcept HostError as e: finish(e.code)"
    assert await session.ask(peek, context=listing["agents"][1]["id"]) == "not_found"
    assert await value(session, f"await rlm.ask({peek!r}, context='kid')") is None
