"""Tells which of an author's files no longer hold the code that was loaded from them."""

import itertools
import os
import stat
import time
from collections.abc import Iterable
from pathlib import Path

_COARSEST_CLOCK_S = 2  # of a file system: a second edit within one tick leaves a file's times as they were

_numbers = itertools.count()
_latest: dict[str, "Source"] = {}


class Source:
    """A file's code, as it was read to be run."""

    def __init__(self, path: str) -> None:
        self.path, self.data, self.number = path, Path(path).read_bytes(), next(_numbers)
        self._same_at: tuple[int, ...] | None = None
        _latest[path] = self

    def has_changed(self) -> bool:
        """One stat, unless the file was touched lately."""
        try:
            now = os.stat(self.path)
            if (stamp := (now.st_ino, now.st_size, now.st_mtime_ns, now.st_ctime_ns)) == self._same_at:
                return False
            is_alike = stat.S_ISREG(now.st_mode) and now.st_size == len(self.data)
            if not is_alike or Path(self.path).read_bytes() != self.data:
                return True
        except OSError:
            return True
        if time.time() - now.st_ctime > _COARSEST_CLOCK_S:
            self._same_at = stamp
        return False


class Watch:
    """The files behind one host's handlers. Other hosts of this process have their own."""

    def __init__(self) -> None:
        self._sources: dict[str, Source] = {}
        self._folders: tuple[str, ...] = ()
        self._since = 0

    @property
    def files(self) -> list[Path]:
        return list(map(Path, self._sources))

    def loaded(self, since: int, imported: Iterable[Source]) -> None:
        """A load that began at the `mark` `since` has worked. It may use modules that were `imported` earlier."""
        fresh = {path: source for path, source in _latest.copy().items() if source.number > since}
        self._folders = tuple({os.path.join(os.path.dirname(path), "") for path in fresh})
        kept = {one.path: one for one in imported if one.path in self._sources or one.path.startswith(self._folders)}
        self._sources, self._since = kept | fresh, mark()

    def changed(self) -> list[Path]:
        for path, source in _latest.copy().items():  # a handler may import a module only when it is called
            if source.number > self._since and path.startswith(self._folders):
                self._sources.setdefault(path, source)
        return [Path(path) for path, source in self._sources.items() if source.has_changed()]


def mark() -> int:
    return next(_numbers)
