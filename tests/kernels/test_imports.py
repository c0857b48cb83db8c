"""`agents.imports`: a kernel starts with the modules, and is otherwise like one that has imported them itself."""

import pytest

from hostbridge import HostError, Session
from hostbridge.processes import confinement
from support import obedient, value

pytestmark = [pytest.mark.slow, pytest.mark.skipif(bool(confinement.why_not()), reason=str(confinement.why_not()))]

GENERATORS = """
import random, numpy
fresh, fixed = random.Random(), random.Random(1)
fresh_array, fixed_array = numpy.random.default_rng(), numpy.random.default_rng(1)
"""
LIBRARIES = """
import os, threading, numpy, pandas, pyarrow
square = numpy.ones((400, 400))
square @ square
native = set(os.listdir("/proc/self/task")) - {str(thread.native_id) for thread in threading.enumerate()}
try:
    numpy.ones(3 << 30, "u1")
except MemoryError:
    finish({
        "arrow threads": pyarrow.cpu_count(),
        "allocator": pyarrow.default_memory_pool().backend_name,
        "native threads": sum("jemalloc" not in open(f"/proc/self/task/{id}/comm").read() for id in native),
        "variables": sorted(os.environ),
        "wide table": repr(pandas.DataFrame([range(1000, 1030)])),
    })
"""


@pytest.fixture(scope="module")
async def imported(tmp_path_factory):
    folder = tmp_path_factory.mktemp("modules")
    (folder / "generators.py").write_text(GENERATORS)
    (folder / "matplotlibrc").write_text("lines.linewidth: 9")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(folder))
        patch.chdir(folder)
        agents = {"imports": ["pandas", "matplotlib.pyplot", "generators"]}
        async with Session(model=obedient(), agents=agents) as session:
            await session.ask("finish(1)")
            yield session


async def test_an_agent_has_the_modules_but_not_their_names(imported):
    assert await imported.ask("import sys; finish('pandas' in sys.modules)")
    assert not await imported.ask("finish('pandas' in globals())")


async def test_the_persons_kernel_has_neither_the_modules_nor_their_environment(imported):
    assert not await value(imported, "import os, sys; 'numpy' in sys.modules")
    assert not await value(imported, "'JE_ARROW_MALLOC_CONF' in os.environ")


async def test_each_kernel_draws_its_own_numbers_unless_a_module_chose_a_seed(imported):
    draw = """
import generators, random, numpy
sources = vars(generators)
finish({name: sources[name].random() for name in "random fresh fixed fresh_array fixed_array".split()}
       | {"numpy": numpy.random.random()})"""
    first, second = await imported.ask(draw), await imported.ask(draw)
    assert {name for name in first if first[name] == second[name]} == {"fixed", "fixed_array"}


async def test_threads_memory_and_display_are_as_without_the_setting(imported):
    async with Session(model=obedient(), kernel=False) as plain:
        assert await imported.ask(LIBRARIES) == await plain.ask(LIBRARIES)


async def test_matplotlib_draws_inline_and_keeps_to_the_scratch_folder(imported):
    found = await imported.ask("""
import os, matplotlib, matplotlib.pyplot as plt
from IPython.utils.capture import capture_output
with capture_output() as shown:
    plt.plot([1, 2]); plt.title("text"); plt.show()
finish({
    "shown": [sorted(output.data) for output in shown.outputs],
    "folders": [os.path.relpath(folder) for folder in (matplotlib.get_configdir(), matplotlib.get_cachedir())],
    "width": plt.rcParams["lines.linewidth"],
})""")
    assert found["shown"] == [["image/png", "text/plain"]]
    assert found["folders"] == [".config/matplotlib", ".cache/matplotlib"]
    assert found["width"] == 1.5  # the host's working folder has a matplotlibrc


@pytest.mark.parametrize(
    ("source", "problem"),
    [
        ("import absent", "cannot be imported .*No module named 'absent'"),
        (
            "import mmap, threading, time\n"
            "threading.Thread(target=time.sleep, args=[60], daemon=True).start()\n"
            "file, memory = open(__file__), mmap.mmap(-1, 1)",
            "leaves .*unfit.py open and a thread running and shared memory mapped",
        ),
    ],
)
async def test_a_module_that_cannot_be_shared_is_refused_by_name(tmp_path, monkeypatch, source, problem):
    (tmp_path / "unfit.py").write_text(source)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    async with Session(model=obedient(), agents={"imports": ["json", "unfit"]}, kernel=False) as session:
        with pytest.raises(HostError, match=f'agents.imports names "unfit", .*{problem}'):
            await session.ask("finish(1)")
