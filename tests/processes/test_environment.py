"""An agent in a user's own virtual environment, with projects installed for editing."""

import asyncio
import json
import os
import shutil
import sysconfig
import venv
from pathlib import Path

import pytest

from hostbridge.processes import confinement

pytestmark = pytest.mark.skipif(confinement.why_not() is not None, reason=str(confinement.why_not()))

OURS = Path(sysconfig.get_path("purelib"))
ASK = """
import asyncio, json, sys
from hostbridge import Session
from hostbridge.testing import Code, ScriptedModel
async def main():
    async with Session(model=ScriptedModel([Code(sys.argv[1])]), kernel=False, agents=json.loads(sys.argv[2])) as session:
        print(json.dumps(await session.ask("Go.")))
asyncio.run(main())
"""
READABLE = """
import os
def readable(path):
    try:
        os.listdir(path) if os.path.isdir(path) else open(path).close()
    except PermissionError:
        return False
    return True
finish([path for path in {!r} if readable(path)])
"""
FINDER = """
import importlib.util, sys
class Finder:
    def find_spec(name, path=None, target=None):
        return importlib.util.spec_from_file_location(name, {!r}) if name == "hooked" else None
sys.meta_path.append(Finder)
"""
# A distribution's name: the folder that it puts on the path, what it records as its packages, and its one module.
PROJECTS = {
    "flat": (".", None, "flat/__init__.py"),
    "renamed": (".", None, "other_name/__init__.py"),
    "nested": ("src", None, "src/inner/__init__.py"),
    "single": (".", "lone", "lone.py"),
    "spaced": ("src", "acme", "src/acme/part.py"),
    "hooked": (None, "hooked", "hooked/__init__.py"),
    "bare": (".", None, "by_hand/__init__.py"),
}
MODULES = ["flat", "other_name", "inner", "lone", "acme.part", "hooked", "by_hand"]
PRIVATE = [".env", "settings.py", "tests/__init__.py"]


def write(file, text):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(text)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Holds `.venv` and the projects, each installed as one of the build tools does it."""
    folder = tmp_path_factory.mktemp("work")
    venv.create(folder / ".venv", symlinks=True)
    packages = Path(sysconfig.get_path("purelib", vars={"base": folder / ".venv"}))
    for entry in OURS.iterdir():
        if entry.suffix == ".pth":
            shutil.copy(entry, packages)
        else:
            (packages / entry.name).symlink_to(entry)
    for name, (source, top_level, module) in PROJECTS.items():
        project, record = folder / name, packages / f"{name}-1.0.dist-info"
        for file in (module, *PRIVATE):
            write(project / file, f"origin = {name!r}")
        write(record / "direct_url.json", json.dumps({"url": project.as_uri(), "dir_info": {"editable": True}}))
        write(record / "METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0")
        if top_level:
            write(record / "top_level.txt", top_level)
        write(packages / f"{name}.pth", str(project / source) if source else "import hook")
    shutil.rmtree(packages / "bare-1.0.dist-info")
    write(packages / "hook.py", FINDER.format(str(folder / "hooked/hooked/__init__.py")))
    write(packages / "sitecustomize.py", "import sys; sys.customized = True")
    write(folder / ".venv/bin/pip", f"#!{folder}/.venv/bin/python\nimport sys, pip; sys.exit(pip.main())")
    (folder / ".venv/bin/pip").chmod(0o755)
    return folder


async def answer(folder, code, *read):
    agents = json.dumps({"read": list(map(str, [OURS, *read]))})  # where the links above lead
    process = await asyncio.create_subprocess_exec(
        *(folder / ".venv/bin/python", "-P", "-c", ASK, code, agents),
        env={**os.environ, "PATH": os.defpath},
        stdout=asyncio.subprocess.PIPE,
    )
    return json.loads((await process.communicate())[0])


@pytest.mark.slow
async def test_editable_installs_are_imported_by_the_kernel_and_by_its_python(folder):
    program = f"import {', '.join(MODULES)}; origins = [module.origin for module in ({', '.join(MODULES)})]"
    code = f"""{program}
import subprocess
finish([origins, subprocess.check_output(['python3', '-c', {program!r} + '; print(*origins)'], text=True).split()])
"""
    assert await answer(folder, code) == [list(PROJECTS)] * 2


@pytest.mark.slow
async def test_nothing_else_of_an_editable_project_is_read_or_listed(folder):
    private = [str(folder / name / file) for name in PROJECTS for file in (*PRIVATE, ".")]
    package = str(folder / "flat/flat")
    assert await answer(folder, READABLE.format([*private, package])) == [package]


@pytest.mark.slow
async def test_python_and_pip_are_the_environments_own_though_it_is_not_activated(folder):
    code = "lines = !python3 -c 'import sys; print(sys.prefix, sys.customized)'; pip list --format freeze\nfinish(list(lines))"
    python, *listed = await answer(folder, code)
    assert python == f"{folder}/.venv True"
    assert "flat==1.0" in listed


@pytest.mark.slow
async def test_activation_scripts_are_hidden_even_below_a_grant(folder):
    scripts = folder / ".venv/bin"
    for name in ("postactivate", "activate~", ".activate.swp", "activate_this.py", "activate.bak"):
        write(scripts / name, "export KEY=secret")
    files = [str(file) for file in (*scripts.glob("*ctivate*"), scripts / "pip")]
    assert await answer(folder, READABLE.format(files), folder) == [str(scripts / "pip")]
