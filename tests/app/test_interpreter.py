"""An interpreter for other people's agents."""

import asyncio
import dataclasses
import datetime
import enum
import functools
import gc
import os
import re
import signal
import sqlite3
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pandas as pd
import pytest

import tools
from hostbridge import AsyncInterpreter, ConfigError, HostError, Interpreter, Sandbox
from model_server import Say
from support import ROOT, is_gone, spawn, until, value

pytestmark = [pytest.mark.usefixtures("guest"), pytest.mark.slow]
both_runtimes = pytest.mark.parametrize("runtime", ["kernel", "sandbox"])


def lookup(key: str, times: int = 1) -> list[str]:
    """Finds a key."""
    if key == "absent":
        raise KeyError("no such key")
    return [key] * times


@both_runtimes
def test_state_tools_and_files(runtime, tmp_path):
    (tmp_path / "in.csv").write_bytes(b"\xef\xbb\xbfa\r\n1\r\n")
    with Interpreter([lookup], [tmp_path / "in.csv"], runtime) as py:
        first = py.run(
            "found = lookup('a', times=2); print(day.year); open('in.csv', 'rb').read()",
            {"day": datetime.date(2020, 1, 2)},
        )
        assert (first.status, first.stdout, first.text, first.files) == (
            "ok",
            "2020\n",
            repr(b"\xef\xbb\xbfa\r\n1\r\n"),
            [],
        )
        assert py.get("found") == ["a", "a"]
        for text in "ab":  # the same size, within one tick of the file system's clock
            assert py.run(f"with open('out.txt', 'w') as file: file.write({text!r})").files == ["out.txt"]
        assert py.run("lambda: 1").text.startswith("<function")
        assert py.read("out.txt") == b"b"
        py.write("sub/more.txt", "é")
        assert (cell := py.run("open('sub/more.txt', encoding='utf-8').read()")).text == "'é'"
        assert cell.files == []
        assert "no such key" in py.run("lookup('absent')").report
        assert "key: Input should be a valid string" in py.run("lookup(1)").report
        done = py.run("finish({1, 2}); print('never')")
        assert (done.status, done.finished, done.answer, done.stdout) == ("ok", True, {1, 2}, "")
        with pytest.raises(HostError, match=r"no file 'absent'; the working folder has in\.csv, out\.txt"):
            py.read("absent")
        py.reset()
        assert (
            py.run(
                "import os; 'found' in globals(), os.path.exists('out.txt'), os.path.exists('in.csv'), lookup('b')"
            ).text
            == "(False, False, True, ['b'])"
        )
    with pytest.raises(RuntimeError, match="closed"):
        py.run("1")


class Priority(enum.Enum):
    LOW = "low"


@dataclasses.dataclass
class Ticket:
    title: str
    priority: Priority = Priority.LOW


def test_tools_take_and_give_data_as_people_write_them():
    def names(table: pd.DataFrame, since: datetime.date, city: str = None) -> dict[int, str]:  # noqa: RUF013
        return dict(enumerate(table.name[table.day >= since]))

    def file(ticket: Ticket, *more):
        return [ticket, pd.Series(more).sum(), float("nan")]

    with Interpreter({"names": names, "file": file, "odd": object}) as py:
        py.run("import datetime, pandas as pd; day = datetime.date(2020, 1, 1)")
        cell = py.run("list(pd.Series([0]).map(names(pd.DataFrame({'name': ['ann'], 'day': [day]}), day, city=None)))")
        assert cell.report == "['ann']"
        assert py.run("file({'title': 'a'}, 1, 2)").report == "[{'title': 'a', 'priority': 'low'}, 3, nan]"
        assert "odd has run, so do not call it again" in py.run("odd()").report
        assert "names(table: DataFrame, since: date, city: str = None) -> dict[int, str]" in py.describe()
        assert '"enum":["low"]' in py.describe()


@both_runtimes
def test_the_report_has_what_a_model_needs_whatever_the_cell_does(runtime):
    with Interpreter(runtime=runtime) as py:
        assert "ZeroDivisionError" in py.run("kept = 1; print('row\\n' * 2_000_000); 1 / 0").report
        assert py.run("print('a \\udce9'); print('b')").report in ("a \\udce9\nb", "a \ufffd\nb")
        assert py.run("raise ValueError('\\udce9')").report.endswith("ValueError: \\udce9")
        assert "ran on" not in py.run("exit(1); print('ran', 'on')").report
        assert "needs a model and a budget" in py.run("await rlm.llm('Hi.')").report
        assert py.run("kept").text == "1"


async def test_one_that_is_inherited_through_a_fork_says_so(tmp_path):
    program = """
import os, hostbridge
with hostbridge.Interpreter(runtime="sandbox") as py:
    if not os.fork():
        try: py.run("1")
        except RuntimeError as error: print(error, flush=True)
        os._exit(0)
    os.wait()
"""
    assert (await printed(program, tmp_path)).endswith("make one in each")


def test_a_frame_and_a_chart():
    frame = pd.DataFrame({"a": [1, 2]}, index=["x", "y"])
    with Interpreter() as py:
        cell = py.run("df['b'] = df.a * 2; df.plot(); df", {"df": frame})
        assert cell.text == repr(frame.assign(b=[2, 4]))
        assert [image[:4] for image in cell.images] == [b"\x89PNG"]
        pd.testing.assert_frame_equal(py.get("df"), frame.assign(b=[2, 4]))


@both_runtimes
def test_a_timeout_keeps_a_kernels_variables_and_a_lost_runtime_is_reported_and_replaced(runtime):
    with Interpreter([lookup], {"a.txt": b"a"}, runtime) as py:
        cell = py.run("kept = 1\nwhile True: pass", timeout=0.2)
        assert (cell.status, cell.lost_state) == ("timeout", runtime == "sandbox")
        assert ("Your variables are kept" if runtime == "kernel" else "new runtime") in cell.report
        assert py.run("'kept' in globals(), lookup(open('a.txt').read())").text == repr((runtime == "kernel", ["a"]))


async def test_a_kernel_that_dies_between_cells_is_reported_before_anything_runs_without_its_variables():
    async with AsyncInterpreter() as py:
        os.kill(pid := int((await py.run("import os; os.getpid()")).text), signal.SIGKILL)
        await until(lambda: is_gone(pid))
        cell = await py.run("print('ran')")
        assert (cell.status, cell.lost_state, cell.stdout) == ("died", True, "")
        assert (await py.run("1 + 1")).text == "2"


def test_it_has_an_agents_authority_and_spends_nothing_without_a_budget(server, tmp_path):
    (secret := tmp_path / "secret").write_text("x")
    before = set(Path(os.environ["HOSTBRIDGE_HOME"]).glob("sessions/*"))
    with Interpreter(model="openai-chat:scripted", handlers=[tools.__file__], agents={"grants": ["math.*"]}) as py:
        assert py.run("await host.math.add(a=n)", {"n": 2}).text == "2"
        for call in ("rlm.llm('Hi.')", "rlm.ask('Hi.')", "host.budget.set(usd=1)", "host.mail.send(to='x')"):
            assert "is not granted" in py.run(f"await {call}").report
        assert py.run(f"open({str(secret)!r})").status == "error"
        assert "rlm" not in py.describe()
    assert set(Path(os.environ["HOSTBRIDGE_HOME"]).glob("sessions/*")) == before


def test_the_description_has_the_tools_and_files_and_folders(tmp_path):
    (tmp_path / "data").mkdir()
    for name in ("a.csv", ".env"):
        (tmp_path / "data" / name).write_text("x")
    named = {"find": functools.partial(lookup, times=3)}
    with Interpreter(named, [tmp_path / "data"], agents={"read": [tmp_path / "data"]}) as py:
        text = py.describe()
        assert py.run("import os; find('a'), os.listdir('data')").text == "(['a', 'a', 'a'], ['a.csv'])"
    expected = [
        "find(key: str, *, times: int = 3) -> list[str]\n    Finds a key.",
        "begins with: data/a.csv\n",
        f"read: {tmp_path}/data",
        "pandas",
    ]
    assert [part for part in expected if part not in text] == []


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"tools": [lambda: 1]}, "pass tools="),
        ({"tools": lookup}, "must be a list"),
        ({"runtime": "sandbox", "agents": {"read": ["."]}}, "only a confined kernel can be given folders"),
        ({"files": ["absent.csv"]}, "no such file"),
        ({"files": {"big": bytes(2 << 20)}, "agents": {"scratch_mb": 1}}, "raise agents.scratch_mb"),
        ({"timeout": 3}, "timeout: no such setting"),
    ],
)
def test_a_mistake_is_named(options, words):
    with pytest.raises(ConfigError, match=words), Interpreter(**options):
        pass


def test_a_plain_tool_runs_in_the_callers_thread_and_cannot_wait_for_its_own_cell():
    database = sqlite3.connect(":memory:")

    def query(sql: str) -> int:
        return database.execute(sql).fetchone()[0]

    def again() -> None:
        py.run("1")

    with Interpreter([query, again], runtime="sandbox") as py:
        assert py.run("query('select 42')").text == "42"
        assert "a tool cannot use the interpreter" in py.run("again()").report
    database.close()


def test_threads_share_one_or_have_their_own():
    def own(number):
        with Interpreter() as py:
            return py.run("import numpy as np; n * 2, np.random.rand()", {"n": number}).text

    with ThreadPoolExecutor(3) as pool, Interpreter() as shared:
        doubled, drawn = zip(*map(eval, pool.map(own, range(3))), strict=True)
        assert list(pool.map(lambda n: shared.run("n", {"n": n}).text, range(9))) == list("012345678")
    assert (doubled, len(set(drawn))) == ((0, 2, 4), 3)


async def test_an_async_tool_runs_on_the_callers_loop_and_a_cancellation_interrupts_the_cell():
    began = asyncio.Event()

    async def begin() -> int:
        began.set()
        return threading.get_ident()

    async with AsyncInterpreter([begin]) as py:
        running = asyncio.create_task(py.run("where = begin()\nimport time; time.sleep(600)"))
        await began.wait()
        await asyncio.sleep(0.2)
        running.cancel()
        assert await py.get("where") == threading.get_ident()


async def test_it_works_in_a_notebooks_cell_and_ctrl_c_keeps_its_variables(open_session):
    session = await open_session()
    await value(session, "from hostbridge import Interpreter; py = Interpreter(); _ = py.run('kept = 1')")
    assert (await session.execute("py.run('import time; time.sleep(600)')", timeout=0.5)).status == "timeout"
    assert await value(session, "py.get('kept')") == 1


def test_one_that_is_dropped_ends_its_kernel():
    pid = int(Interpreter().run("import os; os.getpid()").text)
    gc.collect()
    deadline = time.monotonic() + 30
    while not is_gone(pid):
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_a_sandbox_works_in_a_plain_with():
    with Sandbox([tools], grants=["math.*"]) as sandbox, ThreadPoolExecutor(2) as pool:
        assert list(pool.map(lambda n: sandbox.run_sync("await host.math.add(a=inputs)", inputs=n).result, [1, 2])) == [
            1,
            2,
        ]
        assert sandbox.prepare_sync("x = 41").run_sync("x + 1").result == 42


async def test_a_blocking_run_on_the_sandboxs_own_loop_is_refused(sandbox):
    with pytest.raises(RuntimeError, match="await the async form"):
        sandbox.run_sync("1")


def example(heading):
    text = (ROOT / "docs/interpreter.md").read_text().partition(f"## {heading}")[2]
    return re.search(r"(?s)```python\n(.*?)```", text)[1]


async def printed(program, tmp_path):
    (tmp_path / "sales.csv").write_text("amount\n10\n3\n")
    (tmp_path / "main.py").write_text(program)
    process = await spawn("main.py", cwd=tmp_path, env={"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"})
    out, err = await process.communicate()
    assert process.returncode == 0, err.decode()
    return out.decode().splitlines()[-1]


async def test_the_pydantic_ai_example(server, tmp_path):
    steps = ["import pandas as pd; df = pd.read_csv('sales.csv'); df.plot();", "print(df.amount.sum())"]
    server.script = lambda asked: Say(code=steps[asked.step]) if asked.step < 2 else f"It is {asked.last}."
    program = f"{example('As a tool of a pydantic-ai')}\nprint(ask('openai-chat:scripted', 'Sum?', ['sales.csv']))"
    assert await printed(program, tmp_path) == "It is 13."
    assert len(server.requests[1].images) == 1
    assert "sales.csv" in server.requests[0].body["tools"][0]["function"]["description"]


async def test_the_smolagents_example(server, tmp_path):
    steps = [
        "import pandas as pd; total = pd.read_csv('sales.csv').amount.sum(); 1 / 0",
        "final_answer(double(int(total)))",
    ]
    server.script = lambda asked: f"Thought: on.\n<code>\n{steps[len(server.requests) - 1]}\n</code>"
    rest = '''
from smolagents import OpenAIModel, tool

@tool
def double(n: int) -> int:
    """Twice.

    Args:
        n: A number.
    """
    return 2 * n

print(repr(ask(OpenAIModel("scripted"), "Sum?", ["sales.csv"], [double])))
'''
    assert await printed(example("As the executor of a smolagents") + rest, tmp_path) == "26"
    assert "ZeroDivisionError" in server.requests[1].last
