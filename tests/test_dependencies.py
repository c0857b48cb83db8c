"""What we import is declared, and the private details in docs/dependencies.md are still as we take them to be."""

import ast
import importlib.metadata
import importlib.util
import inspect
import re
import sys
import tomllib

import pytest
import zmq
from ipykernel.ipkernel import IPythonKernel
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from hostbridge import Session
from hostbridge_kernel import owned
from hostbridge_protocol import framing, values
from support import ROOT, value

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
OURS = {"hostbridge", "hostbridge_kernel", "hostbridge_protocol", "wit_world"}  # the guest's build writes the last
PYTEST_PLUGIN = ROOT / "host/hostbridge/testing.py"  # it imports pytest, which its user brings


def imports(*folders, but=None):
    """Each top-level name that is imported anywhere in the folders, with one file that does so."""
    found = {}
    for file in (file for folder in folders for file in (ROOT / folder).rglob("*.py") if file != but):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import):
                found |= {alias.name.partition(".")[0]: file for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and not node.level:
                found[node.module.partition(".")[0]] = file
    return found


def undeclared(imported, extras):
    lines = PROJECT["dependencies"] + [line for extra in extras for line in PROJECT["optional-dependencies"][extra]]
    declared = {canonicalize_name(Requirement(line).name) for line in lines}
    providers = importlib.metadata.packages_distributions()
    return {
        name: str(file.relative_to(ROOT))
        for name, file in imported.items()
        if name not in sys.stdlib_module_names | OURS
        # An extra may not be installed. Its packages are imported by their own names.
        and declared.isdisjoint(map(canonicalize_name, providers.get(name, [name])))
    }


@pytest.mark.slow
def test_every_package_that_the_source_imports_is_declared():
    imported = imports("bridge", "kernel", "host", but=PYTEST_PLUGIN)
    assert undeclared(imported, ["local", "otel", "ray"]) == {}


@pytest.mark.slow
def test_every_package_that_the_tests_import_is_declared():
    helpers = [*ROOT.glob("tests/*.py"), *ROOT.glob("benchmarks/*.py")]
    local = {file.stem for file in helpers} | {file.parent.name for file in ROOT.glob("tests/*/__init__.py")}
    imported = {name: file for name, file in imports("tests").items() if name not in local}
    assert undeclared(imported, ["test"]) == {}


def test_every_test_that_the_page_names_exists():
    named = set(re.findall(r"`(test_\w+)`", (ROOT / "docs/dependencies.md").read_text()))
    sources = (file.read_text() for file in (ROOT / "tests").rglob("test_*.py"))
    assert named
    assert named - {name for source in sources for name in re.findall(r"def (test_\w+)", source)} == set()


def test_ipykernel_still_calls_the_interrupt_handler_that_we_replace():
    assert "self._cancel_on_sigint" in inspect.getsource(IPythonKernel.do_execute)


def test_every_module_that_a_kernels_template_preloads_exists():
    assert [name for name in owned._LATE_IMPORTS.split() if not importlib.util.find_spec(name)] == []


@pytest.mark.parametrize("code", ["print('kept' * 2)", "'kept' * 2", "raise OSError('kept' * 2)"])
async def test_ipythons_history_keeps_no_output(session, code):
    assert "keptkept" in (await session.execute(code)).transcript()
    # `output_hist` is `Out`, which a person's kernel keeps.
    holders = "[k for k, v in __import__('inspect').getmembers(get_ipython().history_manager) if 'kept' * 2 in repr(v)]"
    assert set(await value(session, holders)) - {"output_hist", "_trait_values", "__dict__"} == set()


async def test_a_kernel_runs_its_exit_functions(tmp_path):
    async with Session() as session:
        await value(
            session, f"import atexit, pathlib; atexit.register(pathlib.Path({str(tmp_path)!r}, 'bye').touch); None"
        )
    assert (tmp_path / "bye").exists()


def test_the_copies_of_zeromqs_flags_are_right():
    assert framing._DONT_WAIT == zmq.DONTWAIT
    assert framing._SEND_MORE == zmq.SNDMORE


@pytest.mark.parametrize(
    ("key", "text"),
    [(7, "7"), (-10, "-10"), (0.5, "0.5"), (1e-9, "1e-09"), (1e22, "1e+22"), (True, "true"), (False, "false"), (None, "null")],
)  # fmt: skip
@pytest.mark.parametrize("length", [1, 100_000])
def test_a_key_that_json_writes_like_another_is_refused(key, text, length):
    assert values.unpack(*values.pack({"value": {key: 1}})) == {"value": {text: 1}}
    with pytest.raises(values.UnsendableError, match="two keys"):
        values.pack({"value": [({key: 1, text: "x" * length},)]})


async def result_of(sandbox, code):
    response = await sandbox.run(code)
    assert response.status == "ok", response.error
    return response.result


async def test_the_objects_in_the_guests_snapshot_are_immortal(sandbox):
    code = "import json, sys; before = sys.getrefcount(json.dumps); more = [json.dumps] * 9; sys.getrefcount(json.dumps) - before"
    assert await result_of(sandbox, code) == 0


async def test_a_guest_does_not_read_the_librarys_directory_again(sandbox):
    code = "import sys, zipimport; zipimport._read_directory = None; [('netrc' in sys.modules), __import__('netrc').__file__]"
    assert await result_of(sandbox, code) == [False, "/python/netrc.pyc"]


async def test_a_guest_runs_its_exit_functions(sandbox):
    assert (await sandbox.run("import atexit; atexit.register(print, 'bye'); None")).stdout == "bye\n"


async def test_a_statement_that_awaits_runs_before_the_rest_has_arrived(sandbox):
    code = """
import sys
buffer = next(m for name, m in sys.modules.items() if name.endswith('.statements')).StatementBuffer()
len(buffer.take('await work()\\n', complete=False))
"""
    assert await result_of(sandbox, code) == 1
