"""One skill: a folder with a SKILL.md, and perhaps Python. The host reads that Python but never runs it."""

import importlib.machinery
import json
import keyword
import os
import re
import site
import sys
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from hostbridge_protocol.text import one_line

from .places import outside

MANIFEST = "[Ss][Kk][Ii][Ll][Ll].[Mm][Dd]"
EVALS = "[Ee][Vv][Aa][Ll][Ss]"  # holds the expected answers
MAX_BYTES, MAX_FILES = 64 << 20, 10_000
TOO_LARGE = f"it has more than {MAX_BYTES >> 20} MB or {MAX_FILES:,} files"

_FRONT_MATTER = re.compile(r"\s*---[ \t]*\n(.*?)\n---[ \t]*(?:\n|\Z)(.*)", re.DOTALL)
_UNQUOTED = re.compile(r"""^([\w-]+):[ \t]+([^\s"'|>].*(?:\n[ \t]+\S.*)*)""", re.MULTILINE)
_NAME = re.compile(r"[^\W_][\w-]{0,63}")
_PRIVATE = re.compile(rf"(?:.*/)?(?:\..*|__pycache__|hostbridge\.toml)|{EVALS}", re.DOTALL)
_TAKEN = {*sys.stdlib_module_names, *keyword.kwlist, "rlm", "host", "hostbridge"}

Listing = dict[str, tuple[int, int, int]]  # each file's size, its last change and its inode


class Skill(NamedTuple):
    name: str
    description: str
    instructions: str
    folder: Path
    module: str | None
    entry: str | None  # the module's file, below the folder
    files: list[str] | None  # what may leave the host; None if that is too much
    flaws: list[str]  # in spite of which it is used
    only_if_named: bool  # its author does not want a model to pick it


def listing(folder: Path, private: Collection[Path] = ()) -> Listing | None:
    """What may leave the host, or None if that is too much. Nothing behind a link may."""
    found, room = {}, MAX_BYTES
    for name, status in _walk(folder, {str(path) for path in private}):
        found[name] = status.st_size, max(status.st_mtime_ns, status.st_ctime_ns), status.st_ino
        if (room := room - status.st_size) < 0 or len(found) > MAX_FILES:
            return None
    return dict(sorted(found.items()))


def read(folder: Path, private: Collection[Path] = (), unnamed: str | None = None) -> Skill:
    """Raises ValueError or OSError. A skill that gives no usable name is called `unnamed`, or as its folder."""
    if (file := min(folder.glob(MANIFEST), default=None)) is None:
        raise ValueError("it has no SKILL.md")
    folder, flaws = folder.resolve(), list[str]()
    try:
        parts = _FRONT_MATTER.fullmatch(file.read_text("utf-8-sig"))
    except UnicodeDecodeError:
        raise ValueError(f"{file.name} is not UTF-8 text; save it as UTF-8") from None
    if not parts or not isinstance(facts := _parsed(parts, flaws), dict):
        raise ValueError(f"{file.name} must begin with `name:` and `description:` between two `---` lines")
    facts = {str(key).lower(): value for key, value in facts.items()}
    name, description = facts.get("name"), facts.get("description")
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        rule = "its `name` must be up to 64 letters, digits and hyphens"
        if not _NAME.fullmatch(name := unnamed or folder.name):
            raise ValueError(rule)
        flaws.append(f"{rule}, so it is named as its folder")
    if not isinstance(description, str) or not description.strip():
        raise ValueError("it has no `description`")
    if (files := listing(folder, private)) is None:
        flaws.append(f"{TOO_LARGE}, so agents get only its instructions")
    if missing := next(outside(parts[2], folder, MANIFEST), None):
        flaws.append(f"it names {missing}, and agents get no file outside a skill's folder; copy it into that")
    module = name.replace("-", "_").lower()
    if entry := _entry(folder, module, private):
        flaws += _syntax_errors(folder, entry)
        module = module if _is_free(module) else f"skill_{module}"
    return Skill(
        name,
        one_line(description, 1024),
        parts[2].strip(),
        folder,
        module if entry else None,
        entry.relative_to(folder).as_posix() if entry else None,
        None if files is None else list(files),
        flaws,
        str(facts.get("disable-model-invocation")).lower() == "true",
    )


def _walk(folder: Path, private: set[str]) -> Iterator[tuple[str, os.stat_result]]:
    waiting = [""]
    for prefix in waiting:
        for entry in list(os.scandir(folder / prefix)):
            if _PRIVATE.fullmatch(name := prefix + entry.name) or entry.path in private:
                continue
            if entry.is_dir(follow_symlinks=False):
                waiting.append(f"{name}/")
            elif entry.is_file(follow_symlinks=False):
                yield name, entry.stat()


def _parsed(parts: re.Match[str], flaws: list[str]) -> Any:
    """Every value is text: `name: 2024` is a name. Many published skills leave a colon unquoted."""
    import yaml

    front_matter = parts[1].replace("\N{NO-BREAK SPACE}", " ")
    try:
        return yaml.load(front_matter, yaml.BaseLoader)
    except yaml.YAMLError as error:
        why = one_line(str(error).partition("\n")[0], 200)
        if isinstance(error, yaml.MarkedYAMLError) and (mark := error.context_mark or error.problem_mark):
            line = parts.string.count("\n", 0, parts.start(1)) + mark.line + 1
            why = f"line {line} of SKILL.md: {', '.join(filter(None, [error.context, error.problem]))}"
        problem = f"the front matter is not YAML ({why})"
    try:
        quoted = _UNQUOTED.sub(lambda m: f"{m[1]}: {json.dumps(m[2].strip(), ensure_ascii=False)}", front_matter)
        facts = yaml.load(quoted, yaml.BaseLoader)
    except yaml.YAMLError:
        raise ValueError(problem) from None
    flaws.append("other tools may refuse its front matter; put quotes around a value that holds a colon")
    return facts


def _entry(folder: Path, module: str, private: Collection[Path]) -> Path | None:
    loose = [path for path in folder.glob("*.py") if not path.name.startswith(("test_", "conftest", "."))]
    loose = [path for path in loose if path not in private]
    named = [folder / "src" / module / "__init__.py", folder / f"{module}.py", folder / "src" / f"{module}.py"]
    candidates = [*named, *(path for path in loose if len(loose) == 1 or path.name == "main.py")]
    return next((path for path in candidates if path.is_file()), None)


def _syntax_errors(folder: Path, entry: Path) -> Iterator[str]:
    for path in sorted(entry.parent.rglob("*.py")) if entry.name == "__init__.py" else [entry]:
        try:
            compile(path.read_bytes(), path, "exec", dont_inherit=True)
        except (SyntaxError, ValueError) as error:
            yield f"{path.relative_to(folder)} cannot be imported: {error}"


def _is_free(module: str) -> bool:
    """A skill about pandas must not take the place of pandas."""
    installed = importlib.machinery.PathFinder.find_spec(module, [*site.getsitepackages(), site.getusersitepackages()])
    return module.isidentifier() and module not in _TAKEN and not installed
