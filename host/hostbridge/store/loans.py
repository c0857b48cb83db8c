"""Which agent may read which of a session's blobs."""

import collections
import contextlib
import os
from functools import cached_property
from pathlib import Path

from ..records.rows import AgentRow


class Loans:
    """Each loan is a line of a file, so that it holds after a resume. An upload holds only while its host lives."""

    def __init__(self, file: Path) -> None:
        self._file = file
        self._own: dict[str, set[str]] = collections.defaultdict(set)  # by handle: who sent it, or has it as context
        self._parents: dict[str, str | None] = {}
        self._person: str | None = None

    def note_agent(self, agent: AgentRow) -> None:
        self._parents[agent.id] = agent.parent_id
        if agent.spec is None:
            self._person = agent.id
        elif agent.spec.context:
            self._own[agent.spec.context.handle].add(agent.id)

    def note_upload(self, agent_id: str, handle: str) -> None:
        self._own[handle].add(agent_id)

    def holds(self, agent_id: str, handle: str) -> bool:
        return (
            agent_id == self._person or agent_id in self._own.get(handle, ()) or agent_id in self._lent.get(handle, ())
        )

    def was_answered(self, agent_id: str, handle: str) -> bool:
        return self._lent.get(handle, {}).get(agent_id, False)

    def may_be_answered(self, agent_id: str, handle: str) -> bool:
        holders = (*self._own.get(handle, ()), *self._lent.get(handle, ()))
        return self.holds(agent_id, handle) or any(self._parents.get(holder) == agent_id for holder in holders)

    def lend(self, agent_id: str, handle: str, as_reply: bool) -> None:
        if self._lent[handle].get(agent_id) in (True, as_reply):
            return
        with open(os.open(self._file, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600), "w") as file:
            # The line break comes first, so that a line that a crash cut short spoils no other.
            file.write(f"\n{agent_id} {handle} {'reply' if as_reply else 'value'}")
        self._lent[handle][agent_id] = as_reply

    @cached_property
    def _lent(self) -> dict[str, dict[str, bool]]:
        """By handle and agent: whether it came as a reply."""
        lent: dict[str, dict[str, bool]] = collections.defaultdict(dict)
        with contextlib.suppress(FileNotFoundError):
            for fields in map(str.split, self._file.read_text(errors="replace").splitlines()):
                if len(fields) == 3:
                    lent[fields[1]][fields[0]] = fields[2] == "reply"
        return lent
