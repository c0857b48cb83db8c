"""`refine.*`: turns a root agent's conversation into notes that enter later prompts."""

from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import Field

from hostbridge_protocol.errors import HostError
from hostbridge_protocol.text import clip

from ..agents.agent import Agent, Fields
from ..agents.conversation import Conversation
from ..agents.family import Family
from ..agents.prompting import Prompts
from ..broker.approval import ApprovalRequest, Approvals
from ..broker.context import Context
from ..broker.handler import handler
from ..store.notes import GLOBAL
from ..store.store import Store

_MAX_NOTES_CHARS = 8000


class RefineState(Fields):
    scheduled: bool = False
    instructions: str | None = None
    is_global: bool = False
    last_version: int | None = None
    last_error: str | None = None


class Refinement(Family):
    def __init__(self, agents: Mapping[str, Agent], store: Store, approvals: Approvals, prompts: Prompts) -> None:
        super().__init__(agents)
        self._store = store
        self._approvals = approvals
        self._prompts = prompts

    @handler("refine.run", audience="top")
    async def run(
        self,
        ctx: Context,
        instructions: Annotated[str, Field(max_length=10_000)] | None = None,
        global_: bool | None = None,
    ) -> RefineState:
        """Have this conversation turned into notes at the turn's end. A person must approve global ones."""
        agent = self.driven(ctx, "refine.run")
        if global_ and self._approvals.approver is None:
            raise HostError("global notes need approval, and there is nobody to ask", "approval_rejected")
        state = agent.load(RefineState)
        state.scheduled, state.instructions, state.is_global = True, instructions, bool(global_)
        agent.save(state)
        return state

    @handler("refine.status", effect="pure", audience="top")
    async def status(self, ctx: Context) -> RefineState:
        """Whether a pass is scheduled, and how the last one ended."""
        return self.caller(ctx).load(RefineState)

    @handler("refine.list", effect="pure", audience="top")
    async def list_notes(self) -> dict[str, list[dict[str, Any]]]:
        """Every version of this session's notes and of the global ones."""
        notes = await self._store.read(lambda history: history.notes.versions(self._store.session_id))
        return {"notes": [note._asdict() for note in notes]}

    @handler("refine.rollback", audience="person")
    async def rollback(self, version: Annotated[int, Field(gt=0)]) -> dict[str, list[dict[str, Any]]]:
        """Withdraw a version of the notes, and the later ones of its scope."""
        await self._store.read(lambda history: history.notes.roll_back(version))
        return await self.list_notes()

    async def reminder(self, agent: Agent) -> str:
        notes = "\n".join(filter(None, [await self._current(scope) for scope in (GLOBAL, self._store.session_id)]))
        return notes and self._prompts.notice("notes", notes=notes)

    async def after_turn(self, agent: Agent, conversation: Conversation) -> None:
        state = agent.load(RefineState)
        if not state.scheduled:
            return
        scope = GLOBAL if state.is_global else self._store.session_id
        try:
            text = await conversation.reflect(
                "refine", instructions=state.instructions, notes=await self._current(scope)
            )
            text = clip(text, _MAX_NOTES_CHARS)
            if state.is_global:
                # Asked now, because the words themselves are what will steer every later session.
                arguments = {"global": True, "notes": text}
                request = ApprovalRequest("refine.run", arguments, agent.id, caller=f"The agent {agent.id}")
                await self._approvals.obtain(request)
            version = await self._store.read(lambda history: history.notes.add(scope, text))
            agent.save(RefineState(last_version=version))
        except HostError as error:  # the agent's answer stands without the notes
            agent.save(RefineState(last_version=state.last_version, last_error=str(error)))

    async def _current(self, scope: str) -> str:
        return await self._store.read(lambda history: history.notes.current(scope))
