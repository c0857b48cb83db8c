"""Reading the code that a model wrote."""

import ast
import contextlib
import json
import re
import textwrap
import warnings
from collections.abc import Iterable

from ..models.base import TOOL_NAME, Message, ToolCall

_OPENING = re.compile(r"(?P<indent>[ \t]*)(?P<fence>`{3,})[ \t]*(?P<language>[\w+-]*)[ \t]*")
_PYTHON = ("python", "python3", "py", "repl", "")


def fenced_code(text: str) -> tuple[str, bool]:
    """The Python blocks of a reply as one cell, and whether the last of them was left open."""
    blocks: list[str] = []
    lines = iter(text.replace("\r\n", "\n").split("\n"))
    for line in lines:
        if opening := _OPENING.fullmatch(line):
            body, is_python = [], opening["language"].lower() in _PYTHON
            for inner in lines:
                if inner.rstrip() == opening["indent"] + opening["fence"]:
                    break
                body.append(inner)
            else:
                return "", is_python
            # A bare fence after code is how models show the output that they expect.
            if is_python and (opening["language"] or not blocks):
                blocks.append(textwrap.dedent("\n".join(body)) if opening["indent"] else "\n".join(body))
    return "\n".join(blocks), False


def code_of(call: ToolCall) -> str | None:
    with contextlib.suppress(ValueError, LookupError, TypeError, RecursionError):
        code = json.loads(call.arguments)["code"]
        if call.name == TOOL_NAME and isinstance(code, str):
            return code
    return None


def message_text(message: Message) -> str:
    """A message with the code of its calls, for a reader who is not the model that it was sent to."""
    calls = [] if message.fenced else [f"```python\n{code_of(call) or call.arguments}\n```" for call in message.calls]
    return "\n".join(filter(None, [message.text, *calls]))


def assigned_names(cells: Iterable[str]) -> list[str]:
    """The global names that these cells bind, as far as reading them tells."""
    names: dict[str, None] = {}
    for code in cells:
        with (
            contextlib.suppress(SyntaxError, ValueError, RecursionError, MemoryError),
            warnings.catch_warnings(),
        ):
            warnings.simplefilter("ignore")
            nodes: list[ast.AST] = [ast.parse(re.sub(r"(?m)^[%!].*", "", code))]
            for node in nodes:
                if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
                    names[node.name] = None
                elif isinstance(node, ast.alias):
                    names[node.asname or node.name.partition(".")[0]] = None
                elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                    names[node.id] = None
                elif not isinstance(node, ast.comprehension | ast.Lambda):
                    nodes += ast.iter_child_nodes(node)
    return list(names)[-100:]
