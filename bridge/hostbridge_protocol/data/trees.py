"""Several files on their way up that belong in one folder, and keep their places in it."""

import hashlib
import itertools
import os
import re
import shutil
import stat
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ..errors import HostError
from . import files
from .nodes import Chunk, Part, expect, node

_MOST_DEPTH = 64


def encode(contents: Mapping[str, Sequence[Chunk]]) -> Any:
    return node("tree", list(contents), [Part(chunks) for chunks in contents.values()])


def entries(names: list[str]) -> int:
    """How many files and folders they would make."""
    expect(type(names) is list and len(names) <= files.MOST_FILES, "it holds too many files")
    expect(all(name.count("/") < _MOST_DEPTH for name in names), "its folders are nested too deeply")
    return len(names) + len({name.rsplit("/", up + 1)[0] for name in names for up in range(name.count("/"))})


def keep(folder: Path | None, names: list[str], contents: list[memoryview]) -> list[Path]:
    """Copies below `folder`. The same files again give the same copies, unless one was changed: none is replaced."""
    digest = hashlib.sha256()
    for name, data in zip(names, contents, strict=True):
        expect(type(data) is memoryview, "it holds a false file")
        for part in name.split("/"):
            files.check_name(part)
        digest.update(os.fsencode(name) + b"\0" + hashlib.sha256(data).digest())
    if folder is None:
        raise ValueError("it holds files, which only an answer can")
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        for attempt in itertools.count():
            root = folder / (digest.hexdigest()[:12] + f"-{attempt}" * bool(attempt))
            copies = dict(zip((root / name for name in names), contents, strict=True))
            if not os.path.lexists(root):
                _write(root, copies)
                break
            if all(itertools.starmap(_holds, copies.items())):
                break
    except OSError as error:
        raise HostError(f"cannot write files to {folder}: {error.strerror}", "store_failed") from None
    return list(copies)


def name_of(copy: Path) -> str:
    """The name that one of `keep`'s copies had."""
    root = next(folder for folder in copy.parents if re.fullmatch(r"[0-9a-f]{12}(-\d+)?", folder.name))
    return str(copy.relative_to(root))


def _holds(path: Path, data: memoryview) -> bool:
    try:
        status = path.lstat()
        return stat.S_ISREG(status.st_mode) and status.st_size == len(data) and path.read_bytes() == bytes(data)
    except OSError:
        return False


def _write(root: Path, copies: dict[Path, memoryview]) -> None:
    root.mkdir(mode=0o700)
    try:
        for path, data in copies.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
                file.write(data)
    except BaseException:
        shutil.rmtree(root, ignore_errors=True)
        raise
