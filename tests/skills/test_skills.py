"""Skills: found in folders, importable in every runtime, and reloaded in place."""

import pytest

from skill_folders import front, write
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


@pytest.mark.slow
async def test_hidden_files_and_links_stay_in_the_host(open_session, skills, tmp_path):
    (tmp_path / "secret").write_text("x")
    (skills / "set-goal" / "link").symlink_to(tmp_path / "secret")
    session = await open_session(skills=[skills])
    for name in (".env", "link", "../shout/shout.py"):
        assert (await failure(session, f"await host.skills.read(name='set-goal', file={name!r})"))[0] == "not_found"


@pytest.mark.slow
async def test_a_broken_skill_is_reported_and_breaks_nothing_else(open_session, skills):
    left_out = {
        "bare": ("No front matter.", "must begin with"),
        "wide": (front("wide").encode("utf-16"), "not UTF-8"),
        "quote": ("\n---\nname: quote\ndescription: 'open\n---\n", "line 4 of SKILL.md"),
        "twin": (front("prose"), "same name"),
    }
    flawed = {
        "colon": (front("colon", "Use when: always"), "put quotes"),
        "nameless": ("---\ndescription: x\n---", "`name`"),
        "syntax": (front("syntax"), "line 1"),
    }
    write(skills, {f"{name}/SKILL.md": text for name, (text, _) in (left_out | flawed).items()})
    write(skills, {"syntax/syntax.py": "def ("})
    session = await open_session(skills=[skills])
    status = await value(session, "await host_request('host.status')")
    for name, (_, cause) in (left_out | flawed).items():
        assert any(f"/{name} " in problem and cause in problem for problem in status["problems"]), name
    loaded = {skill["name"]: skill["description"] for skill in status["skills"]}
    assert loaded.keys() == {"prose", "set-goal", "shout", *flawed}
    assert loaded["colon"] == "Use when: always"
    assert await value(session, "import shout; shout('a')") == "A"


async def test_no_skill_shadows_a_module_and_each_has_its_own_siblings(open_session, tmp_path):
    for name in ("pytest", "email", "3d-print"):
        main = "import email.utils, utils, lib.deep\nfrom lib import deep as same\nX = utils.X + lib.deep.X + same.X"
        files = {"SKILL.md": front(name), "main.py": main, "utils.py": f"X = {name!r}", "lib/deep.py": "X = '.'"}
        write(tmp_path / name, files)
    session = await open_session(skills=[tmp_path])
    use = "import email, pytest, skill_email as a, skill_pytest as b, skill_3d_print as c"
    found = await value(session, f"{use}\nemail.message_from_string.__name__, pytest.raises.__name__, a.X, b.X, c.X")
    assert found == ("message_from_string", "raises", "email..", "pytest..", "3d-print..")


@pytest.mark.slow
async def test_reload_names_a_conversation_that_lacks_a_new_skill(open_session, tmp_path):
    (folder := tmp_path / "later").mkdir()
    session = await open_session(skills=[folder], model=obedient())
    await value(session, "await host.chat.open(name='chat')")
    assert "conversation" not in (await session.execute("%reload_skills")).transcript()
    write(folder, {"shout/SKILL.md": "---\nname: shout\ndescription: Shouts.\n---\n"})
    assert "lacks the present shout; `%%chat --new`" in (await session.execute("%reload_skills")).transcript()


@pytest.mark.slow
async def test_reload_renews_all_of_a_skill_or_says_what_it_could_not(open_session, skills):
    main = "from words import WORD\nclass Box: ...\ndef run(): return WORD\n"
    write(skills / "shout", {"shout.py": main + "def gone(): ...", "words.py": "WORD = 'one'"})
    session = await open_session(skills=[skills])
    await value(session, "import shout; from shout import WORD, gone, run; box = shout.Box()")
    write(skills / "shout", {"shout.py": main, "words.py": "WORD = 'two'"})
    said = (await session.execute("%reload_skills")).transcript()
    assert await value(session, "shout(), run(), hasattr(shout, 'gone')") == ("two", "two", False)
    assert "`gone` still has the old code" in said
    assert "`box` still has the old code" in said
    assert "`WORD` has changed in shout, and the variable has not" in said
    write(skills / "shout", {"words.py": "WORD = 'three'\n1 / 0"})
    said = (await session.execute("%reload_skills")).transcript()
    assert f"shout keeps its old code: ZeroDivisionError: division by zero ({skills}/shout/words.py, line 2)" in said
    assert await value(session, "shout()") == "two"
    write(skills / "shout", {"words.py": "WORD = 'four'"})
    await value(session, "%reload_skills")
    assert await value(session, "shout(), run()") == ("four", "four")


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
