"""The files of the distributions in `sandbox.packages`, and of all that they require."""

import json
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Sequence
from importlib import metadata
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path, PurePosixPath

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

_MACHINE_CODE = re.compile(r"\.(so(\.\d+)*|dylib|a)$")
_PROBE_S = 60
# These import a standard module that the guest lacks, for one line that hardly needs it. Line numbers stay true.
_EDITS = {
    "sympy/external/gmpy.py": {
        b"from ctypes import c_long, sizeof": b'from struct import calcsize as sizeof; c_long = "l"',
    },
    "networkx/utils/decorators.py": {
        b"import bz2\n": b"\n",
        b"bz2.BZ2File": b'lambda *args, **options: __import__("bz2").BZ2File(*args, **options)',
    },
}


def package_files(names: Sequence[str]) -> dict[str, Path]:
    """Each file by its path below site-packages. A name is a distribution's, or one that you import."""
    files: dict[str, Path] = {}
    wanted, seen = list(names), set()
    for name in wanted:
        if canonicalize_name(name) in seen:
            continue
        seen.add(canonicalize_name(name))
        for distribution in _distributions(name):
            files |= _own_files(distribution)
            for requirement in map(Requirement, distribution.requires or ()):
                if requirement.marker is None or requirement.marker.evaluate({"extra": ""}):
                    wanted.append(requirement.name)
    return files


def is_machine_code(name: str) -> bool:
    return _MACHINE_CODE.search(name) is not None


def extensions(files: Iterable[str]) -> list[str]:
    """The native modules among those files."""
    return [_module(name) for name in files if name.endswith(tuple(EXTENSION_SUFFIXES))]


def copy_pure(files: dict[str, Path], site: Path) -> None:
    # A folder of type stubs beside an extension would be imported in its place, as an empty namespace package.
    stubs = tuple(f"{module.replace('.', '/')}/" for module in extensions(files))
    for name, path in files.items():
        if not is_machine_code(name) and not (name.startswith(stubs) and name.endswith(".pyi")):
            (site / name).parent.mkdir(parents=True, exist_ok=True)
            data = path.read_bytes()
            for old, new in _EDITS.get(name, {}).items():
                data = data.replace(old, new)
            (site / name).write_bytes(data)


def refuse_native(names: Sequence[str]) -> None:
    """Many packages only go faster with their extensions, and no metadata says which: so each is tried without."""
    for name in names:
        files = package_files([name])
        if extensions(files) and (extension := _needed_extension(name, files)):
            raise RuntimeError(
                f"sandbox.packages cannot have {name!r}: it needs the native extension {extension}, and the guest "
                'runs only pure Python. Remove it there, and use it in an agent with runtime="kernel", or in a native '
                'Run: set sandbox.native = true, and pass requirements=["native_extension"]'
            )


def _distributions(name: str) -> list[metadata.Distribution]:
    try:
        return [metadata.distribution(name)]
    except metadata.PackageNotFoundError:
        if name not in (providers := metadata.packages_distributions()):
            raise RuntimeError(f"sandbox.packages needs {name!r}; install it beside hostbridge") from None
        return [metadata.distribution(provider) for provider in providers[name]]


def _own_files(distribution: metadata.Distribution) -> dict[str, Path]:
    files = distribution.files or []
    if {".pth", ".py"} & {file.suffix for file in files} == {".pth"}:
        raise RuntimeError(f"sandbox.packages needs {distribution.name!r} installed for real, not as an editable")
    return {
        file.as_posix(): Path(file.locate())
        for file in files
        # direct_url.json holds a host path, or a URL that may carry a token.
        if file.parts[0] != ".." and file.suffix != ".pyc" and file.name != "direct_url.json"
    }


def _module(file: str) -> str:
    path = PurePosixPath(file)
    return ".".join([*path.parent.parts, path.name.partition(".")[0]]).removesuffix(".__init__")


def _needed_extension(name: str, files: dict[str, Path]) -> str:
    own = [file for distribution in _distributions(name) for file in _own_files(distribution)]
    modules = {_module(file) for file in own if file.endswith(".py")} | set(extensions(own))
    public = sorted(
        module
        for module in modules
        if all(part.isidentifier() and not re.match(r"_|tests?$|conftest$|setup$", part) for part in module.split("."))
    )
    depth = min((module.count(".") for module in public), default=0)  # more than 0 in a namespace package
    tops = [module for module in public if module.count(".") == depth]
    parts = [module for module in public if module.rpartition(".")[0] in tops] if extensions(own) else []
    with tempfile.TemporaryDirectory(prefix="hostbridge-") as site:
        copy_pure(files, Path(site))
        question = json.dumps({"site": site, "extensions": extensions(files), "tops": tops, "parts": parts})
        command = [sys.executable, "-I", "-S", "-B", str(Path(__file__).with_name("probe.py"))]
        try:
            probe = subprocess.run(command, input=question, capture_output=True, text=True, cwd=site, timeout=_PROBE_S)
        except subprocess.TimeoutExpired:
            return ""  # an import in the guest will say what is missing
    return probe.stdout
