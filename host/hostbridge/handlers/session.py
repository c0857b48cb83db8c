"""`host.status` and `host.reload`: the session itself, for the person who runs it."""

from typing import Any

from ..agents.family import Family
from ..broker.handler import handler


class Housekeeping(Family):
    person_only = ("host.status", "host.reload")

    @handler("host.status", effect="pure")
    async def status(self) -> dict[str, Any]:
        """The session's id, model, runtime, usage, budget, skills, and whatever is wrong with its set-up."""
        host = self.host
        return {
            "session_id": host.recorder.session_id,
            "model": host.catalog.default,
            "runtime": host.tree.default_runtime(),
            "usage": vars(host.ledger.usage),
            "budget": host.config.budget.model_dump(),
            "skills": host.skills.index(),
            "own_handlers": sorted(host.table.keys() - host.built_in),
            "problems": host.problems(),
        }

    @handler("host.reload", effect="workspace_read")
    async def reload(self) -> dict[str, Any]:
        """Read the skills and the handler files again. `%reload_skills` calls this."""
        self.host.reload()
        return {"skills": self.host.skills.index(with_folders=True), "problems": self.host.problems()}
