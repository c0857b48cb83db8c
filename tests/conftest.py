import gc
import os
import shutil
import tempfile
from pathlib import Path

import pytest

import tools
from hostbridge import Sandbox, Session
from model_server import ModelServer
from support import obedient


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """The modules that tests import stay for good, and searching them for garbage is a quarter of their cost."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.fixture(scope="session", autouse=True)
def isolated(request, tmp_path_factory):
    """No test reads the user's configuration or keys, or writes to the user's store."""
    home = tmp_path_factory.mktemp("home")
    (home / "empty.toml").touch()
    cache = Path(os.environ.get("HOSTBRIDGE_CACHE") or request.config.cache.mkdir("guest"))
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("HOSTBRIDGE_", "OPENAI_", "ANTHROPIC_"))]:
            if not name.startswith("HOSTBRIDGE_TEST_"):
                patch.delenv(name)
        patch.setenv("HOSTBRIDGE_HOME", str(home / "state"))
        patch.setenv("HOSTBRIDGE_CACHE", str(cache))
        patch.setenv("HOSTBRIDGE_CONFIG", str(home / "empty.toml"))
        patch.setenv("IPYTHONDIR", str(home / "ipython"))
        patch.setenv("JUPYTER_DATA_DIR", str(home / "jupyter"))
        patch.setenv("XDG_CONFIG_HOME", str(home / "config"))
        yield


@pytest.fixture(scope="session")
async def guest(isolated):
    """Builds the guest, so that no test's own time limit has to cover that."""
    async with Sandbox() as sandbox:
        assert (await sandbox.run("1")).status == "ok"


@pytest.fixture(scope="session")
async def sandbox(guest):
    async with Sandbox([tools]) as sandbox:
        yield sandbox


@pytest.fixture(scope="session")
async def session(guest):
    """For tests that leave the kernel as they found it."""
    async with Session([tools], sandbox={"grants": ["math.*"]}) as session:
        await session.execute("import asyncio, threading, time")
        yield session


@pytest.fixture(scope="session")
async def shared_tree(guest):
    async with Session([tools], model=obedient()) as session:
        yield session


@pytest.fixture(scope="session")
async def jupyterlab(isolated, tmp_path_factory):
    import lab  # which skips the test if there is no Playwright

    async with lab.serving(tmp_path_factory.getbasetemp()) as server:
        yield server


@pytest.fixture(autouse=True)
def forget_calls():
    tools.seen.clear()


@pytest.fixture
async def server(monkeypatch):
    """A scripted model on loopback, for OpenAI's and Anthropic's clients."""
    async with ModelServer() as server:
        for name, value in server.environment().items():
            monkeypatch.setenv(name, value)
        yield server


@pytest.fixture
def short_tmp():
    """A temporary folder whose path is short enough for Unix sockets."""
    folder = Path(tempfile.mkdtemp(prefix="t", dir="/tmp"))
    yield folder
    shutil.rmtree(folder, ignore_errors=True)
