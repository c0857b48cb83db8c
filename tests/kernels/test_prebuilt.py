"""An agent's shell is built in the template, and is still its own. A person's is built from their profile."""

import pytest

from hostbridge import Session
from hostbridge.processes import confinement
from support import value

PLACES = """
import os, sys
shell, stored = get_ipython(), 7
%store stored
%cd -q /usr/lib
%cd -q -
places = shell.home_dir, shell.starting_dir, _dh[0], os.getcwd(), shell.db.root
finish({
    "places": [os.path.relpath(place, os.environ["HOME"]) for place in places],
    "main": sys.modules["__main__"].stored,
    "class": type(shell).__name__,
    "listed for a debugger": shell.kernel._kernel_modules,
})"""


@pytest.mark.skipif(bool(confinement.why_not()), reason=str(confinement.why_not()))
@pytest.mark.slow
async def test_an_agents_shell_keeps_to_its_scratch_folder(shared_tree):
    assert await shared_tree.ask(PLACES) == {
        "places": [".", ".", ".", ".", ".ipython/profile_default/db"],
        "main": 7,
        "class": "ZMQInteractiveShell",  # by which libraries know a notebook
        "listed for a debugger": [],
    }


@pytest.mark.slow
async def test_a_persons_shell_follows_their_profile(tmp_path, monkeypatch):
    (startup := tmp_path / "profile_default" / "startup").mkdir(parents=True)
    (startup / "first.py").write_text("greeting = 'hello'")
    (startup.parent / "ipython_config.py").write_text("c.InteractiveShell.xmode = 'Minimal'")
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    async with Session() as session:
        assert await value(session, "[greeting, get_ipython().xmode]") == ["hello", "Minimal"]
