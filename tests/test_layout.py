"""The import rules between the three packages, and the seam around what only Linux has."""

import ast
import sys

import pytest

from support import ROOT, spawn

OURS = {"hostbridge", "hostbridge_kernel", "hostbridge_protocol"}


def imported(folder):
    nodes = (node for file in (ROOT / folder).rglob("*.py") for node in ast.walk(ast.parse(file.read_text())))
    names = set()
    for node in nodes:
        if isinstance(node, ast.Import):
            names.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            names.add(node.module)
    return {name.partition(".")[0] for name in names}


@pytest.mark.parametrize("folder", ["kernel", "host"])
def test_the_kernel_and_the_host_share_only_the_protocol(folder):
    assert imported(folder) & OURS == {"hostbridge_protocol"}


def test_the_protocol_and_the_guest_need_only_the_standard_library_and_cloudpickle():
    assert imported("bridge") - {"cloudpickle"} <= sys.stdlib_module_names - {
        "socket",
        "subprocess",
        "sqlite3",
        "select",
    }
    assert imported("host/hostbridge/sandbox/guest") - sys.stdlib_module_names == {"hostbridge_protocol", "wit_world"}


@pytest.mark.slow
async def test_a_host_that_is_not_on_linux_runs_agents_in_the_sandbox(guest):
    """This is Linux with the host's own checks told otherwise. It shows the seam, not that macOS works."""
    script = """
import asyncio, os, sys, psutil
from hostbridge import Session
from hostbridge.testing import Code, ScriptedModel
sys.platform = "other"
del os.O_TMPFILE
async def main():
    async with Session(model=ScriptedModel([Code("import sys; finish(sys.platform + context)")])) as session:
        print((await session.execute("await rlm.ask('Go.', context='!')")).text, "hostbridge.processes.linux" in sys.modules)
asyncio.run(main())
"""
    out, err = await (await spawn("-c", script)).communicate()
    assert out == b"'wasi!' False\n", err
