"""The shipped conversation, in JupyterLab. The model is scripted, and takes its figures from its cells' real output."""

import shutil

import pytest

import lab
from lab import expect
from model_server import Say
from support import ROOT

pytestmark = lab.needs_chromium

PLOT = 'means.plot.barh(figsize=(6, 1.6), xlabel="Mean body mass (g)", ylabel="")\nplt.show()'
TURNS = {
    "What is the mean": (
        [
            'means = df.groupby("species")["mass"].mean()',
            'means = df.groupby("species")["body_mass_g"].mean().round()\nmeans.to_frame()',
        ],
        lambda shown: (
            f"**Gentoo** penguins are the heaviest, at {float(shown.split()[-1]):,.0f} g. The means are in `means`."
        ),
    ),
    "Now plot it": (
        [f"import matplotlib.pyplot as plt\n{PLOT}"],
        lambda shown: "Adelie and Chinstrap weigh about the same.",
    ),
    "Exclude the nulls": (
        [
            f'clean = df.dropna()\nmeans = clean.groupby("species")["body_mass_g"].mean()\nprint(len(df) - len(clean))\n{PLOT}'
        ],
        lambda shown: f"I dropped {shown.split()[0]} rows with nulls. The rest are in `clean`.",
    ),
    "How many": (['print((clean.sex.str.lower() == "female").sum())'], lambda shown: f"{shown} of them are female."),
}


class Analyst:
    def __init__(self):
        self.steps, self.reply = [], None

    def __call__(self, asked):
        for start, (steps, reply) in TURNS.items():
            if start in asked.last:
                self.steps, self.reply = list(steps), reply
        return Say(code=self.steps.pop(0)) if self.steps else self.reply(self.shown(asked))

    @staticmethod
    def shown(asked):
        return next(message["content"] for message in reversed(asked.messages) if message["role"] == "tool")


@lab.each_theme
@pytest.mark.slow
async def test_the_shipped_conversation(jupyterlab, guest, server, tmp_path, theme):
    server.script = Analyst()
    folder = shutil.copytree(ROOT / "notebooks", tmp_path / "notebooks")
    async with jupyterlab.opened(folder / "chat.ipynb", "model = 'openai-chat:scripted'", theme) as page:
        await page.set_viewport_size({"width": 1000, "height": 2600})

        def cell(text):
            return page.locator(".jp-CodeCell").filter(has=page.locator(".cm-content", has_text=text)).first

        async def run(text):
            return await lab.run(page, cell(text))

        await run("read_csv")
        output = await run("What is the mean")
        await expect(output).to_contain_text("are the heaviest, at 5,076 g")
        await expect(output.locator("table")).to_contain_text("Chinstrap")
        output = await run("Now plot it")
        await expect(output).to_contain_text("about the same")
        await expect(output.locator("img")).to_be_visible()
        assert len(server.requests[-1].images) == 1
        await expect(await run("Exclude the nulls")).to_contain_text("I dropped 11 rows")
        await expect(await run("%chat get")).to_contain_text("clean: DataFrame")
        await expect(await run("clean.shape")).to_contain_text("(333, ")
        await run("%chat keep")
        output = await run("df.dropna()")
        await expect(output.locator("img")).to_be_visible()
        await expect(output).to_have_text("11")

        await lab.restart(page)
        await expect(await run("%chat resume")).to_contain_text("What is the mean body mass")
        await expect(await run("How many")).to_contain_text("165 of them are female")
        assert "Exclude the nulls" in str(server.requests[-1].messages)
        await lab.keep(page, f"chat-{theme}")
