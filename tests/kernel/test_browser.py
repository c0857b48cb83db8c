"""A notebook's displays, approvals, Stop and restart in JupyterLab."""

import asyncio

import pytest

import lab
from lab import expect
from model_server import Say
from support import TOOLS

pytestmark = lab.needs_chromium

CELLS = {
    "slow": "await host.slow.read(2, 'slow but sure')",
    "tree": "chapters = [f'chapter {n} ' * 500 for n in range(6)]\nawait rlm.map('Count the words.', chapters, name='reader')",
    "sandbox": "%%sandbox chapters\nimport statistics\nawait host.math.add(a=round(statistics.mean(map(len, inputs['chapters']))))",
    "approve": "host_request_sync('mail.send', {'to': 'ada@example.org'})",
    "child": "child = await rlm.run('Plot it.', name='plotter')\nawait child.result()\nchild",
    "turn": "%%ask\nAttack.",
    "host": "%host",
    "stop": "await host.slow.read(600)",
    "again": "'chapters' in globals(), await host.math.add(a=1)",
}
PLOT = "import matplotlib.pyplot as plt\nplt.figure(figsize=(4, 1.5)); plt.plot([1, 3, 2]); plt.show()\n"
PLOT += "display({'text/html': '<script>window.breached = 1</script>', 'text/plain': 'a table'}, raw=True)\nfinish('Plotted.')"


HOSTILE = r"""![a](URL/a.png) [b](URL/b) [c](javascript:window.breached=1) <URL/c> URL/d

<img src="URL/e" onerror="window.breached=1"> <script>window.breached=1</script> <iframe src="URL/f"></iframe>
<style>body {background: url(URL/g)}</style> <svg onload="window.breached=1"><image href="URL/h"/></svg>

$\style{background:url(URL/i)}{x}$ $$\href{URL/j}{y}$$ \\(z\\) \begin{equation}w\end{equation}
"""


async def script(asked):
    if asked.task.startswith("Plot"):
        return Say(code=PLOT)
    await asyncio.sleep(1.5 * int(asked.task.split("chapter ")[1][0]))
    return Say(code="import time; time.sleep(1); finish(len(context.split()))")


@pytest.fixture
async def page(guest, jupyterlab, server, tmp_path, theme):
    server.script = script
    notebook = lab.write_notebook(tmp_path / "demo.ipynb", CELLS.values())
    config = f"model = 'openai-chat:scripted'\nhandlers = [{TOOLS!r}]\nsandbox.grants = ['math.add']"
    async with jupyterlab.opened(notebook, config, theme) as page:
        yield page


async def hostile_turn(page, server, run):
    """It makes no connection and runs no script, and a fold that is opened while it works stays open."""
    connections, opened = [], asyncio.Event()

    async def connected(reader, writer):
        connections.append(await reader.readline())
        writer.write(b"HTTP/1.0 204 No Content\r\n\r\n")
        writer.close()

    async with await asyncio.start_server(connected, "127.0.0.1", 0) as target:
        url = f"http://127.0.0.1:{target.sockets[0].getsockname()[1]}"
        text = HOSTILE.replace("URL", url)
        forms = {"text/html": f"<table><tr><td>{text}</td></tr></table>", "text/markdown": text, "text/latex": text}
        forms |= {"image/svg+xml": text, "application/javascript": "window.breached=1", "text/plain": text}
        code = f"for form in {list(forms.items())!r}: display(dict([form]), raw=True)\nraise ValueError({text!r})"

        async def attack(asked):
            if asked.step:
                await opened.wait()
            return Say(f"{text}\nThat is all.") if asked.step else Say(text, code=code)

        server.script = attack
        output = await run()
        await output.locator("summary").click()
        opened.set()
        await expect(output).to_contain_text("That is all.")
        await expect(output).to_contain_text("Done")
        await expect(output.locator("details")).to_have_attribute("open", "")
        await page.evaluate("url => fetch(url, {mode: 'no-cors'})", f"{url}/control")
    assert {line.split()[1] for line in connections if line} == {b"/control"}
    assert await page.evaluate("window.breached") is None
    await expect(output.locator(".hostbridge :is(a, img, svg, iframe, script, style, mjx-container)")).to_have_count(0)


@lab.each_theme
@pytest.mark.slow
async def test_a_notebook_in_jupyterlab(page, server, theme):
    status = page.locator(".jp-Notebook-ExecutionIndicator")

    async def run(name):
        return await lab.run(page, page.locator(".jp-CodeCell").nth(list(CELLS).index(name)))

    async def keep(name):
        await lab.keep(page, f"{name}-{theme}")

    await expect(await run("again")).to_contain_text("(False, 1)")
    errors = []
    page.on("console", lambda message: errors.append(message.text) if message.type == "error" else None)
    page.on("pageerror", errors.append)

    output = await run("slow")
    await expect(status).to_have_attribute("data-status", "busy")
    await asyncio.sleep(1)
    assert await status.get_attribute("data-status") == "busy"
    await expect(output).to_contain_text("slow but sure")

    output = await run("tree")
    await expect(output).to_contain_text("2 / 6")
    await keep("working")
    await expect(output).to_contain_text("6 completed")
    await expect(await run("sandbox")).to_contain_text("5000")

    output = await run("approve")
    await expect(output).to_contain_text("to = 'ada@example.org'")
    await keep("approval")
    await lab.answer(output, "y")
    await expect(output).to_contain_text("'sent'")

    await expect((await run("child")).locator("img")).to_be_visible()
    assert await page.evaluate("window.breached") is None
    await hostile_turn(page, server, lambda: run("turn"))
    await expect(await run("host")).to_contain_text("Add two integers.")
    await keep("displays")

    output = await run("stop")
    await expect(status).to_have_attribute("data-status", "busy")
    await page.locator("jp-button[data-command='notebook:interrupt-kernel']").click()
    await expect(output).to_contain_text("Stopped.")
    assert errors == []

    await expect(await run("again")).to_contain_text("(True, 1)")
    await lab.restart(page)
    await expect(await run("again")).to_contain_text("(False, 1)")
