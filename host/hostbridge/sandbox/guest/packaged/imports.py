"""Imports the packages once, in the guest whose memory every Run then starts from."""

import contextlib
import gc
import importlib
import os
import random
import sys
from collections.abc import Iterator
from typing import Any

from hostbridge_protocol.client import Finished

from .. import snapshot, system
from . import known
from .trial import watching

_seed = random.Random.seed
# The generators that were given no seed. One that has a seed is meant to repeat.
_unseeded: dict[int, random.Random] = {}


def load(name: str, trial: bool) -> None:
    """A trial raises if the import keeps what must differ between Runs. It leaves a guest unfit for an image."""
    with _noting_seeds(), watching(_unseeded) if trial else contextlib.nullcontext():
        try:
            importlib.import_module(name)
        except (SystemExit, Finished) as stop:  # the interpreter would take it for the end of every Run's program
            raise ImportError(f"it ends the program with {stop!r}") from None
    _close_archive()


def finish(census: str) -> None:
    with _noting_seeds():
        for name, code in known.FIRST_USES.items():
            # Only speed depends on these, and a package's next version may not have all that they name.
            for line in code.strip().splitlines() if name in sys.modules else ():
                with contextlib.suppress(Exception):
                    exec(line.strip(), known.namespace(name))
    _close_archive()
    system.RENEWALS.append(_reseed)
    for name in sorted(known.RENEWALS.keys() & sys.modules.keys()):
        with contextlib.suppress(LookupError, AttributeError):  # this version has no such thing
            known.RENEWALS[name]()
            system.RENEWALS.append(known.RENEWALS[name])
    snapshot.take_census(census)
    snapshot.fill_holes()
    gc.freeze()


def _close_archive() -> None:
    """A package that has looked up its own version has left the standard library's archive open."""
    if metadata := sys.modules.get("importlib.metadata"):
        metadata.MetadataPathFinder.invalidate_caches()


def _reseed() -> None:
    for generator in _unseeded.values():
        _seed(generator, int.from_bytes(os.urandom(32)))


@contextlib.contextmanager
def _noting_seeds() -> Iterator[None]:
    def seed(self: random.Random, a: Any = None, version: int = 2) -> None:
        _seed(self, a, version)
        if random.Random.seed is seed:  # a package may keep this as a bound method
            _unseeded[id(self)] = self
            if a is not None:
                del _unseeded[id(self)]

    setattr(random.Random, "seed", seed)  # noqa: B010
    try:
        yield
    finally:
        setattr(random.Random, "seed", _seed)  # noqa: B010
