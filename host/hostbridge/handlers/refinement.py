"""`refine.*`: turns a root agent's conversation into notes that enter later prompts."""

from typing import TYPE_CHECKING, Annotated, Any

from pydantic import Field

from hostbridge_protocol.errors import HostError
from hostbridge_protocol.text import clip

from ..agents.agent import Agent
from ..agents.conversation import Loop
from ..agents.family import Family, Fields
from ..broker.approval import ApprovalRequest
from ..broker.context import Context
from ..broker.handler import handler
from ..store.notes import GLOBAL, Notes

if TYPE_CHECKING:
    from ..app.host import Host

_MAX_NOTES_CHARS = 8000


class RefineState(Fields):
    scheduled: bool = False
    instructions: str | None = None
    is_global: bool = False
    last_version: int | None = None
    last_error: str | None = None


class Refinement(Family):
    root_only = ("refine.run", "refine.status", "refine.list", "refine.rollback")
    person_only = ("refine.rollback",)

    def __init__(self, host: "Host") -> None:
        super().__init__(host)
        self._notes = Notes(host.recorder.database)

    @handler("refine.run")
    async def run(
        self,
        ctx: Context,
        instructions: Annotated[str, Field(max_length=10_000)] | None = None,
        global_: bool | None = None,
    ) -> RefineState:
        """Have this conversation turned into notes at the turn's end. A person must approve global ones."""
        agent = self.conversation(ctx, "refine.run").agent
        if global_ and ctx.broker.approvals.approver is None:
            raise HostError("global notes need approval, and there is nobody to ask", "approval_rejected")
        state = self.load(agent, RefineState)
        state.scheduled, state.instructions, state.is_global = True, instructions, bool(global_)
        self.save(agent, state)
        return state

    @handler("refine.status", effect="pure")
    async def status(self, ctx: Context) -> RefineState:
        """Whether a pass is scheduled, and how the last one ended."""
        return self.load(self.caller(ctx), RefineState)

    @handler("refine.list", effect="pure")
    async def list_notes(self) -> dict[str, list[dict[str, Any]]]:
        """Every version of this session's notes and of the global ones."""
        return {"notes": self._notes.versions(self.host.recorder.session_id)}

    @handler("refine.rollback")
    async def rollback(self, version: Annotated[int, Field(gt=0)]) -> dict[str, list[dict[str, Any]]]:
        """Withdraw a version of the notes, and the later ones of its scope."""
        self._notes.roll_back(version)
        return await self.list_notes()

    def briefing(self, agent: Agent) -> str:
        notes = "\n".join(filter(None, map(self._notes.current, (GLOBAL, self.host.recorder.session_id))))
        return notes and self.host.prompts.notice("notes", notes=notes)

    async def after_turn(self, loop: Loop) -> None:
        agent, state = loop.agent, self.load(loop.agent, RefineState)
        if not state.scheduled:
            return
        scope = GLOBAL if state.is_global else self.host.recorder.session_id
        try:
            text = await loop.reflect("refine", instructions=state.instructions, notes=self._notes.current(scope))
            text = clip(text, _MAX_NOTES_CHARS)
            if state.is_global:
                # Asked now, because the words themselves are what will steer every later session.
                arguments = {"global": True, "notes": text}
                request = ApprovalRequest("refine.run", arguments, agent.id, caller=f"The agent {agent.id}")
                await agent.broker.approvals.obtain(request)
            self.save(agent, RefineState(last_version=self._notes.add(scope, text)))
        except HostError as error:  # the agent's answer stands without the notes
            self.save(agent, RefineState(last_version=state.last_version, last_error=str(error)))
