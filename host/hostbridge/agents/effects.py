"""What a statement reads, binds and changes, as far as reading it tells. In doubt, it changes a thing."""

import ast
import re
from collections.abc import Iterator
from typing import NamedTuple

DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_SHOWING = {"print", "display", "finish", "pprint", "len", "repr", "type"}
_PLOTTING = {"plt", "sns", "pyplot"}
_ONLY_LOOKS = re.compile(
    r"head|tail|sample|describe|info|value_counts|n?unique|isna|isnull|count|sum|mean|median|std|min|max|corr"
    r"|keys|values|items|get|plot|hist|boxplot|bar|barh|scatter|line|pie|show|savefig|to_(string|csv|excel|json|parquet)"
)
# These change what they belong to, although they are called for their value.
_ADVANCES = re.compile(
    r"pop\w*|fit\w*|read(line)?|fetch\w+|execute|rand\w*|(standard_)?normal|gauss|uniform|integers|choices?|permutation"
)


class Effects(NamedTuple):
    reads: set[str]
    binds: set[str]  # whatever they held before
    changes: set[str]  # in place, or perhaps


class Reader:
    """Reads statements in the order in which they ran."""

    def __init__(self) -> None:
        self._aliases: dict[str, set[str]] = {}  # a change to one of these is a change to those
        self._functions: dict[str, Effects] = {}  # what each does when it is called, which may be much later

    def read(self, node: ast.stmt) -> Effects:
        own = Effects(_reads(node), _binds(node), set(_stored(node)) - _binds(node))
        self._note_aliases(node)
        in_place = set(_in_place(node))
        if isinstance(node, DEFINITIONS):
            self._functions[node.name] = own._replace(changes=in_place)
            return own
        for function in self._reached(own.reads):
            own.reads.update(function.reads)
            if function.changes:  # perhaps what it was given
                in_place |= function.changes | set(_passed(node, self._functions.keys() | {"pipe"}))
        own.changes.update(in_place, *(self._aliases.get(name, ()) for name in in_place))
        return own._replace(reads=own.reads | (own.changes & (in_place | own.reads)))

    def _reached(self, names: set[str]) -> list[Effects]:
        seen = list(names & self._functions.keys())
        for name in seen:
            seen += (self._functions[name].reads & self._functions.keys()).difference(seen)
        return [self._functions[name] for name in seen]

    def _note_aliases(self, node: ast.stmt) -> None:
        """As after `b = a`, `b = a["key"]`, `b = [a]` or `for b in a`."""
        for part in ast.walk(node):
            if isinstance(part, ast.For):
                targets, owners = [part.target], [one.id for one in ast.walk(part.iter) if isinstance(one, ast.Name)]
            elif isinstance(part, ast.Assign):
                targets, owners = part.targets, list(_held(part.value))
            else:
                continue
            found = set(owners).union(*(self._aliases.get(owner, ()) for owner in owners))
            self._aliases.update((name, found) for target in targets for name in _stored(target))


def called(node: ast.AST) -> str | None:
    return getattr(node.func, "id", None) if isinstance(node, ast.Call) else None


def _reads(node: ast.stmt) -> set[str]:
    names = {part.id for part in ast.walk(node) if isinstance(part, ast.Name) and isinstance(part.ctx, ast.Load)}
    for part in ast.walk(node):
        if isinstance(part, ast.Constant) and isinstance(part.value, str):
            names.update(re.findall(r"@(\w+)", part.value))  # as in df.query("mass > @limit")
        elif isinstance(part, ast.AugAssign | ast.Delete):
            names.update(_stored(part))
    if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
        return names - {part.arg for part in ast.walk(node.args) if isinstance(part, ast.arg)}
    own = (part.target for part in ast.walk(node) if isinstance(part, ast.comprehension | ast.For))
    return names - {name for target in own for name in _stored(target)}


def _binds(node: ast.stmt) -> set[str]:
    if isinstance(node, DEFINITIONS):
        return {node.name}
    if isinstance(node, ast.Import | ast.ImportFrom):
        return {alias.asname or alias.name for alias in node.names if alias.asname or "." not in alias.name}
    return set(_stored(node)) if isinstance(node, ast.Assign | ast.AnnAssign) else set()


def _stored(node: ast.AST) -> Iterator[str]:
    if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
        yield node.id
    elif isinstance(node, ast.alias):
        yield node.asname or node.name.partition(".")[0]
    elif isinstance(node, DEFINITIONS):
        yield node.name
    elif not isinstance(node, ast.comprehension | ast.Lambda):
        for part in ast.iter_child_nodes(node):
            yield from _stored(part)


def _held(value: ast.AST) -> Iterator[str]:
    """The variables whose own objects, and no copies, this value is or holds."""
    if isinstance(value, ast.List | ast.Tuple | ast.Dict):
        for item in value.values if isinstance(value, ast.Dict) else value.elts:
            yield from _held(item)
    elif isinstance(getattr(value, "slice", ast.Constant(0)), ast.Constant):
        yield from _root(value)


def _passed(node: ast.stmt, functions: set[str]) -> Iterator[str]:
    for call in (part for part in ast.walk(node) if isinstance(part, ast.Call)):
        if (called(call) or getattr(call.func, "attr", None)) in functions or not called(call):
            for given in (*call.args, *(keyword.value for keyword in call.keywords), getattr(call.func, "value", call)):
                yield from _held(given)


def _in_place(node: ast.stmt) -> Iterator[str]:
    for part in ast.walk(node):
        if isinstance(part, ast.Global):
            yield from part.names
        elif isinstance(part, ast.Subscript | ast.Attribute) and not isinstance(part.ctx, ast.Load):
            yield from _root(part)
        elif isinstance(part, ast.Expr):
            call = part.value.value if isinstance(part.value, ast.Await) else part.value
            yield from _affected(call) if isinstance(call, ast.Call) else ()
        elif isinstance(part, ast.Call) and _ADVANCES.fullmatch(getattr(part.func, "attr", "")):
            yield from _root(part.func)
        elif isinstance(part, ast.Call) and called(part) == "next" and part.args:
            yield from _root(part.args[0])


def _affected(call: ast.Call) -> Iterator[str]:
    """A call whose value is dropped was made for its effect, on what it belongs to or on what it is given."""
    method, owners = getattr(call.func, "attr", None), list(_root(call.func))
    if called(call) in _SHOWING or _PLOTTING.intersection(owners) or (method and _ONLY_LOOKS.fullmatch(method)):
        return
    if method:
        yield from owners
    if not method or method in ("shuffle", "heappush", "heapify", "insort"):
        for argument in call.args:
            yield from _root(argument)


def _root(node: ast.AST) -> Iterator[str]:
    """The variable that `a.b[c]` is a part of. The value of a call is a new one, as a rule."""
    if isinstance(node, ast.Name):
        yield node.id
    elif isinstance(node, ast.Subscript | ast.Attribute):
        yield from _root(node.value)
    elif isinstance(node, ast.Call) and getattr(node.func, "attr", "") == "setdefault":
        yield from _root(node.func)
