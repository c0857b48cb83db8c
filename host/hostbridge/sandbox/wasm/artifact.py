"""The built guest in the cache: named by all that goes into it, and verified before every load."""

import contextlib
import hashlib
import importlib.util
import json
import os
import platform
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import hostbridge_protocol

COMPILED = "guest.cwasm"
IMAGE = "guest.image"  # the memory that it starts with
ROOT = "root"  # what the guest sees as /
MANIFEST = "manifest.json"
# With packages, the memory to start from, by whether there is a workspace: an import may note its working folder.
IMAGES = {False: "packages.image", True: "packages-and-workspace.image"}

_HERE = Path(__file__).parent
SOURCES = {"hostbridge_guest": _HERE.parent / "guest", "hostbridge_protocol": Path(hostbridge_protocol.__path__[0])}
PACKAGED = _HERE.parent / "guest" / "packaged"
LEFT_OUT = ("__pycache__", "views", PACKAGED.name)
_RETRY_S = 600


def files_below(folder: Path) -> Iterator[Path]:
    for parent, folders, names in os.walk(folder):
        folders.sort()
        yield from (Path(parent, name) for name in sorted(names))


def locate(cache: Path, packages: Sequence[str]) -> Path:
    digest = hashlib.sha256(f"{sys.platform} {platform.machine()}".encode())
    inputs = [_HERE / name for name in ("build.py", "engine.py", "immortal.py", "memory.py")]
    inputs += [path for path in files_below(_HERE / "rewriter") if path.parent.name not in LEFT_OUT]
    inputs += [path for folder in SOURCES.values() for path in files_below(folder) if path.parent.name not in LEFT_OUT]
    if packages:
        inputs += [_HERE / name for name in ("packages.py", "preimport.py", "package_edits.py")]
        inputs += sorted(PACKAGED.glob("*.py"))
        digest.update(" ".join(sorted(packages)).encode())
    for path in inputs:
        digest.update(path.name.encode() + hashlib.sha256(path.read_bytes()).digest())
    digest.update(tools().encode())
    if packages:
        from .packages import is_machine_code, package_files

        for name, path in sorted(package_files(packages).items()):
            digest.update(name.encode() + hashlib.sha256(b"" if is_machine_code(name) else path.read_bytes()).digest())
    return cache / f"guest-{digest.hexdigest()[:24]}"


def tools() -> str:
    return " ".join(map(_installed_as, ("componentize_py", "wasmtime", "tzdata", "cloudpickle")))


def _installed_as(module: str) -> str:
    """The name of a distribution's metadata folder, which holds its version; importlib.metadata takes 30 ms."""
    spec = importlib.util.find_spec(module)
    assert spec is not None and spec.origin is not None
    return " ".join(sorted(path.name for path in Path(spec.origin).parents[1].glob(f"{module}-*.dist-info")))


def contents(folder: Path) -> dict[str, str]:
    digests = {}
    for path in files_below(folder):
        if (name := str(path.relative_to(folder))) != MANIFEST:
            with path.open("rb") as file:
                digests[name] = hashlib.file_digest(file, "sha256").hexdigest()
    return digests


def verify(folder: Path) -> str | None:
    """The manifest's hash, if the folder holds exactly what the manifest lists."""
    try:
        manifest = (folder / MANIFEST).read_bytes()
        intact = json.loads(manifest) == {"name": folder.name, "files": contents(folder)}
    except (OSError, ValueError):
        return None
    return hashlib.sha256(manifest).hexdigest() if intact else None


def ensure(cache: Path, packages: Sequence[str], report: Callable[[str], None]) -> tuple[Path, str]:
    """A verified artifact and its hash. A missing or damaged one is built first, by one process at a time."""
    folder = locate(cache, packages)
    if sha256 := verify(folder):
        return folder, sha256
    import filelock

    failure = cache / f"{folder.name}.failed"
    _raise_if_recent(failure)
    try:
        cache.mkdir(mode=0o700, parents=True, exist_ok=True)
        if packages:
            from .packages import refuse_native

            with _remembering(failure):
                refuse_native(packages)
            report(f"Adding {', '.join(packages)} to the sandbox guest. This happens once.")
        else:
            report("Building the sandbox guest. This happens once, and takes about half a minute.")
        with filelock.FileLock(cache / f"{folder.name}.lock"):
            _raise_if_recent(failure)  # of the process that held the lock
            if verify(folder) is None:
                with _remembering(failure, f"The build is tried again in ten minutes, or once {failure} is deleted."):
                    _build(folder, packages, report)
    except OSError as error:
        raise RuntimeError(
            f"cannot write the guest cache ({error}); set HOSTBRIDGE_CACHE to a writable folder"
        ) from None
    if sha256 := verify(folder):
        return folder, sha256
    raise RuntimeError(f"the guest in {folder} is damaged straight after its build; check that disk")


@contextlib.contextmanager
def _remembering(failure: Path, advice: str = "") -> Iterator[None]:
    """Keep a failure for the Runs that follow, in any process, unless what goes into the guest changes."""
    try:
        yield
    except RuntimeError as error:
        message = f"{error}{advice}"
        with contextlib.suppress(OSError):  # a full disk may be the very cause
            failure.write_text(message)
        raise RuntimeError(message) from None


def _raise_if_recent(failure: Path) -> None:
    with contextlib.suppress(OSError):
        if time.time() - failure.stat().st_mtime >= _RETRY_S:
            failure.unlink()
        elif message := failure.read_text():
            raise RuntimeError(message)


def _build(folder: Path, packages: Sequence[str], report: Callable[[str], None]) -> None:
    # In a process of its own: the compilers start threads, which a template must not have when it forks.
    command = [sys.executable, "-P", "-m", "hostbridge.sandbox.wasm.build", str(folder), *packages]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as build:
        assert build.stdout is not None
        other = []
        for line in build.stdout:
            if line.startswith("step "):
                report(line.removeprefix("step ").strip())
            else:
                other.append(line)
    if build.returncode:
        raise RuntimeError(f"building the guest failed:\n{''.join(other[-25:])}")
