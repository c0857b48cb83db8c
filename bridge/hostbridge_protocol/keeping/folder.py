"""The files in a runtime's working folder. The runtime reads and writes them; the host sees only their bytes."""

import os
import re
import shutil
import stat
from collections.abc import Callable
from typing import IO, Any

from ..client.skills import COPIES
from . import MOST_FILES, PIECE
from .pieces import NoRoom, Outbox, Writer

# It is the home and the temporary folder too, so libraries and skills keep their own files there.
_NOT_ITS_WORK = re.compile(rf"\.(cache|config|ipython|local|matplotlib)|{COPIES}")
_MOST_DEPTH = 32
_MOST_ENTRIES = 5 * MOST_FILES
_MOST_NAMED = 100


class Folder:
    def __init__(self, path: str) -> None:
        self.path = path
        self._read: dict[str, tuple[tuple[int, ...], list[str]]] = {}  # large files, and how they looked then

    def save(self, outbox: Outbox, room: int) -> dict[str, Any]:
        """The smallest first, so that one large file does not crowd out the rest."""
        found, folders, left_out = self.look(outbox.pause)
        files: dict[str, Any] = {}
        too_large = f"the files that are kept may take {room / (1 << 20):,g} MB (agents.saved_files_mb)"
        for name, status in sorted(found.items(), key=lambda item: (item[1].st_size, item[0])):
            if len(files) >= MOST_FILES or status.st_size > room:
                left_out[name] = too_large if status.st_size > room else f"only {MOST_FILES:,} files are kept"
                continue
            try:
                pieces = self._pieces(name, status, outbox)
            except OSError as error:
                left_out[name] = f"it could not be read: {error.strerror or error}"
            else:
                files[name] = {"pieces": pieces, "executable": bool(status.st_mode & stat.S_IXUSR)}
                room -= status.st_size
        if (more := len(left_out) - _MOST_NAMED) > 0:
            left_out = dict(list(left_out.items())[:_MOST_NAMED]) | {f"{more:,} more files": "for such reasons"}
        return {"files": files, "folders": folders[:MOST_FILES], "left_out": left_out}

    def load(self, saved: dict[str, Any], read: Callable[[list[str]], IO[bytes]]) -> dict[str, str]:
        """Returns the files that are lost, each with the reason."""
        lost = {}
        for name in saved["folders"]:
            try:
                os.makedirs(os.path.join(self.path, name), exist_ok=True)
            except OSError as error:
                lost[name] = f"it could not be made: {error.strerror}"
        for name, entry in saved["files"].items():
            path = os.path.join(self.path, name)
            try:
                os.makedirs(os.path.dirname(path), exist_ok=True)
                mode = 0o777 if entry["executable"] else 0o666
                with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, mode), "wb") as file:
                    shutil.copyfileobj(read(entry["pieces"]), file, PIECE)
            except Exception as error:
                lost[name] = f"it could not be restored: {error}"
                if os.path.isfile(path):
                    os.unlink(path)
        return lost

    def look(
        self, pause: Callable[[], object] = lambda: None
    ) -> tuple[dict[str, os.stat_result], list[str], dict[str, str]]:
        """Its files, its folders, and what is left out with the reason."""
        found, folders, left_out, waiting = dict[str, os.stat_result](), list[str](), {}, [""]
        for prefix in waiting:
            try:
                names = sorted(os.listdir(os.path.join(self.path, prefix)))
            except OSError as error:
                left_out[prefix or "."] = f"it could not be listed: {error.strerror}"
                continue
            for name in (prefix + name for name in names if name != "__pycache__"):
                if _NOT_ITS_WORK.fullmatch(name):
                    continue
                if len(found) + len(folders) >= _MOST_ENTRIES:
                    left_out[f"{name} and all after it"] = f"only {MOST_FILES:,} files are kept"
                    return found, folders, left_out
                pause()
                try:
                    status = os.lstat(os.path.join(self.path, name))
                except OSError:  # a thread or a subprocess has just removed it
                    continue
                if not name.isprintable() or "\\" in name:
                    left_out[ascii(name)] = "its name is not plain text"
                elif name.count("/") > _MOST_DEPTH:
                    left_out[name] = f"it is more than {_MOST_DEPTH} folders deep"
                elif stat.S_ISDIR(status.st_mode):
                    folders.append(name)
                    waiting.append(f"{name}/")
                elif stat.S_ISREG(status.st_mode):
                    found[name] = status
                else:
                    left_out[name] = "only regular files are kept, and no links"
        return found, folders, left_out

    def _pieces(self, name: str, status: os.stat_result, outbox: Outbox) -> list[str]:
        stamps = status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
        if (earlier := self._read.get(name)) and earlier[0] == stamps and outbox.known.issuperset(earlier[1]):
            return earlier[1]
        writer = Writer(outbox, status.st_size)
        try:
            with open(os.path.join(self.path, name), "rb") as file:
                while data := file.read(min(PIECE, status.st_size + 1)):
                    writer.write(data)
            pieces = writer.finish()
        except (OSError, NoRoom) as error:
            writer.discard()
            raise error if isinstance(error, OSError) else OSError("it was still being written") from None
        if status.st_size >= PIECE:  # a small one can change twice within one tick of the clock that stamps it
            self._read[name] = stamps, pieces
        return pieces
