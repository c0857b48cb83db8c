"""The shipped notebooks all run, and the generated reference is current."""

import shutil

import nbformat
import pytest

from model_server import Say
from support import ROOT, cli, spawn

pytestmark = pytest.mark.usefixtures("guest")


@pytest.fixture
def notebooks(tmp_path):
    return shutil.copytree(ROOT / "notebooks", tmp_path / "notebooks")


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("tour", ["42", "'Gentoo': 5076", "('math.add', 'denied')", "HOSTBRIDGE_MODEL"]),
        ("long_context", ["kernel: tangerine", "sandbox: tangerine", "84 agents"]),
        ("sandboxing/sandboxing", ["north: 150", "('error', 'not_started')", "('timeout', False)"]),
        ("writing_a_skill/writing_a_skill", ["['nut', 'washer']"]),
    ],
)
@pytest.mark.slow
async def test_a_notebook_runs_with_no_key(notebooks, tmp_path, name, expected):
    code, out, err = await cli("run", notebooks / f"{name}.ipynb", "-o", tmp_path / "out.ipynb")
    assert code == 0, out + err
    assert [text for text in expected if text not in out] == []
    nbformat.validate(nbformat.read(tmp_path / "out.ipynb", 4))


@pytest.mark.slow
async def test_the_tours_agent_cells_run_when_a_model_is_set(notebooks, server):
    server.script = lambda asked: Say(
        code=f"finish(context.count({'Dream' if 'Dream?' in asked.task else 'Gentoo'!r}))"
    )
    code, out, err = await cli("run", notebooks / "tour.ipynb", env={"HOSTBRIDGE_MODEL": "openai-chat:scripted"})
    assert (code, "\n124\n" in out, "[31, 31, 31, 31] 124" in out) == (0, True, True), out + err


@pytest.mark.slow
async def test_the_handler_reference_is_the_tables():
    out, err = await (await spawn(ROOT / "docs" / "generate_handlers.py")).communicate()
    assert out.decode() == (ROOT / "docs" / "handlers.md").read_text(), err
