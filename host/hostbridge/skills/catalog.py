"""A session's skills. An agent is given versions: copies in the session's folder, named by their content's hash."""

import contextlib
import hashlib
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from hostbridge_protocol.errors import HostError

from ..records.agents import SkillRef
from ..util import paths
from .folder import EVALS, MANIFEST, TOO_LARGE, Listing, Skill, listing, read

_SETTLED_NS = 2_000_000_000  # a file can change twice within one tick of the clock that stamps it

Versions = Sequence[SkillRef] | None  # None stands for the configured skills, as they are now


class _Seen(NamedTuple):
    listing: Listing | None  # None if it cannot show that nothing has changed since
    skill: Skill
    version: SkillRef | None = None


class Skills:
    def __init__(self, session_folder: Path, working_folder: str) -> None:
        self.problems: list[str] = []
        self._shelf = session_folder / "skills"
        self._working_folder = working_folder
        self._folders: Sequence[Path] = ()
        self._private: set[Path] = set()
        self._configured: list[Skill] = []
        self._seen: dict[Path, _Seen] = {}
        self._copies: dict[SkillRef, Skill] = {}

    def load(self, folders: Sequence[Path], private: Iterable[Path] = ()) -> None:
        """Make these the configured skills. The `private` files are no part of any skill."""
        self._folders, self._private = folders, {path.resolve() for path in private}
        self._seen.clear()
        self._look_again()

    def evals(self) -> list[Path]:
        return [path for skill in self._configured for path in skill.folder.glob(EVALS)]

    def of(self, versions: Versions = None) -> list[Skill]:
        if versions is None:
            return self._configured
        for version in versions:
            if version not in self._copies:
                with contextlib.suppress(OSError, ValueError):  # the agent goes on, and is told that there is none
                    self._copies[version] = read(self._shelf / version.sha256, unnamed=version.name)
        return [self._copies[version] for version in versions if version in self._copies]

    def index(self, versions: Versions = None, with_folders: bool = False) -> list[dict[str, Any]]:
        return [
            {"name": skill.name, "description": skill.description, "module": skill.module, "entry": skill.entry}
            | ({"folder": str(skill.folder)} if with_folders else {})
            for skill in self.of(versions)
        ]

    def find(self, name: str, versions: Versions = None) -> Skill:
        skills = self.of(versions)
        for skill in skills:
            if name in (skill.name, skill.module):
                return skill
        raise HostError(f"there is no skill {name!r}; there are {sorted(one.name for one in skills)}", "not_found")

    def choose(self, wanted: Sequence[str] | None, callers: Versions, is_person: bool) -> list[SkillRef]:
        """The versions for a new agent: all that its caller has, or the `wanted`. Only a person may name a folder."""
        if callers is not None:
            if wanted is None:
                return list(callers)
            names = {self._named(one, callers).name for one in wanted}
            return [version for version in callers if version.name in names]
        self._look_again()
        chosen: dict[Path, Skill] = {}
        for one in wanted or ():
            chosen |= {skill.folder: skill for skill in (self._for_person(one) if is_person else [self._named(one)])}
        unasked = [skill for skill in self._configured if not skill.only_if_named]
        skills = unasked if wanted is None else _distinct(chosen.values(), _refuse)
        try:
            return [self._version(skill) for skill in skills]
        except OSError as error:
            raise HostError(f"cannot keep a copy of a skill: {error}", "store_failed") from None

    def adopt(self, session_folder: Path, versions: Versions) -> None:
        """Take over the versions that an agent of another session had."""
        for version in versions or ():
            with contextlib.suppress(OSError):
                folder = session_folder / "skills" / version.sha256
                self._shelve({name: (folder / name).read_bytes() for name in listing(folder) or ()})

    def newer(self, versions: Versions) -> list[str]:
        """The configured skills that a new agent would get, and that are not among these or have changed since."""
        had = {version.name: version.sha256 for version in versions or ()}
        wanted = (one for one in self._configured if one.name in had or not one.only_if_named)
        return [one.name for one in wanted if self._version(one).sha256 != had.get(one.name)]

    def _look_again(self) -> None:
        self.problems = problems = list[str]()
        found = [skill for folder in self._folders for skill in self._in(folder, problems.append)]
        self._configured = _distinct({skill.folder: skill for skill in found}.values(), problems.append)
        problems += [f"the skill in {one.folder} is loaded, but {flaw}" for one in found for flaw in one.flaws]

    def _named(self, name: str, versions: Versions = None) -> Skill:
        if "/" in name:
            raise HostError(
                "only a person may give a skill by its folder; pass the name of one that you have", "denied"
            )
        return self.find(name, versions)

    def _for_person(self, wanted: str) -> list[Skill]:
        folder = Path(self._working_folder, wanted)
        try:
            skills = [self.find(wanted)]
        except HostError as error:
            if "/" not in wanted and not (wanted and os.path.isdir(folder)):
                why = "".join(f"; {problem}" for problem in self.problems if wanted in problem)
                raise HostError(f"{error}, and no folder has that name{why}", "not_found") from None
            skills = self._in(folder.parent if folder.match(MANIFEST) else folder, _refuse)
        if not skills:
            _refuse(f"there is no SKILL.md in {folder} or in a folder of it")
        for skill in skills:
            if skill.files is None:
                raise HostError(f"the skill in {skill.folder} cannot be given to an agent: {TOO_LARGE}", "too_large")
        return skills

    def _in(self, folder: Path, report: Callable[[str], None]) -> list[Skill]:
        """The folder is a skill, or holds some, or is a plugin or a repository that does."""
        if not os.path.isdir(folder):
            report(f"the skills folder {folder} does not exist")
            return []
        skills = []
        if not (found := _folders_in(folder)) and any(folder.glob("[!.]*")):
            report(f"there is no SKILL.md in {folder} or in a folder of it")
        for one in found:
            try:
                skills.append(self._read(one.resolve()))
            except (OSError, ValueError) as error:
                report(f"the skill in {one} is left out: {error}")
        return skills

    def _read(self, folder: Path) -> Skill:
        files, seen = listing(folder, self._private), self._seen.get(folder)
        if files is None or seen is None or seen.listing != files:
            settled = _has_manifest(files or ()) and all(
                time.time_ns() - changed > _SETTLED_NS for _, changed, _ in (files or {}).values()
            )
            seen = self._seen[folder] = _Seen(files if settled else None, read(folder, self._private))
        return seen.skill

    def _version(self, skill: Skill) -> SkillRef:
        if (version := (seen := self._seen[skill.folder]).version) is None:
            names = sorted({*(skill.files or ()), min(skill.folder.glob(MANIFEST)).name})  # which may be a link
            digest = self._shelve({name: (skill.folder / name).read_bytes() for name in names})
            version = SkillRef(name=skill.name, sha256=digest)
            self._seen[skill.folder] = seen._replace(version=version)
        return version

    def _shelve(self, files: Mapping[str, bytes]) -> str:
        digest = hashlib.sha256()
        for name, data in files.items():
            digest.update(os.fsencode(name) + b"\0%d\0" % len(data) + data)
        if not (copy := self._shelf / digest.hexdigest()).exists():
            draft = Path(tempfile.mkdtemp(dir=paths.private_folder(*self._shelf.relative_to(paths.home()).parts)))
            try:
                for name, data in files.items():
                    (draft / name).parent.mkdir(parents=True, exist_ok=True)
                    (draft / name).write_bytes(data)
                draft.rename(copy)
            finally:
                shutil.rmtree(draft, ignore_errors=True)
        return copy.name


def _folders_in(folder: Path) -> list[Path]:
    """The nearest ones only, since people switch a skill off by moving it further down."""
    for depth in (["."], ["*", "skills/*"], ["[!.]*/*", "skills/*/*"]):
        if found := {file.parent for pattern in depth for file in folder.glob(f"{pattern}/{MANIFEST}")}:
            return sorted(found)
    return []


def _has_manifest(names: Collection[str]) -> bool:
    """A listing leaves out one that is a link, and so does not show its edits."""
    return any(name.lower() == "skill.md" for name in names)


def _distinct(skills: Iterable[Skill], report: Callable[[str], None]) -> list[Skill]:
    kept: dict[str, Skill] = {}
    for skill in skills:
        if (first := kept.setdefault(skill.name.replace("-", "_").lower(), skill)) is not skill:
            report(f"the skill in {skill.folder} is left out: the skill in {first.folder} has the same name")
    return list(kept.values())


def _refuse(problem: str) -> None:
    raise HostError(problem.replace(" is left out:", " cannot be used:", 1), "invalid_arguments")
