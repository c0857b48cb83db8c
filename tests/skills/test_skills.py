"""Skills: found in folders, importable in every runtime, and reloaded in place."""

import pytest

from support import failure, obedient, value

PACKAGE = """
from pathlib import Path
from IPython.display import display
from rlm import host_request
from .words import PREFIX

async def run(objective):
    reply = await host_request("goal.create", {"objective": PREFIX + objective})
    display({"text/plain": str(await host_request("goal.complete"))}, raw=True)
    return reply["goal"]["objective"] + Path(__file__).with_name("suffix.txt").read_text()
"""


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())


def front(name, description="Does a thing."):
    return f"---\nname: {name}\ndescription: {description}\n---\nThe long instructions.\n"


@pytest.fixture
def skills(tmp_path):
    files = {
        "set-goal/SKILL.md": front("set-goal", "Sets a goal."),
        "set-goal/.env": "SECRET=1",
        "set-goal/src/set_goal/__init__.py": PACKAGE,
        "set-goal/src/set_goal/words.py": "PREFIX = 'Goal: '",
        "set-goal/src/set_goal/suffix.txt": "!",
        "shout/skill.md": front("shout").replace("\n", "\r\n").encode("utf-8-sig"),
        "shout/shout.py": "def run(text):\r\n    return text.upper()".encode("utf-8-sig"),
        "prose/SKILL.md": front("prose"),
    }
    write(tmp_path / "skills", files)
    return tmp_path / "skills"


@pytest.mark.slow
async def test_a_skill_is_importable_and_callable_in_every_runtime(open_session, guest, skills):
    model = obedient()
    session = await open_session(model=model, skills=[skills])
    use = "import set_goal, shout\n{}(shout(await set_goal('map')))"
    assert await value(session, use.format("")) == "GOAL: MAP!"
    for runtime in ("kernel", "sandbox"):
        assert await session.ask(use.format("finish"), runtime=runtime) == "GOAL: MAP!"
    assert "- set-goal: Sets a goal." in model.prompts[0].system
    assert "long instructions" not in model.prompts[0].system
    assert await session.ask("finish(await host.skills.read(name='prose'))") == "The long instructions."


async def test_hidden_files_and_links_stay_in_the_host(open_session, skills, tmp_path):
    (tmp_path / "secret").write_text("x")
    (skills / "set-goal" / "link").symlink_to(tmp_path / "secret")
    session = await open_session(skills=[skills])
    for name in (".env", "link", "../shout/shout.py"):
        assert (await failure(session, f"await host.skills.read(name='set-goal', file={name!r})"))[0] == "not_found"


async def test_a_broken_skill_is_reported_and_breaks_nothing_else(open_session, skills):
    broken = {
        "bare/SKILL.md": ("No front matter.", "must begin with"),
        "colon/SKILL.md": (front("colon", "Use when: always"), "put quotes"),
        "wide/SKILL.md": (front("wide").encode("utf-16"), "not UTF-8"),
        "nameless/SKILL.md": ("---\ndescription: x\n---", "`name`"),
        "twin/SKILL.md": (front("prose"), "same name"),
        "syntax/SKILL.md": (front("syntax"), "line 1"),
        "json/SKILL.md": (front("json"), "another name"),
    }
    write(
        skills, {name: text for name, (text, _) in broken.items()} | {"syntax/syntax.py": "def (", "json/json.py": ""}
    )
    session = await open_session(skills=[skills])
    problems = (await value(session, "await host_request('host.status')"))["problems"]
    for name, (_, cause) in broken.items():
        assert any(f"/{name.partition('/')[0]} " in problem and cause in problem for problem in problems), name
    assert await value(session, "import shout; shout('a')") == "A"


@pytest.mark.slow
async def test_reload_picks_up_edits_and_keeps_variables(open_session, skills, tmp_path):
    source = "from hostbridge import handler\n@handler('version')\ndef version(): return {}"
    write(tmp_path, {"mine.py": source.format(1)})
    session = await open_session([tmp_path / "mine.py"], skills=[skills])
    await value(session, "import shout; kept = await host.version()")
    write(tmp_path, {"mine.py": source.format(2)})
    write(
        skills,
        {"shout/shout.py": "def run(text): return text * 2", "new/SKILL.md": front("new"), "new/main.py": "x = 3"},
    )
    await value(session, "%reload_skills")
    assert await value(session, "import new; kept, await host.version(), shout('a'), new.x") == (1, 2, "aa", 3)
    write(tmp_path, {"mine.py": "def ("})
    assert "SyntaxError" in (await session.execute("%reload_skills")).error.message
    assert await value(session, "await host.version()") == 2
