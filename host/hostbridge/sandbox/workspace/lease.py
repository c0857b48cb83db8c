"""A Run's private copy of a folder or capsule, from its lease to its export. These calls block."""

import os
import stat
import time
from pathlib import Path
from typing import IO

from hostbridge_protocol.errors import HostError
from hostbridge_protocol.runs import WorkspaceReport

from ...config import MB, WorkspaceConfig
from ...util import paths
from ...util.files import TooDeepError, remove_tree, staged, walk
from . import capsule
from .capsule import Capsule, Changes, FileEntry, Manifest


class Workspace:
    """Exactly one Run holds it: the folder is made for that Run, under a name that no other has."""

    def __init__(self, config: WorkspaceConfig, folder: Path) -> None:
        self.folder = folder
        self.report = WorkspaceReport(config.disposition)
        self._config = config
        self._before: dict[str, FileEntry] = {}

    def lease(self) -> None:
        source, target = self._config.source, self._config.publish_to
        self.folder.mkdir()
        if source is None:
            return
        if target and target.resolve().is_relative_to(source.resolve()):
            raise ValueError("publish_to is inside the source, which is never modified")
        if source.is_dir():
            self._before, _ = self._survey(source.resolve(), copy_to=self.folder)
            return
        packed = Capsule(source)
        self._before = packed.manifest.files
        self._bound(len(self._before) + len(packed.manifest.folders), sum(f.size for f in self._before.values()))
        packed.extract(self.folder)

    def take_stock(self) -> Manifest:
        """The exact check, and the list of changes. The guest has ended by now."""
        files, folders = self._survey(self.folder)
        changes = Changes(
            added=sorted(files.keys() - self._before.keys()),
            modified=sorted(name for name in files.keys() & self._before.keys() if files[name] != self._before[name]),
            deleted=sorted(self._before.keys() - files.keys()),
        )
        vars(self.report).update(changes)
        return Manifest(format="hostbridge-capsule", version=1, folders=sorted(folders), files=files, changes=changes)

    def export(self, manifest: Manifest, attempt: str) -> None:
        """Stage, verify, release the copy, and only then publish: nothing can fail once the capsule is there."""
        folder = self._config.publish_to or paths.private_folder("capsules")
        folder.mkdir(parents=True, exist_ok=True)
        name = f"{time.strftime('%Y%m%dT%H%M%SZ', time.gmtime())}-{attempt}.tar"
        with staged(folder) as (file, publish):
            self.pack(file, manifest)
            Capsule(file).verify()
            file.seek(0)
            sha256 = capsule.copy_hashing(file, None)[1]
            self.release()
            publish(name)
        self.report.published, self.report.capsule, self.report.capsule_sha256 = (
            True,
            str(folder / name),
            sha256,
        )

    def pack(self, file: IO[bytes], manifest: Manifest) -> None:
        # The survey found every one of these to be a plain file in plain folders, and nothing writes now.
        capsule.write(file, manifest, lambda name: _open_plain(str(self.folder / name)))

    def release(self) -> None:
        try:
            remove_tree(self.folder)
        except OSError as error:
            raise HostError(f"cannot remove the workspace: {error.strerror}", "cleanup_failed") from None

    def _survey(self, root: Path, copy_to: Path | None = None) -> tuple[dict[str, FileEntry], list[str]]:
        files, folders, total = {}, [], 0
        try:
            for count, (name, status, parent) in enumerate(walk(root), start=1):
                total += status.st_size * stat.S_ISREG(status.st_mode)
                self._bound(count, total)
                if stat.S_ISDIR(status.st_mode):
                    folders.append(name)
                    if copy_to:
                        (copy_to / name).mkdir()
                elif stat.S_ISREG(status.st_mode):
                    with _open_plain(os.path.basename(name), parent) as file:
                        files[name] = _entry(file, status, copy_to and copy_to / name)
                else:
                    self.report.skipped.append(name)
        except TooDeepError:
            raise self._config.exceeded() from None
        return files, folders

    def _bound(self, count: int, total: int) -> None:
        if count > self._config.max_files or total > self._config.max_mb * MB:
            raise self._config.exceeded()


def _open_plain(name: str, parent: int | None = None) -> IO[bytes]:
    return open(os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=parent), "rb")


def _entry(file: IO[bytes], status: os.stat_result, copy: Path | None) -> FileEntry:
    executable = bool(status.st_mode & stat.S_IXUSR)
    if copy is None:
        size, sha256 = capsule.copy_hashing(file, None)
    else:
        with capsule.create(copy, executable) as target:
            size, sha256 = capsule.copy_hashing(file, target)
        os.utime(copy, ns=(status.st_atime_ns, status.st_mtime_ns))
    return FileEntry(size=size, sha256=sha256, executable=executable)
