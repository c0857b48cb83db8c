"""A recorded session as a tree of text."""

import textwrap

from hostbridge_protocol.text import clip, one_line
from hostbridge_protocol.views.markup import usage_text

from ..records.rows import AgentRow, cause_of
from .record import Record


def in_tree_order(agents: list[AgentRow]) -> list[tuple[int, AgentRow]]:
    """Each agent with its depth, straight after its parent or its elder sibling's subtree."""
    places: dict[str | None, tuple[int, ...]] = {None: ()}
    for number, agent in enumerate(agents):
        places[agent.id] = (*places.get(agent.parent_id, ()), number)
    return [(len(places[agent.id]) - 1, agent) for agent in sorted(agents, key=lambda agent: places[agent.id])]


def outline(record: Record) -> str:
    """The tree, and under each root agent the code of its last cell, by which its answer can be checked."""
    session, redact = record.session, record.redact
    lines = [f"Session {session.id} · {session.status} · {usage_text(session.usage.to_dict())}"]
    for depth, agent in in_tree_order(record.agents):
        if agent.spec:
            view = record.history.view(agent, 0 if depth else 1)
            facts = f"{agent.status} · {usage_text(view['usage'])}"
            if scored := record.scored(agent):
                facts += f" · score {scored['score']:g}"
            outcome = cause_of(view["outcome"], agent.name) if agent.error else view["outcome"]
            story = f"{one_line(redact(view['prompt']), 60)} → {one_line(redact(outcome), 80)}"
            lines.append(f"{'  ' * depth}- {redact(agent.name)} ({facts}) {story}")
            lines += [textwrap.indent(clip(redact(cell["code"]), 2000), "  │ ") for cell in view["cells"]]
        elif agent.parent_id is None and session.status == "notebook":
            lines.append(f"- {agent.name}")
    return "\n".join(lines)
