"""Rebuilds a session's tree from the store. No recorded cell or model call is repeated."""

from typing import TYPE_CHECKING

from hostbridge_protocol.errors import HostError

from ..models.base import Message, Usage
from ..store.history import UNFINISHED
from .agent import Agent, Task
from .conversation import Loop

if TYPE_CHECKING:
    from ..app.host import Host


def restore(host: "Host") -> list[Agent]:
    """Load every agent, none of them running yet, and return the roots."""
    agents = host.tree.agents
    for record in host.history.agents(host.recorder.session_id):
        task = record["task"] and Task.model_validate(record["task"])
        agent = Agent(record["name"], agents.get(record["parent_id"]), task, record["id"])
        agent.status, agent.deleted = record["status"], bool(record["deleted"])
        agent.started, agent.ended = record["started"], record["ended"]
        agent.error = record["error"] and HostError(record["error"]["message"], record["error"]["code"])
        agent.state = host.history.state(agent.id)
        agent.closing = task is not None
        host.tree.add(agent).charge(Usage(**record["usage"]))
    return [agent for agent in agents.values() if agent.parent is None]


def revive(host: "Host", agent: Agent, follow_up: str | None = None, restarted: bool = True) -> None:
    """Set the agent to work again, and whatever was unfinished below it."""
    if agent.task:
        host.tree.start(_recall(host, agent, agent.task, restarted), follow_up)
    for child in agent.children.values():
        if child.status in UNFINISHED:
            revive(host, child)


def mend(host: "Host", agent: Agent, problem: str) -> None:
    """Send an answer back. If the agent is at work again already, another caller has done so."""
    if agent.status == "completed":
        revive(host, agent, host.prompts.notice("misfit", problem=problem), restarted=False)


def _recall(host: "Host", agent: Agent, task: Task, restarted: bool) -> Loop:
    loop = Loop(host, agent, task)
    messages = host.history.messages(agent.id)
    start = max((at for at, message in enumerate(messages) if message.role == "summary"), default=0)
    loop.messages = messages[start:]
    cells = host.history.cells(agent.id)
    loop.bench.cells, loop.bench.sources = len(cells), [cell["code"] for cell in cells]
    for cell in cells:
        loop.bench.take_note(cell["code"], cell["outputs"])
    # A cell is recorded before it starts, and answered with a message after it ends.
    if (calls := loop.unanswered()) and len(cells) > sum(message.ran for message in messages):
        fenced = loop.messages[-1].fenced
        loop.add(Message("tool", host.prompts.notice("cut_cell"), call_id=calls[0].id, fenced=fenced, ran=True))
        for call in calls[1:]:
            loop.add(Message("tool", host.prompts.notice("not_run"), call_id=call.id, fenced=fenced))
    if cells:
        loop.to_tell.append(loop.bench.loss_notice("The host was restarted." * restarted))
    return loop
