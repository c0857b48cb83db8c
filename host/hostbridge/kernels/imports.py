"""`agents.imports`: modules that a template imports for its confined kernels, as each would have for itself."""

import contextlib
import functools
import gc
import importlib
import os
import random
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from ..processes import confinement

# Libraries read these as they load.
_WHILE_IMPORTING = {
    "MPLBACKEND": "module://matplotlib_inline.backend_inline",  # as ipykernel sets it
    "JE_ARROW_MALLOC_CONF": "background_thread:false",  # pyarrow's spare allocator would start a thread
}
_HARMLESS_FILES = {"/dev/null", "/dev/random", "/dev/urandom"}
_THREADS_END_S = 0.5
# What a library imports only at its first use.
_LATE_IMPORTS = {
    "pandas": "pandas.io.formats.string pandas.io.formats.html pandas.io.formats.csvs pyarrow.pandas_compat",
    "matplotlib.pyplot": "matplotlib.backends.backend_agg IPython.core.pylabtools pandas.plotting._matplotlib "
    "PIL.BmpImagePlugin PIL.GifImagePlugin PIL.JpegImagePlugin PIL.PngImagePlugin PIL.PpmImagePlugin",
}


class Imports:
    """Made in the template. `adopt` is for each of its children."""

    def __init__(self, names: Sequence[str]) -> None:
        data, resident = _status_mb(b"VmData:"), _status_mb(b"VmRSS:")
        with _as_in_a_kernel(), _unseeded_generators() as self._reseeds:
            before = _unforkable()
            for name in names:
                _import(name)
                if left := _left_since(before):
                    raise RuntimeError(
                        f'agents.imports names "{name}", whose import leaves {left}, which kernels cannot share. '
                        "Take it out of the setting; a cell can still import it."
                    )
        self._reseeds += _numpy_reseeds()
        if pandas := sys.modules.get("pandas"):
            pandas.set_option("display.max_columns", 20)  # it found no kernel, and chose a terminal's default
        # Both are added to a kernel's limit, so that modules which it may never use take none of its memory.
        self.data_mb, self.resident_mb = _status_mb(b"VmData:") - data, _status_mb(b"VmRSS:") - resident

    def adopt(self) -> None:
        """Once the child is confined, and has its own home."""
        for reseed in self._reseeds:
            reseed()
        if "matplotlib" in sys.modules:
            _move_matplotlib()


def _import(name: str) -> None:
    try:
        importlib.import_module(name)
    except (Exception, SystemExit) as error:
        raise RuntimeError(
            f'agents.imports names "{name}", which cannot be imported ({type(error).__name__}: {error}). '
            f"Install it for {sys.executable}, or take it out of the setting."
        ) from None
    for late in _LATE_IMPORTS.get(name, "").split():
        with contextlib.suppress(ImportError):  # only speed depends on these
            if late.partition(".")[0] in sys.modules:
                importlib.import_module(late)


@contextlib.contextmanager
def _as_in_a_kernel() -> Iterator[None]:
    """With an empty home and working folder, so that no library takes in the user's settings or keys."""
    with tempfile.TemporaryDirectory(prefix="hostbridge-") as home, contextlib.chdir(home):
        variables = _WHILE_IMPORTING | confinement.environment(home)
        before = {name: os.environ[name] for name in variables if name in os.environ}
        os.environ.update(variables)
        try:
            yield
        finally:
            for name in variables:
                os.environ.pop(name, None)
            os.environ.update(before)


def _unforkable() -> dict[str, str]:
    """What a child would lose, or would share with the others whatever its confinement."""
    found = {f"thread {task}": "a thread running" for task in os.listdir("/proc/self/task")}
    for fd in os.listdir("/proc/self/fd"):
        with contextlib.suppress(FileNotFoundError):  # the listing's own
            if (target := os.readlink(f"/proc/self/fd/{fd}")) not in _HARMLESS_FILES:
                found[f"file {fd} {target}"] = f"{target} open"
    for mapping in Path("/proc/self/maps").read_bytes().splitlines():
        if mapping.split()[1] == b"rw-s":
            found[repr(mapping)] = "shared memory mapped"
    return found


def _left_since(before: dict[str, str]) -> str:
    # OpenBLAS ends its threads at a fork, and starts them again when it has work.
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        if (pid := os.fork()) == 0:
            os._exit(0)
    os.waitpid(pid, 0)
    deadline = time.monotonic() + _THREADS_END_S
    while (left := {what for key, what in _unforkable().items() if key not in before}) and time.monotonic() < deadline:
        gc.collect()
        time.sleep(0.005)
    return " and ".join(sorted(left))


@contextlib.contextmanager
def _unseeded_generators() -> Iterator[list[Callable[[], object]]]:
    """Collects a reseeding for each `Random` that is given no seed. One with a seed is meant to repeat."""
    seed, found, reseeds = random.Random.seed, dict[int, random.Random](), list[Callable[[], object]]()

    def noting(self: random.Random, a: Any = None, version: int = 2) -> None:
        seed(self, a, version)
        found[id(self)] = self
        if a is not None:
            del found[id(self)]

    setattr(random.Random, "seed", noting)  # noqa: B010
    try:
        yield reseeds
    finally:
        setattr(random.Random, "seed", seed)  # noqa: B010
    reseeds += [functools.partial(seed, generator) for generator in found.values()]


def _numpy_reseeds() -> list[Callable[[], object]]:
    if (module := sys.modules.get("numpy.random")) is None:
        return []
    generators = [item for item in gc.get_objects() if issubclass(type(item), module.BitGenerator)]
    # Given no seed, numpy draws one of 128 bits.
    seeds = [(item, getattr(getattr(item, "seed_seq", None), "entropy", None)) for item in generators]
    return [*(item.__init__ for item, seed in seeds if isinstance(seed, int) and seed >> 64), module.seed]


def _move_matplotlib() -> None:
    """It remembers the folders that it found in the template's home, which is gone."""
    matplotlib = sys.modules["matplotlib"]
    for name in ("get_configdir", "get_cachedir"):
        setattr(matplotlib, name, getattr(matplotlib, name).__wrapped__)
    for name in ("matplotlib.style", "matplotlib.style.core"):
        if paths := vars(sys.modules.get(name, matplotlib)).get("USER_LIBRARY_PATHS"):
            paths[:] = [os.path.join(matplotlib.get_configdir(), "stylelib")]
    if tex := sys.modules.get("matplotlib.texmanager"):
        cache = Path(matplotlib.get_cachedir(), "tex.cache")
        tex.TexManager._cache_dir, tex.TexManager._texcache = cache, str(cache)  # since and before 3.11


def _status_mb(field: bytes) -> int:
    return int(Path("/proc/self/status").read_bytes().partition(field)[2].split()[0]) >> 10
