"""Tells the imports that a module's code is ready to see fail from those that it takes for granted."""

import ast
from collections.abc import Iterator

_CATCHING = {"ImportError", "ModuleNotFoundError", "Exception", "BaseException"}


def guarded_statements(node: ast.AST) -> list[ast.stmt]:
    """Those directly in `node` whose ImportError it catches."""
    if isinstance(node, ast.Try) and any(not each.type or _names_an_error(each.type) for each in node.handlers):
        return node.body
    if isinstance(node, ast.With) and any(_names_an_error(item.context_expr) for item in node.items):  # `suppress`
        return node.body
    return []


def unguarded_imports(node: ast.AST) -> Iterator[ast.Import | ast.ImportFrom]:
    """Those that run as the module loads. One in a function fails when that is called, which is soon enough."""
    if isinstance(node, ast.Import | ast.ImportFrom):
        yield node
    elif not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.expr):
        guarded = guarded_statements(node)
        for child in ast.iter_child_nodes(node):
            if child not in guarded:
                yield from unguarded_imports(child)


def _names_an_error(expression: ast.expr) -> bool:
    return any(isinstance(node, ast.Name) and node.id in _CATCHING for node in ast.walk(expression))
