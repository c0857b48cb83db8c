"""Real JupyterLab in headless Chromium. Set HOSTBRIDGE_TEST_SCREENSHOTS to a folder to keep pictures."""

import contextlib
import json
import os
import shutil
import socket

import nbformat
import pytest
from nbformat import v4

from support import ROOT, spawn, until

playwright = pytest.importorskip("playwright.async_api")
expect = playwright.expect
expect.set_options(timeout=60_000)

BOX = ".jp-OutputArea-stdin-item:not(.jp-OutputArea-stdin-hiding) input"
_SETTINGS = "settings/@jupyterlab/apputils-extension"
SCREENSHOTS = os.environ.get("HOSTBRIDGE_TEST_SCREENSHOTS")
needs_chromium = pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")
each_theme = pytest.mark.parametrize("theme", ["light", "dark"] if SCREENSHOTS else ["light"])


class JupyterLab:
    """One server and one browser for many tests: the fixture `jupyterlab`. Its root holds every `tmp_path`."""

    def __init__(self, root, own, url, browser):
        self._root, self._own, self._url, self._browser = root, own, url, browser

    @contextlib.asynccontextmanager
    async def opened(self, notebook, config=None, theme="light"):
        """The page of that notebook, once its kernel is ready. The kernel has the test's environment.

        `config` is the text of a configuration that needs no trust. Without it, the notebook's folder is looked in.
        """
        _write(self._own / _SETTINGS / "themes.jupyterlab-settings", {"theme": f"JupyterLab {theme.title()}"})
        (file := self._own / "c.toml").write_text(config or "")
        spec = json.loads((ROOT / "kernelspec/kernel.json").read_text())
        spec["env"] = {**os.environ, "HOSTBRIDGE_CONFIG": "" if config is None else str(file)}
        _write(self._own / "kernels/hostbridge/kernel.json", spec)
        page = await self._browser.new_page(viewport={"width": 1100, "height": 1300})
        page.on("dialog", lambda dialog: dialog.accept())  # on leaving a page with unsaved outputs
        try:
            path = notebook.relative_to(self._root)
            await page.goto(f"{self._url}/doc/workspaces/{os.urandom(4).hex()}/tree/{path}?token=t")
            await expect(page.get_by_text("Python (hostbridge) | Idle")).to_be_visible()
            yield page
        finally:
            for session in await (await page.request.get(f"{self._url}/api/sessions?token=t")).json():
                await page.request.delete(f"{self._url}/api/sessions/{session['id']}?token=t")
            await page.close()


@contextlib.asynccontextmanager
async def serving(root):
    own = root / ".lab"
    _write(own / _SETTINGS / "notification.jupyterlab-settings", {"fetchNews": "false", "checkForUpdates": False})
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    options = f"--no-browser --allow-root --ip=127.0.0.1 --port={port} --IdentityProvider.token=t --LabApp.extension_manager=readonly"
    env = {
        "JUPYTERLAB_SETTINGS_DIR": f"{own}/settings",
        "JUPYTERLAB_WORKSPACES_DIR": f"{own}/workspaces",
        "JUPYTER_CONFIG_DIR": f"{own}/j",
        "JUPYTER_PATH": str(own),
    }
    process = await spawn("-m", "jupyterlab", *options.split(), cwd=root, env=env, stdout=None, stderr=None)

    def listening():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    try:
        async with playwright.async_playwright() as driver:
            browser = await driver.chromium.launch(executable_path=shutil.which("chromium"), args=["--disable-quic"])
            await until(listening, 60)
            yield JupyterLab(root, own, f"http://127.0.0.1:{port}", browser)
            await browser.close()
    finally:
        process.terminate()
        await process.wait()


def _write(file, content):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(json.dumps(content))


def write_notebook(file, sources):
    spec = {"name": "hostbridge", "display_name": "Python (hostbridge)", "language": "python"}
    nbformat.write(v4.new_notebook(cells=list(map(v4.new_code_cell, sources)), metadata={"kernelspec": spec}), file)
    return file


async def answer(output, text):
    """Type into the open box among those outputs."""
    await output.locator(BOX).fill(text)
    await output.page.keyboard.press("Enter")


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


async def saved(page, notebook, text):
    """The notebook's file, once a save has brought `text` into it."""
    # Not by its shortcut, which is lost if a box that had the focus has just gone.
    await page.locator('.jp-NotebookPanel [data-command="docmanager:save"]').click()
    return await until(lambda: text in (content := notebook.read_text()) and content)
