"""One agent's record as a notebook that runs."""

import bisect
import collections
import itertools
import json
import re
from collections.abc import Iterator
from typing import Any

from hostbridge_protocol import packets, values
from hostbridge_protocol.text import plain
from hostbridge_protocol.views.markup import usage_text

from ..agents.variables import Elsewhere, Given
from ..records.cells import Cell, CellError
from ..records.messages import Message
from ..records.rows import AgentRow
from ..skills.catalog import Skills
from . import replies
from .record import Data, Record, is_step, score_text, settings, setup
from .runnable import KERNELSPEC, harmless, runnable

_CALLS_SHOWN = 100  # after one cell: a frontend stalls on many more
_WARNING = (
    "An agent wrote these cells in a confined runtime. Here they run unconfined, so read them first. "
    "`rlm` gives the recorded answers, for free. A call that the record lacks, and any call of `host`, is made anew "
    "with your configuration."
)
_BEGINNING = """from hostbridge_kernel.exported import begin

# This binds `context` and `finish`, and moves to an empty working folder.
exported = begin(
{})"""
_TOOL = """

# The agent was given this tool. The record has neither its code nor its results, so put your own in its place.
def {name}(*args, **kwargs):
    raise NotImplementedError({message!r})"""
_REDACTED = "# What looked like a secret is redacted here, so this cell may not do what it did. See --unredacted.\n"
_ELSEWHERE = "# Its later cells did not have this one's work: it was undone, or ran in its caller's own kernel.\n"


class Notebook:
    """From the folder `data` it loads the blobs that `handles` names, its `skills`, and the packet `replies`."""

    def __init__(self, record: Record, agent: AgentRow, data: str, skills: Skills) -> None:
        self._record = record
        self._agent = agent
        self._facts = record.agent(agent)
        self._calls = list(record.model_calls(agent.id, apart=True))
        state = record.history.state(agent.id)
        self._elsewhere = set(Elsewhere.model_validate_json(state.get(Elsewhere.__name__, "{}")).cells)
        self._arrivals = _arrivals(Given.model_validate_json(state.get(Given.__name__, "{}")))
        context = agent.spec.context.handle if agent.spec and agent.spec.context else None
        answered: list[Data] = []
        if agent.spec:
            answered += replies.of_children(record, record.children[agent.id])
            answered += replies.of_plain_calls(self._calls, self._facts.get("failed_prompts", []))
        self.replies = packets.encode(0, 0, *values.pack({"context": answered})) if answered else None
        self.replies_name = f"json-replies-{agent.id}"
        sent = (handle for arrivals in self._arrivals.values() for _, handle in arrivals)
        self.handles = set(filter(None, [context, *sent, *replies.handles(answered)]))
        self.skills = skills.of((agent.spec and agent.spec.skills) or [])
        index = [
            {"name": one.name, "module": one.module, "entry": one.entry, "sha256": one.folder.name}
            for one in self.skills
        ]
        given = {"data": data, "context": context, "replies": answered and self.replies_name, "skills": index}
        self._beginning = _BEGINNING.format("".join(f"    {key}={item!r},\n" for key, item in given.items() if item))
        for tool in (self._facts["task"] or {}).get("tools", ()):
            if tool["name"].isidentifier():
                self._beginning += _TOOL.format(name=tool["name"], message=f"define the tool {tool['signature']}")

    def text(self) -> str | None:
        """None for a person who has done nothing that is to be shown."""
        if not (cells := [*self._opening(), *self._story(), *self._ending()]):
            return None
        about = {"session_id": self._record.session_id, "agent_id": self._agent.id}
        document = {
            "cells": [{**cell, "id": f"cell-{number}"} for number, cell in enumerate(cells)],
            "metadata": {"kernelspec": KERNELSPEC, "hostbridge": about},
            "nbformat": 4,
            "nbformat_minor": 5,
        }
        return json.dumps(document, indent=1) + "\n"

    def _opening(self) -> Iterator[Data]:
        if self._agent.spec is None:
            return
        facts = self._facts
        about = f"{facts['name']} · {facts['id']} · {facts['status']} · {usage_text(facts['usage'])}"
        chosen = json.dumps(setup(facts, self._calls), indent=2, ensure_ascii=False)
        systems = dict.fromkeys(call["prompt"]["system"] for call in self._calls if is_step(call))
        folded = [_folded("Settings and hashes", _fenced(chosen))]
        folded += [_folded("System prompt", _fenced(system)) for system in systems]
        if origin := facts["task"].get("cell_source"):
            folded.append(_folded("The cell that started it", _fenced(origin)))
        yield _markdown(_fenced(about), _WARNING, *folded)
        yield _code(self._beginning)

    def _story(self) -> Iterator[Data]:
        cells, plain_calls = self._facts["cells"], collections.defaultdict(list)
        starts = [cell["started"] for cell in cells]
        for call in self._calls:
            if "messages" in call.get("prompt", ()):
                plain_calls[bisect.bisect(starts, call["started"])].append(call)
        for failed in self._facts.get("failed_prompts", ()):
            plain_calls[bisect.bisect(starts, failed["time"])].append(failed)
        yield from _calls(plain_calls[0])
        recorded = ([*self._cell(cell), *_calls(plain_calls[at])] for at, cell in enumerate(cells, 1))
        for message in map(Message.from_dict, self._facts["messages"]):
            if message.role == "tool":
                yield from next(recorded, ()) if message.ran else ()
            elif message.text and not (message.fenced and message.calls):
                yield _markdown(_quotation(message.role.capitalize(), message.text))
        yield from itertools.chain.from_iterable(recorded)
        yield from self._loads(len(cells))

    def _ending(self) -> Iterator[Data]:
        if self._agent.spec and (outcome := self._record.outcome(self._agent)):
            yield _markdown(_quotation("Answer" if self._agent.status == "completed" else "Error", outcome))
        if scored := self._facts.get("scored"):
            yield _markdown(_quotation("Score", score_text(scored)))

    def _cell(self, cell: Data) -> Iterator[Data]:
        code, outputs = cell["code"], cell["outputs"]
        if self._agent.spec is None:
            yield _code(code, outputs, cell["number"], {"tags": ["raises-exception"]} if cell["status"] != "ok" else {})
            return
        yield from self._loads(cell["number"] - 1)
        errors = (CellError(one["ename"], one["evalue"]) for one in outputs[::-1] if one["output_type"] == "error")
        source, metadata = runnable(code, Cell(cell["status"], outputs, next(errors, None)))
        if cell["number"] in self._elsewhere:
            source, metadata = _ELSEWHERE + "\n".join(f"# {line}" for line in code.splitlines()), {}
        elif "[redacted]" in code and not code.startswith("%%"):
            source = _REDACTED + source
        yield _code(source, list(map(harmless, outputs)), cell["number"], metadata)

    def _loads(self, after_cell: int) -> Iterator[Data]:
        lines = [
            f"{name} = exported.load({handle!r})" if handle else f"# The record lacks this copy of `{name}`."
            for name, handle in self._arrivals.get(after_cell, ())
        ]
        if lines:
            yield _code("\n".join(lines))


def _arrivals(given: Given) -> dict[int, list[tuple[str, str | None]]]:
    """Each variable that was sent, by the number of cells before it. Store format 2 has only the last of each name."""
    handles: list[str | None] = [None] * (len(given.arrivals) - len(given.handles))
    found = collections.defaultdict(list)
    for (name, after), handle in zip(given.arrivals, [*handles, *given.handles], strict=True):
        last, last_after = given.variables[name]
        found[after].append((name, handle or (last.handle if last_after == after else None)))
    return found


def _calls(calls: list[Data]) -> Iterator[Data]:
    """Those that were made during one cell, after the prompts that were left with no answer."""
    if calls := sorted(calls, key=lambda call: "position" not in call):
        more = [f"The other {len(calls) - _CALLS_SHOWN:,} are in the export's `record.json`."]
        shown = "\n\n---\n\n".join([*map(_call, calls[:_CALLS_SHOWN]), *(more if len(calls) > _CALLS_SHOWN else ())])
        yield _markdown(_folded(f"Plain model calls ({sum('model' in call for call in calls):,})", shown))


def _call(call: Data) -> str:
    prompt = call["prompt"]
    if "position" in call:
        return f"{_quotation('Prompt with no answer', prompt)}\n\n{_quotation('Error', call['message'])}"
    parts = [_fenced(json.dumps(settings(call), ensure_ascii=False))]
    parts += [_quotation("System", prompt["system"])] * bool(prompt["system"])
    for message in map(Message.from_dict, prompt["messages"]):
        parts.append(_quotation(message.role.capitalize(), "[an image]\n" * len(message.images) + message.text))
    if call["reply"]:
        return "\n\n".join([*parts, _quotation("Reply", call["reply"]["text"])])
    return "\n\n".join([*parts, _quotation("No reply", call.get("error", {}).get("message", ""))])


def _code(source: str, outputs: Any = (), number: int | None = None, metadata: Data | None = None) -> Data:
    ran = {"outputs": list(outputs), "execution_count": number}
    return {"cell_type": "code", "metadata": metadata or {}, "source": source, **ran}


def _markdown(*paragraphs: str) -> Data:
    return {"cell_type": "markdown", "metadata": {}, "source": "\n\n".join(paragraphs)}


def _folded(summary: str, markdown: str) -> str:
    return f"<details><summary>{summary}</summary>\n\n{markdown}\n\n</details>"


def _quotation(heading: str, text: str) -> str:
    return f"**{heading}**\n\n{_fenced(text)}"


def _fenced(text: str) -> str:
    """In a fence longer than any inside it, so that a model's Markdown and HTML stay text."""
    fence = "`" * max([2, *map(len, re.findall("`+", text := plain(text)))]) + "`"
    return f"{fence}text\n{text}\n{fence}"
