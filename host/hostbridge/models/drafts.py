"""A reply while it streams, as one readable text: reasoning in think tags, and the code of a call in a fence."""

import json
import re
from typing import NamedTuple

from . import fences
from .reasoning import without_reasoning

_CODE_BEGINS = re.compile(r'"code"\s*:\s*"')
_WHOLE_CHARACTERS = re.compile(r'(?:[^"\\]|\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})*+')
_MARKS = re.compile(r"^````(?:python)?$|</?think>", re.MULTILINE)
_HELD_CHARS = 64


class Thought(str):
    """A piece of a stream that is reasoning."""


class Arguments(str):
    """A piece of a stream that is a tool call's JSON."""


class Drafter:
    def __init__(self) -> None:
        self._thinking = self._in_code = False
        self._held = ""  # JSON that cannot be read yet

    def feed(self, piece: str) -> str:
        """What the piece adds to the draft."""
        if not piece:
            return ""
        was_thinking, self._thinking = self._thinking, isinstance(piece, Thought)
        mark = "" if was_thinking == self._thinking else "</think>" if was_thinking else "\n<think>"
        return mark + (self._code(piece) if isinstance(piece, Arguments) else piece)

    def _code(self, piece: str) -> str:
        held, text = self._held + piece, ""
        while self._in_code or (begins := _CODE_BEGINS.search(held)):
            if not self._in_code:
                assert begins
                held, text, self._in_code = held[begins.end() :], f"{text}\n````python\n", True
            whole = _WHOLE_CHARACTERS.match(held)
            assert whole
            held, text = held[whole.end() :], text + json.loads(f'"{whole[0]}"', strict=False)
            if not held.startswith('"'):
                break
            text, self._in_code = f"{text}\n````\n", False
        self._held = held[-_HELD_CHARS:]
        return text


class Draft(NamedTuple):
    prose: str
    code: str


def read(text: str) -> Draft:
    """What a reply says before its first Python, and that Python. What follows was written with no output in sight."""
    text = without_reasoning(text, lambda tag: False).text.replace("\r\n", "\n")
    blocks, _ = fences.split(text)
    first = next((block for block in blocks if block.language == "python"), None)
    return Draft(text, "") if first is None else Draft(text[: first.start], first.body)


def last_line(text: str) -> str:
    return _MARKS.sub("", text).rstrip().rpartition("\n")[2]
