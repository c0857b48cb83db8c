"""Loads an author's handler files, and loads them again together with the modules of theirs that they import."""

import contextlib
import functools
import importlib
import importlib.machinery
import importlib.util
import linecache
import os
import site
import sys
import sysconfig
import time
import traceback
import types
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from hostbridge_protocol import tracebacks
from hostbridge_protocol.errors import describe
from hostbridge_protocol.text import clip

from ..config import ConfigError
from . import printing
from .watching import Source

_OURS = ("hostbridge", "hostbridge_protocol", "hostbridge_kernel")
_OF_A_FILE = "hostbridge_handlers:"
_SOURCE = "__hostbridge_source__"


class _Loader(importlib.machinery.SourceFileLoader):
    source: Source | None = None

    def get_code(self, fullname: str) -> types.CodeType:
        # Never from cached bytecode, which misses an edit made within the same second.
        self.source = Source(self.path)
        return compile(self.source.data, self.path, "exec", dont_inherit=True)


class _Finder:
    """An author's module is not installed, and lies beside a handler file or is imported while one loads."""

    def __init__(self) -> None:
        self.folders: list[str] = []
        self.is_loading = False
        self.since = time.time()

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> importlib.machinery.ModuleSpec | None:
        spec, top = importlib.machinery.PathFinder.find_spec(name, path, target), name.partition(".")[0]
        if spec is None or type(spec.loader) is not importlib.machinery.SourceFileLoader or top in _OURS:
            return None
        origin = str(spec.origin)
        # Half of a package that was there before must not be loaded again without the other half.
        if top != name and getattr(sys.modules.get(top), "__file__", None) and not _loader_of(sys.modules[top]):
            return spec
        if (self.is_loading or top != name or origin.startswith(tuple(self.folders))) and _is_an_authors(origin):
            spec.loader = _Loader(name, origin)
        return spec


_finder = _Finder()


def load(name: str, again: bool) -> types.ModuleType:
    """`name` is a file's or a module's."""
    if _finder not in sys.meta_path:
        sys.meta_path.insert(sys.meta_path.index(importlib.machinery.PathFinder), _finder)
    importlib.invalidate_caches()
    _finder.is_loading = True
    try:
        with printing.holding():
            return _load_file(Path(name).absolute()) if name.endswith(".py") else _load_module(name, again)
    except (Exception, SystemExit) as error:
        if isinstance(error, OSError) and error.filename == str(Path(name).absolute()):
            raise ConfigError(f"cannot load the handlers in {name}: {error.strerror}") from None
        why = f"it calls sys.exit({error.code!r})" if isinstance(error, SystemExit) else describe(error)
        raise ConfigError(f"cannot load the handlers in {name}: {why}{authors_lines(error)}") from error
    finally:
        _finder.is_loading = False


@contextlib.contextmanager
def edits_taken() -> Iterator[None]:
    """Around a load. If one of the author's modules has changed, all go: any may hold a name of another's."""
    before = {name: module for name, module in sys.modules.copy().items() if _loader_of(module)}
    if any(source.has_changed() for source in imported()):
        _forget(before)
    try:
        yield
    except BaseException:  # the old handlers stay, and so must what they import when they are called
        if any(sys.modules.get(name) is not module for name, module in before.items()):
            _forget(name for name, module in sys.modules.copy().items() if _loader_of(module))
            sys.modules.update(before)
        raise


def imported() -> list[Source]:
    """Of the modules of authors that this process has."""
    return [loader.source for loader in map(_loader_of, sys.modules.copy().values()) if loader and loader.source]


def not_taken(handler_files: Iterable[Path]) -> list[str]:
    """Code that has changed beside these files, and that only a new process can load."""
    folders, problems = tuple(os.path.join(file.parent, "") for file in handler_files), []
    for name, module in sys.modules.copy().items():
        file = str(vars(module).get("__file__")) if isinstance(module, types.ModuleType) else ""
        if file.startswith(folders) and not _loader_of(module) and not name.startswith(_OF_A_FILE):
            with contextlib.suppress(OSError):
                if name.partition(".")[0] not in _OURS and os.stat(file).st_mtime > _finder.since:
                    why = "it is installed, or the host's own program imported it"
                    problems.append(f"{file} has changed, but keeps its old code until a restart: {why}")
    return problems


def authors_lines(error: BaseException) -> str:
    """The frames of its traceback that are in no library, to be put after a message."""
    ours = tuple(os.path.dirname(str(sys.modules[name].__file__)) + os.sep for name in _OURS if name in sys.modules)

    def name_of(file: str) -> str | None:
        return file if _is_an_authors(file) and not file.startswith((*ours, "<")) else None

    with _lines_as_loaded(error):
        summary = tracebacks.own_frames(error, name_of)
    if not summary.stack and not isinstance(error, SyntaxError):  # a handler that is installed
        summary = tracebacks.own_frames(error, lambda file: None if file.startswith((*ours, "<")) else file)
    has_place = summary.stack or isinstance(error, SyntaxError)
    return "\n" + clip("".join(summary.format()).rstrip(), 8000) if has_place else ""


@contextlib.contextmanager
def _lines_as_loaded(error: BaseException) -> Iterator[None]:
    """A traceback reads its lines from the file, which may have been edited since."""
    spaces = (frame.f_globals for frame, _ in traceback.walk_tb(error.__traceback__))
    found = (space.get(_SOURCE) or getattr(space.get("__loader__"), "source", None) for space in spaces)
    sources = {source.path: source.data for source in found if isinstance(source, Source)}
    for path, data in sources.items():
        with contextlib.suppress(SyntaxError, UnicodeError):  # then that is the error
            lines = [f"{line}\n" for line in importlib.util.decode_source(data).split("\n")]
            linecache.cache[path] = len(data), None, lines, path  # with no time, it is not compared with the file
    try:
        yield
    finally:
        for path in sources:
            linecache.cache.pop(path, None)


def _load_file(path: Path) -> types.ModuleType:
    # Last, so that no installed module is shadowed, but before the folders of other handler files.
    folder = os.path.join(path.parent, "")
    if str(path.parent) not in sys.path or folder in _finder.folders:
        sys.path[:] = [entry for entry in sys.path if entry != str(path.parent)]
        others = (at for at, entry in enumerate(sys.path) if os.path.join(entry, "") in _finder.folders)
        sys.path.insert(next(others, len(sys.path)), str(path.parent))
        _finder.folders += [folder] * (folder not in _finder.folders)
    _forget(name for name, module in sys.modules.copy().items() if _has_a_namesake(name, module, path.parent))
    module = sys.modules[f"{_OF_A_FILE}{path}"] = types.ModuleType(f"{_OF_A_FILE}{path}")
    module.__file__ = str(path)
    source = vars(module)[_SOURCE] = Source(str(path))
    exec(compile(source.data, path, "exec", dont_inherit=True), vars(module))
    return module


def _load_module(name: str, again: bool) -> types.ModuleType:
    if again:  # not importlib.reload, after which a deleted function would still be there
        sys.modules.pop(name, None)
    module = importlib.import_module(name)
    if not _loader_of(module) and (file := str(vars(module).get("__file__"))).endswith(".py") and os.path.isfile(file):
        vars(module)[_SOURCE] = Source(file)  # an installed one is watched too
    return module


def _has_a_namesake(name: str, module: object, folder: Path) -> bool:
    """Two folders of handlers may each have a utils.py."""
    if (loader := _loader_of(module)) is None or Path(loader.path).is_relative_to(folder):
        return False
    top = name.partition(".")[0]
    return (folder / f"{top}.py").exists() or (folder / top / "__init__.py").exists()


def _forget(names: Iterable[str]) -> None:
    for name in list(names):
        module, (package, _, last) = sys.modules.pop(name), name.rpartition(".")
        # A package with no __init__.py stays, and `from package import name` would find the old one in it.
        if (above := sys.modules.get(package)) and not _loader_of(above) and vars(above).get(last) is module:
            delattr(above, last)


def _loader_of(module: object) -> _Loader | None:
    loader = module.__dict__.get("__loader__") if type(module) is types.ModuleType else None
    return loader if isinstance(loader, _Loader) else None


def _is_an_authors(file: str) -> bool:
    return not file.startswith(_installed())


@functools.cache
def _installed() -> tuple[str, ...]:
    folders = sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()
    return tuple(os.path.join(folder, "") for folder in folders)
