"""A session's page, in headless Chromium."""

import contextlib
import shutil
import sqlite3
import stat
import sys
from pathlib import Path
from types import SimpleNamespace

import nbformat
import pytest

import skill_folders
from hostbridge import ModelError, Session
from hostbridge.reports import export
from hostbridge.reports import page as pages
from hostbridge.reports.outline import outline
from hostbridge.reports.record import Record
from hostbridge.store.database import Database
from hostbridge.store.history import History
from hostbridge.testing import Code, ScriptedModel
from lab import expect, needs_chromium, playwright
from support import ROOT, cli

pytestmark = [pytest.mark.slow, needs_chromium]

HOSTILE = "</script><script>window.ran = 1</script><img src=x onerror='window.ran = 1'><!--"
STEPS = [
    "await rlm.llm([f'Line {n}.' for n in range(150)], system='Be brief.', return_exceptions=True)",
    f"await rlm.map('Sort it.', ['apple', 'broken 1', 'broken 22', 'clumsy', {HOSTILE!r}], return_exceptions=True); finish('sorted')",
]


def script(prompt):
    task, step = prompt.messages[0].text, sum(message.role == "assistant" for message in prompt.messages)
    if task == "Line 140.":
        raise ModelError("the content filter stopped it", "refused")
    if not prompt.with_tool:
        return f"Reply to {task}"
    if task.startswith("Root"):
        return Code(STEPS[step])
    if "broken" in task:
        raise ModelError(f"the prompt has {len(task)} tokens too many")
    return Code("{}['absent']" if "clumsy" in task and not step else "print(context[::-1]); finish(context)")


def written(session_id, path, agent_id=None):
    with contextlib.closing(Database()) as database:
        history = History(database)
        return pages.write(history, history.find(session_id), path, agent_id)


@pytest.fixture(scope="module")
async def recorded(guest, tmp_path_factory):
    async with Session(model=ScriptedModel(script), kernel=False, agents={"runtime": "sandbox"}) as session:
        await session.ask("Root.")
        ids = {agent.name: agent.id for agent in session.roots[0].subtree()}
    return SimpleNamespace(id=session.id, ids=ids, path=written(session.id, tmp_path_factory.mktemp("p") / "page.html"))


@pytest.fixture(scope="module")
async def browser():
    async with playwright.async_playwright() as driver:
        browser = await driver.chromium.launch(executable_path=shutil.which("chromium"), args=["--disable-quic"])
        yield browser
        await browser.close()


@pytest.fixture
async def page(browser, recorded):
    page, complaints = await browser.new_page(offline=True, viewport={"width": 1300, "height": 900}), []
    page.on("pageerror", lambda error: complaints.append(error.stack))
    page.on("request", lambda request: request.url.startswith("file:") or complaints.append(request.url))
    await page.goto(recorded.path.as_uri())
    yield page
    await page.close()
    assert complaints == []


def names(page):
    return page.get_by_role("listitem").locator(".name")


async def test_it_opens_on_the_totals_and_the_failures_by_cause(page):
    await expect(page.locator(".tile").first).to_have_text("6 agents")
    await expect(page.locator(".tile.bad")).to_have_text("2 failed")
    await expect(page.locator(".cause b")).to_have_text(["2 failed agents", "1 unanswered prompt", "1 failed cell"])
    await expect(page.get_by_role("listitem").nth(1)).to_contain_text("apple")
    await expect(page.locator(".cause .example").nth(1)).to_have_text("item-2 broken 22")
    await page.locator(".cause .example").nth(2).click()
    await expect(page.locator(".wanted pre")).to_have_text(["Line 140.", "refused: the content filter stopped it"])


async def test_search_and_filters_narrow_the_tree(page):
    await page.get_by_label("Search").fill("ELPPA")  # only in a cell's output
    await expect(names(page)).to_have_text(["item-0"])
    await expect(page.locator(".canvas mark")).to_have_text("elppa")
    await page.get_by_label("Search").fill("reply to line 77.")
    await names(page).click()
    await expect(page.locator(".step b")).to_have_text(["Cell 1", "Plain call 79"])
    await page.get_by_label("Search").fill("(")
    await page.get_by_label("Search").fill("")
    await page.get_by_label("Status").select_option("failed")
    await expect(names(page)).to_have_text(["item-1", "item-2"])


async def test_a_bar_leads_to_its_prompt_and_reply(page, recorded):
    await page.get_by_role("listitem").filter(has_text="item-3").locator(".bar.call").nth(1).click()
    await expect(page.locator(".wanted pre")).to_contain_text(["KeyError: 'absent'", "finish(context)"])
    await page.goto(f"{recorded.path.as_uri()}#{recorded.ids['root']}/call/131")
    await expect(page.locator(".wanted pre")).to_have_text(["Be brief.", "Line 129.", "Reply to Line 129."])
    await expect(page.locator(".wanted")).to_be_in_viewport()


async def test_a_models_text_stays_text_and_the_page_can_fetch_nothing(page, recorded):
    await page.goto(f"{recorded.path.as_uri()}#{recorded.ids['item-4']}")
    await expect(page.locator("aside pre").first).to_have_text(HOSTILE)
    assert await page.evaluate("[window.ran, document.images.length]") == [None, 0]
    assert await page.evaluate("fetch('data:,x').then(() => 'fetched', () => 'refused')") == "refused"


async def test_with_2000_agents_only_the_rows_in_view_are_drawn(page, recorded, tmp_path, monkeypatch):
    original = Database().path
    monkeypatch.setenv("HOSTBRIDGE_HOME", str(tmp_path))
    with contextlib.closing(sqlite3.connect(original)) as source, contextlib.closing(sqlite3.connect(Database().path, isolation_level=None)) as store:  # fmt: skip
        source.backup(store)
        copies = "SELECT 'agent-' || i, session_id, parent_id, 'copy-' || i, task, status, deleted, started, ended, answer, error FROM n, agents WHERE id = ?"
        store.execute(f"WITH n(i) AS (SELECT 1 UNION SELECT i + 1 FROM n WHERE i < 2000) INSERT INTO agents {copies}", [recorded.ids["item-1"]])  # fmt: skip
    await page.goto(written(recorded.id, tmp_path / "many.html", "agent-1500").as_uri())
    await expect(page.locator("aside h2")).to_contain_text("copy-1500")
    await expect(page.locator(".row.open")).to_be_in_viewport()
    assert await names(page).count() < 60
    await page.get_by_role("button", name="List all 2,000").click()
    await page.locator(".list").evaluate("list => list.scrollTop = 1e9")
    await expect(names(page).last).to_have_text("copy-2000")


async def test_a_session_of_the_first_format_has_a_page(page, tmp_path, monkeypatch):
    monkeypatch.setenv("HOSTBRIDGE_HOME", str(shutil.copytree(ROOT / "tests/formats/store-1", tmp_path / "home")))
    await page.goto(written("last", tmp_path / "old.html").as_uri())
    await page.locator(".bar.call").first.click()
    await expect(page.locator(".wanted")).to_contain_text("did not record its prompt")


async def test_view_opens_the_browser_on_an_agent_or_prints_the_path(recorded, tmp_path):
    (browser := tmp_path / "browser").write_text(f"#!{sys.executable}\nimport sys; open({str(tmp_path / 'opened')!r}, 'w').write(sys.argv[1])")  # fmt: skip
    browser.chmod(0o700)
    _, out, err = await cli("sessions", "view", recorded.id, "--agent", "item-2", env={"BROWSER": str(browser)})
    assert (tmp_path / "opened").read_text() == f"{Path(out.strip()).as_uri()}#{recorded.ids['item-2']}", err
    assert stat.S_IMODE(Path(out.strip()).stat().st_mode) == 0o600
    headless = dict.fromkeys(("BROWSER", "DISPLAY", "WAYLAND_DISPLAY"), "")
    code, again, err = await cli("sessions", "view", recorded.id, env=headless)
    assert (code, again) == (0, out)
    assert "No browser" in err
    assert "no agent matches" in (await cli("sessions", "view", recorded.id, "--agent", "nobody"))[2]


async def test_an_experiments_failures_and_low_scores_are_in_every_form_of_the_record(page, tmp_path):
    def answer(prompt):
        return Code("pass" if "Dither." in prompt.system else "finish(context[0] * context[1])")

    skill_folders.write(tmp_path, {"sums/SKILL.md": skill_folders.front("sums")})
    cases = [{"name": name, "prompt": "Add.", "context": [n, n], "expected": 2 * n} for name, n in (("two", 2), ("six", 6))]  # fmt: skip
    variants = {
        "v1": {"skills": [tmp_path / "sums"], "temperature": 0.75},
        "poor": {"instructions": "Dither.", "budget": {"calls": 1}},
    }
    async with Session(model=ScriptedModel(answer), kernel=False, agents={"runtime": "sandbox"}) as session:
        report = await session.evaluate(cases, variants)
        wrong = await report.rows[1]["child"].record()
    assert [wrong["scored"][key] for key in ("score", "expected", "fell_short")] == [0, "12", True]
    assert report.rows[2]["error"] == report.rows[3]["error"]

    await page.goto(written(session.id, tmp_path / "page.html").as_uri())
    await expect(page.locator(".cause b")).to_have_text(["2 failed agents", "1 low score"])
    await page.locator(".cause .example").last.click()
    await expect(page.locator("aside .labelled pre")).to_contain_text(["36", "expected: 12"])
    await page.get_by_text("Settings and hashes").click()
    await expect(page.locator("aside")).to_contain_text("system.j2")
    with contextlib.closing(Database()) as database:
        record = Record(History(database), session.id)
        assert "score 0) Add. → 36" in outline(record)
        export.write(record, tmp_path / "out")
    notebook = nbformat.read(next(tmp_path.glob("out/v1/six-*.ipynb")), 4)
    assert "expected: 12" in notebook.cells[-1].source
    for form in (await page.locator("aside").inner_text(), notebook.cells[0].source, (tmp_path / "out/record.json").read_text()):  # fmt: skip
        for fact in (wrong["task"]["skills"][0]["sha256"], wrong["templates"]["system.j2"], '"temperature": 0.75'):
            assert fact in form
