"""The rule for answers: whether a model's reply is code to run, the answer, or neither.

Refusals and reasoning do not get this far: the model layer raises the former and removes the latter.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

from ..models import fences
from ..records.cells import Output
from ..records.messages import Message
from . import code, written_calls

_SHELLS = ("bash", "sh", "shell", "zsh", "console")
_MADE_UP_OUTPUT = re.compile(r"\b(?:outputs?|observation|stdout|prints|printed|gives|returned|result is)\b", re.I)
_FINISH_LINE = re.compile(r"^[\s*`>-]*(?:await )?finish\(", re.MULTILINE)
_ANNOUNCEMENT = re.compile(
    r"""
    (?: \b(?:let\ me(?!\ know)|let['\u2019]s|let\ us
           |(?:i|we)(?:['\u2019]ll|\ will|\ need\ to|\ should|(?:['\u2019]m|\ am)\ going\ to))
        \ (?:\w+\ ){0,2}?
        (?:add|analy[sz]e|begin|calculate|call|check|compute|count|examine|execute|explore|extract|filter|find|fix|get
          |inspect|load|look|parse|print|proceed|read|run|search|see|split|start|sum|take|try|use|verify|wait|write)\b
      | \bnext\ step(?::|\ is) | \b(?:one|just\ a)\ (?:moment|second)\b | \bplease\ wait\b | \bhold\ on\b )
    (?:[^.!?:\n]|\.(?=\S))*+[.!\u2026]*+\s*\Z
    | (?::|\.\.\.|\u2026)\s*\Z
    """,
    re.IGNORECASE | re.VERBOSE,
)
_CLOSING_CHARS = 400


class Situation(NamedTuple):
    """What the verdict depends on, beside the reply."""

    fenced: bool  # the model was told to write its code in fences
    has_called: bool  # it has made a real tool call in this conversation
    seen_context: bool  # there is none, it was shown whole, or a cell has looked at it
    children_at_work: bool  # an answer would cancel them
    refused: str | None  # the reply before this one, if it was sent back
    chats: bool = False  # a person reads its replies, which may well show code and commands


class Sight:
    """A model has seen its context once a cell has used it, and that cell or a later one has shown something."""

    def __init__(self) -> None:
        self.has_seen = False
        self._used = False

    def note(self, cell: str, outputs: Sequence[Output]) -> None:
        if not self.has_seen:
            self._used = self._used or code.uses(cell, "context")
            self.has_seen = self._used and any(output["output_type"] != "error" for output in outputs)


class Run(NamedTuple):
    cells: list[str]
    more: bool = False  # further blocks followed output that the model made up, and are dropped


class Answer(NamedTuple):
    text: str


class AskAgain(NamedTuple):
    notice: str  # its name in notices.j2


def judge(reply: Message, situation: Situation) -> Run | Answer | AskAgain:
    """For a reply without real tool calls, or one that was cut off."""
    text = reply.text.strip()
    if reply.truncated:
        return AskAgain("truncated")
    if not text:
        return AskAgain("empty")
    blocks, ending = fences.split(text)
    prose = "\n".join([*(block.lead_in for block in blocks), ending])
    # Sending the same words again is how a model says that it did mean them as its answer.
    insists = text == situation.refused
    if attempt := _attempt_at_code(text, blocks, prose, situation, insists):
        return attempt
    if reply.interim:
        return AskAgain("not_an_answer")
    if not situation.seen_context:
        return AskAgain("unseen_context")
    if not insists:
        if "finish(" in prose or (any(block.language in _SHELLS for block in blocks) and not situation.chats):
            return AskAgain("maybe_code")
        if _ANNOUNCEMENT.search(ending.strip()[-_CLOSING_CHARS:] or prose.rstrip(": \n")[-_CLOSING_CHARS:]):
            return AskAgain("maybe_unfinished")
        if situation.children_at_work:
            return AskAgain("children_at_work")
    return Answer(text)


def rests_on_a_guess(cells: Sequence[str], fenced: bool, shown: bool, failed: bool) -> bool:
    """Whether the remaining cells of a reply must wait until the model has seen the output of its earlier ones."""
    if not any(code.uses(cell, "finish") for cell in cells):
        return failed and fenced  # the blocks of a reply are one program
    if failed or (shown and any(map(code.has_literals, cells))):
        return True
    return fenced and any(map(code.finishes_with_a_literal, cells))


def replaces_the_data(cell: str) -> bool:
    """Whether the cell would answer from made-up data. After any other cell, the runtime restores `context`."""
    return code.retypes_context(cell) and code.uses(cell, "finish", "print")


def _attempt_at_code(
    text: str, blocks: list[fences.Block], prose: str, situation: Situation, insists: bool
) -> Run | AskAgain | None:
    python = [block.body for block in blocks if block.language == "python"]
    if python and written_calls.is_call_in_python(python[0]) and (written := written_calls.code_in(python[0])):
        return Run([written])
    tagged = bool(python)
    if written_calls.is_call(prose, "" if tagged else text) and not (tagged and situation.fenced):
        if written := written_calls.code_in(text):
            return Run([written])
        if not tagged:
            return AskAgain("unreadable_call")
    run = _cells(blocks, tagged) if blocks else _untagged(text, in_fence=False)
    if run is None:
        return AskAgain("unreadable_call") if _FINISH_LINE.search(prose) else None
    if blocks and not blocks[-1].closed and blocks[-1].language in ("python", "") and not insists:
        return AskAgain("unclosed")
    if situation.fenced and tagged:
        return run
    if all(map(code.only_defines, run.cells)):
        return None  # nothing would come of running it, so it is text: the task may have asked for code
    if situation.fenced:
        return run
    finishes = any(code.uses(cell, "finish") for cell in run.cells)
    if situation.has_called:
        # It may be quoting code that it has run, which must not run twice.
        explains = (
            situation.chats and (words := prose.rstrip(": \n")) and not _ANNOUNCEMENT.search(words[-_CLOSING_CHARS:])
        )
        if (insists or explains) and not finishes:
            return None
        return AskAgain("unreadable_call" if finishes else "maybe_code")
    # Perhaps this model, or its server, cannot call a tool.
    meant = finishes or situation.refused is not None or any(code.uses(cell, "context") for cell in run.cells)
    return run if meant else AskAgain("fence_not_run")


def _cells(blocks: list[fences.Block], tagged: bool) -> Run | None:
    """Beside a block that is marked as Python, a bare one is data, or the output that the model expects."""
    if not tagged:
        bare = (block.body for block in blocks if not block.language)
        return next(filter(None, (_untagged(body, in_fence=True) for body in bare)), None)
    cells: list[str] = []
    guessed = False
    for block in blocks:
        if cells and (block.language != "python" or _MADE_UP_OUTPUT.search(block.lead_in)):
            guessed = True
        if block.language == "python" and block.body:
            if guessed:
                return Run(cells, more=True)
            cells.append(_without_prompts(block.body))
    return Run(cells) if cells else None


def _untagged(text: str, in_fence: bool) -> Run | None:
    text = _without_prompts(text)
    if lone := re.fullmatch(r"(`+)([^`]+)\1", text):
        text = lone[2].strip()
    if text.startswith('{"code"') and code.uses(written := written_calls.code_in(text) or "", "finish", "context"):
        return Run([written])
    broken = in_fence and code.parse(text) is None and code.uses(text, "finish", "print")
    return Run([text]) if broken or code.acts(text, in_fence) else None


def _without_prompts(body: str) -> str:
    """In a transcript of the interactive interpreter, the lines without a prompt are made-up output."""
    if not body.startswith(">>> "):
        return body
    return "\n".join(line[4:] for line in body.split("\n") if line.startswith((">>> ", "... ")))
