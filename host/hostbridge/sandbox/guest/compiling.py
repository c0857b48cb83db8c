"""Compiles source into parts to evaluate in turn. The last is its last statement alone, if that is an expression."""

import ast
import warnings
from types import CodeType

from .statements import CONTINUES

_FLAGS = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT


def from_lines(lines: list[str], name: str) -> list[CodeType]:
    """A tree of Python objects costs more than all the rest of compiling, so only the last statement gets one."""
    start = max(0, len(lines) - 1)
    while start and CONTINUES.match(lines[start]):
        start -= 1
    if start:
        try:
            with warnings.catch_warnings(action="error"):
                if parts := _cut_at(start, lines, name):
                    return parts
        except Exception:
            pass  # the cut was inside a statement; or there is an error or a warning, which the whole will report once
    return from_tree(_parse("".join(lines), name), name)


def from_tree(tree: ast.Module, name: str) -> list[CodeType]:
    last = tree.body[-1] if tree.body else None
    parts = []
    if isinstance(last, ast.Expr):
        tree.body.pop()
        parts.append(compile(ast.Expression(last.value), name, "eval", _FLAGS))
    if tree.body:
        parts.insert(0, compile(tree, name, "exec", _FLAGS))
    return parts


def _cut_at(start: int, lines: list[str], name: str) -> list[CodeType] | None:
    head, tail = "".join(lines[:start]), "".join(lines[start:])
    if lines[start - 1].rstrip("\r\n").endswith("\\"):
        return None
    tree = _parse("\n" * start + tail, name)
    if isinstance(tree.body[-1], ast.Expr):
        # If the head compiles by itself, a statement ends where it does.
        return [compile(head, name, "exec", _FLAGS), *from_tree(tree, name)] if len(tree.body) == 1 else None
    # Nothing shows that here. The tail could be the end of a long string, or a field of an f-string, as `x: y #}"` is.
    if "'''" in tail or '"""' in tail or any(isinstance(statement, ast.AnnAssign) for statement in tree.body):
        return None
    return [compile(head + tail, name, "exec", _FLAGS)]


def _parse(source: str, name: str) -> ast.Module:
    tree: ast.Module = compile(source, name, "exec", _FLAGS | ast.PyCF_ONLY_AST)
    return tree
