"""Which files make up this Python environment. Not all of `sys.path`, which may name a project with its secrets."""

import contextlib
import functools
import importlib.util
import json
import os
import re
import site
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import unquote, urlsplit

from . import confined_site

_OUR_PACKAGES = ("hostbridge", "hostbridge_kernel", "hostbridge_protocol")
_NOT_SHIPPED = {"test", "tests", "testing", "doc", "docs", "examples", "benchmarks", "scripts", "tools"}
# With editors' copies of them, and virtualenvwrapper's hooks.
_ACTIVATION = re.compile(r"\..*|#?(pre|post)?(de)?activate([._~#].*)?", re.IGNORECASE)
_folder = functools.cache(sysconfig.get_path)


@functools.cache
def paths() -> set[Path]:
    found = {_folder(name) for name in ("stdlib", "platstdlib", "purelib", "platlib", "scripts")}
    found.update(_site_folders())
    for prefix in (sys.prefix, sys.base_prefix):
        found.update(os.path.join(prefix, name) for name in ("bin", "lib", "lib64", "pyvenv.cfg"))
    found.update(map(str, outside_packages()))
    return {Path(path).resolve() for path in found}


def activation_scripts() -> list[str]:
    """People export their keys in these."""
    found = []
    for folder in {os.path.realpath(os.path.join(prefix, "bin")) for prefix in (sys.prefix, sys.base_prefix)}:
        with contextlib.suppress(OSError):
            found += [os.path.join(folder, name) for name in os.listdir(folder) if _ACTIVATION.fullmatch(name)]
    return found


@functools.cache
def outside_packages() -> list[Path]:
    """The packages and modules that are installed by reference to a project's folder: editable installs, and ours."""
    found = {place for name in _OUR_PACKAGES for place in _places(name)}
    installs = list(_editable_installs())
    for record, project in installs:
        # A package that is the project's whole folder cannot be told from the rest of it.
        found.update(place for place in _packages(record, project) if not project.is_relative_to(place.resolve()))
    for root in _added_folders():
        if not any(root.is_relative_to(project) for _, project in installs):  # a `.pth` file with no metadata
            found.update(_regular_packages(root))
    return sorted(place for place in found if str(place.parent) not in _site_folders())


def environment(links: Path) -> dict[str, str]:
    """Make this environment the one that imports and subprocesses find, and return the variables that say so.

    An import lists the folder that holds the package, and a project's folder may not be listed. So each outside
    package is found through a link, in a folder below `links`.
    """
    links.mkdir()
    (links / "sitecustomize.py").symlink_to(confined_site.__file__)
    folders: dict[Path, Path] = {}
    for package in outside_packages():
        folder = folders.setdefault(package.parent, links / f"path-{len(folders)}")
        folder.mkdir(exist_ok=True)
        (folder / package.name).symlink_to(package)
    sys.path[:0] = map(str, folders.values())
    variables = {
        "PATH": _before("PATH", _folder("scripts"), default=os.defpath),
        "PYTHONPATH": _before("PYTHONPATH", str(links), *map(str, folders.values())),
        "PIP_DISABLE_PIP_VERSION_CHECK": "1",
    }
    if site.ENABLE_USER_SITE:
        variables["PYTHONUSERBASE"] = site.getuserbase()  # which would otherwise follow HOME
    return variables


def _before(variable: str, *folders: str, default: str = "") -> str:
    return os.pathsep.join(filter(None, [*folders, os.environ.get(variable, default)]))


@functools.cache
def _site_folders() -> list[str]:
    return [*site.getsitepackages(), *[site.getusersitepackages()] * bool(site.ENABLE_USER_SITE)]


def _editable_installs() -> Iterator[tuple[Path, Path]]:
    """Each one's folder of metadata, and its project's folder."""
    for folder in map(Path, _site_folders()):
        for file in folder.glob("*.dist-info/direct_url.json"):
            with contextlib.suppress(OSError, ValueError, KeyError):
                origin = json.loads(file.read_bytes())
                if origin["dir_info"]["editable"]:
                    yield file.parent, Path(unquote(urlsplit(origin["url"]).path)).resolve()
        for file in folder.glob("*.egg-link"):  # `setup.py develop`, and older versions of pip
            with contextlib.suppress(OSError, ValueError):
                source = Path(folder, file.read_text().partition("\n")[0]).resolve()
                yield from ((record, source) for record in source.glob("*.egg-info"))


def _packages(record: Path, project: Path) -> list[Path]:
    """Only setuptools records what an editable install holds. For the others, it follows from the usual layouts."""
    with contextlib.suppress(OSError):
        return [place for name in (record / "top_level.txt").read_text().split() for place in _places(name, project)]
    found = _places(record.name.partition("-")[0].lower(), project)
    for root in _added_folders():
        if root.is_relative_to(project) and (root != project or not found):
            found += _regular_packages(root)
    return found


@functools.cache
def _added_folders() -> set[Path]:
    """What `.pth` files put on the path."""
    found: set[str] = set()
    for file in (file for folder in _site_folders() for file in Path(folder).glob("*.pth")):
        with contextlib.suppress(OSError, ValueError):
            found.update(os.path.abspath(file.parent / line.rstrip()) for line in file.read_text().splitlines())
    return {Path(folder).resolve() for folder in found.intersection(sys.path).difference(_site_folders())}


def _regular_packages(root: Path) -> list[Path]:
    names = {file.parent.name for file in root.glob("*/__init__.py")} - _NOT_SHIPPED
    return [place for name in names for place in _places(name, root)]


def _places(name: str, project: Path = Path("/")) -> list[Path]:
    """Where in `project` an import of this top-level name leads."""
    try:
        spec = importlib.util.find_spec(name) if name.isidentifier() else None
    except Exception:  # a build tool's import hook may raise anything
        return []
    places = (spec.submodule_search_locations or [spec.origin or ""]) if spec else []
    existing = (Path(place) for place in places if os.path.isabs(place) and os.path.exists(place))
    return [place for place in existing if place.resolve().is_relative_to(project)]
