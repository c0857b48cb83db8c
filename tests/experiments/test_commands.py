"""`hostbridge eval` and `hostbridge measure`, against the scripted server."""

import json
import re

import pytest

from hostbridge import long_context_cases
from hostbridge.experiments import evals
from model_server import Refuse, Say
from support import cli

EVALS = {
    "skill_name": "totals",
    "evals": [
        {
            "id": 1,
            "prompt": "Total the sales.",
            "expected_output": "The total, in a file.",
            "files": ["evals/files/sales.csv"],
            "assertions": ["total.txt holds 7", "The answer is polite"],
        },
        {"id": 2, "prompt": "Draw the sales.", "expected_output": "A chart."},
    ],
}
GUEST = "--model", "anthropic:claude-sonnet-4-6", "--set", "agents.runtime=sandbox"


@pytest.fixture
def skill(tmp_path):
    (folder := tmp_path / "totals" / "evals" / "files").mkdir(parents=True)
    (folder / "sales.csv").write_text("3\n4\n")
    (folder.parent / "evals.json").write_text(json.dumps(EVALS))
    (tmp_path / "totals" / "SKILL.md").write_text(
        "---\nname: totals\ndescription: Adds up sales.\n---\nAdd the lines.\n"
    )
    return tmp_path / "totals"


def worker_and_judge(asked):
    def verdicts(*passed):
        return {str(at): {"evidence": "I looked.", "passed": one} for at, one in enumerate(passed, 1)}

    if asked.task.startswith("Grade") and "Draw the sales" in asked.task:
        return Say(code=f"assert context == {{'out/chart.png': b'\\0png'}}; finish({verdicts(True)})")
    if asked.task.startswith("Grade"):
        return json.dumps(verdicts('"total.txt": "7"' in asked.task, "please" in asked.task))
    if asked.task.startswith("Draw"):
        return Say(code="import os; os.mkdir('out'); open('out/chart.png', 'wb').write(b'\\0png'); finish('Drawn.')")
    total = "sum(map(int, open('evals/files/sales.csv')))" if "Adds up sales" in asked.system else "0"
    return Say(code=f"open('total.txt', 'w').write(str({total})); finish('Done.')")


@pytest.mark.slow
async def test_a_skills_evals_run_with_and_without_it_and_go_on_after_an_outage(guest, server, skill):
    server.script = lambda asked: Refuse(401) if "Total the sales" in asked.task[20:] else worker_and_judge(asked)
    code, _, err = await cli("eval", skill, *GUEST)
    assert code == 2, err
    assert "Run the same command again" in err

    server.script, before = worker_and_judge, len(server.requests)
    code, out, err = await cli("eval", skill, *GUEST)
    assert len(server.requests) - before == 2, "only the two gradings that had failed"
    assert code == 1, err
    assert "the pass rate with the skill is 0.750" in err
    assert "FAILED 1: The answer is polite (I looked.)" in out
    folder = skill.with_name("totals-workspace") / "iteration-2"
    summary = json.loads((folder / "benchmark.json").read_text())["run_summary"]
    assert [summary[side]["pass_rate"]["mean"] for side in ("without_skill", "with_skill")] == [0.5, 0.75]
    assert summary["delta"]["pass_rate"] == 0.25
    assert [(file.name, file.read_text()) for file in (folder / "eval-1/with_skill/outputs").iterdir()] == [
        ("total.txt", "7")
    ]
    assert (folder / "eval-2/without_skill/outputs/out/chart.png").read_bytes() == b"\0png"
    grading = json.loads((folder / "eval-1/with_skill/grading.json").read_text())
    assert grading["summary"] == {"passed": 1, "failed": 1, "total": 2, "pass_rate": 0.5}

    assert (await cli("eval", skill / "SKILL.md", *GUEST, "--min-pass-rate", "0.75"))[0] == 0


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_evals_as_other_tools_save_them_are_the_same_cases(skill, encoding):
    clean = evals.cases(skill)
    text = json.dumps(EVALS, indent=2).replace("assertions", "expectations").replace("evals/files/", r"evals\\files\\")
    text = text.replace('"The answer is polite"', '{"text": "The answer is polite", "type": "llm"}')
    text = text.replace('"files"', '"Files"').replace("expected_output", "expectedOutput")
    (skill / evals.FILE).write_text(text, encoding, newline="\r\n")
    assert evals.cases(skill) == clean


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('{"evals": [],}', "is not JSON.*line 1"),
        ('{"evals": [{"question": "x"}]}', r"evals.*0.*prompt"),
        ('{"evals": [{"prompt": "x"}]}', "nothing to grade by"),
        ('{"evals": [{"prompt": "x", "expected_output": "y", "files": ["gone.csv"]}]}', "there is no .*gone.csv"),
        ('{"evals": [{"prompt": "x", "expected_output": "y", "files": ["../private"]}]}', "not inside the skill"),
        ('{"evals": [{"prompt": "x", "expected_output": "y", "files": ["link"]}]}', "not inside the skill"),
    ],
)
def test_a_mistake_in_the_evals_is_named(skill, text, words):
    (private := skill.parent / "private").write_text("not the skill's")
    (skill / "link").symlink_to(private)
    (skill / evals.FILE).write_text(text)
    with pytest.raises(ValueError, match=words):
        evals.cases(skill)


# Reads each complaint by its own words, which the generator's labels have no part in.
SOLVER = r"""
import re
def solve(prompt, context):
    marks = {"billing": "twice|paid|voucher|tax|owed", "login": "refused|throws|code by|locked|reset|unknown", "damage": "pieces|long crack|deep dent|crushed|soaked|snapped"}
    rows = [line.split(" | ") for line in context.splitlines()]
    topic = lambda text: next((name for name, words in marks.items() if re.search(words, text.split(", but ")[-1])), "delivery")
    if found := re.search(r"customer (C\d+) give", prompt):
        return next(int(text[-6:-1]) for _, who, text in rows if who == found[1] and "door code" in text)
    if found := re.search(r"tickets are about (\w+)", prompt):
        return sum(topic(text) == found[1] for *_, text in rows)
    first, second = re.search(r"earlier one about (\w+) and the later one about (\w+)", prompt).groups()
    return sum(a[0] < b[0] and a[1] == b[1] and topic(a[2]) == first and topic(b[2]) == second for a in rows for b in rows)
"""


def test_the_generated_answers_are_what_a_reader_of_the_text_finds():
    exec(SOLVER, names := {})
    cases = long_context_cases(count=4, lines=300, seed=3)
    assert [names["solve"](case["prompt"], case["context"]) for case in cases] == [case["expected"] for case in cases]
    assert len({case["expected"] for case in cases}) > 9
    assert cases == long_context_cases(count=4, lines=300, seed=3) != long_context_cases(count=4, lines=300, seed=4)
    assert not re.search("billing|delivery|login|damage", "".join(case["context"] for case in cases))


@pytest.mark.slow
async def test_measure_compares_prompts_and_depths_in_one_command(guest, server, tmp_path):
    def script(asked):
        solved = f"{SOLVER}\nfinish(solve({asked.task!r}, context))"
        return Say(code=solved if "Read every line." in asked.system else "finish(-1)")

    server.script = script
    (tmp_path / "care.txt").write_text("\ufeffRead every line.\r\n")
    options = ["--instructions=care.txt", "--depth=0", "--depth=2", "--cases=1", "--lines=50", "-o", "out"]
    code, out, err = await cli("measure", *GUEST[2:], "--set", f"model={GUEST[1]}", *options, cwd=tmp_path)
    assert code == 0, err
    assert re.search(r"care.txt, depth 2 vs plain, depth 0 +\+1\.000", out), out
    assert "care.txt, depth 0, pairs: 1 of 1" in out
    assert len((tmp_path / "out/rows.jsonl").read_text().splitlines()) == 12
