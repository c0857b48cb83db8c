"""An experiment's report in JupyterLab."""

import pytest

import lab
from lab import expect
from model_server import Refuse, Say

pytestmark = [lab.needs_chromium, pytest.mark.slow]

CELL = """cases = [{"prompt": "Add these numbers.", "context": [n, n], "expected": 2 * n} for n in range(8)]
await rlm.evaluate(cases, {"plain": {}, "careful": {"instructions": "Check twice."}}, runtime="sandbox")"""


def script(asked):
    if "twice" in asked.system:
        return Say(code="print(context)\nfinish(sum(context))")
    return (
        Refuse(400, "<b>No.</b> content_filter")
        if "[7, 7]" in asked.task
        else Say(code="finish(context[0] * context[1])")
    )


@lab.each_theme
async def test_a_disagreement_is_one_click_from_its_transcripts(guest, jupyterlab, server, tmp_path, theme):
    server.script = script
    notebook = lab.write_notebook(tmp_path / "experiment.ipynb", [CELL])
    async with jupyterlab.opened(notebook, "model = 'anthropic:claude-sonnet-4-6'", theme) as page:
        output = await lab.run(page, page.locator(".jp-Cell").first)
        report = output.locator(".hostbridge", has_text="careful vs plain")
        await expect(report).to_contain_text("better")
        await expect(report).to_contain_text("<b>No.</b>")
        case = report.locator("details", has_text="case-1 ").first
        await expect(case.get_by_text("finish(context[0] * context[1])")).to_be_hidden()
        await case.locator("summary").first.click()
        await expect(case.get_by_text("finish(context[0] * context[1])")).to_be_visible()
        await expect(case.get_by_text("finish(sum(context))")).to_be_visible()
        await report.scroll_into_view_if_needed()
        await lab.keep(page, f"experiment-{theme}")
