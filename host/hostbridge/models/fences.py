"""The fenced blocks of a reply.

A Markdown parser does not serve here. Models open a fence after prose, close it on the code's last line, and put
fences into their strings, and CommonMark reads each of those otherwise than it was meant.
"""

import re
import textwrap
from typing import NamedTuple

_PYTHON = r"(?:i?python|py)(?:[23](?:\.\d+)?)?|pycon|repl|tool_code"
_OPENING = re.compile(
    rf"""
    ^(?P<margin>[ \t>]*(?:(?:[-*+]|\d+[.)])[ \t]+)?)(?P<fence>`{{3,}}|~{{3,}})(?P<info>[^`\n]*)\n
    | (?<!`)(?P<late_fence>`{{3,}})[ \t]?(?P<late_info>{_PYTHON})(?:[ \t]*\n|[ \t](?=[^`\n]+```))
    """,
    re.MULTILINE | re.VERBOSE | re.IGNORECASE,
)
# Python has no backtick but in strings and comments, so the first fence outside them ends the code.
_IN_PYTHON = re.compile(
    r"""
    \\. | \#[^\n`]* | '''(?:[^\\]|\\.)*?''' | \"\"\"(?:[^\\]|\\.)*?\"\"\"
    | '(?:[^\\'\n]|\\.)*+' | "(?:[^\\"\n]|\\.)*+" | (?P<fence>`{3,}|~{3,})
    """,
    re.DOTALL | re.VERBOSE,
)
_IN_TEXT = re.compile(r"(?<![`~])(?P<fence>`{3,}+|~{3,}+)[ \t]*$", re.MULTILINE)
_ANOTHER = re.compile(rf"(?:{_PYTHON})[ \t]*\n", re.IGNORECASE)


class Block(NamedTuple):
    language: str  # "python" under any of its names; empty for a bare fence
    body: str
    closed: bool
    lead_in: str  # the prose since the block before
    start: int  # of its opening fence


def split(text: str) -> tuple[list[Block], str]:
    """The blocks, and the prose after the last one."""
    text, blocks, at = text.replace("\r\n", "\n"), [], 0
    while opening := _OPENING.search(text, at):
        fence = opening["fence"] or opening["late_fence"]
        info = (opening["info"] or opening["late_info"] or "").strip()
        language = re.split(r"[\s:,}]", info.lstrip("{.").lower())[0]
        language = "python" if re.fullmatch(_PYTHON, language) else language
        start = opening.end()
        if language == "python" and re.match(r"\S+ +[\w.]+(?:\(| = )", info):  # the code began on the fence's line
            start = opening.start("info") + opening["info"].index(info) + info.index(" ") + 1
        pattern = _IN_PYTHON if language == "python" and not text.startswith("%%", start) else _IN_TEXT
        closing = next((one for one in pattern.finditer(text, start) if (one["fence"] or "").startswith(fence)), None)
        body = _unindent(text[start : closing.start() if closing else None], opening["margin"] or "")
        blocks.append(Block(language, body, closing is not None, text[at : opening.start()], opening.start()))
        at = len(text) if closing is None else closing.start() if _ANOTHER.match(text, closing.end()) else closing.end()
    return blocks, text[at:]


def _unindent(body: str, margin: str) -> str:
    if quoted := margin.count(">"):
        body = re.sub(rf"(?m)^(?:[ \t]*> ?){{1,{quoted}}}", "", body)
    return (textwrap.dedent(body) if body.lstrip("\n")[:1].isspace() else body).strip("\n").rstrip()
