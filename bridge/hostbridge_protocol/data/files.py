"""Files and figures on their way up: read by the runtime that has them, and written anew by the one that gets them."""

import hashlib
import io
import itertools
import os
import stat
import sys
from pathlib import Path
from typing import Any

from .nodes import UnfitError, expect

MOST_FILES = 10_000
_MOST_PIXELS = 100_000_000


def read(path: Path, room: int) -> bytes:
    try:
        status = path.lstat()
        if stat.S_ISDIR(status.st_mode):
            raise UnfitError(f"the folder {str(path)!r}", "give a list of its files, or an archive of it")
        if not stat.S_ISREG(status.st_mode):
            raise UnfitError(f"{str(path)!r}, a link or a special file", "give a regular file")
        if status.st_size > room:
            raise UnfitError(f"a file of {status.st_size:,} bytes, past the limit of an answer", "give less")
        with path.open("rb") as file:
            return file.read(status.st_size) if status.st_size else file.read(1 << 20)  # /proc states no sizes
    except (OSError, ValueError) as error:
        problem = getattr(error, "strerror", error)
        raise UnfitError(f"the unreadable file {str(path)!r} ({problem})", "check its path") from None


def drawn(value: Any) -> bytes | None:
    """The PNG of a matplotlib figure, of what holds one (axes, a seaborn grid), or of a PIL image."""
    figures, images, file = sys.modules.get("matplotlib.figure"), sys.modules.get("PIL.Image"), io.BytesIO()
    if figures and isinstance(figure := getattr(value, "figure", value), figures.Figure):
        _check_pixels(figure.bbox.width, figure.bbox.height)
        figure.savefig(file, format="png", bbox_inches="tight")
    elif images and isinstance(value, images.Image):
        _check_pixels(*value.size)
        try:
            value.save(file, format="png")
        except OSError:
            raise UnfitError(f"an image of mode {value.mode}", 'use .convert("RGB")') from None
    return file.getvalue() or None


def _check_pixels(width: float, height: float) -> None:
    if width * height > _MOST_PIXELS:
        raise UnfitError(f"an image of more than {_MOST_PIXELS:,} pixels", "make it smaller")


def check_name(name: str) -> None:
    expect(type(name) is str and name not in ("", ".", ".."), "a file has no name")
    expect("/" not in name and "\0" not in name and len(os.fsencode(name)) <= 255, "a file's name is not a plain name")


def keep(folder: Path, name: str, data: memoryview) -> Path:
    """A copy below `folder`. The same file again gives the same copy, unless that was changed: nothing is replaced."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    digest = hashlib.sha256(data).hexdigest()[:12]
    for attempt in itertools.count():
        path = folder / (f"{digest}-{attempt}" if attempt else digest) / name
        path.parent.mkdir(mode=0o700, exist_ok=True)
        try:
            descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        except FileExistsError:
            status = path.lstat()
            if stat.S_ISREG(status.st_mode) and status.st_size == len(data) and path.read_bytes() == bytes(data):
                break
            continue
        try:
            with open(descriptor, "wb") as file:
                file.write(data)
        except BaseException:
            path.unlink()
            raise
        break
    return path
