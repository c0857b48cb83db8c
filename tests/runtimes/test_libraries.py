"""Which kernels start with numpy, pandas and pyplot by default. Small stand-ins take their place, for speed."""

import asyncio
import os

import pytest

from hostbridge import AsyncInterpreter, Interpreter, Session
from hostbridge.processes import confinement
from hostbridge.runtimes import libraries
from support import obedient, until, value

pytestmark = [pytest.mark.slow, pytest.mark.skipif(bool(confinement.why_not()), reason=str(confinement.why_not()))]

NOTES_ITS_IMPORTER = "import os; importer = os.getpid()"
INHERITED = "import os, pandas; finish(pandas.importer != os.getpid())"
HAS_IT = "import sys; finish('pan' 'das' in sys.modules)"


@pytest.fixture
def install(tmp_path, monkeypatch):
    def install(pandas=NOTES_ITS_IMPORTER):
        (tmp_path / "matplotlib").mkdir()
        sources = {"numpy": "float64 = float", "pandas": f"set_option = print\n{pandas}", "matplotlib/pyplot": ""}
        sources["matplotlib/__init__"] = "import functools; get_configdir = get_cachedir = functools.cache(str)"
        for name, source in sources.items():
            (tmp_path / f"{name}.py").write_text(source)
        monkeypatch.setenv("PYTHONPATH", str(tmp_path))
        monkeypatch.setattr(os, "cpu_count", lambda: 1)
        return {"read": [tmp_path]}

    return install


def ready(session):
    return session._host.runtimes._runtimes[-1]._libraries.ready


async def test_a_crowd_gets_them_with_its_contexts_and_others_never_start_the_template(install):
    async with Session(model=obedient(), agents=install()) as session:
        assert await value(session, f"await rlm.map({HAS_IT!r}, range(5))") == [False] * 5
        assert session._host.runtimes._runtimes[-1]._libraries._preparing is None
        code = "import os, pandas, matplotlib.pyplot; finish([context, pandas.importer != os.getpid()])"
        assert await value(session, f"await rlm.map({code!r}, range(4))") == [[item, True] for item in range(4)]


async def test_a_lone_agent_does_not_wait_and_later_ones_have_them_beside_their_whole_memory(install, monkeypatch):
    monkeypatch.setattr(libraries, "AFTER_S", 0.1)
    agents = install(f"{NOTES_ITS_IMPORTER}; held = b'x' * (150 << 20)") | {"memory_mb": 400}
    async with Session(model=obedient(), agents=agents) as session:
        assert await value(session, f"await rlm.ask({INHERITED!r})") is False
        await until(lambda: ready(session))
        fills = f"import time; own = b'x' * (230 << 20); time.sleep(0.7)\n{INHERITED}"
        assert await value(session, f"await rlm.ask({fills!r})") is True


async def test_an_empty_list_turns_them_off(install):
    async with Session(model=obedient(), agents=install() | {"imports": []}) as session:
        assert await value(session, f"await rlm.map({INHERITED!r}, range(5))") == [False] * 5


def test_one_that_breaks_the_template_fails_no_kernel(install):
    with Interpreter() as py:  # its templates outlast it, and know nothing of the stand-ins
        assert py.run("1").text == "1"
    agents = install(f"{NOTES_ITS_IMPORTER}; log = open(__file__)")

    async def crowd():
        async with Session(model=obedient(), agents=agents) as session:
            return await value(session, f"await rlm.map({INHERITED!r}, range(5))")

    async def interpreter():
        async with AsyncInterpreter(agents=agents) as py:
            return (await py.run("import os, pandas; pandas.importer == os.getpid()")).text

    assert asyncio.run(crowd()) == [False] * 5
    assert asyncio.run(interpreter()) == "True"


async def test_a_cell_that_waits_for_them_still_has_its_time_limit(install):
    agents = install("import time; time.sleep(60)") | {"cell_timeout_s": 0.3}
    async with Session(model=obedient(), agents=agents) as session:
        cell = await session.execute("await rlm.map('import pandas, matplotlib', range(3))", timeout=15)
    assert "stopped before it began" in cell.transcript()


@pytest.mark.parametrize(
    ("code", "needs"),
    [
        ("import json, numpy as np", {"numpy"}),
        ("def f():\n    from matplotlib import pyplot", {"numpy", "matplotlib"}),
        ("import seaborn as sns", {"numpy", "pandas", "matplotlib"}),
        ("import re; print('red pandas')", set()),
    ],
)
def test_what_a_cell_imports(code, needs):
    assert libraries.imported_by(code) == needs
