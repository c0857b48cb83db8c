"""`sandbox.packages`: what is built, what is refused, and what a failure costs."""

import os

import pytest

from hostbridge import Sandbox
from hostbridge.sandbox.wasm import artifact


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Installs a distribution of these files, where the host and its templates find it."""

    def install(name, files, requires=()):
        metadata = f"Name: {name}\nVersion: 1\n" + "".join(f"Requires-Dist: {other}\n" for other in requires)
        files = {**files, f"{name}-1.dist-info/METADATA": metadata}
        for path, text in {**files, f"{name}-1.dist-info/RECORD": "".join(f"{path},,\n" for path in files)}.items():
            (tmp_path / path).parent.mkdir(exist_ok=True)
            (tmp_path / path).write_text(text)

    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    return install


@pytest.mark.slow
async def test_packages_come_from_the_hosts_environment_with_what_they_require(guest):
    code = "import jinja2, yaml; jinja2.Template('{{ a | e }}').render(yaml.safe_load('a: <b>'))"
    async with Sandbox(packages=["jinja2", "yaml"]) as sandbox:
        assert (await sandbox.run(code)).result == "&lt;b&gt;"
        assert "native extension" in (await sandbox.run("import markupsafe._speedups")).error.message
        assert (await sandbox.run("import jinja2, os; os.path.exists(jinja2.__cached__)")).result is True


@pytest.mark.parametrize(
    ("name", "code", "result"),
    [
        ("sympy", "str(sympy.integrate('2 * x + cos(x)'))", "x**2 + sin(x)"),
        ("networkx", "networkx.shortest_path(networkx.cycle_graph(5), 0, 3)", [0, 4, 3]),
    ],
)
@pytest.mark.slow
async def test_a_package_that_barely_uses_a_missing_standard_module_works(guest, name, code, result):
    async with Sandbox(packages=[name]) as sandbox:
        response = await sandbox.run(f"import {name}; {code}")
    assert (response.error, response.result) == (None, result)


async def test_a_package_that_is_not_installed_is_named(guest):
    async with Sandbox(packages=["not-installed"]) as sandbox:
        response = await sandbox.run("1")
    assert (response.status, response.started) == ("failed", False)
    assert "'not-installed'; install it beside hostbridge" in response.error.message


@pytest.mark.slow
async def test_a_package_that_takes_much_memory_to_compile_builds(guest, install):
    install("tables", {"tables.py": f"ROWS = {[[number] * 4 for number in range(60_000)]}"})
    async with Sandbox(packages=["tables"]) as sandbox:
        response = await sandbox.run("import tables; tables.ROWS[-1]")
    assert (response.error, response.result) == (None, [59_999] * 4)


async def test_a_package_may_require_a_native_one_that_it_imports_late(guest, install):
    install("late", {"late.py": "def half(n): return n / 2\ndef fast(): import turbo"}, requires=["turbo"])
    install("turbo", {"turbo.abi3.so": ""})
    async with Sandbox(packages=["late"]) as sandbox:
        assert (await sandbox.run("import late; late.half(3)")).result == 1.5
        assert "a kernel agent or a native Run" in (await sandbox.run("import late; late.fast()")).error.message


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
