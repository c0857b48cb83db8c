"""Giving, getting, saving and loading an agent's variables, in real kernels and guests."""

import asyncio
import contextlib
import datetime
import os

import pandas as pd
import pytest

import tools
from hostbridge import HostError
from hostbridge.broker.caller import Caller
from hostbridge.config import MB
from hostbridge.runtimes.authority import Authority
from hostbridge.store import removal
from hostbridge.store.database import Database
from kept import kept_in, new_session
from support import until

both_runtimes = pytest.mark.parametrize("runtime", ["kernel", "sandbox"])

DEFINITIONS = """
import abc, collections, dataclasses, enum, functools, json as j, re, typing
import xml.dom.pulldom
from math import sqrt
from pathlib import Path
from random import choice, random as draw
import random

rate = 2
def scaled(x: int, *, by=1) -> int:
    return x * rate * by
double = lambda x: scaled(x)
def counter():
    n = 0
    def up():
        nonlocal n
        n += 1
    return up, lambda: n
up, read = counter()
@functools.cache
def fib(n):
    return n if n < 2 else fib(n - 1) + fib(n - 2)
async def ask():
    return await host.math.add(a=rate, b=1)

class Colour(enum.Enum):
    RED = 1
class Shape(abc.ABC):
    @abc.abstractmethod
    def area(self) -> int: ...
    def twice(self):
        return self.area() * rate
@dataclasses.dataclass
class Square(Shape):
    side: int
    tags: list[str] = dataclasses.field(default_factory=list)
    def area(self):
        return self.side ** 2
    def twice(self):
        return super().twice()
    @functools.cached_property
    def edge(self):
        return 4 * self.side
Size = typing.NewType("Size", int)
class Slim:
    __slots__ = ("size",)
    def __init__(self, size: Size):
        self.size = size
slim = Slim(Size(4))
@functools.singledispatch
def kind(value): return "any"
kind.register(Slim, lambda value: value.size * rate)
class Pair(typing.NamedTuple):
    left: int
    right: int = 0

square, pair, colour = Square(3), Pair(1), Colour.RED
groups = collections.defaultdict(lambda: [rate])
first = second = [1]
holder = {"inner": first, "unnamed": (unnamed := [])}
other = [unnamed]
del unnamed
left, right = {}, {}
left["to"], right["to"] = right, left
add = host.math.add
up()
"""
AFTERWARDS = {
    "scaled(1), double(2), square.twice(), groups['new']": (10, 20, 90, [10]),
    "up(), read(), fib(30), sqrt(4), j.dumps(1), xml.dom.pulldom.__name__": (
        None,
        2,
        832040,
        2,
        "1",
        "xml.dom.pulldom",
    ),
    "await ask(), await add(a=1, b=1)": (11, 2),
    "isinstance(square, Square) and isinstance(square, Shape) and square == Square(3)": True,
    "dataclasses.asdict(square), square.edge, repr(pair)": ({"side": 3, "tags": []}, 12, "Pair(left=1, right=0)"),
    "random.seed(1); once = draw(); random.seed(1); once == draw()": True,
    "kind(slim), kind(1), typing.get_type_hints(Slim.__init__)['size'] is Size": (40, "any", True),
    "colour is Colour.RED": True,
    "first is second is holder['inner']": True,
    "other[0] is holder['unnamed']": True,
    "left['to'] is right and right['to'] is left": True,
}

REPORTS = "from hostbridge_protocol.keeping.variables import Variables\nVariables._save = lambda *_, **__: "


@pytest.fixture(scope="module")
async def host_session(guest):
    async with new_session(tools, agents={"saved_files_mb": 2}) as session:
        yield session


@pytest.fixture
async def kept(host_session, runtime):
    async with kept_in(host_session, runtime) as kept:
        yield kept


@pytest.fixture
def operations(monkeypatch):
    """The name of each operation that a runtime is asked for."""
    from hostbridge.runtimes.runner import CellRunner

    asked, operate = [], CellRunner.operate
    monkeypatch.setattr(CellRunner, "operate", lambda self, name, *a, **k: asked.append(name) or operate(self, name, *a, **k))  # fmt: skip
    return asked


@both_runtimes
async def test_variables_go_in_and_out_as_copies_whatever_a_cell_has_rebound(kept):
    await kept.run("import builtins; get_ipython = host_request_sync = builtins.host_request = None")
    await kept.give(day=datetime.date(2024, 1, 2), rows=[1])
    assert await kept.run("rows.append(2); days = {day}; day.year") == 2024
    assert await kept.get("days") == {datetime.date(2024, 1, 2)}
    assert await kept.get("rows") == [1, 2]
    assert kept.runner.count == 2
    with pytest.raises(HostError, match=r"no variable `row`; it has day, days, .*rows") as refusal:
        await kept.get("row")
    assert refusal.value.code == "not_found"
    with pytest.raises(HostError, match="builtins is of type module"):
        await kept.get("builtins")
    with pytest.raises(HostError, match="`finish` is reserved"):
        await kept.give(rows=[], finish=1)
    assert await kept.get("rows") == [1, 2]


@both_runtimes
async def test_a_runtime_goes_on_under_another_broker(kept):
    assert not kept.runner.alive
    await kept.run("x = await host.math.add(a=1, b=2)")
    kept.runner.rebind(kept.host.broker.delegate(Caller("agent", kept.agent.id), ["context.*"]))
    assert kept.runner.alive
    cell = await kept.runner.execute("print(x); await host.math.add(a=1)")
    assert cell.stdout == "3\n"
    assert "not granted" in cell.error.message


@both_runtimes
async def test_what_cells_define_comes_back_and_sees_the_live_globals(kept):
    await kept.run(DEFINITIONS)
    for _ in range(2):  # what was loaded can be saved again
        loaded = await kept.restart()
        assert loaded.lost == {}
    assert loaded.after_cell == 1
    await kept.run("rate = 10")
    assert {code: await kept.run(code) for code in AFTERWARDS} == AFTERWARDS
    assert "return x * rate * by" in (await kept.runner.execute("scaled(None)")).error.traceback


@pytest.mark.slow
async def test_tables_figures_models_and_children_come_back(host_session):
    async with kept_in(host_session, "kernel") as kept:
        await kept.run("""
import numpy as np, pandas as pd, matplotlib.pyplot as plt, pydantic
frame = pd.DataFrame({"a": np.arange(50_000), "b": pd.Categorical(["x", "y"] * 25_000), "c": "text"})
grid = np.asfortranarray(np.arange(40_000.0).reshape(200, 200))
texts = np.array([[f"t{n}", None] for n in range(9000)], dtype=object, order="F")
texts[-1, 1] = shared = [grid]
figure, axes = plt.subplots(1, 2)
class Item(pydantic.BaseModel):
    size: int
item = Item(size=1)
child = await rlm.run("finish({'size': 5})", output_schema=Item)
await child.result() and None""")
        assert (await kept.restart()).lost == {}
        assert await kept.run("int(frame.a.sum()), str(frame.b.dtype)") == (1249975000, "category")
        assert await kept.run("grid[1, 2] += 1; float(grid[1, 2])") == 203
        assert await kept.run("texts.shape, texts[5].tolist()") == ((9000, 2), ["t5", None])
        assert await kept.run("texts[-1, 1] is shared and shared[0] is grid")
        assert await kept.run("axes[1] is figure.axes[1]")
        assert await kept.run("item == Item(size='1') and await child.result() == Item(size=5)")
        assert "image/png" in (await kept.runner.execute("figure")).outputs[0]["data"]


@both_runtimes
async def test_a_variable_that_cannot_be_saved_or_loaded_loses_only_itself(kept):
    await kept.run("""
import sqlite3, threading
open("notes.txt", "w").write("kept")
handle, lines, lock, database = open("notes.txt"), (n for n in [1]), threading.Lock(), sqlite3.connect(":memory:")
shared = [1]
within = {"list": shared, "file": handle}
class Brittle:
    def __reduce__(self):
        return int, ("no number",)
brittle = Brittle()
after = 5""")
    loaded = await kept.restart()
    assert sorted(loaded.lost) == ["brittle", "database", "handle", "lines", "lock", "within"]
    assert loaded.lost["handle"] == "it could not be saved: a file handle is never reopened"
    assert loaded.lost["brittle"].startswith("it could not be loaded: invalid literal")
    assert await kept.run("shared, after, 'handle' in globals()") == ([1], 5, False)


@both_runtimes
async def test_what_does_not_fit_is_named_and_crowds_out_nothing_small(kept):
    await kept.run("import os\nlarge, fits = [os.urandom(200_000) for _ in range(9)], os.urandom(MB - 100)\nsmall = 'x' * 999".replace("MB", str(MB)))  # fmt: skip
    loaded = await kept.restart(MB)
    assert loaded.names == ["os", "small"]
    assert loaded.lost == dict.fromkeys(["large", "fits"], "the variables that are saved may take 1 MB")
    assert kept.stored() == {}


@both_runtimes
async def test_only_what_changed_is_sent_and_what_it_replaces_is_freed(kept, monkeypatch):
    from hostbridge.store.saves import Draft

    await kept.run("import os\nsame, changing = os.urandom(1 << 20), bytearray(os.urandom(2 << 20))")
    await kept.save()
    before, sent, take = kept.stored(), [], Draft.take
    monkeypatch.setattr(Draft, "take", lambda self, pieces, *a: sent.extend(pieces.values()) or take(self, pieces, *a))
    await kept.run("changing[-1] ^= 1")
    await kept.save()
    assert sum(map(len, sent)) == MB // 2
    assert len(kept.stored().keys() - before.keys()) == 1
    assert sum(kept.stored().values()) == 3 * MB
    await kept.run("del os, same, changing")
    assert (await kept.restart()).names == []
    assert kept.stored() == {}


@both_runtimes
async def test_a_runtime_with_nothing_new_is_not_asked_to_save(host_session, runtime, operations):
    async with kept_in(host_session, runtime, {"rows": [1, 2]}) as kept:
        await kept.run("len(context['rows'])")
        await kept.save()
        assert operations == []
        await kept.run("x = 1")
        await kept.save()
        await kept.save()
        assert operations == ["save"]


@both_runtimes
@pytest.mark.parametrize("rows", [3, 40_000])
async def test_a_context_is_saved_only_once_it_has_changed(host_session, runtime, rows):
    async with kept_in(host_session, runtime, list(range(rows))) as kept:
        await kept.run("alias = context")
        assert (await kept.restart()).names == ["alias"]
        assert await kept.run("alias.append('new'); alias is context")
        assert sorted((await kept.restart()).names) == ["alias", "context"]
        assert await kept.run("context[-1], alias is context") == ("new", True)
        assert (await kept.runner.execute("1")).stderr == ""


@pytest.mark.slow
async def test_a_table_that_was_only_read_is_not_saved(host_session):
    rows = 40_000
    table = pd.DataFrame({"n": range(rows), "x": 0.5, "text": "a", "any": pd.Series(["b"] * rows, dtype=object)})
    async with kept_in(host_session, "kernel", table) as kept:
        await kept.run("print(context.head(), context.groupby('text').n.sum(), context.describe(), context.loc[1])")
        assert await kept.restart() in (None, ([], {}, 1))
        await kept.run("context.loc[1, 'x'] = 2")
        await kept.save(100)
        assert len((await kept.keeper.load(kept.agent, kept.runner)).lost) == 1
        await kept.run("1")
        assert (await kept.restart()).names == ["context"]
        assert await kept.run("float(context.x[1])") == 2


@both_runtimes
async def test_a_converted_context_comes_back_beside_the_original(host_session, runtime):
    async with kept_in(host_session, runtime, "[1]" + " " * MB) as kept:
        await kept.run("import json\ncontext = json.loads(context)")
        assert (await kept.restart(1000)).lost == {}
        assert await kept.run("context, len(original_context)") == ([1], MB + 3)


@both_runtimes
async def test_files_come_back_and_paths_follow_them(kept):
    await kept.run("""
import os, pathlib
os.makedirs("out/empty")
path, text = pathlib.Path("out/a.csv").resolve(), os.path.abspath("out/a.csv")
path.write_text("1,2")
pathlib.Path("helper.py").write_text("def five(): return 5")
pathlib.Path("large.bin").write_bytes(bytes(3 << 20))
os.symlink("helper.py", "link")
import importlib; importlib.invalidate_caches()
from helper import five
os.chdir("out")""")
    loaded = await kept.restart()
    assert loaded.lost.keys() == {"the file large.bin", "the file link"}
    assert await kept.run("path.read_text(), open(text).read(), five()") == ("1,2", "1,2", 5)
    assert await kept.run("sorted(os.listdir())") == ["a.csv", "empty"]
    helper, table, note = files = await kept.files()
    assert (table.relative_to(helper.parent).as_posix(), table.read_text()) == ("out/a.csv", "1,2")
    assert "large.bin: the files that are kept may take 2 MB (agents.saved_files_mb)" in note.read_text()
    assert await kept.files() == files
    table.write_text("edited")
    assert (await kept.files())[1].read_text() == "1,2"
    assert table.read_text() == "edited"


SLOW_TO_SAVE = """
import os, time
class Slow:
    def __reduce__(self):
        time.sleep(0.005)
        return bytes, (os.urandom(200_000),)
endless = [Slow() for _ in range(2000)]
x = 2
"""


@both_runtimes
async def test_a_save_gives_way_to_a_cell_and_one_that_is_cancelled_leaves_the_last(kept):
    await kept.run("x = 1")
    await kept.save()
    await kept.run(SLOW_TO_SAVE)
    saving = asyncio.create_task(kept.save())
    await until(kept.stored)
    assert await kept.get("x") == 2
    assert await kept.run("x") == 2
    assert not saving.done()
    await until(kept.stored)
    async with kept_in(kept.session, kept.agent.spec.runtime) as heir:  # it finds what a killed host would leave
        await heir.keeper.adopt(heir.agent, kept.session.id, kept.agent.id)
        assert await heir.load() == (["x"], {}, 1)
    saving.cancel()
    await asyncio.wait([saving])
    assert kept.stored() == {}
    assert await kept.run("x") == 2
    assert await kept.load() == (["x"], {}, 1)
    assert await kept.run("x") == 1


@pytest.mark.slow
@both_runtimes
async def test_an_object_that_hangs_a_save_costs_a_kernel_only_itself_and_a_guest_is_reported_lost(guest, runtime):
    async with new_session(agents={"cell_timeout_s": 0.5}) as session, kept_in(session, runtime) as kept:
        await kept.run("import time\nclass Stuck:\n    def __reduce__(self): time.sleep(60)\nstuck, x = Stuck(), 1")
        if runtime == "kernel":
            assert (await kept.restart()).lost == {"stuck": "it could not be saved: saving it took too long"}
            assert await kept.run("x") == 1
        else:
            with pytest.raises(HostError, match="would not stop"):
                await kept.save()
            assert (await kept.runner.execute("x")).lost_state


async def test_a_kernel_that_dies_in_an_operation_is_reported_by_the_next_cell(host_session):
    async with kept_in(host_session, "kernel") as kept:
        await kept.run("import os\nclass Fatal:\n    def __reduce__(self): os._exit(3)\nfatal = Fatal()")
        with pytest.raises(HostError, match="variables are gone"):
            await kept.save()
        assert not kept.runner.alive
        cell = await kept.runner.execute("ran = True")
        assert cell.lost_state
        assert "this cell was not run" in cell.error.message
        assert await kept.run("'ran' in globals()") is False


async def test_a_kernel_that_died_at_rest_is_replaced_by_a_load(host_session):
    async with kept_in(host_session, "kernel") as kept:
        await kept.run("x = 1")
        await kept.save()
        await kept.runner.execute("import os, threading; threading.Timer(0.01, os._exit, [1]).start()")
        await until(lambda: not kept.runner.alive)
        assert await kept.keeper.load(kept.agent, kept.runner) == (["x"], {}, 1)
        assert await kept.run("x") == 1


@pytest.mark.parametrize(
    ("report", "refusal"),
    [
        ("None", "keeps getting stuck"),
        ("{'saved': {}, 'pieces': {'../x': b'x'}}", "malformed"),
        ("{'saved': {'files': {'../x': {'pieces': [], 'executable': False}}}, 'pieces': {}}", "malformed"),
        ("{'saved': {'variables': {'x': ['0' * 32]}}, 'pieces': {}}", "lacks some of its pieces"),
        ("{'saved': {'state': {'note': 'x' * (9 << 20)}}, 'pieces': {}}", "more than a save may hold"),
    ],
)
async def test_a_false_report_leaves_the_last_save(host_session, report, refusal):
    async with kept_in(host_session, "kernel") as kept:
        await kept.run("x = 1")
        await kept.save()
        await kept.run(f"{REPORTS}{report}")
        with pytest.raises(HostError, match=refusal):
            await kept.save()
        assert await kept.load() == (["x"], {}, 1)


async def test_a_piece_that_is_named_many_times_is_not_read_past_the_limit(host_session):
    async with kept_in(host_session, "kernel") as kept:
        file = "{'pieces': ['0' * 32] * 999, 'executable': False}"
        await kept.run(f"{REPORTS}{{'saved': {{'files': {{'a': {file}}}}}, 'pieces': {{'0' * 32: bytes(99_999)}}}}")
        await kept.save()
        with pytest.raises(HostError, match="saved_files_mb"):
            await kept.files()


@both_runtimes
async def test_a_damaged_piece_loses_only_its_variable(kept):
    await kept.run("import os\nlarge, small = os.urandom(1 << 20), 1")
    await kept.save()
    (kept.host.store.folder / "saves" / kept.agent.id / min(kept.stored())).write_bytes(b"torn")
    assert await kept.load() == (["os", "small"], {"large": "it could not be loaded: its stored copy is damaged"}, 1)


@both_runtimes
async def test_a_cell_that_was_left_running_is_ended_before_an_operation(kept):
    await kept.run("x = 1")
    await kept.save()
    running = asyncio.create_task(kept.runner.execute("x = 2; await host.slow.write(60, 'left')"))
    await until(lambda: tools.seen)
    running.cancel()
    await asyncio.wait([running])
    await kept.save()
    with contextlib.suppress(HostError):  # a guest goes with its cell
        assert await kept.get("x") == 2
    assert (await kept.runner.execute("1")).lost_state == (kept.agent.spec.runtime == "sandbox")


@pytest.mark.slow
async def test_another_session_adopts_a_save_and_only_with_no_more_authority_loads_it(guest, tmp_path):
    async with new_session() as first, kept_in(first, "kernel") as earlier:
        await earlier.run("import os\ndata = os.urandom(1 << 20); open('a.txt', 'w').write('a')")
        await earlier.save()
    async with (
        new_session() as same,
        kept_in(same, "kernel") as heir,
        new_session(agents={"read": [tmp_path]}) as wider,
        kept_in(wider, "kernel") as stranger,
    ):
        for kept in (heir, stranger):
            await kept.keeper.adopt(kept.agent, first.id, earlier.agent.id)
        with contextlib.closing(Database()) as database:
            removal.delete(database, first.id)
        assert not os.path.exists(earlier.host.store.folder)
        assert (await heir.load()).lost == {}
        assert await heir.run("len(data), open('a.txt').read()") == (MB, "a")
        refused = await stranger.load()
        assert refused.names == []
        assert refused.lost["data"] == f"a runtime with less authority saved it: agents.read now has {tmp_path}"
        assert await stranger.run("import os; 'data' in globals(), os.path.exists('a.txt')") == (False, False)


@pytest.mark.parametrize(
    ("change", "is_wider"),
    [
        ({}, False),
        ({"read": ["/data/a/b", "/out"], "write": ["/out/c"], "grants": ["files.read", "files.x*"]}, False),
        ({"ceiling": []}, False),
        ({"runtime": "sandbox"}, True),
        ({"read": ["/data/ab"]}, True),
        ({"write": ["/data/a"]}, True),
        ({"network": True}, True),
        ({"grants": ["*"]}, True),
        ({"grants": ["math.*"]}, True),
        ({"ceiling": ["rlm.llm", "rlm.ask"]}, True),
        ({"ceiling": None}, True),
        ({"hidden": []}, True),
    ],
)
def test_authority_may_only_narrow(change, is_wider, tmp_path):
    (secret := tmp_path / "secret").touch()
    read = ["/data/a", str(tmp_path)]
    before = Authority("kernel", ["files.*", "math.?"], ["rlm.llm"], read, ["/out"], [str(secret)], False)
    assert bool(before._replace(**change).beyond(before)) == is_wider
