"""The option `tools`. The model is scripted; the code that it is made to say really runs."""

import asyncio
import json
import os
import threading

import pytest

from hostbridge import HostError, handler
from hostbridge.testing import Code, ScriptedModel
from support import capabilities, chatty, cli, failure, obedient, told, until, value

pytestmark = pytest.mark.usefixtures("guest")
IN_GUESTS = {"runtime": "sandbox"}


def caught(call):
    return f"try:\n    {call}\nexcept HostError as error:\n    finish([error.code, str(error)])"


def working():
    """It runs each task as code, and echoes a plain prompt."""
    tasks = obedient()._script
    return ScriptedModel(lambda prompt: tasks(prompt) if prompt.with_tool else prompt.messages[0].text.upper())


@pytest.fixture
def open_tree(open_session):
    async def open_tree(model=None, kernel=True, **agents):
        return await open_session(model=model or working(), agents=IN_GUESTS | agents, kernel=kernel)

    return open_tree


async def test_a_function_of_a_cell_is_typed_described_recorded_and_run_in_that_kernel(open_tree):
    session = await open_tree(model := working())
    await value(
        session,
        '''
import dataclasses, sqlite3
from pydantic import BaseModel
class Order(BaseModel):
    count: int
@dataclasses.dataclass
class Quote:
    total: float
seen, database = [], sqlite3.connect(":memory:")  # which only this thread may use
def quote(order: Order, price: float = 2.5) -> Quote:
    """What an order costs."""
    seen.append(order)
    return Quote(database.execute("select ? * ?", (order.count, price)).fetchone()[0])
def adder(step):
    async def add(number: int) -> int:
        return number + step
    return add
''',
    )
    task = "finish([quote({'count': 4}), plus(1)])"
    assert await value(session, f"await rlm.ask({task!r}, tools={{'quote': quote, 'plus': adder(5)}})") == [
        {"total": 10.0},
        6,
    ]
    assert await value(session, "seen == [Order(count=4)]") is True
    assert "quote(order: Order, price: float = 2.5) -> Quote\n    What an order costs." in model.prompts[0].system
    assert "host.quote" not in model.prompts[0].system
    assert {"quote", "plus"} <= set(await capabilities(session))
    code, message = await value(session, f"await rlm.ask({caught('quote({})')!r}, tools=[quote])")
    assert (code, message) == ("invalid_arguments", 'order: missing field "count"')
    assert await value(session, "await rlm.map('finish(add(context))', [1, 2, 3], tools=[adder(10)])") == [11, 12, 13]
    assert await value(session, "len(seen)") == 1
    for wrong, words in {"quote": "write tools=", "[lambda: 1]": "a_name", "['quote']": "is not"}.items():
        cell = await session.execute(f"await rlm.ask('finish(1)', tools={wrong})")
        assert cell.error.type == "TypeError" and words in cell.error.message


@pytest.mark.slow
async def test_data_frames_travel_both_ways_and_a_kernel_agent_gives_functions_of_its_own(open_tree):
    session = await open_tree(runtime="kernel")
    definition = "import pandas as pd\ndef double(table: pd.DataFrame) -> pd.DataFrame:\n    return table * 2\n"
    task = "finish(double(context))"
    assert await value(
        session,
        f"{definition}df = pd.DataFrame({{'a': [1.5, None]}}, index=['x', 'y'])\n"
        f"(await rlm.ask({task!r}, context=df, tools=[double])).equals(df * 2)",
    )
    own = "def twice(n: int):\n    return 2 * n\nfinish(await rlm.ask('finish(twice(4))', tools=[twice]))"
    assert await value(session, f"await rlm.ask({own!r})") == 8
    with pytest.raises(HostError, match="sandboxed code can pass on only the tools that it was given"):
        await session.ask(own, runtime="sandbox")


async def test_only_the_agent_and_those_that_it_passes_a_tool_to_can_call_it(open_session):
    settings = {"agents": IN_GUESTS | {"grants": ["*"]}, "sandbox": {"grants": ["*"]}}
    session = await open_session(model=working(), **settings)
    await value(session, "def secret() -> int:\n    return 7\nholder = await rlm.agent(tools=[secret])")
    raw = "host_request_sync('secret', {'call': {'args': [], 'kwargs': {}}})"

    async def answer(task, tools="[secret]"):
        return await value(session, f"await rlm.ask({task!r}, tools={tools})")

    assert await answer(f"finish({raw})") == 7
    assert await answer("finish(await rlm.ask('finish(other())', tools={'other': secret}))") == 7
    assert (await answer(caught(raw), "[]"))[0] == "not_available"
    assert (await answer(f"finish(await rlm.ask({caught(raw)!r}))"))[0] == "not_available"
    assert await answer(f"finish((await host.sandbox.run(code={raw!r}))['status'])") == "error"
    [given] = await value(session, "await holder.send('finish(1)'); (await holder.record())['task']['tools']")
    for tool, code in ((given, "not_available"), (given | {"key": None}, "denied")):
        asking = f"await host.rlm.ask(prompt='finish(secret())', kwargs={{'tools': [{tool!r}]}})"
        assert (await answer(caught(asking), "[]"))[0] == code


@pytest.mark.slow
async def test_the_agent_gets_a_redacted_failure_and_the_author_one_traceback(open_tree):
    session = await open_tree()
    await value(
        session,
        "import os\nos.environ['SHOP_TOKEN'] = 'Zq8-set-in-a-cell-41'\n"
        "def fetch():\n    raise ValueError('refused ' + os.environ['SHOP_TOKEN'])",
    )
    cell = await session.execute(f"answers = await rlm.map({caught('fetch()')!r}, [1, 2], tools=[fetch])")
    assert await value(session, "answers") == [["handler_error", '"fetch" raised ValueError: refused [redacted]']] * 2
    assert cell.transcript().count("Cell In[1], line 4, in fetch") == 1
    assert "toolbox.py" not in cell.transcript()
    cell = await session.execute(f"await rlm.ask({caught('f()')!r}, tools={{'f': lambda: object()}});")
    assert "its result is of type object" in cell.stderr


async def test_a_tool_calls_the_host_with_one_slot_and_its_agent_pays(open_tree):
    session = await open_tree(max_live=1)
    await value(
        session,
        """
from concurrent.futures import ThreadPoolExecutor
def shout(text: str) -> str:
    with ThreadPoolExecutor() as pool:
        return pool.submit(host_request_sync, "rlm.llm", {"prompts": [text]}).result()[0]["result"]
def blocking(task: str):
    return host_request_sync("rlm.ask", {"prompt": task})
async def nested(task: str):
    return [await rlm.llm("b"), await rlm.ask(task, tools=[shout])]
tools = [shout, blocking, nested]
""",
    )
    task = "finish([shout('a'), blocking('finish(1)'), nested('finish(shout(\"c\"))')])"
    code = f"child = await rlm.run({task!r}, tools=tools)\nawait child.result(), child.usage.calls"
    assert await value(session, code) == (["A", 1, ["B", "C"]], 6)
    assert session.usage.calls == 6
    code, message = await value(
        session, f"await rlm.ask({caught('nested(chr(49))')!r}, tools=tools, budget={{'calls': 2}})"
    )
    assert code == "budget_exceeded" and "the option budget.calls" in message
    assert session.usage.calls == 8
    await value(
        session, "async def again():\n    await child.send('finish(0)')\nchild = await rlm.agent(tools=[again])"
    )
    assert (await value(session, f"await child.send({caught('again()')!r})"))[0] == "conflict"


@pytest.mark.slow
async def test_a_tool_runs_while_no_cell_waits_and_while_a_magic_blocks(open_tree):
    session = await open_tree(model := chatty())
    await value(session, "import asyncio\nasync def late(n: int):\n    await asyncio.sleep(0.01)\n    return n + 1")
    await value(session, "child = await rlm.run('finish(late(1))', tools=[late])")
    await asyncio.wait_for(session.wait(), 30)
    assert await value(session, "await child.result()") == 2
    flags = '--tools late --instructions "Be brief." --max-turns 2 --budget calls=3'
    assert await value(session, f"%%ask {flags}\nfinish(late(2))") == 3
    assert model.prompts[-1].system.endswith("\nBe brief.")
    assert "3 model calls" in model.prompts[-1].system
    assert await value(session, f"%%chat {flags}\nfinish(late(3))") == 4
    await value(session, "agent = await rlm.agent(tools=[late])\ndef late(n: int):\n    return -n")
    assert await value(session, "%%chat --budget calls=3\nfinish(late(3))") == -3
    assert await value(session, "await agent.send('finish(late(3))')") == 4
    assert await value(session, "await agent.send('finish(late(3))', tools=[late])") == -3
    assert "no function named 'early'" in (await session.execute("%%ask --tools early\nfinish(1)")).transcript()


@pytest.mark.parametrize(
    "cell", ["await rlm.map('finish(stuck())', [1, 2, 3], tools=[stuck])", "%%ask --tools stuck\nfinish(stuck())"]
)
@pytest.mark.parametrize("body", ["def stuck():\n    began(); time.sleep(600)", "async def stuck():\n    began(); await asyncio.sleep(600)"])  # fmt: skip
@pytest.mark.slow
async def test_stop_ends_a_tool_and_its_agents_and_keeps_the_kernel(open_tree, tmp_path, cell, body):
    session, sign = await open_tree(model := working()), tmp_path / "began"
    await value(session, f"import asyncio, pathlib, time\nbegan = pathlib.Path({str(sign)!r}).touch\n{body}")
    running = asyncio.create_task(session.execute(cell))
    await until(lambda: sign.exists() and all(agent.step for agent in session._host.tree.agents.values() if agent.spec))
    await asyncio.sleep(0.3)
    await session.interrupt()
    assert (await running).status == "interrupted"
    await asyncio.wait_for(session.wait(), 10)
    assert set(await value(session, "stuck; [child.status for child in await rlm.list_subagents()]")) == {"cancelled"}
    assert all(len(prompt.messages) == 1 for prompt in model.prompts)
    assert await value(session, "await rlm.ask('finish(one())', tools={'one': lambda: 1})") == 1


@pytest.mark.slow
async def test_stop_also_ends_the_calls_that_arrived_while_the_cell_computed(open_tree, tmp_path):
    session, began, go = await open_tree(), tmp_path / "began", tmp_path / "go"
    cell = f"""
import os, time
def stuck():
    open({str(began)!r}, 'a').write('x'); time.sleep(600)
children = [await rlm.run('import time; time.sleep(1); stuck()', tools=[stuck]) for _ in range(3)]
while not os.path.exists({str(go)!r}):
    time.sleep(0.01)
await children[0].result()
"""
    running = asyncio.create_task(session.execute(cell))
    await until(lambda: len(session._host.toolboxes._calls) == 3 or began.exists())
    await asyncio.sleep(0.2)
    go.touch()
    await until(lambda: began.exists() and began.read_text())
    await session.interrupt()
    assert (await running).status == "interrupted"
    assert began.read_text() == "x"
    assert await value(session, "len(children)") == 3


@pytest.mark.slow
async def test_after_a_restart_an_agent_is_told_that_its_tool_is_gone_and_can_be_given_it_again(open_tree):
    session = await open_tree(model := chatty())
    await value(session, "def f():\n    return 'old'\nagent = await rlm.agent(tools=[f]); await agent.send('x = f()')")
    await session.restart()
    assert "f is gone" in await value(session, "[agent] = await rlm.list_subagents(); await agent.send('f()')")
    assert "so do without them: f." in told(model)
    await value(session, "await agent.close()\ndef f():\n    return 'new'")
    assert await value(session, "await agent.send('x + f()', tools=[f])") == "It showed: 'oldnew'"
    await value(session, "await agent.close()")
    assert "NameError" in await value(session, "await agent.send('x', tools={'f': f, 'more': f})")
    assert "a runtime with less authority saved it: it now has the tool more" in told(model)
    assert "not available" in await value(session, "await agent.send('f()', tools=[])")


@pytest.mark.slow
@pytest.mark.parametrize("end", ["restart", "resume"])
async def test_an_agent_at_work_stops_when_its_tools_go_and_goes_on_when_given_them_again(open_session, end):
    def model():
        return ScriptedModel([Code("f(context)"), Code("finish(f(context))")])

    session = await open_session(model=model(), agents=IN_GUESTS)
    await value(session, "import asyncio\nasync def f(n):\n    await asyncio.Future()")
    await value(session, "kid = await rlm.run('Go.', context=2, name='kid', tools=[f])")
    await until(lambda: session._host.toolboxes._calls)
    await (session.restart() if end == "restart" else session.__aexit__())
    resumed = session if end == "restart" else await open_session(model=model(), agents=IN_GUESTS, resume=session.id)
    assert "tools=[f])`" in (await failure(resumed, "await (await rlm.list_subagents())[0].result()"))[2]
    assert resumed.usage.calls == 1
    assert await value(resumed, "await (await rlm.resume('kid', tools={'f': lambda n: n * 21})).result()") == 42


async def test_a_map_is_the_same_map_only_with_the_same_code_in_its_tools(open_tree):
    session = await open_tree()
    mapping = "answers = await rlm.map('finish(f(context))', [1, 0], tools=[f], return_exceptions=True); answers[0]"
    for body, answer, calls in (("6 // n", 6, 2), ("6 // n  # the same", 6, 2), ("8 // n", 8, 4)):
        assert await value(session, f"def f(n):\n    return {body}\n{mapping}") == answer
        assert session.usage.calls == calls


async def test_a_sessions_tools_run_in_its_process_and_their_agent_pays(open_tree, caplog):
    session = await open_tree(kernel=False, max_live=1)

    def where() -> list:
        return [os.getpid(), threading.current_thread() is threading.main_thread()]

    async def delegate(task: str):
        return await session.ask(task, tools=[where])

    @handler("once.only", max_calls=1)
    def once(number: int) -> int:
        return 1 // number

    assert await session.ask("finish(delegate('finish(where())'))", tools=[delegate]) == [os.getpid(), False]
    assert [root.tree_usage.calls for root in session.roots] == [2]
    assert (await session.ask(caught("once(1), once(1)"), tools=[once]))[0] == "budget_exceeded"
    assert (await session.ask(caught("once(0)"), tools=[once]))[0] == "handler_error"
    assert "return 1 // number" in caplog.text
    agent = await session.agent()
    assert await agent.send("finish(where()[0])", tools=[where]) == os.getpid()


@pytest.mark.parametrize("runtime", ["sandbox", "kernel"])
async def test_a_tool_that_a_model_awaits_runs_once_and_gives_its_result(open_tree, runtime):
    sent = []

    def send(text: str) -> int:
        sent.append(text)
        return len(sent)

    session = await open_tree(kernel=False, runtime=runtime)
    task = (
        "async def get(n): return n\nfinish([await send('a'), await send(*'b'), await get(send(text='c')), send('d')])"
    )
    assert await session.ask(task, tools=[send]) == [1, 2, 3, 4]
    assert sent == list("abcd")


async def test_a_session_that_served_tools_has_no_failed_request_on_its_record(open_tree):
    session = await open_tree()
    await value(session, "await rlm.ask('finish(one())', tools={'one': lambda: 1})")
    await session.__aexit__()
    _, shown, _ = await cli("sessions", "show", session.id, "--json")
    receipts = {one["capability"]: one["outcome"] for one in json.loads(shown)["receipts"]}
    assert receipts["tools.serve"] == "ok"
    assert set(receipts.values()) == {"ok"}
