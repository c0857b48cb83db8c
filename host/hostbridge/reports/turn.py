"""One turn of an agent, as blocks: each is a step or a reply, and is sent once when it will not change any more."""

import os
import time
from typing import Any

from hostbridge_protocol.text import clip, one_line

from ..agents.agent import Agent
from ..models import drafts
from ..records.cells import Cell
from ..records.events import Answered, CellEnded, CellStarted, MessageAdded, ModelCallStarted, Wrote
from . import outputs
from .live import View, status_of

Block = dict[str, Any]
Heard = ModelCallStarted | Wrote | MessageAdded | CellStarted | CellEnded | Answered

_REPLY_CHARS, _CODE_CHARS = 100_000, 12_000
_QUEUED_S = 0.2  # every agent is queued for a moment
_FIGURE_BYTES = 32 << 20  # of one turn: they are saved in the notebook


class Turn:
    def __init__(self, agent: Agent) -> None:
        self.id = os.urandom(8).hex()
        self.agent = agent
        self.sent = 0  # of the finished blocks
        self._blocks: list[Block] = []
        self._before = agent.tree_usage
        self._began = self._cell_began = time.time()
        self._children = View()
        self._draft: list[str] = []
        self._prose = ""  # that the model wrote before the next cell
        self._cell: CellStarted | None = None
        self._answer = ""
        self._steps = 0
        self._figure_bytes = _FIGURE_BYTES
        self._end: dict[str, Any] | None = None

    def hear(self, event: Heard) -> None:
        match event:
            case ModelCallStarted(in_conversation=True):
                # What is left was sent back to the model, or is of an attempt that failed.
                self._draft, self._prose = [], ""
                self._finish_words()
            case Wrote():
                self._draft.append(event.text)
            case MessageAdded(message=message) if message.role == "assistant":
                self._draft = []
                if not message.final:
                    self._prose = drafts.read(message.text).prose if message.fenced else message.text
            case CellStarted():
                self._cell, self._cell_began = event, time.time()
                self._steps += 1
            case CellEnded() if self._cell:
                self._finish_step(event.cell)
            case Answered(value=value):
                self._answer = value if isinstance(value, str) else ""

    def event(self, stalls: list[str]) -> dict[str, Any]:
        """The blocks that are new since the last event, and the present state."""
        state = self._end or self._state(stalls)
        first, self.sent = self.sent, len(self._blocks)
        return {"id": self.id, "first": first, "blocks": self._blocks[first:], **state}

    @property
    def has_news(self) -> bool:
        return self.sent < len(self._blocks)

    def end(self) -> None:
        """The agent has come to rest. It may go on to another turn, which is not this one's concern."""
        if self._end is None:
            if self._cell:
                self._finish_step(Cell("interrupted"))
            self._finish_words()
            if current := self._current():
                self._blocks.append(current | {"status": "not run"})
            self._end = self._state([]) | {"live": False, "current": None, "waiting": []}

    def _state(self, stalls: list[str]) -> dict[str, Any]:
        agent = self.agent
        for child in agent.children.values():
            if child.life or (child.ended or 0) >= self._began:
                self._children.add(child)
        return {
            "live": True,
            "outcome": status_of(agent),
            "current": self._current(),
            "waiting": stalls or [self._doing()],
            "children": self._children.snapshot() if self._children.total else None,
            "model": agent.spec and agent.spec.model,
            "steps": self._steps,
            "usage": (agent.tree_usage - self._before).to_dict(),
            "conversation": agent.tree_usage.to_dict() if self._before.calls else None,
            "seconds": time.time() - self._began,
        }

    def _current(self) -> Block | None:
        if cell := self._cell:
            so_far = cell.outputs.so_far() if cell.outputs else []
            return self._step(cell, "running", outputs.parts(so_far, self._figure_bytes, running=True))
        draft = drafts.read("".join(self._draft)[:_REPLY_CHARS])
        block = _words(self._answer or self._prose or draft.prose)
        if draft.code:
            code = clip(draft.code, _CODE_CHARS)
            return block | {"number": self._steps + 1, "code": code, "status": "writing", "outputs": []}
        return block if block["prose"] else None

    def _step(self, cell: CellStarted, status: str, parts: list[outputs.Part]) -> Block:
        code = clip(cell.code.strip("\n"), _CODE_CHARS)
        return _words(self._prose) | {"number": self._steps, "code": code, "status": status, "outputs": parts}

    def _finish_step(self, cell: Cell) -> None:
        started = self._cell
        assert started is not None
        # A cell that is cut off has no record of its outputs, but they were seen.
        parts = outputs.parts(cell.outputs or (started.outputs.so_far() if started.outputs else []), self._figure_bytes)
        self._figure_bytes -= sum(len(part.get("data", "")) for part in parts)
        error = one_line(f"{cell.error.type}: {cell.error.message}", 200).removesuffix(":") if cell.error else ""
        facts = {"error": error, "seconds": time.time() - self._cell_began}
        self._blocks.append(self._step(started, cell.status, parts) | facts)
        self._cell, self._prose = None, ""

    def _finish_words(self) -> None:
        self._blocks += [_words(text) for text in (self._prose, self._answer) if text.strip()]
        self._prose = self._answer = ""

    def _doing(self) -> str:
        agent = self.agent
        if not agent.listening:
            return "Stopping" if agent.error else "Finishing"
        if agent.status == "queued" and time.time() - self._began > _QUEUED_S:
            return "Waiting for a free place among the agents"
        if self._cell:
            call = next(agent.broker.awaited, None) if agent.broker else None
            if call is None:
                return f"Running step {self._steps}"
            name = one_line(call.receipt.capability, 60)
            return f"Waiting for {name}" if call.receipt.dispatched else f"Waiting to call {name}"
        if agent.step.startswith("step") and not self._prose:
            return "Waiting for the model" if not self._draft else "Writing" if self._current() else "Thinking"
        if agent.step == "idle":
            return "Waiting for a message"
        return "Starting" if not agent.step or agent.step.startswith(("step", "cell")) else f"Working on: {agent.step}"


def _words(text: str) -> Block:
    return {"prose": clip(text.strip("\n").rstrip(), _REPLY_CHARS)}
