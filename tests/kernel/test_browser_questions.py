"""Questions in JupyterLab, which runs no cell while it shows a box, and forgets its boxes on a reload."""

import re
import shutil

import pytest

import lab
from lab import expect
from model_server import KEY, Say
from support import ROOT, TOOLS

pytestmark = [lab.needs_chromium, pytest.mark.slow]


def cell(page, number):
    return page.locator(".jp-CodeCell").nth(number)


async def test_the_untrusted_tour_runs_after_one_yes_and_takes_a_key_that_it_does_not_keep(
    guest, jupyterlab, server, tmp_path, monkeypatch
):
    monkeypatch.delenv("ANTHROPIC_API_KEY")
    server.script = [Say("I am here.")]
    tour = shutil.copytree(ROOT / "notebooks", tmp_path / "notebooks") / "tour.ipynb"
    async with jupyterlab.opened(tour) as page:
        await page.get_by_role("menuitem", name="Run", exact=True).click()
        await page.locator(".lm-Menu").get_by_text("Run All Cells", exact=True).click()
        first = cell(page, 0).locator(".jp-OutputArea")
        await expect(first).to_contain_text('| handlers = ["tools.py"]')
        await expect(first.locator(lab.BOX)).to_be_in_viewport()
        await lab.keep(page, "trust")
        await lab.answer(first, "y")
        await expect(page.locator(".jp-CodeCell").last).to_contain_text("Add two integers.")

        await cell(page, 1).locator(".cm-content").fill("%model anthropic:scripted\nprint(await rlm.llm('Hello?'))")
        output = await lab.run(page, cell(page, 1))
        await expect(output.locator(lab.BOX)).to_have_attribute("type", "password")
        await lab.answer(output, KEY)
        await expect(output).to_contain_text("I am here.")
        saved = await lab.saved(page, tour, "I am here.")
    assert "'Gentoo': 5076" in saved
    assert [text for text in (KEY, '"output_type": "error"', "| handlers") if text in saved] == []


async def test_an_approval_is_asked_again_after_a_reload(jupyterlab, tmp_path):
    cells = ["first = await host.mail.send(to='ada')\nawait host.mail.send(to='bob')", "first.upper()"]
    notebook = lab.write_notebook(tmp_path / "reload.ipynb", cells)
    async with jupyterlab.opened(notebook, f"handlers = [{TOOLS!r}]") as page:
        await expect(await lab.run(page, cell(page, 0))).to_contain_text("to = 'ada'")
        await page.reload()
        await expect(page.get_by_text("Python (hostbridge) |")).to_be_visible()
        output = await lab.run(page, cell(page, 1))
        await expect(output).to_contain_text("to = 'ada'")
        await lab.keep(page, "reloaded")
        await lab.answer(output, "y")
        await expect(output).to_contain_text("to = 'bob'")
        await lab.answer(output, "n")
        await expect(output).to_contain_text("'SENT'")
        await expect(output).to_contain_text('The earlier cell has ended with HostError: "mail.send" needs approval')


async def test_approvals_at_once_get_a_box_each_and_one_that_expires_blocks_nothing(jupyterlab, tmp_path):
    three = "import asyncio\ncalls = [host.mail.send(to=name) for name in ('ada', 'bob', 'cy')]\n"
    three += "[getattr(one, 'code', one) for one in await asyncio.gather(*calls, return_exceptions=True)]"
    notebook = lab.write_notebook(tmp_path / "expiry.ipynb", [three, "6 * 7", "await host.mail.send(to='di')"])
    async with jupyterlab.opened(notebook, f"handlers = [{TOOLS!r}]\napproval.expires_s = 8") as page:
        output = await lab.run(page, cell(page, 0))
        for name, answer in (("ada", "y"), ("bob", "n")):
            await expect(output).to_contain_text(f"to = '{name}'")
            await lab.answer(output, answer)
        await expect(output).to_contain_text("['sent', 'approval_rejected', 'approval_expired']")
        await expect(output.locator("input")).to_have_count(0)
        assert (await output.inner_text()).count("Approve?") == 3
        await expect(await lab.run(page, cell(page, 1))).to_contain_text("42")
        await lab.keep(page, "expired")
        assert "KeyboardEvent" not in await lab.saved(page, notebook, "approval_expired")
        await expect(output := await lab.run(page, cell(page, 2))).to_contain_text("to = 'di'")
        await page.locator("[data-command='notebook:interrupt-kernel']").first.click()
        await expect(output).to_contain_text(re.compile(r"\(no longer asked\)\s*Stopped\."))
