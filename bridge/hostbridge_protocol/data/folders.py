"""Files and folders on their way down, where they arrive as their content."""

import codecs
import collections
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..text import one_line
from .nodes import library

MOST_FILES = 100_000
MOST_BYTES = 1 << 30
_MOST_DEPTH = 64
_IGNORE_FILES = (".gitignore", ".ignore")
_NAMES_SHOWN = 5

_Rules = list[tuple[str, Any]]  # each ignore file's folder and patterns, outermost first


def from_file(data: bytes, name: object) -> str | bytes:
    """A file as a context: its text, with line ends untouched, or its bytes if it is binary."""
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError:
        if b"\0" in data and not data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            return data
        # As bytes, text in another encoding would give quietly wrong counts and matches.
        raise ValueError(f"{name} is not UTF-8 text; save it as UTF-8, or pass its bytes or decoded text") from None


def content(path: Path) -> Any:
    """Of a folder, a dict by relative path. What that leaves out is reported on stderr."""
    if not path.is_dir():
        return from_file(path.read_bytes(), path)
    left_out: dict[str, list[str]] = collections.defaultdict(list)
    found = {}
    for name in _listed(path, left_out):
        try:
            found[name] = from_file((path / name).read_bytes(), name)
        except ValueError:
            left_out["neither UTF-8 nor binary"].append(name)
        except OSError:
            left_out["unreadable"].append(name)
    _report(path, left_out, bool(found))
    return found


def names(path: Path) -> list[str]:
    """Of the files in a folder that are not hidden, linked or ignored. The others are reported on stderr."""
    left_out: dict[str, list[str]] = collections.defaultdict(list)
    found = _listed(path, left_out)
    _report(path, left_out, bool(found))
    return found


def _listed(path: Path, left_out: dict[str, list[str]]) -> list[str]:
    found, size = [], 0
    for name, length in _walk(path, "", [], left_out):
        found.append(name)
        if len(found) > MOST_FILES or (size := size + length) > MOST_BYTES:
            limit = f"{MOST_FILES:,} files or {MOST_BYTES >> 30} GB"
            raise ValueError(f"the folder {path} holds more than {limit}; pass a part, or list the rest in its .ignore")
    return sorted(found)


def _report(path: Path, left_out: dict[str, list[str]], found: bool) -> None:
    report = "; ".join(f"{len(group):,} {reason} ({_some(group)})" for reason, group in left_out.items())
    if not found:
        why = f"all is left out: {report}" if report else "it is empty"
        raise ValueError(f"the folder {path} gives no files, since {why}. Pass another folder, or a dict of Paths")
    if report:
        print(f"Left out of {one_line(str(path), 200)}: {report}.", file=sys.stderr)


def _some(names: list[str]) -> str:
    return ", ".join(one_line(name, 80) for name in names[:_NAMES_SHOWN]) + ", …" * (len(names) > _NAMES_SHOWN)


def _walk(root: Path, prefix: str, rules: _Rules, left_out: dict[str, list[str]]) -> Iterator[tuple[str, int]]:
    if prefix.count("/") > _MOST_DEPTH:
        raise ValueError(f"the folders in {root} are nested more than {_MOST_DEPTH} deep; pass a part of it")
    try:
        with os.scandir(root / prefix) as listing:
            entries = sorted(listing, key=lambda entry: entry.name)
    except OSError:
        if not prefix:
            raise
        left_out["unreadable"].append(prefix)
        return
    ignoring = [entry for entry in entries if entry.name in _IGNORE_FILES and entry.is_file()]
    rules = [*rules, *((prefix, _patterns(Path(entry))) for entry in ignoring)]
    for entry in entries:
        is_folder = entry.is_dir(follow_symlinks=False)
        name = prefix + entry.name + "/" * is_folder
        if entry.name.startswith("."):
            left_out["hidden"].append(name)
        elif _is_ignored(name, rules):
            left_out["ignored"].append(name)
        elif is_folder:
            yield from _walk(root, name, rules, left_out)
        elif not entry.is_file(follow_symlinks=False):
            left_out["linked" if entry.is_symlink() else "special"].append(name)
        else:
            try:
                yield name, entry.stat(follow_symlinks=False).st_size
            except OSError:
                left_out["unreadable"].append(name)


def _patterns(file: Path) -> Any:
    """One that cannot be read is an error, since going on would send what it is there to keep back."""
    try:
        kind = library("pathspec").GitIgnoreSpec
    except ImportError:
        raise ValueError(f"this runtime cannot apply {file}; pass a dict of the Paths that you want") from None
    data = file.read_bytes()
    is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    patterns = []
    for line in (data.decode("utf-16") if is_wide else data.decode("utf-8-sig", "surrogateescape")).splitlines():
        try:
            patterns += kind.from_lines([line]).patterns
        except ValueError:
            continue  # for git too, a malformed pattern matches nothing
    return kind(patterns)


def _is_ignored(name: str, rules: _Rules) -> bool:
    for prefix, patterns in reversed(rules):
        if (verdict := patterns.check_file(name[len(prefix) :]).include) is not None:
            return bool(verdict)
    return False
