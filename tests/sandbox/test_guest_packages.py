"""`sandbox.packages`: what is built, what is refused, and what a failure costs."""

import os
import sys

import pytest

from hostbridge import Sandbox
from hostbridge.sandbox.wasm import artifact
from hostbridge.util import paths

needs_images = pytest.mark.skipif(sys.platform != "linux", reason="images need Linux")

LIBRARY = """
import atexit, random, time
import os, ssl
from bz2 import (
    BZ2File,
    compress as squeeze,
)
try:
    import lzma
except ImportError:
    lzma = None
try:
    from . import secure
except ImportError:
    secure = None

print("welcome")
time.sleep(0.001)
atexit.register(print, "goodbye")
fresh, fixed = random.Random(), random.Random(1)

class Context(ssl.SSLContext): ...

def connect(context: ssl.SSLContext | None = None, mode=ssl.CERT_REQUIRED):
    try:
        return isinstance(context, ssl.SSLContext) or Context()
    except ssl.SSLError:
        return "the wrong error"

def fast():
    import turbo
"""
# Each rejection starts the imports again, in the order of their names. So these come first.
UNFIT = {
    "a_broken": ("1 / 0", "fails with ZeroDivisionError"),
    "a_clock": ("from datetime import datetime; VALUE = str(datetime.now())", "reads the clock"),
    "a_draw": ("import random; VALUE = random.Random().random()", "draws random numbers"),
    "a_exit": ("raise SystemExit", "fails with ImportError: it ends the program"),
    "a_file": ("FILE = open(__file__)", "makes a file, or leaves one open"),
    "a_token": ("import uuid; VALUE = uuid.uuid4().hex", "draws random numbers"),
}
DISTRIBUTIONS = {
    "library": {"library/__init__.py": LIBRARY, "library/secure.py": "import ssl", "library/extra.py": ""},
    "turbo": {"turbo.abi3.so": ""},
    # It takes more memory to compile than a Run has.
    "tables": {"tables/__init__.py": "", "tables/rows.py": f"ROWS = {[[number] * 4 for number in range(60_000)]}"},
    **{name: {f"{name}.py": source} for name, (source, _) in UNFIT.items()},
}
PACKAGES = ["jinja2", "yaml", "sympy", "networkx", "library.extra", "tables", *UNFIT]


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """Where the host and its templates find them."""
    site = tmp_path_factory.mktemp("site")
    for name, files in DISTRIBUTIONS.items():
        metadata = f"Name: {name}\nVersion: 1\n" + "Requires-Dist: turbo\n" * (name == "library")
        files = {**files, f"{name}-1.dist-info/METADATA": metadata}
        for path, text in {**files, f"{name}-1.dist-info/RECORD": "".join(f"{path},,\n" for path in files)}.items():
            (site / path).parent.mkdir(exist_ok=True)
            (site / path).write_text(text)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(site), prepend=os.pathsep)
        patch.syspath_prepend(site)
        yield


@pytest.fixture(scope="module")
async def packaged(guest, installed):
    """One build for all these tests."""
    async with Sandbox(packages=PACKAGES) as sandbox:
        yield sandbox


async def result(sandbox, code, **options):
    response = await sandbox.run(code, **options)
    assert response.error is None
    return response.result


@pytest.mark.slow
async def test_packages_come_from_the_hosts_environment_with_what_they_require(packaged):
    code = "import jinja2, yaml; jinja2.Template('{{ a | e }}').render(yaml.safe_load('a: <b>'))"
    assert await result(packaged, code) == "&lt;b&gt;"
    assert "native extension" in (await packaged.run("import markupsafe._speedups")).error.message
    assert await result(packaged, "import jinja2, os; os.path.exists(jinja2.__cached__)") is True
    assert await result(packaged, "import tables.rows; tables.rows.ROWS[-1]") == [59_999] * 4


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("import sympy; str(sympy.integrate('2 * x + cos(x)'))", "x**2 + sin(x)"),
        ("import networkx; networkx.shortest_path(networkx.cycle_graph(5), 0, 3)", [0, 4, 3]),
    ],
)
@pytest.mark.slow
async def test_a_package_that_barely_uses_a_missing_standard_module_works(packaged, code, expected):
    assert await result(packaged, code) == expected


@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("library.squeeze(b'')", "bz2.compress cannot be used. No module named '_bz2': it needs a C library"),
        ("library.connect()", "ssl.SSLContext cannot be used"),
        ("import ssl", "No module named '_ssl'"),
        ("library.fast()", "a kernel agent or a native Run"),
    ],
)
@pytest.mark.slow
async def test_using_what_the_guest_lacks_says_why(packaged, code, words):
    error = (await packaged.run(f"import library; {code}")).error
    assert error.type == "ModuleNotFoundError"
    assert words in error.message


@pytest.mark.slow
async def test_a_package_that_is_ready_for_a_missing_module_sees_it_missing(packaged):
    assert await result(packaged, "import library; [library.lzma, library.secure]") == [None, None]
    line = LIBRARY.splitlines().index("def fast():") + 1
    assert await result(packaged, "import library; library.fast.__code__.co_firstlineno") == line


@needs_images
@pytest.mark.slow
async def test_a_run_finds_the_packages_imported_and_has_no_names_for_them(packaged):
    modules = await result(packaged, "import sys; list(sys.modules)")
    assert {"jinja2", "yaml", "sympy", "networkx", "library.extra"} <= set(modules)
    assert await result(packaged, "[name for name in dir() if name[0] != '_']") == ["inputs"]
    assert await result(packaged, "import sympy, sys; sys._is_immortal(sympy.Symbol)") is True
    assert (await packaged.run("import library")).stdout == "goodbye\n"


@needs_images
@pytest.mark.slow
async def test_the_first_uses_of_sympy_load_what_a_run_would_load_late(packaged):
    code = "import sympy, sys; before = set(sys.modules); sympy.simplify('sin(q)**2 + q'); [*set(sys.modules) - before]"
    assert await result(packaged, code) == []


@pytest.mark.slow
async def test_each_run_has_its_own_randomness_and_time_unless_a_package_chose_a_seed(packaged):
    code = """
import a_clock, a_draw, a_token, library, sympy
{
    "fresh": library.fresh.random(), "fixed": library.fixed.random(),
    "sympy": sympy.core.random.random(), "dummy": sympy.Dummy().dummy_index,
    "clock": a_clock.VALUE, "draw": a_draw.VALUE, "token": a_token.VALUE,
}"""
    first, second = await result(packaged, code), await result(packaged, code)
    assert [name for name in first if first[name] == second[name]] == ["fixed"]


@needs_images
@pytest.mark.slow
async def test_prepared_data_and_a_workspace_start_from_the_imported_packages(packaged):
    image = await packaged.prepare("import sys; was_there = 'sympy' in sys.modules")
    assert await result(image, "was_there") is True
    async with Sandbox(packages=PACKAGES, workspace={}) as sandbox:
        response = await sandbox.run("import sys; open('/workspace/a', 'w').write('a'); 'sympy' in sys.modules")
    assert (response.result, response.workspace.added) == (True, ["a"])


@pytest.mark.slow
async def test_a_run_with_too_little_memory_for_every_package_imports_what_it_uses(packaged):
    async with Sandbox(packages=PACKAGES, memory_mb=48) as sandbox:
        assert await result(sandbox, "import sys, yaml; 'sympy' in sys.modules") is False


@needs_images
@pytest.mark.slow
def test_the_build_says_what_an_import_printed_or_why_it_is_left_to_each_run(guest, installed, tmp_path):
    plain = artifact.locate(paths.cache(), [])
    (tmp_path / plain.name).symlink_to(plain)
    steps = []
    artifact.ensure(tmp_path, ["library", *UNFIT], steps.append)
    for name, (_, reason) in UNFIT.items():
        assert f"{name} is left for each Run to import, since its import {reason}" in "\n".join(steps)
    assert "sandbox.packages: importing library printed 'welcome', which no Run will see" in steps


async def test_a_package_that_is_not_installed_is_named(guest):
    async with Sandbox(packages=["not-installed"]) as sandbox:
        response = await sandbox.run("1")
    assert (response.status, response.started) == ("failed", False)
    assert "'not-installed'; install it beside hostbridge" in response.error.message


@pytest.mark.parametrize(
    ("name", "extension"),
    [("numpy", "_multiarray_umath"), ("pydantic", "_pydantic_core"), ("PIL", "PIL._imaging"), ("pyzmq", "_zmq")],
)
@pytest.mark.slow
async def test_a_native_package_is_refused_before_any_build(tmp_path, monkeypatch, name, extension):
    monkeypatch.setenv("HOSTBRIDGE_CACHE", str(tmp_path))
    async with Sandbox(packages=["jinja2", name]) as sandbox:
        response = await sandbox.run("1")
    assert (response.status, response.started) == ("failed", False)
    for words in (repr(name), extension, 'runtime="kernel"', "sandbox.native"):
        assert words in response.error.message
    assert [path for path in tmp_path.iterdir() if path.is_dir()] == []


def test_a_failed_build_is_repeated_only_after_a_while(tmp_path, monkeypatch):
    # A build that fails at its first import, and counts its attempts.
    attempts = tmp_path / "attempts"
    (tmp_path / "componentize_py.py").write_text(f"open({str(attempts)!r}, 'a').write('x'); exit('no compiler')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)

    def fail():
        with pytest.raises(RuntimeError, match="no compiler") as caught:
            artifact.ensure(tmp_path / "cache", [], print)
        return str(caught.value)

    assert fail() == fail()
    assert attempts.read_text() == "x"
    (failure,) = (tmp_path / "cache").glob("*.failed")
    assert str(failure) in fail()
    os.utime(failure, (0, 0))
    fail()
    assert attempts.read_text() == "xx"
