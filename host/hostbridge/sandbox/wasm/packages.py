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

from . import package_edits

_MACHINE_CODE = re.compile(r"\.(so(\.\d+)*|dylib|a)$")
_PROBE_S = 60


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


def modules_to_import(names: Sequence[str]) -> list[str]:
    """The module of each name, or else the top ones of the distribution of that name."""
    modules = []
    for name in sorted(names):
        public = _public_modules(_files_named(name))
        own = [module for module in public if canonicalize_name(module) == canonicalize_name(name)]
        if "." in name and not own and not _is_distribution(name):
            own = [name]  # its import says what is wrong with it
        modules += own or _tops(public)
    return list(dict.fromkeys(modules))


def is_machine_code(name: str) -> bool:
    return _MACHINE_CODE.search(name) is not None


def extensions(files: Iterable[str]) -> list[str]:
    """The native modules among those files."""
    return [_module(name) for name in files if name.endswith(tuple(EXTENSION_SUFFIXES))]


def copy_pure(files: dict[str, Path], site: Path, for_guest: bool = False) -> None:
    # A folder of type stubs beside an extension would be imported in its place, as an empty namespace package.
    stubs = tuple(f"{module.replace('.', '/')}/" for module in extensions(files))
    for name, path in files.items():
        if not is_machine_code(name) and not (name.startswith(stubs) and name.endswith(".pyi")):
            (site / name).parent.mkdir(parents=True, exist_ok=True)
            data = path.read_bytes()
            if for_guest and name.endswith(".py"):
                data = package_edits.edited(name, data)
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
    if _is_distribution(name):
        return [metadata.distribution(name)]
    if not (providers := metadata.packages_distributions().get(name.partition(".")[0])):
        raise RuntimeError(f"sandbox.packages needs {name!r}; install it beside hostbridge")
    return [metadata.distribution(provider) for provider in providers]


def _is_distribution(name: str) -> bool:
    return any(metadata.distributions(name=name))


def _files_named(name: str) -> list[str]:
    return [file for distribution in _distributions(name) for file in _own_files(distribution)]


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


def _public_modules(files: list[str]) -> list[str]:
    modules = {_module(file) for file in files if file.endswith(".py")} | set(extensions(files))
    return sorted(
        module
        for module in modules
        if all(part.isidentifier() and not re.match(r"_|tests?$|conftest$|setup$", part) for part in module.split("."))
    )


def _tops(modules: list[str]) -> list[str]:
    depth = min((module.count(".") for module in modules), default=0)  # more than 0 in a namespace package
    return [module for module in modules if module.count(".") == depth]


def _needed_extension(name: str, files: dict[str, Path]) -> str:
    own = _files_named(name)
    tops = _tops(public := _public_modules(own))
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
