"""What an agent has of skills: their folders, in the versions that its call chose."""

import pytest

from hostbridge import HostError
from skill_folders import front, write
from support import chatty, failure, obedient, value

SEEN = """
import importlib.util
finish([[skill["name"] for skill in await host.skills.list()], bool(importlib.util.find_spec("greet"))])
"""
GREET = "import greet\nfinish([greet.WORD, open('_skills/greet/word.txt').read()])"


def greeting(word):
    return {"SKILL.md": front("greet"), "greet.py": f"WORD = {word!r}", "word.txt": word}


@pytest.fixture
def folders(tmp_path):
    write(tmp_path / "v1", greeting("one"))
    write(tmp_path / "v2", greeting("two"))
    write(tmp_path / "other", {"SKILL.md": front("other")})
    return tmp_path


@pytest.mark.slow
@pytest.mark.parametrize("runtime", ["kernel", "sandbox"])
async def test_an_agent_has_the_skills_folder_without_its_evals(open_session, guest, tmp_path, runtime):
    files = {
        "SKILL.md": front("forms") + "See ./reference/fields.md, and run {baseDir}/scripts/fill.py.",
        "reference/fields.md": "Fields.",
        "assets/logo.bin": b"\xff\x00",
        "scripts/fill.py": "#!/usr/bin/env python3\nimport sys\nfrom marks import MARK\nprint(sys.argv[1] + MARK)",
        "scripts/marks.py": "MARK = '!'",
        "evals/evals.json": "the expected answers",
    }
    write(tmp_path / "forms", files)
    run = {
        "kernel": "ran = subprocess.check_output([folder + '/scripts/fill.py', 'a'], text=True)",
        "sandbox": """sys.argv = ['fill.py', 'a']; sys.path.insert(0, folder + '/scripts')
with contextlib.redirect_stdout(out := io.StringIO()): runpy.run_path(folder + '/scripts/fill.py', run_name='__main__')
ran = out.getvalue()""",
    }
    task = f"""import contextlib, io, os, re, runpy, subprocess, sys
text = await host.skills.read(name="forms")
folder = re.search("folder is (.*)", text)[1]
from scripts.marks import MARK
{run[runtime]}
finish([text, ran, sorted(os.listdir(folder)), open(folder + "/assets/logo.bin", "rb").read(), MARK,
        await host.skills.read(name="forms", file="./reference/fields.md"),
        sorted(await host.skills.files(name="forms"))])"""
    session = await open_session(model=obedient(), kernel=False)
    text, *found, sent = await session.ask(task, skills=[tmp_path / "forms"], runtime=runtime)
    assert found == ["a!\n", ["SKILL.md", "assets", "reference", "scripts"], b"\xff\x00", "!", "Fields."]
    assert "run _skills/forms/scripts/fill.py" in text
    assert sent == sorted(files.keys() - {"evals/evals.json"})


@pytest.mark.slow
async def test_two_versions_work_at_once_and_an_edit_reaches_the_next_call(open_session, folders):
    session = await open_session(model=obedient(), cwd=folders)
    both = f"import asyncio, pathlib\nawait asyncio.gather(*(rlm.ask({GREET!r}, skills=[one]) for one in {{}}))"
    assert await value(session, both.format("['v1', pathlib.Path('v2')]")) == [["one", "one"], ["two", "two"]]
    write(folders / "v1", greeting("uno"))
    write(folders / "v2", {"evals/evals.json": "{}"})
    assert await value(session, both.format("['./v1', './v2']")) == [["uno", "uno"], ["two", "two"]]
    records = "[(await child.record())['task']['skills'][0]['sha256'] for child in await rlm.list_subagents()]"
    one, two, edited, unedited = await value(session, records)
    assert len({one, two, edited}) == 3
    assert unedited == two


@pytest.mark.slow
async def test_children_inherit_and_an_agent_can_only_narrow(open_session, folders):
    model = obedient()
    session = await open_session(model=model, skills=[folders / "v1", folders / "other"], kernel=False)
    assert await session.ask(SEEN, skills=[]) == [[], False]
    assert "# Skills" not in model.prompts[-1].system
    assert await session.ask(f"finish(await rlm.ask({SEEN!r}, skills=['other']))") == [["other"], False]
    task = f"""codes = []
for wider in ("other", {str(folders / "v1")!r}):
    try:
        await rlm.ask("finish(1)", skills=[wider])
    except HostError as error:
        codes.append(error.code)
finish([codes, await rlm.ask({GREET!r})])"""
    assert await session.ask(task, skills=[folders / "v2"]) == [["not_found", "denied"], ["two", "two"]]


@pytest.mark.slow
async def test_a_skill_that_no_model_may_pick_is_given_only_by_name(open_session, folders):
    write(folders / "v1", {"SKILL.md": front("greet", "Greets.\ndisable-model-invocation: true")})
    session = await open_session(model=obedient(), kernel=False, skills=[folders / "v1", folders / "other"])
    assert await session.ask(SEEN) == [["other"], False]
    assert await session.ask(SEEN, skills=["greet"]) == [["greet"], True]


async def test_a_persons_run_cannot_name_a_folder(open_session, guest, folders):
    session = await open_session(model=obedient(), sandbox={"grants": ["rlm.*"]}, kernel=False)
    response = await session.sandbox.run(f"await rlm.ask('finish(1)', skills=[{str(folders / 'v1')!r}])")
    assert response.error.code == "denied"


async def test_a_call_with_a_skill_that_cannot_be_used_is_refused_with_the_cause(open_session, folders):
    write(folders / "bare", {"SKILL.md": "No front matter."})
    (folders / "empty").mkdir()
    session = await open_session(model=obedient(), kernel=False)
    causes = {"same name": ["v1", "v2"], "must begin": ["bare"], "no SKILL.md": ["empty"], "not exist": ["missing"]}
    for cause, names in causes.items():
        with pytest.raises(HostError, match=cause):
            await session.ask("finish(1)", skills=[folders / name for name in names])
    with pytest.raises(HostError, match="there is no skill 'greet'"):
        await session.ask("finish(1)", skills=["greet"])


@pytest.mark.slow
async def test_a_conversation_keeps_its_version_and_its_folder_is_none_of_its_files(open_session, folders):
    session = await open_session(model=chatty())
    await value(session, f"agent = await rlm.agent(skills=[{str(folders / 'v1')!r}])")
    await value(session, """await agent.send("path = '_skills/greet/word.txt'"); await agent.close()""")
    write(folders / "v1", greeting("uno"))
    assert await value(session, "await agent.send('finish(open(path).read())')") == "one"
    assert await value(session, "list(agent.files)") == []
    assert (await failure(session, "await host.skills.read(name='greet')"))[0] == "not_found"
