"""Real JupyterLab in headless Chromium. Set HOSTBRIDGE_TEST_SCREENSHOTS to a folder to keep pictures."""

import contextlib
import json
import os
import shutil
import socket

import pytest

from support import spawn, until

playwright = pytest.importorskip("playwright.async_api")
expect = playwright.expect
expect.set_options(timeout=60_000)

SCREENSHOTS = os.environ.get("HOSTBRIDGE_TEST_SCREENSHOTS")
needs_chromium = pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")
each_theme = pytest.mark.parametrize("theme", ["light", "dark"] if SCREENSHOTS else ["light"])


@contextlib.asynccontextmanager
async def opened(notebook, config, theme):
    """The page of that notebook, once its kernel is ready. `config` is the text of a hostbridge.toml."""
    (own := notebook.parent / ".lab").mkdir()
    (settings := own / "settings/@jupyterlab/apputils-extension").mkdir(parents=True)
    (settings / "themes.jupyterlab-settings").write_text(json.dumps({"theme": f"JupyterLab {theme.title()}"}))
    quiet = {"fetchNews": "false", "checkForUpdates": False}
    (settings / "notification.jupyterlab-settings").write_text(json.dumps(quiet))
    (own / "c.toml").write_text(config)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    options = f"--no-browser --allow-root --ip=127.0.0.1 --port={port} --IdentityProvider.token=t --LabApp.extension_manager=readonly"
    env = {
        "HOSTBRIDGE_CONFIG": f"{own}/c.toml",
        "JUPYTERLAB_SETTINGS_DIR": f"{own}/settings",
        "JUPYTER_CONFIG_DIR": f"{own}/j",
    }
    process = await spawn("-m", "jupyterlab", *options.split(), cwd=notebook.parent, env=env, stdout=None, stderr=None)

    def listening():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    try:
        await until(listening, 60)
        async with playwright.async_playwright() as driver:
            browser = await driver.chromium.launch(executable_path=shutil.which("chromium"), args=["--disable-quic"])
            page = await browser.new_page(viewport={"width": 1100, "height": 1300})
            await page.goto(f"http://127.0.0.1:{port}/doc/tree/{notebook.name}?token=t")
            await expect(page.get_by_text("Python (hostbridge) | Idle")).to_be_visible()
            yield page
            await browser.close()
    finally:
        process.terminate()
        await process.wait()


async def run(page, cell):
    """Returns the cell's outputs."""
    await cell.locator(".cm-content").click()
    await page.keyboard.press("Control+Enter")
    return cell.locator(".jp-OutputArea")


async def restart(page):
    status = page.locator(".jp-Notebook-ExecutionIndicator")
    await page.locator("jp-button[data-command='notebook:restart-kernel']").click()
    await page.locator(".jp-Dialog-button.jp-mod-accept").click()
    await expect(status).not_to_have_attribute("data-status", "idle")
    await expect(status).to_have_attribute("data-status", "idle")


async def keep(page, name):
    if SCREENSHOTS:
        await page.locator(".jp-NotebookPanel").screenshot(path=f"{SCREENSHOTS}/{name}.png")
