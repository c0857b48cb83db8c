"""`skills.*`: a skill's instructions for the model, and its files for the runtime that imports it."""

from hostbridge_protocol.errors import HostError

from ..agents.family import Family
from ..broker.handler import handler


class SkillFiles(Family):
    @handler("skills.list", effect="pure")
    async def list_skills(self) -> list[dict[str, str | None]]:
        """Each skill's name, description and importable module."""
        return [{key: skill[key] for key in ("name", "description", "module")} for skill in self.host.skills.index()]

    @handler("skills.read", effect="workspace_read")
    async def read(self, name: str, file: str | None = None) -> str:
        """A skill's instructions, or another text file of that skill."""
        skill = self.host.skills.find(name)
        if file is None:
            return skill.instructions + (f"\n\nIn Python: import {skill.module}" if skill.module else "")
        files = self.host.skills.files(skill)
        if file not in files:
            raise HostError(f"the skill {name} has no file {file!r}; it has {sorted(files)[:50]}", "not_found")
        return files[file].decode("utf-8-sig")

    @handler("skills.files", effect="workspace_read")
    async def files(self, name: str) -> dict[str, bytes]:
        """All the files of a skill. An agent's runtime asks for them when it first imports the skill."""
        return self.host.skills.files(self.host.skills.find(name))
