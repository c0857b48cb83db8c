"""`skills.*`: a skill's instructions for the model, and its files for the runtime that uses it."""

from collections.abc import Mapping
from pathlib import PurePosixPath

from hostbridge_protocol.client.skills import COPIES
from hostbridge_protocol.errors import HostError

from ..agents.agent import Agent, Turn
from ..agents.family import Family
from ..agents.prompting import Prompts
from ..broker.context import Context
from ..broker.handler import handler
from ..skills.catalog import Skills, Versions
from ..skills.folder import TOO_LARGE, Skill
from ..skills.places import Place, placed

_MOST_LISTED = 25


class SkillFiles(Family):
    def __init__(self, agents: Mapping[str, Agent], skills: Skills, prompts: Prompts) -> None:
        super().__init__(agents)
        self._skills = skills
        self._prompts = prompts

    @handler("skills.list", effect="pure")
    async def list_skills(self, ctx: Context) -> list[dict[str, str | None]]:
        """The name, description and importable module of each skill that the caller has."""
        skills = self._skills.index(self._versions(ctx))
        return [{key: skill[key] for key in ("name", "description", "module")} for skill in skills]

    @handler("skills.read", effect="workspace_read")
    async def read(self, name: str, ctx: Context, file: str | None = None) -> str:
        """A skill's instructions and where its files are, or another text file of that skill."""
        skill = self._skills.find(name, self._versions(ctx))
        if file is None:
            return self._instructions(skill, ctx)
        if (file := str(PurePosixPath(file))) not in (files := _files(skill)):
            raise HostError(f"the skill {name} has no file {file!r}; it has {files[:_MOST_LISTED]}", "not_found")
        try:
            return (skill.folder / file).read_text("utf-8-sig")
        except UnicodeDecodeError:
            raise HostError(f"{file} is not UTF-8 text; open it in the skill's folder", "invalid_arguments") from None

    @handler("skills.files", effect="workspace_read")
    async def files(self, name: str, ctx: Context) -> dict[str, bytes]:
        """All the files of a skill. An agent's runtime asks for them when the skill is first used."""
        skill = self._skills.find(name, self._versions(ctx))
        return {file: (skill.folder / file).read_bytes() for file in _files(skill)}

    def _versions(self, ctx: Context) -> Versions:
        return spec.skills if (spec := self.caller(ctx).spec) else None

    def _instructions(self, skill: Skill, ctx: Context) -> str:
        agent = self.caller(ctx)
        runtime = "run" if ctx.run_id else agent.spec.runtime if agent.spec and not agent.load(Turn).here else "person"
        places = self._places(ctx, has_copies=runtime != "person")
        folder = places[skill.name].folder
        # What lies nearest to SKILL.md first: the rest may be hundreds of fonts or schemas.
        files = sorted((one for one in skill.files or () if one.lower() != "skill.md"), key=lambda one: one.count("/"))
        about = self._prompts.render(
            "skill",
            name=skill.name,
            module=skill.module,
            runtime=runtime,
            folder=runtime != "run" and folder,
            files=files[:_MOST_LISTED],
            more=max(0, len(files) - _MOST_LISTED),
            has_scripts=any(one.endswith(".py") and one != skill.entry for one in files),
        )
        return f"{placed(skill.instructions, folder, places)}\n\n{about}".strip()

    def _places(self, ctx: Context, has_copies: bool) -> dict[str, Place]:
        """The caller's skills by their names, and by those of their folders."""
        sources = {skill.name: skill.folder for skill in self._skills.of()}
        places = {
            one.name: Place(f"{COPIES}/{one.name}" if has_copies else str(sources.get(one.name, "")), one.files or [])
            for one in self._skills.of(self._versions(ctx))
        }
        return {folder.name: places[name] for name, folder in sources.items() if name in places} | places


def _files(skill: Skill) -> list[str]:
    if skill.files is None:
        raise HostError(f"the files of the skill {skill.name} are not sent: {TOO_LARGE}", "too_large")
    return skill.files
