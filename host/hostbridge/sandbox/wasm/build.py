"""Builds the guest: `python -m hostbridge.sandbox.wasm.build FOLDER [PACKAGE ...]`, under the cache's lock."""

import contextlib
import json
import os
import shutil
import sys
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cloudpickle
import componentize_py
import tzdata
import wasmtime
from wasmtime.component import Component

from hostbridge_protocol import packets, values

from . import artifact, rewriter
from .engine import THREAD_STACK_BYTES, new_config
from .immortal import make_immortal
from .machine import Instance, Machine, load
from .packages import copy_pure, extensions, modules_to_import, package_files
from .parts import Part
from .preimport import make_images

# A package's own tests can be half of it. They still import, from their source.
_COMPILE_PACKAGES = """
import compileall, py_compile, re, warnings
warnings.simplefilter("ignore")
unchecked = py_compile.PycInvalidationMode.UNCHECKED_HASH
compileall.compile_dir("/packages", quiet=2, rx=re.compile("/tests/"), invalidation_mode=unchecked)
"""
_MEMORY_BYTES = 2 << 30
# The image says here where the guest's clock is, so that the code need not. The C stack never gets this deep.
_CLOCK_POINTER = 1020


def build(folder: Path, packages: Sequence[str]) -> None:
    work = folder.with_name(f"{folder.name}.building")
    shutil.rmtree(work, ignore_errors=True)
    try:
        (staged := work / folder.name).mkdir(parents=True)
        if packages:
            _add_packages(load(folder.parent, [], _step)[0], staged, packages)
        else:
            _build_plain(folder.parent, work, staged)
        manifest = {"name": folder.name, "files": artifact.contents(staged)}
        (staged / artifact.MANIFEST).write_text(json.dumps(manifest, indent=1))
        if folder.exists():
            folder.rename(work / "damaged")
        staged.rename(folder)
    finally:
        shutil.rmtree(work, ignore_errors=True)


def _step(message: str) -> None:
    print(f"step {message}", flush=True)


def _build_plain(cache: Path, work: Path, staged: Path) -> None:
    _step("1/3 Taking a snapshot of CPython")
    component = take_snapshot(cache, work)
    _step("2/3 Compiling it to machine code")
    code, image = rewriter.rewrite(component)
    compiled = _compile(cache, code)
    _step("3/3 Writing the manifest")
    assemble(work, compiled, image, staged)
    _start_once(staged, work)


def take_snapshot(cache: Path, work: Path) -> bytes:
    """A component that has imported the guest's modules."""
    _lay_out(app := work / "app")
    archive = app / artifact.ROOT / "python"
    library = Part(cache, "library", (app / "hostbridge_guest" / "snapshot.py").read_bytes())
    if kept := library.read():
        archive.write_bytes(kept)
    _componentize(work, app)
    if not kept:
        library.keep(archive.read_bytes())
    return rewriter.patch((work / "guest.wasm").read_bytes(), {"clock": _CLOCK_POINTER})


def assemble(work: Path, compiled: bytes, image: bytearray, folder: Path) -> None:
    """All that a `Machine` needs, from the snapshot that was taken in `work`."""
    app = work / "app"
    make_immortal(image, (app / "census").read_bytes())
    image[_CLOCK_POINTER : _CLOCK_POINTER + 4] = int((app / "clock").read_text()).to_bytes(4, "little")
    (folder / artifact.IMAGE).write_bytes(image)
    (folder / artifact.COMPILED).write_bytes(compiled)
    shutil.copytree(app / artifact.ROOT, folder / artifact.ROOT)


def _start_once(folder: Path, scratch: Path) -> None:
    """Put in the image what a guest does at its first call, and the move to /tmp, where the snapshot could not go."""
    guest = Instance(Machine(folder), _MEMORY_BYTES, {"/tmp": str(scratch)})
    guest.warm("/tmp")
    (started := scratch / artifact.IMAGE).write_bytes(guest.to_image())
    guest.close()
    started.replace(folder / artifact.IMAGE)


def _compile(cache: Path, code: bytes) -> bytes:
    engine = wasmtime.Engine(new_config())
    part = Part(cache, "code", code + Path(__file__).with_name("engine.py").read_bytes())
    if kept := part.read():
        with contextlib.suppress(wasmtime.WasmtimeError):  # it is for another kind of processor
            Component.deserialize(engine, kept)
            return kept
    part.keep(compiled := bytes(Component(engine, code).serialize()))
    return compiled


def _add_packages(plain: Machine, staged: Path, packages: Sequence[str]) -> None:
    """Packages are files beside the plain guest. Only its own CPython can compile them, and it does so in a Run."""
    shutil.copytree(plain.folder, staged, dirs_exist_ok=True)
    site, files = staged / artifact.ROOT / "packages", package_files(packages)
    copy_pure(files, site, for_guest=True)
    copy_pure({f"_hostbridge/packaged/{path.name}": path for path in artifact.PACKAGED.glob("*.py")}, site)
    (site / ".extensions").write_text("\n".join(extensions(files)))

    def compile_all() -> bytes:
        guest = Instance(plain, _MEMORY_BYTES, {"/packages": str(site)})
        request = values.pack({"mode": "program", "code": _COMPILE_PACKAGES})
        return guest.execute(packets.encode(packets.EXECUTE, packets.KEEP, *request))

    threading.stack_size(THREAD_STACK_BYTES)
    with ThreadPoolExecutor(1) as thread:
        report = values.unpack(packets.decode(thread.submit(compile_all).result()).text)
    if error := report.get("error"):
        raise RuntimeError(f"cannot compile sandbox.packages: {error['type']}: {error['message']}")
    if sys.platform == "linux":  # only there can it be seen which files an import leaves open
        make_images(staged, modules_to_import(packages), _step)


def _lay_out(app: Path) -> None:
    libraries = {library.__name__: Path(library.__path__[0]) for library in (cloudpickle, tzdata)}
    for name, source in (artifact.SOURCES | libraries).items():
        shutil.copytree(
            source,
            app / name,
            ignore=shutil.ignore_patterns(*artifact.LEFT_OUT),
            copy_function=shutil.copyfile,
        )
    for name in ("packages", "dev", "tmp"):  # the last, so that a listing of / shows it
        (app / artifact.ROOT / name).mkdir(parents=True)
    (app / artifact.ROOT / "dev" / "null").touch()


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
