"""A capsule: a workspace as one tar archive, `manifest.json` first and then `files/`.

The same files and changes always give the same bytes: entries are sorted and carry no time or owner.
"""

import contextlib
import hashlib
import io
import json
import os
import tarfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Literal

from pydantic import BaseModel, ConfigDict, ValidationError

FORMAT = "hostbridge-capsule"
VERSION = 1
_MANIFEST = "manifest.json"
_MAX_MANIFEST_BYTES = 256 << 20


class CapsuleError(ValueError):
    """The file is not an intact capsule."""


class _Part(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)


class FileEntry(_Part):
    size: int
    sha256: str
    executable: bool


class Changes(_Part):
    """Against the source that the workspace was copied from."""

    added: list[str]
    modified: list[str]
    deleted: list[str]


class Manifest(_Part):
    format: Literal["hostbridge-capsule"]
    version: Literal[1]
    folders: list[str]
    files: dict[str, FileEntry]
    changes: Changes


def copy_hashing(source: IO[bytes], target: IO[bytes] | None) -> tuple[int, str]:
    digest, size = hashlib.sha256(), 0
    while chunk := source.read(1 << 18):
        digest.update(chunk)
        size += len(chunk)
        if target:
            target.write(chunk)
    return size, digest.hexdigest()


def create(path: Path, executable: bool) -> IO[bytes]:
    return open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o777 if executable else 0o666), "wb")


def write(target: IO[bytes], manifest: Manifest, open_file: Callable[[str], IO[bytes]]) -> None:
    def member(name: str, size: int = 0, mode: int = 0o644, kind: bytes = tarfile.REGTYPE) -> tarfile.TarInfo:
        info = tarfile.TarInfo(name)
        info.size, info.mode, info.type = size, mode, kind
        return info

    text = json.dumps(manifest.model_dump(), indent=1, sort_keys=True).encode()
    with tarfile.open(fileobj=target, mode="w", format=tarfile.PAX_FORMAT, encoding="utf-8") as archive:
        archive.addfile(member(_MANIFEST, len(text)), io.BytesIO(text))
        for name in sorted(manifest.folders):
            archive.addfile(member(f"files/{name}", mode=0o755, kind=tarfile.DIRTYPE))
        for name, entry in sorted(manifest.files.items()):
            with open_file(name) as file:
                archive.addfile(member(f"files/{name}", entry.size, 0o755 if entry.executable else 0o644), file)


class Capsule:
    """Reads a capsule. Whatever it hands out has been checked against the manifest."""

    def __init__(self, source: str | os.PathLike[str] | IO[bytes]) -> None:
        self._source = Path(source) if isinstance(source, str | os.PathLike) else source
        with self._open() as archive:
            first = archive.next()
            file = first and first.name == _MANIFEST and first.isreg() and archive.extractfile(first)
            if not file or (first and first.size > _MAX_MANIFEST_BYTES):
                raise CapsuleError("it does not begin with manifest.json")
            self.manifest = _read_manifest(file.read())

    @property
    def files(self) -> list[str]:
        """The relative paths of its files, sorted."""
        return sorted(self.manifest.files)

    @property
    def changes(self) -> Changes:
        """The paths that the Run `added`, `modified` and `deleted`."""
        return self.manifest.changes

    def read(self, name: str) -> bytes:
        """One file's content."""
        if name not in self.manifest.files:
            raise FileNotFoundError(f"the capsule has no file {name!r}")
        content = io.BytesIO()
        self._copy_out(lambda found: contextlib.nullcontext(content) if found == name else None)
        return content.getvalue()

    def verify(self) -> None:
        """Check every file against the manifest. Raises a ValueError if one is missing or damaged."""
        self._copy_out(lambda name: contextlib.nullcontext())

    def extract(self, folder: str | os.PathLike[str], *, changed_only: bool = False) -> list[Path]:
        """Write the files below `folder` and return their paths. It never replaces a file that is there."""
        folder = Path(folder)
        names = {*self.changes.added, *self.changes.modified} if changed_only else set(self.manifest.files)
        if taken := sorted(name for name in names if os.path.lexists(folder / name)):
            raise FileExistsError(f"{folder / taken[0]} exists; extract into an empty folder")
        self.verify()
        for name in {os.path.dirname(name) for name in names} | {
            "",
            *(() if changed_only else self.manifest.folders),
        }:
            (folder / name).mkdir(parents=True, exist_ok=True)
        files = self.manifest.files
        self._copy_out(lambda name: create(folder / name, files[name].executable) if name in names else None)
        return [folder / name for name in sorted(names)]

    def _copy_out(self, target: Callable[[str], contextlib.AbstractContextManager[IO[bytes] | None] | None]) -> None:
        missing = dict(self.manifest.files)
        with self._open() as archive:
            for info in archive:
                name = info.name.removeprefix("files/")
                if info.isdir() or info.offset == 0:
                    continue
                entry = missing.pop(name, None)
                if entry is None or not info.isreg() or info.size != entry.size:
                    raise CapsuleError(f"{info.name!r} does not match the manifest")
                if (destination := target(name)) and (file := archive.extractfile(info)):
                    with destination as output:
                        if copy_hashing(file, output) != (entry.size, entry.sha256):
                            raise CapsuleError(f"{info.name!r} is damaged")
            if missing:
                raise CapsuleError(f"{min(missing)!r} is missing")

    @contextlib.contextmanager
    def _open(self) -> Iterator[tarfile.TarFile]:
        try:
            with (
                self._source.open("rb")
                if isinstance(self._source, Path)
                else contextlib.nullcontext(self._source) as file
            ):
                file.seek(0)
                with tarfile.open(fileobj=file, mode="r:", encoding="utf-8") as archive:
                    yield archive
        except (tarfile.TarError, ValueError, OverflowError, RecursionError) as error:
            name = self._source if isinstance(self._source, Path) else "this"
            raise CapsuleError(f"{name} is not an intact capsule: {error}") from None


def _read_manifest(text: bytes) -> Manifest:
    data = json.loads(text)
    if isinstance(data, dict) and data.get("format") == FORMAT and data.get("version") != VERSION:
        raise CapsuleError(f"its format version is {data.get('version')!r}; upgrade hostbridge to read it")
    try:
        manifest = Manifest.model_validate(data)
    except ValidationError:
        raise CapsuleError("its manifest is malformed") from None
    for name in (*manifest.folders, *manifest.files):
        if "\0" in name or {"", ".", ".."} & set(name.split("/")):
            raise CapsuleError(f"the name {name!r} leads out of the capsule")
    if not manifest.files.keys() >= {*manifest.changes.added, *manifest.changes.modified}:
        raise CapsuleError("its changes name files that it does not hold")
    return manifest
