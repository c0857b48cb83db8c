"""Writing files whole, and walking and removing folders that untrusted code has written without following a link."""

import contextlib
import itertools
import os
import stat
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path, PurePosixPath
from typing import IO

MAX_FOLDER_DEPTH = 64
PRIVATE = 0o600
_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW

StrPath = str | os.PathLike[str]


class TooDeepError(OSError):
    pass


def walk(
    root: StrPath, live: bool = False, ignoring: tuple[type[OSError], ...] = ()
) -> Iterator[tuple[str, os.stat_result, int]]:
    """Each entry's relative name, its status and its open folder. Folders come before what they hold.

    With `live`, entries may vanish or change kind meanwhile. One that raises an error of `ignoring` is passed over.
    """
    tolerance = contextlib.suppress(*ignoring, *(FileNotFoundError, NotADirectoryError) * live)
    fd = os.open(root, _FOLDER)
    try:
        yield from _walk(fd, "", 1, tolerance)
    finally:
        os.close(fd)


def _walk(
    fd: int, prefix: str, depth: int, tolerance: contextlib.suppress
) -> Iterator[tuple[str, os.stat_result, int]]:
    if depth > MAX_FOLDER_DEPTH:
        raise TooDeepError(f"folders are nested more than {MAX_FOLDER_DEPTH} deep")
    for name in sorted(os.listdir(fd)):
        with tolerance:
            status = os.lstat(name, dir_fd=fd)
            yield prefix + name, status, fd
            if stat.S_ISDIR(status.st_mode):
                inner = os.open(name, _FOLDER, dir_fd=fd)
                try:
                    yield from _walk(inner, f"{prefix}{name}/", depth + 1, tolerance)
                finally:
                    os.close(inner)


def free_bytes(folder: StrPath) -> int:
    """What can still be written on its disk."""
    disk = os.statvfs(folder)
    return disk.f_bavail * disk.f_frsize


def remove_tree(root: StrPath) -> None:
    """Unlike `shutil.rmtree`, this survives any depth and any permissions. A missing folder is no error."""
    while os.path.lexists(root):
        with contextlib.suppress(FileNotFoundError):  # a host and its template may both be at it
            os.chmod(root, 0o700)
            top = os.open(root, _FOLDER)
            try:
                _flatten(top)
            finally:
                os.close(top)
            os.rmdir(root)


def _flatten(top: int) -> None:
    """Empty the folder by moving each nested one up to the top, so that nothing recurses."""
    names = (f"{os.urandom(8).hex()}-{number}" for number in itertools.count())
    waiting = ["."]
    while waiting:
        folder = waiting.pop()
        fd = os.open(folder, _FOLDER, dir_fd=top)
        try:
            for entry in list(os.scandir(fd)):
                if entry.is_dir(follow_symlinks=False):
                    os.chmod(entry.name, 0o700, dir_fd=fd)
                    waiting.append(next(names))
                    os.rename(entry.name, waiting[-1], src_dir_fd=fd, dst_dir_fd=top)
                else:
                    os.unlink(entry.name, dir_fd=fd)
        finally:
            os.close(fd)
        if folder != ".":
            os.rmdir(folder, dir_fd=top)


def write_whole(path: Path, text: str, mode: int | None = None) -> None:
    """Replace the file at once or not at all. With no `mode` it keeps its own. A device or a pipe is just written."""
    data = text.encode(errors="backslashreplace")
    if path.exists() and not path.is_file():
        path.write_bytes(data)
        return
    path = path.resolve()
    if mode is None and path.exists():
        mode = stat.S_IMODE(path.stat().st_mode)
    draft = path.with_name(f".{path.name[:100]}.{os.urandom(4).hex()}")
    try:
        with open(
            os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666 if mode is None else PRIVATE), "wb"
        ) as file:
            file.write(data)
        if mode is not None:
            with contextlib.suppress(PermissionError):  # on a disk that has no modes
                draft.chmod(mode)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


@contextlib.contextmanager
def staged(folder: Path, sync: bool = True) -> Iterator[tuple[IO[bytes], Callable[[str], None]]]:
    """A new file, and a function that gives it a name in `folder` at once and whole, never replacing one.

    Where the system can, the file has no name at all until then, so a killed process leaves nothing.
    With `sync` it also survives a power cut.
    """
    with contextlib.ExitStack() as stack:
        place = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
        stack.callback(os.close, place)
        file: IO[bytes]
        try:
            file = stack.enter_context(open(os.open(folder, os.O_TMPFILE | os.O_RDWR, 0o600), "w+b"))
            source = f"/proc/self/fd/{file.fileno()}"
        except (AttributeError, OSError):
            file = stack.enter_context(tempfile.NamedTemporaryFile(dir=folder, prefix=".staged-"))
            source = file.name

        def publish(name: str) -> None:
            file.flush()
            if sync:
                os.fsync(file.fileno())
            os.link(source, name, dst_dir_fd=place)
            if sync:
                os.fsync(place)

        yield file, publish


def file_name(name: object) -> str:
    path = PurePosixPath(str(name))
    if path.is_absolute() or not path.parts or ".." in path.parts:
        raise ValueError(f"{name!r} is no name inside the working folder; write one such as 'data/sales.csv'")
    return str(path)
