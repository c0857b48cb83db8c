"""Builds the guest: `python -m hostbridge.sandbox.build FOLDER [PACKAGE ...]`, under the cache's lock."""

import json
import os
import shutil
import sys
from collections.abc import Sequence
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path

import componentize_py
import tzdata
from wasmtime.component import Component

from . import artifact
from .engine import new_engine
from .immortal import make_immortal
from .packages import package_files


def build(folder: Path, packages: Sequence[str]) -> None:
    work = folder.with_name(f"{folder.name}.building")
    shutil.rmtree(work, ignore_errors=True)
    try:
        app, staged = work / "app", work / folder.name
        _lay_out(app, packages)
        print("step 1/3 Taking a snapshot of CPython", flush=True)
        _componentize(work, app)
        print("step 2/3 Compiling it to machine code", flush=True)
        staged.mkdir()
        compiled = Component.from_file(new_engine(), work / "guest.wasm").serialize()
        make_immortal(compiled, (app / "census").read_bytes())
        (staged / artifact.COMPILED).write_bytes(compiled)
        print("step 3/3 Writing the manifest", flush=True)
        (app / artifact.ROOT).rename(staged / artifact.ROOT)
        manifest = {"name": folder.name, "files": artifact.contents(staged)}
        (staged / artifact.MANIFEST).write_text(json.dumps(manifest, indent=1))
        if folder.exists():
            folder.rename(work / "damaged")
        staged.rename(folder)
    finally:
        shutil.rmtree(work, ignore_errors=True)


def _lay_out(app: Path, packages: Sequence[str]) -> None:
    for name, source in {**artifact.SOURCES, "tzdata": Path(tzdata.__path__[0])}.items():
        shutil.copytree(
            source,
            app / name,
            ignore=shutil.ignore_patterns(*artifact.LEFT_OUT),
            copy_function=shutil.copyfile,
        )
    site = app / artifact.ROOT / "packages"
    site.mkdir(parents=True)
    (app / artifact.ROOT / "tmp").mkdir()  # so that a listing of / shows it
    native = []
    for name, path in package_files(packages).items():
        if name.endswith(tuple(EXTENSION_SUFFIXES)):
            native.append(name.partition(".")[0].replace("/", "."))
        else:
            (site / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, site / name)
    (app / "native.txt").write_text("\n".join(native))


def _componentize(work: Path, app: Path) -> None:
    # An empty environment keeps the host's packages out of the build, and its scratch files in `work`.
    (work / "venv" / "lib" / "site-packages").mkdir(parents=True)
    os.environ.update(VIRTUAL_ENV=str(work / "venv"), TMPDIR=str(work))
    world = app / "hostbridge_guest" / "world.wit"
    sys.argv = ["componentize-py", "--quiet", "-d", str(world), "-w", "guest", "componentize"]
    sys.argv += ["-p", str(app), "-o", str(work / "guest.wasm"), "hostbridge_guest.app"]
    componentize_py.script()


if __name__ == "__main__":
    build(Path(sys.argv[1]), sys.argv[2:])
