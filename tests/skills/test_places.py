"""Skills are found, and find their files, in the layouts that their authors chose."""

import pytest

from hostbridge.skills.catalog import Skills
from hostbridge.skills.places import Place, placed
from skill_folders import front, write
from support import obedient

PLACES = {"forms": Place("HERE", ["SKILL.md", "scripts/fill.py"])}


@pytest.mark.parametrize(
    "folder",
    [
        "${CLAUDE_SKILL_DIR}",
        "$CLAUDE_SKILL_DIR",
        "${CLAUDE_PLUGIN_ROOT}/skills/forms",
        "${CODEX_HOME:-$HOME/.codex}/skills/forms",
        "$HOME/.agents/skills/forms",
        "~/.claude/skills/forms",
        "/home/me/.claude/skills/forms",
        "skills/forms",
        "../forms",
        "{baseDir}/../forms",
    ],
)
def test_a_path_into_an_installed_skill_leads_to_its_folder(folder):
    text = 'cd "{0}"; `python {0}/scripts/fill.py`, or see [these]({0}/scripts/) and {0}/SKILL.md.'
    assert placed(text.format(folder), "HERE", PLACES) == text.format("HERE")


@pytest.mark.parametrize(
    "text",
    [
        "https://example.org/me/skills/forms/scripts/fill.py",
        "rm -r ~/.claude/skills/forms",
        ".claude/skills/other/scripts/fill.py",
        ".claude/skills/forms/scripts/new.py",
        "myskills/forms/scripts/fill.py",
    ],
)
def test_any_other_path_stays(text):
    assert placed(text, "HERE", PLACES) == text


@pytest.mark.slow
async def test_an_agent_follows_a_path_into_another_skill(open_session, tmp_path):
    files = {
        "skills/audit/SKILL.md": front("audit") + "Follow .claude/skills/house-style/rules.md",
        "skills/house-style/SKILL.md": front("style"),
        "skills/house-style/rules.md": "Be brief.",
    }
    write(tmp_path / "plugin", files)
    session = await open_session(model=obedient(), kernel=False, skills=[tmp_path / "plugin"])
    assert (await session.ask("finish(await host.skills.read(name='audit'))")).endswith("Follow _skills/style/rules.md")
    assert await session.ask("finish(open('_skills/style/rules.md').read())") == "Be brief."


def loaded(folder):
    skills = Skills(folder / "session", str(folder))
    skills.load([folder])
    return [skill.name for skill in skills.of()], skills.problems


@pytest.mark.parametrize(
    "folders",
    [["a", "b", "disabled/c"], ["a", "skills/b"], ["text/a", "tables/b"], ["skills/text/a", "skills/tables/b"]],
)
def test_the_nearest_skills_of_a_collection_are_found(tmp_path, folders):
    write(tmp_path, {f"{folder}/SKILL.md": front(folder[-1]) for folder in folders})
    names, problems = loaded(tmp_path)
    assert (sorted(names), problems) == (["a", "b"], [])


def test_a_folder_with_no_skill_is_reported(tmp_path):
    write(tmp_path, {"forms/SKILL.md.txt": front("forms")})
    assert loaded(tmp_path) == ([], [f"there is no SKILL.md in {tmp_path} or in a folder of it"])


@pytest.mark.parametrize("path", ["../shared/terms.md", ".claude/skills/shared/terms.md"])
def test_a_file_that_agents_will_not_get_is_reported(tmp_path, path):
    files = {
        "a/SKILL.md": f"{front('a')}See ../b/SKILL.md and {path}.",
        "b/SKILL.md": front("b"),
        "shared/terms.md": "",
    }
    write(tmp_path, files)
    names, (problem,) = loaded(tmp_path)
    assert names == ["a", "b"]
    assert "it names ../shared/terms.md, and agents get no file outside" in problem
