"""Finds skills: folders with a SKILL.md, and perhaps Python. The host reads that Python but never runs it."""

import re
import stat
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from hostbridge_protocol.errors import HostError
from hostbridge_protocol.text import one_line

from ..util.files import walk

_MAX_BYTES = 64 << 20
_FRONT_MATTER = re.compile(r"\s*---[ \t]*\n(.*?)\n---[ \t]*(?:\n|\Z)(.*)", re.DOTALL)
_NAME = re.compile(r"[A-Za-z0-9][\w-]{0,63}")
_TAKEN = {*sys.stdlib_module_names, "rlm", "hostbridge"}


class Skill(NamedTuple):
    name: str
    description: str
    instructions: str
    folder: Path
    module: str | None
    entry: str | None  # the module's file, below the folder


class Skills:
    def __init__(self, folders: Sequence[Path], handler_files: Sequence[Path] = ()) -> None:
        self._folders = folders
        self.load(handler_files)

    def load(self, handler_files: Sequence[Path]) -> None:
        """Read the folders, or read them again."""
        self.problems: list[str] = []
        self._handler_files = {path.resolve() for path in handler_files}
        self._skills: dict[str, Skill] = {}
        for file in self._skill_files(self._folders):
            try:
                self._add(self._read(file))
            except (OSError, ValueError, SyntaxError) as error:
                self.problems.append(f"the skill in {file.parent} is left out: {error}")

    def index(self, with_folders: bool = False) -> list[dict[str, Any]]:
        return [
            {
                "name": skill.name,
                "description": skill.description,
                "module": skill.module,
                "entry": skill.entry,
            }
            | ({"folder": str(skill.folder)} if with_folders else {})
            for skill in self._skills.values()
        ]

    def find(self, name: str) -> Skill:
        for skill in self._skills.values():
            if name in (skill.name, skill.module):
                return skill
        raise HostError(f"there is no skill {name!r}; there are {sorted(self._skills)}", "not_found")

    def files(self, skill: Skill) -> dict[str, bytes]:
        """What may leave the host: no hidden file, no handler file, and nothing behind a link."""
        files, room = {}, _MAX_BYTES
        for name, status, _ in walk(skill.folder):
            path = skill.folder / name
            private = any(part.startswith(".") or part == "__pycache__" for part in name.split("/"))
            if stat.S_ISREG(status.st_mode) and not private and path not in self._handler_files:
                if (room := room - status.st_size) < 0:
                    raise HostError(f"the skill {skill.name} is larger than {_MAX_BYTES >> 20} MB", "too_large")
                files[name] = path.read_bytes()
        return files

    def _skill_files(self, folders: Sequence[Path]) -> Iterator[Path]:
        pattern = "[Ss][Kk][Ii][Ll][Ll].[Mm][Dd]"
        for folder in folders:
            if not folder.is_dir():
                self.problems.append(f"the skills folder {folder} does not exist")
            yield from sorted(folder.glob(pattern)) or sorted(folder.glob(f"*/{pattern}"))

    def _add(self, skill: Skill) -> None:
        for other in self._skills.values():
            if other.name == skill.name or (skill.module and other.module == skill.module):
                raise ValueError(f"the skill in {other.folder} has the same name")
        self._skills[skill.name] = skill

    def _read(self, file: Path) -> Skill:
        import yaml

        try:
            parts = _FRONT_MATTER.fullmatch(file.read_text("utf-8-sig"))
            facts = parts and yaml.load(parts[1], yaml.BaseLoader)  # every value as text: `name: 2024` is a name
        except UnicodeDecodeError:
            raise ValueError(f"{file.name} is not UTF-8 text; save it as UTF-8") from None
        except yaml.YAMLError as error:
            hint = "put quotes around a value that holds a colon"
            raise ValueError(f"the front matter is not YAML ({one_line(str(error), 200)}); {hint}") from None
        if not parts or not isinstance(facts, dict):
            raise ValueError(f"{file.name} must begin with `name:` and `description:` between two `---` lines")
        facts = {str(key).lower(): value for key, value in facts.items()}
        name, description = facts.get("name"), facts.get("description")
        if not isinstance(name, str) or not _NAME.fullmatch(name):
            raise ValueError("its `name` must be up to 64 letters, digits and hyphens")
        if not isinstance(description, str) or not description.strip():
            raise ValueError("it has no `description`")
        folder = file.parent.resolve()
        module, entry = self._python_of(folder, name.replace("-", "_").lower())
        return Skill(name, one_line(description, 1024), parts[2].strip(), folder, module, entry)

    def _python_of(self, folder: Path, module: str) -> tuple[str | None, str | None]:
        candidates = [
            folder / "src" / module / "__init__.py",
            folder / f"{module}.py",
            folder / "src" / f"{module}.py",
        ]
        if not any(path.is_file() for path in candidates):
            loose = {path for path in folder.glob("*.py") if not path.name.startswith(("test_", "conftest"))}
            candidates = list(loose - self._handler_files)
            if len(candidates) != 1:
                return None, None
        entry = next(path for path in candidates if path.is_file())
        if module in _TAKEN or not module.isidentifier():
            raise ValueError(f"`import {module}` cannot mean this skill; give it another name")
        for path in entry.parent.rglob("*.py") if entry.name == "__init__.py" else [entry]:
            compile(path.read_bytes(), path, "exec", dont_inherit=True)
        return module, entry.relative_to(folder).as_posix()
