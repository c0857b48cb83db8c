"""Each agent's last save of its variables and files. The host keeps the bytes, and never unpickles them.

`saves/AGENT.save` is one packet with the list of what was saved and the small pieces. The large pieces are files in
`saves/AGENT/`, named by their hashes. A save becomes the last one when that packet is renamed into place.
"""

import contextlib
import os
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from pydantic import AfterValidator, BaseModel, ConfigDict, Field

from hostbridge_protocol import packets, values
from hostbridge_protocol.errors import HostError
from hostbridge_protocol.keeping import LONGEST_NAME, MOST_FILES, MOST_VARIABLES
from hostbridge_protocol.text import one_line

from ..util import paths

_INLINE_BYTES = 1 << 18
_LARGEST_LIST = 8 << 20
_BLOCK = 4096  # what even the smallest file takes


def _relative(name: str) -> str:
    if not name.isprintable() or "\\" in name or {"", ".", ".."} & set(name.split("/")):
        raise ValueError("not a plain relative path")
    return name


Digest = Annotated[str, Field(pattern=r"^[0-9a-f]{32}$")]
Line = Annotated[str, AfterValidator(lambda text: one_line(text, 400))]
Reasons = Annotated[dict[Line, Line], Field(max_length=2 * MOST_VARIABLES)]
Name = Annotated[str, Field(max_length=LONGEST_NAME)]
_FileName = Annotated[str, Field(max_length=4096), AfterValidator(_relative)]


class Checked(BaseModel):
    """What a runtime reports, which may be anything."""

    model_config = ConfigDict(frozen=True, strict=True, defer_build=True)


class SavedFile(Checked):
    pieces: list[Digest]
    executable: bool


class Contents(Checked):
    variables: Annotated[dict[Name, list[Digest]], Field(max_length=MOST_VARIABLES + 1)] = {}  # in the order of loading
    lost: Reasons = {}
    files: Annotated[dict[_FileName, SavedFile], Field(max_length=MOST_FILES)] = {}
    folders: Annotated[list[_FileName], Field(max_length=MOST_FILES)] = []
    left_out: Reasons = {}
    state: dict[str, Any] = {}  # the runtime's own notes

    def pieces(self) -> set[str]:
        lists = (*self.variables.values(), *(file.pieces for file in self.files.values()))
        return {digest for digests in lists for digest in digests}


class Save(NamedTuple):
    contents: Contents
    authority: dict[str, Any]  # of the runtime that wrote it
    after_cell: int
    inline: dict[str, bytes]


class Shelf:
    """The place of one agent's save. Its methods block. Every child has one, so its paths are plain text."""

    def __init__(self, session_folder: Path, agent_id: str) -> None:
        self._names = "sessions", session_folder.name, "saves", agent_id
        self._folder = f"{session_folder}/saves/{agent_id}"

    def last(self) -> Save | None:
        try:
            os.stat(path := f"{self._folder}.save")  # tells that there is none even with no descriptor left
            _, _, text, buffers = packets.decode(_read(path))
            data = values.loads(text)
            inline = dict(zip(data["inline"], buffers, strict=True))
            return Save(Contents.model_validate(data["contents"]), data["authority"], data["after_cell"], inline)
        except (FileNotFoundError, HostError, ValueError):  # a power cut can leave it torn
            return None
        except OSError as error:
            raise HostError(f"cannot read the saved variables: {error.strerror}", "store_failed") from None

    def piece(self, save: Save, digest: str) -> bytes:
        with _explained("read the saved variables"):
            return save.inline.get(digest) or _read(f"{self._folder}/{digest}")

    def files(self, save: Save, room: int) -> dict[str, list[bytes]]:
        """Each in its pieces. A runtime can name one piece any number of times, so only `room` bytes are read."""
        found: dict[str, list[bytes]] = {}
        for name, file in sorted(save.contents.files.items()):
            found[name] = []
            for digest in file.pieces:
                found[name].append(piece := self.piece(save, digest))
                if (room := room - len(piece)) < 0:
                    raise HostError("the agent's files take more than agents.saved_files_mb; raise it", "too_large")
        return found

    def write(self, pieces: dict[str, bytes], dropped: Iterable[str] = ()) -> None:
        with _explained("save the variables"):
            for digest in (*dropped, *pieces):  # what a killed host left may be a link to another session's piece
                Path(self._folder, digest).unlink(missing_ok=True)
            if pieces:
                paths.private_folder(*self._names)
            for digest, data in pieces.items():
                _write(f"{self._folder}/{digest}", data)

    def commit(self, save: Save) -> None:
        try:
            text, _ = values.pack(save._asdict() | {"contents": save.contents.model_dump(), "inline": [*save.inline]})
        except (TypeError, ValueError) as error:
            raise HostError(f"the runtime's report is malformed: {error}", "protocol_error") from None
        if len(text) > _LARGEST_LIST:
            raise HostError("the runtime sent more than a save may hold", "too_large")
        packet, draft = packets.encode(0, 0, text, [*save.inline.values()]), f"{self._folder}.draft"
        with _explained("save the variables"):
            try:
                _write(draft, packet)
            except FileNotFoundError:
                paths.private_folder(*self._names[:-1])
                _write(draft, packet)
            os.replace(draft, f"{self._folder}.save")

    def has_pieces(self) -> bool:
        return os.access(self._folder, os.F_OK)

    def sweep(self, last: Save | None) -> int:
        """Free the pieces of earlier saves, and of those that were cut short. Returns the bytes in the others."""
        needed, size = last.contents.pieces() if last else set(), 0
        with contextlib.suppress(OSError):
            for entry in list(os.scandir(self._folder)):
                if entry.name in needed:
                    size += entry.stat().st_size
                else:
                    os.unlink(entry)
            os.rmdir(self._folder)
        return size

    def copy_from(self, other: "Shelf") -> None:
        if (save := other.last()) is None:
            return
        with _explained("copy the saved variables"):
            for digest in save.contents.pieces() - save.inline.keys():
                paths.private_folder(*self._names)
                with contextlib.suppress(FileNotFoundError):  # then only what needs that piece is lost
                    _link_or_copy(Path(other._folder, digest), Path(self._folder, digest))
        self.commit(save)
        self.sweep(save)


class Draft:
    """The pieces of a save that is under way. It takes no more than `room` of new ones."""

    def __init__(self, last: Save | None, room: int) -> None:
        self.known = last.contents.pieces() if last else set()
        self._inline = dict(last.inline) if last else {}
        self._inline_bytes = sum(map(len, self._inline.values()))
        self._new: dict[str, int] = {}
        self._room = room + 2 * _BLOCK * (MOST_FILES + MOST_VARIABLES)

    def take(self, pieces: dict[str, bytes], dropped: Iterable[str] = ()) -> tuple[dict[str, bytes], list[str]]:
        """Returns the arguments of `Shelf.write`."""
        gone = [digest for digest in set(dropped) if digest in self._new]
        for digest in gone:
            self._room += self._new.pop(digest)
            self._inline_bytes -= len(self._inline.pop(digest, b""))
        large = {}
        for digest, data in pieces.items():
            if digest in self.known or digest in self._new:
                continue
            self._new[digest] = size = len(data) + _BLOCK
            self._room -= size
            if self._room < 0:
                raise HostError("the runtime sent more than a save may hold", "too_large")
            if self._inline_bytes + len(data) <= _INLINE_BYTES:
                self._inline[digest] = data
                self._inline_bytes += len(data)
            else:
                large[digest] = data
        return large, gone

    def finish(self, contents: Contents, authority: dict[str, Any], after_cell: int) -> Save:
        needed = contents.pieces()
        if needed - self.known - self._new.keys():
            raise HostError("the runtime's save lacks some of its pieces", "protocol_error")
        return Save(contents, authority, after_cell, {key: data for key, data in self._inline.items() if key in needed})


def _read(path: str) -> bytes:
    with open(path, "rb", buffering=0) as file:
        return file.readall()


def _write(path: str, data: bytes) -> None:
    with open(path, "wb") as file:
        file.write(data)


def _link_or_copy(source: Path, target: Path) -> None:
    target.unlink(missing_ok=True)
    try:
        os.link(source, target)
    except OSError:
        shutil.copyfile(source, target)


@contextlib.contextmanager
def _explained(what: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise HostError(f"cannot {what}: {error.strerror}", "store_failed") from None
