"""`hostbridge mcp`, with the official client."""

import asyncio
import base64
import os
import sys

import nbformat
import pytest
from mcp import Client, StdioServerParameters

from support import TOOLS, cli, until

pytestmark = [pytest.mark.usefixtures("guest"), pytest.mark.slow]


def client(*options, cwd=None):
    arguments = ["-m", "hostbridge", "mcp", *map(str, options)]
    return Client(StdioServerParameters(command=sys.executable, args=arguments, env=dict(os.environ), cwd=cwd))


async def python(connected, code, **more):
    reply = await connected.call_tool("python", {"code": code, **more})
    return reply.is_error, reply.content[0].text


async def test_cells_keep_their_state_and_become_a_notebook_that_runs(tmp_path):
    (data := tmp_path / "data").mkdir()
    (data / "a.csv").write_text("n\n1\n2\n")
    (skill := tmp_path / "count").mkdir()
    (skill / "SKILL.md").write_text("---\nname: count\ndescription: Counts things.\n---\nOne.")
    (config := tmp_path / "c.toml").write_text(
        f"handlers = [{TOOLS!r}]\nskills = ['count']\nsandbox = {{grants = ['math.add', 'rlm.*'], native = true}}"
    )
    async with client(
        "--config", config, "--read", data, "--notebook", notebook := tmp_path / "work.ipynb"
    ) as connected:
        described = {tool.name: tool.description for tool in (await connected.list_tools()).tools}
        expected = ["await host.math.add(a: int", "count: Counts things.", str(data)]
        assert [part for part in expected if part not in described["python"]] == []
        assert "rlm" not in described["python"] + described["run_python"]
        assert await python(connected, f"import pandas as pd; df = pd.read_csv('{data}/a.csv')") == (
            False,
            "(nothing was printed)",
        )
        failed, text = await python(connected, "half = 1; df.absent")
        assert failed
        assert "AttributeError" in text
        assert "Your variables are kept" in (await python(connected, "zero = 0\nwhile True: pass", timeout=0.2))[1]
        _, image = (await connected.call_tool("python", {"code": "df.plot();"})).content
        assert (image.mime_type, base64.b64decode(image.data)[:4]) == ("image/png", b"\x89PNG")
        assert await python(connected, "await host.math.add(a=int(df.n.sum()), b=half + zero)") == (False, "4")
        assert (await python(connected, f"open('{data}/new.txt', 'w')"))[0]
        assert await python(connected, "password='not-a-secret'; f'?token={password}'") == (
            False,
            "'?token=not-a-secret'",
        )
        await connected.call_tool("reset", {})
        assert await python(connected, "'df' in globals()") == (False, "False")

        run = await connected.call_tool(
            "run_python", {"code": "await host.math.add(**inputs)", "inputs": {"a": 40, "b": 2}}
        )
        assert (run.is_error, run.structured_content["result"]) == (False, 42)
        run = await connected.call_tool("run_python", {"code": "import numpy; 1", "requirements": ["native_extension"]})
        assert (run.is_error, run.structured_content["result"]) == (False, 1)
        run = await connected.call_tool("run_python", {"code": "await rlm.find_models()"})
        assert (run.is_error, run.structured_content["receipts"][0]["outcome"]) == (True, "denied")
    nbformat.validate(nbformat.read(notebook, 4))
    code, out, err = await cli("run", notebook, "--config", config)
    assert code == 0, out + err
    assert out.split()[-3:] == ["4", "'?token=not-a-secret'", "False"]
    assert not (data / "new.txt").exists()


async def test_with_a_budget_cells_fan_out_and_a_cancelled_batch_is_not_paid_for_twice(server, tmp_path):
    hang = True
    server.script = lambda asked: asyncio.sleep(600) if hang and asked.task == "c" else asked.task[0].upper()
    (tmp_path / "huge.txt").write_text("a b c")
    batch = "await rlm.llm(open('huge.txt').read().split())"
    options = "--model", "openai-chat:scripted", "--set", "budget.tokens=1000000", "--file", "huge.txt"
    async with client(*options, cwd=tmp_path) as connected:
        assert "rlm.map" in (await connected.list_tools()).tools[0].description
        first = asyncio.create_task(python(connected, batch))
        await until(lambda: len(server.requests) == 3 and server.in_flight == 1)
        await asyncio.sleep(0.2)
        first.cancel()
        hang = False
        assert (await python(connected, batch))[1].startswith("['A', 'B', 'C']\n[Model calls so far: ")
        assert len(server.requests) == 4
        assert (await python(connected, "await rlm.map('x', [1, 2])"))[1].startswith("['X', 'X']")
        assert "for the person's own cells" in (await python(connected, "await host.budget.set(tokens=10**9)"))[1]


@pytest.mark.parametrize(
    ("options", "words"),
    [(["--model", "openai-chat:x"], "needs a budget"), (["--notebook", TOOLS], "is not a notebook")],
)
async def test_a_mistake_is_named_at_the_start(options, words):
    code, out, err = await cli("mcp", *options)
    assert (code != 0, out) == (True, "")
    assert words in err
