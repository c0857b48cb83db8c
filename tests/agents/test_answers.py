"""Agents driven by a scripted model that has real models' bad habits. Their code really runs."""

import datetime
import json

import pytest
from pydantic import BaseModel, field_validator

from hostbridge import HostError
from hostbridge.records.messages import Message, Reply, ToolCall
from hostbridge.testing import Code, ScriptedModel
from support import cli, failure, obedient, value

pytestmark = pytest.mark.usefixtures("guest")
both_runtimes = pytest.mark.parametrize("runtime", ["kernel", "sandbox"])
F = "```"
LARGE = "word " * 5000
COUNT = Code("finish(len(context.split()))")


@pytest.fixture
def ask(open_session):
    """The answer to one task. `ask.told` is then what the model was told after it, and `ask.session` the session."""

    async def ask(replies, context="a b c", output_schema=None, prompt="Count the words.", **agents):
        model = replies if hasattr(replies, "complete") else ScriptedModel(replies)
        ask.session = await open_session(model=model, kernel=False, agents=agents)
        try:
            return await ask.session.ask(prompt, context=context, output_schema=output_schema)
        finally:
            last = model.prompts[-1].messages[1:] if model.prompts else []
            ask.told = [message.text for message in last if message.role != "assistant"]

    return ask


async def recorded_cells(session):
    return json.loads((await cli("sessions", "show", session.id, "--json"))[1])["agents"][-1]["cells"]


@both_runtimes
@pytest.mark.parametrize(
    "code",
    [
        "try:\n    finish(1)\nexcept BaseException:\n    finish(2)",
        "try:\n    finish(1)\nfinally:\n    finish('not even an integer')",
        "import asyncio\nasync def one(n):\n    finish(n)\nawait asyncio.gather(one(1), one(2))",
    ],
)
@pytest.mark.slow
async def test_the_first_finish_is_final(ask, runtime, code):
    assert await ask([Code(code)], output_schema={"type": "integer"}, runtime=runtime) == 1


@pytest.mark.slow
async def test_a_finish_in_a_thread_is_final(ask):
    code = (
        "import threading\nthread = threading.Thread(target=finish, args=[1])\nthread.start(); thread.join()\nfinish(2)"
    )
    assert await ask([Code(code)]) == 1


@pytest.mark.parametrize("then", ["Done, I think.", Code("finish(2)")])
@pytest.mark.slow
async def test_a_finish_that_comes_while_the_model_is_writing_is_final(ask, then):
    code = "import threading\nthreading.Timer(0.2, finish, [1]).start()"
    assert await ask(ScriptedModel([Code(code), then], delay_s=1)) == 1


async def test_a_cell_that_swallows_its_finish_and_loops_is_stopped(ask, monkeypatch):
    monkeypatch.setattr("hostbridge.runtimes.runner._AFTER_FINISH_S", 0.1)
    code = "import time\nwhile True:\n    try: finish(1)\n    except BaseException: time.sleep(0.05)"
    assert await ask([Code(code)], runtime="sandbox") == 1


@both_runtimes
@pytest.mark.parametrize(
    "code",
    [
        "await asyncio.sleep(0)\nfinish(1)",
        "async def give(): finish(1)\nasync with asyncio.TaskGroup() as group: group.create_task(give())",
    ],
)
@pytest.mark.slow
async def test_a_cell_that_awaits_and_finishes_is_recorded_as_ok(ask, runtime, code):
    await ask([Code(f"import asyncio\n{code}")], runtime=runtime)
    assert [(cell["status"], cell["outputs"]) for cell in await recorded_cells(ask.session)] == [("ok", [])]


@pytest.mark.parametrize("answer", [Code("finish('42')"), "42"])
@pytest.mark.slow
async def test_a_childs_message_does_not_reopen_an_answer(ask, answer):
    note = "await host.agent_message.send(message='Hello', receiver_role='parent'); finish()"

    async def script(prompt):
        if prompt.messages[0].text == "child":
            return Code(f"import asyncio; await asyncio.sleep(0.1); {note}")
        if len(prompt.messages) == 1:
            return Code("await rlm.run('child')")
        if len(prompt.messages) > 3:
            return "Thanks, noted."
        await next(iter(ask.session.roots[0].children.values())).wait()
        return answer

    assert await ask(script) == "42"


@pytest.mark.slow
async def test_a_reply_does_not_cancel_children_unawares(ask):
    def script(prompt):
        if prompt.messages[0].text == "child":
            return Code("import time; time.sleep(0.5); finish(7)")
        steps = [Code("child = await rlm.run('child')"), "It is running.", Code("finish(await child.result())")]
        return steps[len(prompt.messages) // 2]

    assert await ask(script) == 7


@pytest.mark.slow
async def test_a_goal_that_cannot_be_met_ends_within_twice_max_turns(ask):
    again = Code("await host.goal.complete(); await host.goal.create(objective='Again'); finish(0)")
    with pytest.raises(HostError, match="did not meet its goal in 6 model calls"):
        await ask([Code("await host.goal.create(objective='Never')"), "Not yet.", *[again] * 20], max_turns=3)


@pytest.mark.parametrize("first", ["812", Code("print('hello')"), Code("context.count_words()")])
@pytest.mark.slow
async def test_a_reply_is_no_answer_until_the_model_has_seen_a_large_context(ask, first):
    assert await ask([first, "812", Code("print(len(context.split()))"), "5000"], LARGE) == "5000"


@pytest.mark.parametrize("action", ["tool", "fence"])
@pytest.mark.slow
async def test_a_call_written_as_text_runs_and_its_output_comes_back(ask, action):
    call = '<tool_call>{"name": "python", "arguments": {"code": "print(len(context))"}}</tool_call> It is 812.'
    assert await ask([call, COUNT], action=action) == 3
    assert ask.told == ["Output:\n5"]


@pytest.mark.parametrize(
    ("first", "second"), [("print(len(context))", "n = 812; finish(n)"), ("n = 1", "finish(812)"), ("n = 812; 1 / 0", "finish(n)")]
)  # fmt: skip
@pytest.mark.slow
async def test_a_later_block_does_not_finish_before_the_real_output_is_seen(ask, first, second):
    assert await ask([f"{F}python\n{first}\n{F}\nThen:\n{F}python\n{second}\n{F}", COUNT], action="fence") == 3


@pytest.mark.slow
async def test_blocks_that_build_on_each_other_run_in_one_step(ask):
    blocks = ["words = context.split(' ')", "n = len(words); print(n)", "finish(n)"]
    assert await ask(["\nNext:\n".join(f"{F}python\n{code}\n{F}" for code in blocks)], action="fence") == 3


@pytest.mark.slow
async def test_a_parallel_call_does_not_finish_before_the_real_output_is_seen(ask):
    class Hasty(ScriptedModel):
        async def complete(self, prompt, on_text):
            if len(prompt.messages) > 1:
                return await super().complete(prompt, on_text)
            codes = {"a": "print(len(context))", "b": "finish(812)"}
            calls = [ToolCall(name, "python", json.dumps({"code": code})) for name, code in codes.items()]
            return Reply(Message("assistant", "", calls))

    assert await ask(Hasty([None, COUNT])) == 3


@both_runtimes
@pytest.mark.slow
async def test_an_answer_can_be_code_with_fences_in_it(ask, runtime):
    answer = f"{F}python\nprint(1)\n{F}"
    assert await ask([f'{F}python\nfinish("""{answer}""")\n{F}'], action="fence", runtime=runtime) == answer


@both_runtimes
@pytest.mark.slow
async def test_names_that_a_cell_rebinds_are_restored_and_the_model_is_told(ask, runtime):
    cells = ["import rlm\nfinish, host, context = 1, 2, 3", "await host.describe(); finish([context, context_])"]
    assert await ask(list(map(Code, cells)), runtime=runtime) == ["a b c", 3]
    assert [line.split("`")[1] for line in ask.told[0].splitlines()] == ["host", "finish", "context"]


@both_runtimes
@pytest.mark.slow
async def test_a_context_that_a_cell_converts_stays_converted(ask, runtime):
    cells = ["context = context.split()", "finish([len(context), original_context])"]
    assert await ask(list(map(Code, cells)), runtime=runtime) == [3, "a b c"]


async def test_a_model_that_repeats_an_unusable_reply_fails_early_with_its_words(ask):
    with pytest.raises(HostError, match="4 times in a row its reply was: 'I cannot help"):
        await ask(["I cannot help with that."] * 30, LARGE)
    assert ask.session.usage.calls == 4


@pytest.mark.slow
async def test_files_in_a_dict_are_read_for_the_agent(ask, tmp_path):
    (tmp_path / "a.txt").write_text("one")
    assert await ask([Code("finish(context)")], {"a": tmp_path / "a.txt", "n": 1}) == {"a": "one", "n": 1}


@pytest.mark.slow
async def test_a_cell_that_types_the_data_again_does_not_answer_from_its_own_copy(ask):
    assert await ask([Code('context = """word word [...]"""\nfinish(len(context.split()))'), COUNT], LARGE) == 5000
    assert "already holds all of the data" in ask.told[0]


class Event(BaseModel):
    day: datetime.date
    code: str

    @field_validator("code")
    @classmethod
    def upper(cls, code):
        assert code.isupper(), "write it in capitals"
        return code


@pytest.mark.slow
async def test_what_a_pydantic_model_refuses_goes_back_to_be_mended(ask):
    tries = [("March 3, 2024", "A"), ("2024-03-03", "a"), ("2024-03-03", "A")]
    replies = [Code(f"finish({{'day': {day!r}, 'code': {code!r}}})") for day, code in tries]
    assert await ask(replies, output_schema=Event) == Event(day="2024-03-03", code="A")
    assert "write it in capitals" in "".join(ask.told)


@pytest.mark.slow
async def test_a_date_in_another_form_is_mended_while_the_agent_has_its_variables(ask):
    class Meeting(BaseModel):
        at: datetime.datetime

    replies = [Code("kept = '2024-03-03T09:00'; finish({'at': 'March 3, 2024'})"), Code("finish({'at': kept})")]
    assert await ask(replies, output_schema=Meeting) == Meeting(at=datetime.datetime(2024, 3, 3, 9))


@pytest.mark.slow
async def test_an_answer_that_is_never_mended_is_an_error_that_holds_it(ask):
    with pytest.raises(HostError, match="write it in capitals") as caught:
        await ask([Code("finish({'day': '2024-03-03', 'code': 'a'})")] * 9, output_schema=Event)
    assert caught.value.results == [{"day": "2024-03-03", "code": "a"}]
    assert ask.session.usage.calls == 3


@pytest.mark.slow
async def test_every_way_to_ask_from_a_cell_sends_a_misfit_back(open_session):
    session = await open_session(model=ScriptedModel([Code("finish({'n': 1})"), Code("finish({'n': 2})")]))
    schema = "from typing import Annotated\nimport pydantic\ndef even(n):\n    assert n % 2 == 0\n    return n\n"
    await value(
        session, f"{schema}class Even(pydantic.BaseModel):\n    n: Annotated[int, pydantic.AfterValidator(even)]"
    )
    assert await value(session, "(await rlm.ask('Go.', output_schema=Even)).n") == 2
    assert await value(session, "(await (await rlm.run('Go.', output_schema=Even)).result()).n") == 2
    assert await value(session, "[one.n for one in await rlm.map('Go.', [1, 2], output_schema=Even)]") == [2, 2]
    assert (await session.execute("%%ask --schema Even\nGo.")).text == "Even(n=2)"


@pytest.mark.parametrize("call", ["rlm.map('Go.', frame)", "rlm.llm(frame)", "rlm.llm({'a': 'Hi.'})"])
async def test_a_table_or_a_dict_is_not_taken_for_a_list_of_items(shared_tree, call):
    calls = shared_tree.usage.calls
    cell = await shared_tree.execute(f"import pandas; frame = pandas.DataFrame({{'a': ['x']}})\nawait {call}")
    assert (cell.error.type, shared_tree.usage.calls) == ("TypeError", calls)
    assert "; pass " in cell.error.message


@pytest.mark.parametrize(
    "answer",
    [
        "numpy.datetime64('2024-03-03', 'ns')",
        "numpy.array([1], 'timedelta64[ns]')",
        "[numpy.zeros(1, [('at', 'datetime64[ns]')])]",
        "{1: 'a', '1': 'b'}",
        "[{None: b'a', 'null': 'b'}]",
    ],
)
@pytest.mark.slow
async def test_under_a_schema_a_value_that_json_would_change_is_refused(shared_tree, answer):
    task = f"import numpy\ntry: finish({answer})\nexcept TypeError as error: finish(str(error))"
    assert "cannot cross the bridge" in await shared_tree.ask(task, output_schema={})


async def test_under_a_schema_numpys_numbers_and_arrays_arrive_as_json(shared_tree):
    task = "import numpy\nfinish({numpy.str_('n'): [numpy.int64(2**62), numpy.bool_(1), numpy.eye(1)]})"
    assert await shared_tree.ask(task, output_schema={}) == {"n": [2**62, True, [[1.0]]]}


@both_runtimes
@pytest.mark.slow
async def test_undecodable_bytes_are_survived_in_a_prompt_a_context_and_output(ask, runtime, tmp_path):
    cells = [Code("print(context); raise ValueError(context)"), Code("finish(context)")]
    assert await ask(cells, "caf\udce9", prompt="Read caf\udce9.txt", runtime=runtime) == "caf\udce9"
    assert (await cli("sessions", "export", ask.session.id, "--html", "-o", tmp_path / "page.html"))[0] == 0


@pytest.mark.slow
async def test_undecodable_bytes_are_survived_in_a_cells_calls(open_session):
    session = await open_session(model=ScriptedModel(lambda prompt: prompt.messages[0].text.split()[0]))
    for call in ("rlm.ask(text)", "rlm.llm(text)", "rlm.llm(text, system=text)", "rlm.ask(text, context={text: 1})"):
        assert await value(session, f"text = 'caf\\udce9'\nawait {call}") == "caf\\udce9"
    assert await value(session, "await rlm.map(text, [text])") == ["caf\\udce9"]


@both_runtimes
@pytest.mark.parametrize(
    ("code", "shown"),
    [
        ("print('   a  b\\n0  1  2')", "   a  b\n0  1  2"),
        ("for n in range(3): print(f'\\r{n}%', end='')\nprint('\\r\\ndone')", "2%\ndone"),
        ("print('\\x1b[31mred\\x1b[0m')", "red"),
    ],
)
@pytest.mark.slow
async def test_the_model_sees_what_a_person_would(ask, runtime, code, shown):
    await ask([Code(code), COUNT], runtime=runtime)
    assert ask.told == [shown]


@both_runtimes
@pytest.mark.slow
async def test_a_traceback_has_the_models_own_lines_only(ask, runtime):
    await ask([Code("import json\ndef read(): return json.loads('x')"), Code("read()"), COUNT], runtime=runtime)
    files = [line.strip() for line in ask.told[1].splitlines() if line.startswith("  File")]
    assert files == ['File "<cell 2>", line 1, in <module>', 'File "<cell 1>", line 2, in read']
    assert "def read(): return json.loads('x')" in ask.told[1]


@pytest.mark.slow
async def test_displayed_markdown_is_shown_as_its_text(ask):
    await ask([Code("from IPython.display import Markdown\nMarkdown('**3** words')"), COUNT])
    assert ask.told == ["**3** words"]


@pytest.mark.parametrize("code", ["%%bash\nsleep 60 &\necho started", "%%sh\nsleep 60 & echo started", "!sleep 60 & echo started"])  # fmt: skip
@pytest.mark.slow
async def test_a_shell_cell_ends_with_its_script(ask, code):
    await ask([Code(code), COUNT], cell_timeout_s=30)
    assert ask.told == ["started"]


@pytest.mark.slow
async def test_a_script_that_fails_says_so(ask):
    await ask([Code("%%bash\necho oops >&2; exit 3"), COUNT])
    assert ask.told[0].startswith("oops\n")
    assert ask.told[0].endswith("exit status 3.")


@pytest.mark.parametrize(
    "start", ["asyncio.run", "asyncio.get_event_loop().run_until_complete", "asyncio.new_event_loop().run_until_complete"]
)  # fmt: skip
@pytest.mark.slow
async def test_a_kernel_agent_can_start_a_loop_of_its_own(ask, start):
    first = f"import asyncio\nasync def main(): return (await host.model.info())['id']\nname = {start}(main())"
    assert await ask([Code(first), Code("finish([name, await main()])")]) == ["scripted:model"] * 2


@pytest.mark.slow
async def test_a_flood_of_unawaited_calls_leaves_half_of_the_budget_to_the_others(open_session):
    flood = "import asyncio\ntasks = [asyncio.create_task(rlm.llm('Hi.')) for _ in range(1500)]\n"
    flood += "await asyncio.wait(tasks); finish(str(tasks[-1].exception()))"
    model = ScriptedModel(lambda prompt: Code(prompt.messages[0].text) if prompt.with_tool else "Hello.")
    session = await open_session(model=model, budget={"calls": 1000}, kernel=False)
    assert "this agent's share is spent" in await session.ask(flood)
    assert 500 <= session.usage.calls <= 500 + 64
    assert await session.ask("finish(await rlm.llm('Hi.'))") == "Hello."


@pytest.mark.slow
async def test_a_context_that_does_not_fit_in_memory_is_refused_before_any_call(open_session):
    session = await open_session(model=obedient(), agents={"memory_mb": 300})
    code, _, message = await failure(session, "await rlm.ask('finish(1)', context='x' * 80_000_000 + '\\N{PENGUIN}')")
    assert (code, session.usage.calls) == ("start_failed", 0)
    assert "agents.memory_mb" in message
