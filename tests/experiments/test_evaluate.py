"""`rlm.evaluate` and `Session.evaluate`, on real runtimes with a scripted model."""

import asyncio
import json
import re

import pandas as pd
import pytest
from pydantic import BaseModel, field_validator
from pydantic_evals import Case, Dataset
from pydantic_evals.evaluators import Contains, EqualsExpected, MaxDuration

from hostbridge import HostError, ModelError, Session
from hostbridge.testing import Code, ScriptedModel
from support import obedient, until, value

GUEST = {"runtime": "sandbox"}
SUMS = [{"prompt": "Add them.", "context": [n, n], "expected": 2 * n} for n in range(4)]
VARIANTS = {"sloppy": {}, "careful": {"instructions": "Be careful."}}


def adder(prompt):
    """It multiplies unless told to be careful, which is right for 0 and 2."""
    return Code("finish(sum(context))" if "Be careful." in prompt.system else "finish(context[0] * context[1])")


def scores(report, variant):
    return [row["score"] for row in report.rows if row["variant"] == variant]


@pytest.fixture
async def opened(guest, open_session, tmp_path):
    return lambda model, **more: open_session(model=model, agents=GUEST, cwd=tmp_path, kernel=False, **more)


async def test_every_case_meets_every_variant_and_the_report_pairs_them(opened, tmp_path):
    session = await opened(ScriptedModel(adder))
    report = await session.evaluate(SUMS, VARIANTS, repeats=2)
    assert scores(report, "sloppy") == [1, 1, 0, 0, 1, 1, 0, 0]
    assert [(row["case"], row["repeat"], row["answer"]) for row in report.rows[-3:]] == [
        (2, 1, 4),
        (3, 0, 6),
        (3, 1, 6),
    ]
    assert {name: one["mean"] for name, one in report.summary.items()} == {"sloppy": 0.5, "careful": 1}
    assert report.summary["careful"]["low"] == pytest.approx(0.5101, abs=1e-4)  # of 4 cases, not of 8 trials
    assert [report.differences["careful"][key] for key in ("mean", "wins", "losses", "ties")] == [0.5, 2, 0, 2]
    assert report.disagreements == [1, 3]
    assert sum(row["tokens"] for row in report.rows) == session.usage.tokens
    assert min(row["seconds"] for row in report.rows) > 0
    assert (await report.rows[0]["child"].record())["cells"][0]["code"] == "finish(context[0] * context[1])"
    assert re.search(r"careful vs sloppy +\+0\.500 .* no clear difference", repr(report))
    assert report.to_pandas().groupby("variant").score.sum().to_dict() == {"careful": 8, "sloppy": 4}
    report.to_jsonl(tmp_path / "rows.jsonl")
    assert pd.read_json(tmp_path / "rows.jsonl", lines=True).child[0] == report.rows[0]["child"].rlm_child_id
    again = await session.evaluate(SUMS, VARIANTS, repeats=2)
    assert session.usage.calls == 32, again.notes


@pytest.mark.slow
async def test_a_cell_shows_progress_and_then_the_transcripts_of_the_disagreements(guest, open_session):
    session = await open_session(model=ScriptedModel(adder), agents=GUEST)
    cases = [*SUMS[:2], SUMS[3] | {"name": "<script>alert(1)</script>"}]
    cell = await session.execute(f"await rlm.evaluate({cases}, {VARIANTS})")
    progress, html = (output["data"]["text/html"] for output in cell.outputs)
    assert "6 completed" in progress
    assert "The variants disagree on 2 cases" in html
    assert html.count("finish(context[0] * context[1])") == 2
    assert "<script>" not in html


async def test_a_failed_trial_is_a_row_and_never_beats_an_answer(opened):
    session = await opened(obedient())
    cases = [{"prompt": "finish(7)"}, {"prompt": "1 / 0"}, {"prompt": "finish('seven')"}]
    report = await session.evaluate(cases, score=lambda answer, case: -abs(answer - 10))
    assert scores(report, "default") == [-3, -3, -3]
    assert "ZeroDivisionError" in report.rows[1]["error"]
    assert report.rows[2]["error"].startswith("the score function failed: TypeError")
    assert report.summary["default"]["failed"] == 2
    assert not report.is_complete
    calls = session.usage.calls
    assert scores(await report.rescore(lambda answer, case: len(str(answer))), "default") == [1, 0, 5]
    assert session.usage.calls == calls


@pytest.mark.parametrize("restart", [False, True])
async def test_a_stopped_experiment_goes_on_without_paying_twice(guest, open_session, tmp_path, restart):
    go_on = asyncio.Event()

    async def script(prompt):
        task, step = prompt.messages[0].text.split()[0], sum(one.role == "assistant" for one in prompt.messages)
        if task == "slow" and step:
            await go_on.wait()
        steps = {"quick": ["open('out.txt', 'w').write('x'); finish(1)"], "slow": ["print(2)", "finish(2)"]}
        return Code(steps.get(task, ["print(0)"] * 9)[step])

    cases = [{"prompt": name, "expected": answer} for name, answer in (("quick", 1), ("slow", 2), ("lost", 3))]
    model = ScriptedModel(script)
    settings = {"model": model, "agents": GUEST, "cwd": tmp_path, "kernel": False}
    session = await open_session(**settings)
    running = asyncio.create_task(session.evaluate(cases, max_turns=2))
    children = session._host.tree.person.children.values()
    await until(lambda: [child.status for child in children] == ["completed", "running", "failed"])
    await until(lambda: len(model.prompts) == 5)
    running.cancel()
    await asyncio.wait([running])
    if restart:
        await session.__aexit__()
        session = await open_session(**settings)
    go_on.set()
    report = await session.evaluate(cases, max_turns=2)
    assert len(model.prompts) == 6  # the step that was cut off; the agent that ran out of turns has had its chance
    assert scores(report, "default") == [1, 1, 0]
    assert "2 of the 3 trials are from an earlier run" in report.notes[0]
    assert [(row["name"], row["expected"], row["resumed"]) for row in report.rows] == [
        ("case-0", 1, False),
        ("case-1", 2, True),
        ("case-2", 3, False),
    ]
    assert "1 trial went on after a stop" in report.notes[1]
    assert "The costs include an estimate" in report.notes[2]
    assert [row["child"].usage.calls for row in report.rows[::2]] == [1, 2]
    assert report.rows[1]["tokens"] > 2.5 * report.rows[0]["tokens"]
    assert [file.read_text() for file in report.rows[0]["child"].files] == ["x"]
    assert await report.rows[0]["child"].result() == 1
    assert "print(0)" in report.to_html()
    await session.evaluate(cases, max_turns=2, fresh=True)
    assert len(model.prompts) == 11


async def test_a_judges_verdicts_are_kept_until_the_judge_changes(opened):
    outage = {"Judge 2"}

    def script(prompt):
        if prompt.with_tool:
            return Code("finish(context)")
        if prompt.messages[0].text in outage:
            raise ModelError("the judge is away")
        return "yes"

    session = await opened(model := ScriptedModel(script))
    cases = [{"prompt": "Echo.", "context": n} for n in (1, 2, 3)]

    def judge(word):
        async def score(answer, case):
            return await session.llm(f"Judge {answer}") == word

        return score

    assert scores(await session.evaluate(cases, score=judge("no")), "default") == [0, 0, 0]
    assert scores(await session.evaluate(cases, score=judge("yes")), "default") == [1, 0, 1]
    outage.clear()
    model.prompts.clear()
    assert scores(await session.evaluate(cases, score=judge("yes")), "default") == [1, 1, 1]
    assert [prompt.messages[0].text for prompt in model.prompts] == ["Judge 2"]


async def test_a_variants_budget_is_each_trials_and_the_calls_is_the_whole_experiments(opened):
    session = await opened(ScriptedModel([Code("print(1)"), Code("finish(1)")]))
    cases = [{"prompt": f"Task {n}", "expected": 1} for n in range(3)]
    report = await session.evaluate(cases, {"poor": {"budget": {"calls": 1}}, "rich": {"budget": {"calls": 2}}})
    assert (scores(report, "poor"), scores(report, "rich"), report.is_complete) == ([0] * 3, [1] * 3, True)
    before = session.usage.calls
    report = await session.evaluate(cases, {"a": {}, "b": {"temperature": 0}}, budget={"calls": 7})
    assert session.usage.calls - before == 7
    assert report.notes[0].startswith("Incomplete: 5 trials failed")
    report = await session.evaluate(cases, {"a": {}, "b": {"temperature": 0}}, budget={"calls": 7})
    assert session.usage.calls - before == 12
    assert scores(report, "a") + scores(report, "b") == [1] * 6


async def test_a_trial_cannot_see_or_reach_another(opened):
    session = await opened(obedient())
    look = (
        "finish([(await host.agent_observe.list())['total'], len((await host.agent_message.list_agents())['agents'])])"
    )
    peek = "try:\n    await host.agent_observe.recent(target='default/case-0')\nexcept HostError as error:\n    finish(error.code)"
    report = await session.evaluate([{"prompt": look, "expected": (1, 1)}, {"prompt": peek, "expected": "not_found"}])
    assert scores(report, "default") == [1, 1], report.rows


@pytest.mark.slow
async def test_tables_files_and_models_go_through_an_experiment(open_session, tmp_path):
    class Even(BaseModel):
        number: int

        @field_validator("number")
        @classmethod
        def is_even(cls, number):
            assert number % 2 == 0, "it is odd"
            return number

    def script(prompt):
        first = prompt.messages[0].text.partition("\n")[0]
        return Code(first if len(prompt.messages) == 1 else "finish({'number': 4})")

    (tmp_path / "in.txt").write_text("inside")
    frame = pd.DataFrame({"a": [1, 2]})
    cases = [
        {"prompt": "finish(context * 2)", "context": frame, "expected": frame * 2},
        {"prompt": "finish(open('in.txt').read())", "files": [tmp_path / "in.txt"], "expected": "inside"},
        {"prompt": "finish({'number': 3})", "output_schema": Even, "expected": {"number": 4}},
    ]
    session = await open_session(model=ScriptedModel(script), kernel=False)
    report = await session.evaluate(cases)
    assert scores(report, "default") == [1, 1, 1], report.rows
    assert sum(row["tokens"] for row in report.rows) == session.usage.tokens
    answers = [json.loads(line)["answer"] for line in report.to_jsonl().splitlines()]
    assert answers == [{"columns": ["a"], "index": [0, 1], "data": [[2], [4]]}, "inside", {"number": 4}]


async def test_a_pydantic_evals_dataset_is_scored_by_its_own_evaluators(opened):
    session = await opened(obedient())
    cases = [
        Case(name="right", inputs="finish('Paris')", expected_output="Paris"),
        Case(
            inputs={"prompt": "finish(context)", "context": "Rome"}, expected_output="Oslo", evaluators=[Contains("om")]
        ),
    ]
    dataset = Dataset(name="capitals", cases=cases, evaluators=[EqualsExpected(), MaxDuration(1e-6)])
    report = await session.evaluate(dataset)
    assert scores(report, "default") == pytest.approx([1 / 2, 1 / 3])
    assert report.rows[0]["child"].name == "default/right"


async def test_answers_that_miss_only_by_their_type_are_pointed_out(opened):
    session = await opened(ScriptedModel(["42."]))
    report = await session.evaluate([{"prompt": "What is 6 times 7?", "expected": 42}])
    assert "as '42.' for 42" in report.notes[0]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"cases": []}, "no cases"),
        ({"cases": ["What?"]}, "case 0 is a str"),
        ({"cases": [{"question": "What?", "expected": 1}]}, "its keys are question"),
        ({"cases": [{"prompt": "What?", "Context": "x", "expected": 1}]}, "'Context' and no 'context'"),
        ({"cases": [*SUMS, {"prompt": "What?"}]}, 'case 4 has no "expected"'),
        ({"cases": [SUMS[0] | {"files": {"../x": b""}}]}, "no name inside the working folder"),
        ({"variants": ["a", "b"]}, "names with options"),
        ({"variants": {"a": {}, "b": {"instruction": "x"}}}, '^there is no option "instruction"$'),
        ({"repeat": 2}, "did you mean 'repeats'"),
        ({"cases": pd.DataFrame({"prompt": ["a", "b"], "expected": [1, None]})}, 'case 1 has no "expected"'),
        ({"variants": {"a": {}, "b": {"model": "other"}}}, "the variant 'b'"),
        ({"variants": {"a": {"prompt": "x"}}}, "both have a prompt"),
        ({"score": lambda answer: 1}, r"function of \(answer, case\)"),
        ({"repeats": 0}, "repeats"),
        ({"repeats": 10**9}, "may have 20,000"),
    ],
)
async def test_a_mistake_is_named_before_anything_is_paid_for(shared_tree, arguments, words):
    before = shared_tree.usage.calls
    with pytest.raises((TypeError, ValueError, HostError), match=words):
        await shared_tree.evaluate(**{"cases": SUMS} | arguments)
    assert shared_tree.usage.calls == before


async def test_an_agent_cannot_run_an_experiment(shared_tree):
    code = "try:\n    await rlm.evaluate([])\nexcept HostError as error:\n    finish(error.code)"
    assert await value(shared_tree, f"await rlm.ask({code!r}, runtime='sandbox')") == "denied"


async def test_it_needs_an_open_session():
    with pytest.raises(RuntimeError, match="async with"):
        await Session().evaluate(SUMS)


@pytest.mark.slow
async def test_each_variant_has_its_own_tools_from_a_program_and_from_a_cell(opened):
    session = await opened(ScriptedModel([Code("finish(combine(*context))")]))
    variants = (
        "{'adds': {'tools': {'combine': lambda a, b: a + b}}, 'multiplies': {'tools': {'combine': lambda a, b: a * b}}}"
    )
    report = await session.evaluate(SUMS, eval(variants))
    assert (scores(report, "adds"), scores(report, "multiplies")) == ([1, 1, 1, 1], [1, 0, 1, 0])
    means = f"[one['mean'] for one in (await rlm.evaluate({SUMS}, {variants})).summary.values()]"
    assert await value(session, means) == [1, 0.5]


@pytest.mark.slow
async def test_kept_trials_are_not_used_once_a_tool_or_what_it_uses_is_edited(opened):
    session = await opened(ScriptedModel([Code("finish(price(context))")]))
    cases = [
        {"prompt": "Go.", "context": item, "expected": 4} for item in ("tea", "unknown")
    ]  # one fails, so all is kept
    run = f"(await rlm.evaluate({cases}, {{'a': {{'tools': [price]}}}}, max_turns=1)).rows[0]['answer']"
    tool = "def price(item):\n    asked.append(item)\n    return taxed(PRICES[item])"
    for edit, answer, calls in (
        (f"asked, PRICES = [], {{'tea': 2}}\ndef taxed(net): return net * 2\n{tool}", 4, 2),
        (f"{tool}  # the same", 4, 2),
        ("def taxed(net): return net * 3", 6, 4),
        ("PRICES['tea'] = 5", 15, 6),
        (f"{tool} + 1", 16, 8),
    ):
        assert (await value(session, f"{edit}\n{run}"), session.usage.calls) == (answer, calls)


async def test_an_edit_to_one_variant_keeps_the_trials_of_the_others(guest, open_session, tmp_path):
    model = ScriptedModel(lambda prompt: Code("print(0)" if "lost" in prompt.messages[0].text[:9] else "finish(1)"))
    session = await open_session(model=model, agents=GUEST, cwd=tmp_path, kernel=False)
    cases = [{"prompt": prompt, "expected": 1} for prompt in ("quick", "lost")]  # a failed row keeps it all

    async def trials(wording):
        report = await session.evaluate(cases, {"a": {}, "twin": {}, "b": {"instructions": wording}}, max_turns=1)
        return [row["child"].rlm_child_id for row in report.rows]

    first, second = await trials("Old."), await trials("New.")
    assert second[:4] == first[:4]
    assert len({*first, *second}) == len(model.prompts) == 8


@pytest.mark.parametrize(
    ("limit", "words"), [({"max_turns": 4}, "in 4 model calls"), ({"budget": {"calls": 4}}, "budget")]
)
async def test_a_stop_gives_a_trial_no_further_steps(guest, open_session, tmp_path, limit, words):
    async def script(prompt):
        if len(model.prompts) == 3:
            await asyncio.Future()
        return Code(f"print({len(model.prompts)})")

    session = await open_session(model=(model := ScriptedModel(script)), agents=GUEST, cwd=tmp_path, kernel=False)
    running = asyncio.create_task(session.evaluate(SUMS[:1], {"a": limit}))
    await until(lambda: len(model.prompts) == 3)
    running.cancel()
    await asyncio.wait([running])
    (row,) = (await session.evaluate(SUMS[:1], {"a": limit})).rows
    assert words in row["error"]
    assert len(model.prompts) == 5  # with the one that was cut off


@pytest.mark.slow
async def test_kept_trials_are_not_used_under_another_prompt_or_other_limits(guest, open_session, tmp_path):
    (tmp_path / "own").mkdir()
    (tmp_path / "own/task.j2").write_text("Do it.")
    model, paid = ScriptedModel([Code("print(0)")]), []
    for agents in (
        {},
        {"max_live": 3},
        {"prompt": "short"},
        {"max_output_chars": 500},
        {"templates": tmp_path / "own"},
    ):
        session = await open_session(model=model, agents=GUEST | agents, cwd=tmp_path, kernel=False)
        await session.evaluate(SUMS[:1], max_turns=1)
        paid.append(len(model.prompts))
    assert paid == [1, 1, 2, 3, 4]


@pytest.mark.parametrize("call", ["ask_for_it()", "await rlm.llm('Rate?')", "await rlm.ask('Rate?')"])
async def test_a_trial_that_fails_of_an_outage_below_it_is_run_again(opened, call):
    def script(prompt):
        if not prompt.messages[0].text.startswith("Rate?"):
            return Code(f"{call}; finish(1)")
        if is_down:
            raise ModelError("The provider is down.")
        return "High."

    async def ask_for_it():
        return await session.llm("Rate?")

    session, outcomes = await opened(ScriptedModel(script)), []
    for is_down in (True, False):  # noqa: B007
        report = await session.evaluate([{"prompt": "Go.", "expected": 1}], max_turns=1, tools=[ask_for_it])
        outcomes.append((report.is_complete, report.rows[0]["score"]))
    assert outcomes == [(False, 0), (True, 1)]
