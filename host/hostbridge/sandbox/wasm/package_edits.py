"""Edits the guest's copy of a package, so that it loads without the standard modules that the guest lacks."""

import ast
import re
import warnings

from ..guest.packaged.guards import unguarded_imports

_ABSENT_NAMES = "bz2 lzma ssl ctypes mmap fcntl termios tty pty pwd grp resource syslog curses readline tkinter"
_ABSENT = _ABSENT_NAMES.split()
_MENTION = re.compile(rf"\b(import|from)\b.*\b({'|'.join(_ABSENT)})\b".encode())
_STAND_IN = '__import__("hostbridge_guest.packaged.stand_ins", fromlist=["module"]).module({!r})'
# These do use what they import, for one line that hardly needs it.
_EDITS = {
    "sympy/external/gmpy.py": {
        b"from ctypes import c_long, sizeof": b'from struct import calcsize as sizeof; c_long = "l"',
    },
}


def edited(name: str, source: bytes) -> bytes:
    for old, new in _EDITS.get(name, {}).items():
        source = source.replace(old, new)
    return _with_stand_ins(source)


def _with_stand_ins(source: bytes) -> bytes:
    """Each import of such a module that is taken for granted gets a stand-in. Line numbers stay true."""
    if not _MENTION.search(source):
        return source
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(source)
    except (SyntaxError, ValueError):
        return source
    lines = source.removeprefix(b"\xef\xbb\xbf").splitlines(keepends=True)
    for node in reversed(list(unguarded_imports(tree))):
        if replacement := _replacement(node):
            first, last = node.lineno - 1, (node.end_lineno or 0) - 1
            padding = "; (" + "\n" * (last - first) + ")" if last > first else ""
            head, tail = lines[first][: node.col_offset], lines[last][node.end_col_offset :]
            lines[first : last + 1] = (head + f"{replacement}{padding}".encode() + tail).splitlines(keepends=True)
    return b"".join(lines)


def _replacement(node: ast.Import | ast.ImportFrom) -> str:
    if isinstance(node, ast.ImportFrom):
        if node.level or not _is_absent(module := node.module or "") or node.names[0].name == "*":
            return ""
        return "; ".join(f"{each.asname or each.name} = {_stand_in(f'{module}.{each.name}')}" for each in node.names)
    if not any(_is_absent(each.name) for each in node.names):
        return ""
    return "; ".join(map(_import, node.names))


def _import(alias: ast.alias) -> str:
    if not _is_absent(alias.name):
        return ast.unparse(ast.Import([alias]))
    top = alias.name.partition(".")[0]
    return f"{alias.asname} = {_stand_in(alias.name)}" if alias.asname else f"{top} = {_stand_in(top)}"


def _stand_in(name: str) -> str:
    top, dot, rest = name.partition(".")
    return _STAND_IN.format(top) + dot + rest


def _is_absent(module: str) -> bool:
    return module.partition(".")[0] in _ABSENT
