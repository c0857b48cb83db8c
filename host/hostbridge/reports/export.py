"""A recorded session as text, as JSON, and as one notebook per agent."""

import contextlib
import itertools
import os
import re
import stat
from pathlib import Path
from typing import Any

import nbformat
from nbformat import v4

from hostbridge_protocol.text import one_line
from hostbridge_protocol.views.agents import output_text, picture
from hostbridge_protocol.views.markup import usage_text

from ..store.history import History, Record

_KERNELSPEC = {"name": "hostbridge", "display_name": "Python (hostbridge)", "language": "python"}


def in_tree_order(agents: list[Record]) -> list[tuple[int, Record]]:
    """Each agent with its depth, straight after its parent or its elder sibling's subtree."""
    places: dict[str | None, tuple[int, ...]] = {None: ()}
    for number, agent in enumerate(agents):
        places[agent["id"]] = (*places.get(agent["parent_id"], ()), number)
    return [(len(places[agent["id"]]) - 1, agent) for agent in sorted(agents, key=lambda agent: places[agent["id"]])]


def outline(history: History, session_id: str) -> str:
    session = history.session(session_id)
    lines = [f"Session {session_id} · {session['status']} · {usage_text(session['usage'])}"]
    for depth, agent in in_tree_order(history.agents(session_id)):
        if agent["task"]:
            view = history.view(agent, 0)
            facts = f"{agent['status']} · {usage_text(agent['usage'])}"
            story = f"{one_line(view['prompt'], 60)} → {one_line(view['outcome'], 80)}"
            lines.append(f"{'  ' * depth}- {agent['name']} ({facts}) {story}")
        elif agent["parent_id"] is None and session["status"] == "notebook":
            lines.append(f"- {agent['name']}")
    return "\n".join(lines)


def everything(history: History, session_id: str) -> Record:
    agents = [
        {
            **agent,
            "answer": history.answer(agent["id"]),
            "messages": [message.to_dict() for message in history.messages(agent["id"])],
            "cells": history.cells(agent["id"]),
        }
        for agent in history.agents(session_id)
    ]
    calls = {"receipts": history.receipts(session_id), "model_calls": history.model_calls(session_id)}
    return {**history.session(session_id), "agents": agents, **calls}


def notebooks(history: History, session_id: str, folder: Path) -> list[Path]:
    folder.mkdir(0o700, parents=True, exist_ok=True)
    documents = {}
    for agent in history.agents(session_id):
        if cells := _cells(history, agent):
            name = re.sub(r"[^\w-]", "_", agent["name"])[:40]
            path = folder / f"{name}-{agent['id'].removeprefix('agent-')}.ipynb"
            if path.exists():
                raise FileExistsError(f"{path} exists, and may hold your edits; choose another folder with --output")
            documents[path] = v4.new_notebook(cells=cells, metadata={"kernelspec": _KERNELSPEC})
    for path, document in documents.items():
        write_private(path, nbformat.writes(document) + "\n")
    return list(documents)


def write_private(path: Path, text: str) -> None:
    """Only its owner can read the file, as with the store that it is drawn from."""
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600)
    with open(descriptor, "w", encoding="utf-8", errors="backslashreplace") as file:
        mode = os.fstat(descriptor).st_mode
        if stat.S_ISREG(mode) and mode & 0o077:  # it was there before
            with contextlib.suppress(PermissionError):  # someone else's, or on a disk that has no modes
                os.fchmod(descriptor, 0o600)
        file.write(text)


def _cells(history: History, agent: Record) -> list[Any]:
    recorded = (_code_cell(cell, trusted=agent["task"] is None) for cell in history.cells(agent["id"]))
    cells: list[Any] = []
    for message in history.messages(agent["id"]):
        if message.role == "tool":
            cells += itertools.islice(recorded, message.ran)
        elif message.text and not (message.fenced and message.calls):
            cells.append(_quotation(message.role.capitalize(), message.text))
    cells += recorded
    if agent["task"] and (outcome := history.view(agent, 0)["outcome"]):
        cells.append(_quotation("Answer" if agent["status"] == "completed" else "Error", outcome))
    return cells


def _quotation(heading: str, text: str) -> Any:
    """In a fence longer than any inside it, so that a model's Markdown and HTML stay text."""
    fence = "`" * max(3, *(len(run) + 1 for run in re.findall("`*", text)))
    return v4.new_markdown_cell(f"**{heading}**\n\n{fence}text\n{text}\n{fence}")


def _code_cell(cell: Record, trusted: bool) -> Any:
    outputs = cell["outputs"] if trusted else list(map(_harmless, cell["outputs"]))
    return v4.new_code_cell(cell["code"], execution_count=cell["number"], outputs=nbformat.from_dict(outputs))


def _harmless(output: Record) -> Record:
    """Of an agent's rich output, only the text and a raster figure."""
    if "data" not in output:
        return output
    data = dict(filter(None, [("text/plain", output_text(output)), picture(output)]))
    return {"output_type": "display_data", "data": data, "metadata": {}}
