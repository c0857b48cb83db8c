"""Reading the code that a model wrote."""

import ast
import contextlib
import json
import re
import warnings
from collections.abc import Iterable

from ..records.messages import TOOL_NAME, Message, ToolCall

_RUNTIME_NAMES = ("finish", "context", "print", "rlm", "host", "host_request")
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Import, ast.ImportFrom)


def parse(code: str) -> ast.Module | None:
    """None if it is not Python. Lines of magics and shell commands are left out."""
    with contextlib.suppress(SyntaxError, ValueError, RecursionError, MemoryError), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return ast.parse(re.sub(r"(?m)^[%!].*", "", code))
    return None


def uses(code: str, *names: str) -> bool:
    """Whether the code reads one of these names."""
    if tree := parse(code):
        return any(isinstance(node, ast.Name) and node.id in names for node in ast.walk(tree))
    return any(re.search(rf"\b{name}[(.\[)]", code) for name in names)


def acts(code: str, marked: bool) -> bool:
    """Whether it is meant as Python. Unless a fence has `marked` it, "pass" and "y = f(x)" are only words."""
    tree = parse(code)
    if tree is None or any(isinstance(node, ast.AnnAssign) for node in tree.body):  # "Total: f(x)"
        return False
    if marked and any(not isinstance(node, ast.Expr | ast.Pass) for node in tree.body):
        return True
    imports = any(isinstance(node, ast.Import | ast.ImportFrom) for node in tree.body)
    computes = any(isinstance(node, ast.Call | ast.Subscript) for node in ast.walk(tree))
    return computes and (imports or uses(code, *_RUNTIME_NAMES))


def only_defines(code: str) -> bool:
    """Whether it defines something, and running it would do and show nothing else."""
    tree = parse(code)
    if tree is None or uses(code, "finish", "context"):
        return False
    return any(isinstance(node, _DEFINITIONS[:3]) for node in tree.body) and all(
        isinstance(node, _DEFINITIONS) or not any(isinstance(part, ast.Call) for part in ast.walk(node))
        for node in tree.body
    )


def retypes_context(code: str) -> bool:
    """Whether it sets `context` to data of its own writing, as models do with the part that they were shown."""
    tree = parse(code) if "context" in code else None
    return tree is not None and any(
        isinstance(node, ast.Assign)
        and any(getattr(target, "id", None) == "context" for target in node.targets)
        and isinstance(node.value, ast.Constant | ast.List | ast.Dict)
        and len(ast.unparse(node.value)) > len("None")
        and _is_literal(node.value)
        for node in ast.walk(tree)
    )


def has_literals(code: str) -> bool:
    tree = parse(code)
    return tree is None or any(isinstance(node, ast.Constant) for node in ast.walk(tree))


def finishes_with_a_literal(code: str) -> bool:
    return any(call.args and _is_literal(call.args[0]) for call in _calls(code, "finish"))


def literal_argument(code: str, function: str) -> str | None:
    """The text that the code passes to `function`, as in `python(code="...")`."""
    for call in _calls(code, function):
        for argument in (*call.args, *(keyword.value for keyword in call.keywords)):
            if isinstance(argument, ast.Constant) and isinstance(argument.value, str):
                return argument.value
    return None


def _is_literal(expression: ast.expr) -> bool:
    return not any(isinstance(node, ast.Name) for node in ast.walk(expression))


def _calls(code: str, function: str) -> list[ast.Call]:
    tree = parse(code)
    calls = [node for node in ast.walk(tree) if isinstance(node, ast.Call)] if tree else []
    return [call for call in calls if getattr(call.func, "id", getattr(call.func, "attr", None)) == function]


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
        nodes: list[ast.AST] = [tree] if (tree := parse(code)) else []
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
