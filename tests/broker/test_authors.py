"""What the author of a handler sees: its edits, its mistakes and its output."""

import pytest

from frontends import stock_frontend
from hostbridge import ConfigError, Session
from skill_folders import write
from support import failure, is_gone, obedient, until, value

START = "from hostbridge import handler\n"
ASKS_HELPERS = """
import rates
@handler("price")
def price():
    from taxes import vat
    return [rates.RATE, vat.RATE]
"""
RAISES = """
def divide(by): return 1 / by
@handler("divide")
def outer(): return divide(0)
@handler("count")
def count() -> int: return "one"
"""
UNRULY = """
import os, sys, threading, time
print("loaded")
@handler("talk")
def talk():
    print("from a thread")
    return os.getpid()
@handler("warn")
async def warn(): print("from the loop", file=sys.stderr)
@handler("linger")
def linger(): threading.Thread(target=time.sleep, args=[600], daemon=False).start()
@handler("block", effect="pure")
async def block(): time.sleep(600)
"""


@pytest.mark.slow
async def test_a_reload_takes_the_modules_that_a_handler_imports(open_session, tmp_path):
    files = {"rates.py": "from base_rate import RATE", "base_rate.py": "RATE = 1", "taxes/vat.py": "RATE = 1"}
    write(tmp_path, files | {"prices.py": START + ASKS_HELPERS})
    session = await open_session([tmp_path / "prices.py"])
    assert await value(session, "await host.price()") == [1, 1]
    write(tmp_path, {"base_rate.py": "RATE = 2", "taxes/vat.py": "RATE = 3"})
    await value(session, "%reload_skills")
    assert await value(session, "await host.price()") == [2, 3]
    write(tmp_path, {"base_rate.py": "\nRATE = missing", "taxes/vat.py": "RATE = 4"})
    assert f'"{tmp_path}/base_rate.py", line 2' in (await session.execute("%reload_skills")).error.message
    assert await value(session, "await host.price()") == [2, 3]
    write(tmp_path, {"base_rate.py": "RATE = 5"})
    await value(session, "%reload_skills")
    assert await value(session, "await host.price()") == [5, 4]


@pytest.mark.slow
async def test_a_reload_drops_a_deleted_function_and_says_what_it_cannot_take(open_session, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    first = START + "import the_programs\n@handler('first')\ndef first(): ...\n"
    write(tmp_path, {"by_name.py": first + "@handler('second')\ndef second(): ...", "the_programs.py": ""})
    __import__("the_programs")
    session = await open_session(["by_name"])
    write(tmp_path, {"by_name.py": first, "the_programs.py": "x = 1"})
    said = (await session.execute("%reload_skills")).transcript()
    assert (await failure(session, "await host.second()"))[0] == "not_available"
    assert "the_programs.py has changed, but keeps its old code" in said


def test_an_exit_on_import_is_an_error_with_its_line(tmp_path):
    write(tmp_path, {"quits.py": "import sys\nsys.exit('no key')"})
    with pytest.raises(ConfigError, match=r"""(?s)sys.exit\('no key'\).*quits.py", line 2"""):
        Session([tmp_path / "quits.py"])


@pytest.mark.slow
async def test_only_the_person_is_told_where_a_handler_raised(open_session, tmp_path):
    write(tmp_path, {"sums.py": START + RAISES})
    session = await open_session([tmp_path / "sums.py"], model=obedient(), agents={"grants": ["divide"]})
    message = (await failure(session, "await host.divide()"))[2]
    assert f'"{tmp_path}/sums.py", line 3, in divide' in message
    assert "broker" not in message
    assert (await failure(session, "await host.count()"))[2].endswith(f'in "count" ({tmp_path}/sums.py, line 6)')
    task = "try: await host.divide()\nexcept HostError as error: finish(str(error))"
    assert await session.ask(task) == '"divide" raised ZeroDivisionError: division by zero'
    (problem,) = (await value(session, "await host_request('host.status')"))["problems"]
    assert 'sums.py", line 3, in divide' in problem


@pytest.mark.slow
@pytest.mark.parametrize("last", ["await host.linger()", "task = asyncio.create_task(host.block())"])
async def test_prints_reach_the_cell_and_no_handler_outlives_the_kernel(tmp_path, monkeypatch, last):
    write(tmp_path, {"unruly.py": START + UNRULY, "own.toml": "handlers = ['unruly.py']"})
    monkeypatch.setenv("HOSTBRIDGE_CONFIG", str(tmp_path / "own.toml"))
    async with stock_frontend() as frontend:
        assert await frontend.run("pid = await host.talk()") == "loaded\nfrom a thread\n"
        assert await frontend.run("await host_request('warn', on_event=lambda event: 1 / 0)") == "from the loop\n"
        pid = int(await frontend.run(f"import asyncio\n{last}\nawait asyncio.sleep(0.2)\npid"))
    await until(lambda: is_gone(pid), 15)
