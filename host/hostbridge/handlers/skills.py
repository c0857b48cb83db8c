"""`skills.*`: a skill's instructions for the model, and its files for the runtime that imports it."""

from collections.abc import Mapping

from hostbridge_protocol.errors import HostError

from ..agents.agent import Agent
from ..agents.family import Family
from ..broker.handler import handler
from ..skills.catalog import Skills


class SkillFiles(Family):
    def __init__(self, agents: Mapping[str, Agent], skills: Skills) -> None:
        super().__init__(agents)
        self._skills = skills

    @handler("skills.list", effect="pure")
    async def list_skills(self) -> list[dict[str, str | None]]:
        """Each skill's name, description and importable module."""
        return [{key: skill[key] for key in ("name", "description", "module")} for skill in self._skills.index()]

    @handler("skills.read", effect="workspace_read")
    async def read(self, name: str, file: str | None = None) -> str:
        """A skill's instructions, or another text file of that skill."""
        skill = self._skills.find(name)
        if file is None:
            return skill.instructions + (f"\n\nIn Python: import {skill.module}" if skill.module else "")
        files = self._skills.files(skill)
        if file not in files:
            raise HostError(f"the skill {name} has no file {file!r}; it has {sorted(files)[:50]}", "not_found")
        return files[file].decode("utf-8-sig")

    @handler("skills.files", effect="workspace_read")
    async def files(self, name: str) -> dict[str, bytes]:
        """All the files of a skill. An agent's runtime asks for them when it first imports the skill."""
        return self._skills.files(self._skills.find(name))
