"""Single files of a runtime's working folder: those that a cell has changed, and copies in and out."""

import os
import time
import zlib

from ..errors import HostError
from ..text import one_line
from . import MOST_CHANGED
from .folder import Folder

_MOST_READ = 1 << 29
# A file can change twice within one tick of the clock that stamps it, so a new, small one is also known by content.
_RECENT_NS, _SMALL = 50_000_000, 1 << 18


class Files:
    def __init__(self, folder: Folder) -> None:
        self.has_any = False  # entry in the folder, when `changed` last looked
        self._folder = folder
        self._seen: dict[str, tuple[tuple[int, ...], int | None]] = {}

    def changed(self) -> list[str]:
        """Made or changed since the last call."""
        before, self._seen, now = self._seen, {}, time.time_ns()
        changed = []
        found, *others = self._folder.look()
        self.has_any = bool(found or any(others))
        for name, status in found.items():
            stamps = status.st_ino, status.st_size, status.st_mtime_ns
            old_stamps, old_sum = before.get(name, ((), None))
            is_recent = status.st_size <= _SMALL and now - status.st_mtime_ns < _RECENT_NS
            checksum = self._checksum(name) if is_recent or (old_sum is not None and stamps == old_stamps) else None
            if stamps != old_stamps or old_sum not in (None, checksum):
                changed.append(name)
            self._seen[name] = stamps, checksum if is_recent else None
        return sorted(changed)[:MOST_CHANGED]

    def read(self, name: str) -> bytes:
        path = os.path.join(self._folder.path, name)
        if not os.path.isfile(path):
            names = one_line(", ".join(self._folder.look()[0]), 500)
            raise HostError(f"there is no file {name!r}; the working folder has {names or 'none'}", "not_found")
        if (size := os.path.getsize(path)) > _MOST_READ:
            raise HostError(f"{name} is {size:,} bytes, and {_MOST_READ:,} can be read at once; split it", "too_large")
        with open(path, "rb") as file:
            return file.read()

    def write(self, name: str, data: bytes) -> None:
        path = os.path.join(self._folder.path, name)
        try:
            os.makedirs(os.path.dirname(path), exist_ok=True)
            with open(path, "wb") as file:
                file.write(data)
        except OSError as error:
            raise HostError(f"cannot put {name} into the working folder: {error.strerror}", "disk_limit") from None

    def _checksum(self, name: str) -> int:
        try:
            with open(os.path.join(self._folder.path, name), "rb") as file:
                return zlib.crc32(file.read(_SMALL))
        except OSError:
            return -1
