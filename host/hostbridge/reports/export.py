"""A recorded session as text, and as one notebook per agent."""

import itertools
import re
import textwrap
from pathlib import Path
from typing import Any

import nbformat
from nbformat import v4

from hostbridge_protocol.text import clip, one_line
from hostbridge_protocol.views.agents import output_text, picture
from hostbridge_protocol.views.markup import usage_text

from ..records.cells import Output
from ..records.rows import AgentRow, CellRow
from ..store.history import History
from ..util.files import PRIVATE, write_whole
from . import answers

KERNELSPEC = {"name": "hostbridge", "display_name": "Python (hostbridge)", "language": "python"}


def in_tree_order(agents: list[AgentRow]) -> list[tuple[int, AgentRow]]:
    """Each agent with its depth, straight after its parent or its elder sibling's subtree."""
    places: dict[str | None, tuple[int, ...]] = {None: ()}
    for number, agent in enumerate(agents):
        places[agent.id] = (*places.get(agent.parent_id, ()), number)
    return [(len(places[agent.id]) - 1, agent) for agent in sorted(agents, key=lambda agent: places[agent.id])]


def outline(history: History, session_id: str) -> str:
    """The tree, and under each root agent the code of its last cell, by which its answer can be checked."""
    session = history.session(session_id)
    lines = [f"Session {session_id} · {session.status} · {usage_text(session.usage.to_dict())}"]
    for depth, agent in in_tree_order(history.agents(session_id)):
        if agent.spec:
            view = history.view(agent, 0 if depth else 1)
            facts = f"{agent.status} · {usage_text(view['usage'])}"
            story = f"{one_line(view['prompt'], 60)} → {one_line(view['outcome'], 80)}"
            lines.append(f"{'  ' * depth}- {agent.name} ({facts}) {story}")
            lines += [textwrap.indent(clip(cell["code"], 2000), "  │ ") for cell in view["cells"]]
        elif agent.parent_id is None and session.status == "notebook":
            lines.append(f"- {agent.name}")
    return "\n".join(lines)


def notebooks(history: History, session_id: str, folder: Path) -> list[Path]:
    folder.mkdir(0o700, parents=True, exist_ok=True)
    documents = {}
    for agent in history.agents(session_id):
        if cells := _cells(history, session_id, agent):
            name = re.sub(r"[^\w-]", "_", agent.name)[:40]
            path = folder / f"{name}-{agent.id.removeprefix('agent-')}.ipynb"
            if path.exists():
                raise FileExistsError(f"{path} exists, and may hold your edits; choose another folder with --output")
            documents[path] = v4.new_notebook(cells=cells, metadata={"kernelspec": KERNELSPEC})
    for path, document in documents.items():
        write_whole(path, nbformat.writes(document) + "\n", PRIVATE)
    return list(documents)


def _cells(history: History, session_id: str, agent: AgentRow) -> list[Any]:
    recorded = (_code_cell(cell, trusted=agent.spec is None) for cell in history.cells(agent.id))
    cells: list[Any] = []
    for message in history.messages(agent.id):
        if message.role == "tool":
            cells += itertools.islice(recorded, message.ran)
        elif message.text and not (message.fenced and message.calls):
            cells.append(_quotation(message.role.capitalize(), message.text))
    cells += recorded
    if agent.spec and (outcome := answers.view(history, session_id, agent, 0)["outcome"]):
        cells.append(_quotation("Answer" if agent.status == "completed" else "Error", outcome))
    return cells


def _quotation(heading: str, text: str) -> Any:
    """In a fence longer than any inside it, so that a model's Markdown and HTML stay text."""
    fence = "`" * max(3, *(len(run) + 1 for run in re.findall("`*", text)))
    return v4.new_markdown_cell(f"**{heading}**\n\n{fence}text\n{text}\n{fence}")


def _code_cell(cell: CellRow, trusted: bool) -> Any:
    outputs = cell.outputs if trusted else list(map(harmless, cell.outputs))
    return v4.new_code_cell(cell.code, execution_count=cell.number, outputs=nbformat.from_dict(outputs))


def harmless(output: Output) -> Output:
    """Of an agent's rich output, only the text and a raster figure."""
    if "data" not in output:
        return output
    data = dict(filter(None, [("text/plain", output_text(output)), picture(output)]))
    return {"output_type": "display_data", "data": data, "metadata": {}}
