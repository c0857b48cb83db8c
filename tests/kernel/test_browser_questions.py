"""Questions in JupyterLab, which runs no cell while it shows a box, and forgets its boxes on a reload."""

import pytest

import lab
from lab import expect
from support import TOOLS

pytestmark = [lab.needs_chromium, pytest.mark.slow]


def cell(page, number):
    return page.locator(".jp-CodeCell").nth(number)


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


async def test_approvals_at_once_get_a_box_each_and_one_that_expires_blocks_nothing(jupyterlab, tmp_path):
    three = "import asyncio\ncalls = [host.mail.send(to=name) for name in ('ada', 'bob', 'cy')]\n"
    three += "[getattr(one, 'code', one) for one in await asyncio.gather(*calls, return_exceptions=True)]"
    notebook = lab.write_notebook(tmp_path / "expiry.ipynb", [three, "6 * 7"])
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
