"""Who is calling, and which handlers are meant for them."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

# `cells` is the person and the agents, but no Run. `top` is the person and a root agent, and their Runs.
Audience = Literal["anyone", "cells", "top", "person"]


@dataclass(frozen=True)
class Caller:
    role: Literal["person", "agent", "run"] = "person"
    agent_id: str | None = None  # for a Run, of whoever started it
    run_id: str | None = None
    depth: int = 0
    name: str = ""  # of an agent, as the displays have it; a model may have chosen it

    @property
    def is_person(self) -> bool:
        return self.role == "person"

    @cached_property
    def audiences(self) -> frozenset[Audience]:
        member: dict[Audience, bool] = {
            "anyone": True,
            "cells": self.role != "run",
            "top": self.depth == 0,
            "person": self.is_person,
        }
        return frozenset(audience for audience, belongs in member.items() if belongs)

    def __str__(self) -> str:
        agent = f"{self.name!r} ({self.agent_id})" if self.name else self.agent_id
        return {"person": "Your cell", "agent": f"The agent {agent}", "run": "Sandboxed code"}[self.role]
