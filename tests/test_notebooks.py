"""The shipped notebooks and the examples in the docs all run, and the generated reference is current."""

import re
import shutil

import nbformat
import pytest

from hostbridge.testing import Code, ScriptedModel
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


def examples():
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))):
        for number, code in enumerate(re.findall(r"(?s)```python\n(.*?)```", page.read_text())):
            if "# prints: " in code:
                yield pytest.param(code, id=f"{page.name}-{number}")


@pytest.mark.parametrize("code", list(examples()))
@pytest.mark.slow
async def test_a_whole_example_in_the_docs_prints_what_it_says(tmp_path, code):
    process = await spawn("-c", code, cwd=tmp_path)
    out, err = await process.communicate()
    assert process.returncode == 0, err.decode()
    assert out.decode().splitlines() == re.findall(r"# prints: (.*)", code)


@pytest.mark.slow
async def test_the_readmes_cells_run(open_session, tmp_path):

    tools, cell = re.findall(r"(?s)```python\n(.*?)```", (ROOT / "README.md").read_text())[:2]
    (tmp_path / "tools.py").write_text(tools)
    (tmp_path / "server.log").write_text("ERROR a\nfine\n")
    model = ScriptedModel(lambda prompt: Code("finish(context.count('ERROR'))") if prompt.with_tool else "ok")
    session = await open_session([tmp_path / "tools.py"], model=model, cwd=tmp_path, sandbox={"grants": ["orders.*"]})
    ran = await session.execute(cell)
    assert ran.status == "ok", ran.transcript()


@pytest.mark.slow
async def test_the_handler_reference_is_the_tables():
    out, err = await (await spawn(ROOT / "docs" / "generate_handlers.py")).communicate()
    assert out.decode() == (ROOT / "docs" / "handlers.md").read_text(), err
