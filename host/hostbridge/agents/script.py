"""An agent's cells as one cell for a person: those of a turn that worked, after what they need of the earlier ones."""

import ast
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from hostbridge_protocol.views.agents import output_text, picture

from ..records.cells import Cell
from ..records.rows import CellRow
from .code import parse

_SHOWING = {"print", "display", "finish", "pprint", "len", "repr", "type"}
_PLOTTING = {"plt", "sns", "pyplot"}
_ONLY_LOOKS = re.compile(
    r"head|tail|sample|describe|info|value_counts|n?unique|isna|isnull|count|sum|mean|median|std|min|max|corr"
    r"|keys|values|items|get|plot|hist|boxplot|bar|barh|scatter|line|pie|show|savefig|to_string"
)
_SHOW_FIGURE = "import matplotlib.pyplot as plt\nplt.show()"

Aliases = dict[str, set[str]]


class _Statement(NamedTuple):
    cell: int
    text: str
    reads: set[str]
    binds: set[str]  # whatever they held before
    changes: set[str]  # in place, or perhaps


def as_one_cell(cells: Sequence[CellRow], wanted: Collection[int], given: Mapping[str, int]) -> str:
    """`given` has the caller's variables, each with the number of cells before its copy came."""
    shown_last = max(wanted, default=0)
    aliases: Aliases = {}
    statements = [
        one for cell in cells for one in _statements(cell, cell.number in wanted, cell.number == shown_last, aliases)
    ]
    # What a function reads and changes, it does when it is called, and that may be after later statements.
    functions = {
        name: one for one in statements if re.match(r"(@|(async )?def |class )", one.text) for name in one.binds
    }
    needed: set[str] = set()
    chosen: list[_Statement] = []
    arrivals = sorted(given.items(), key=lambda item: item[1])
    for one in reversed(statements):
        while arrivals and one.cell <= arrivals[-1][1]:  # what came before its copy did not make it
            needed.discard(arrivals.pop()[0])
        called = list(_reached(one.reads, functions))
        changes = one.changes.union(*(function.changes for function in called))
        if one.cell in wanted or needed & (one.binds | changes):
            chosen.append(one._replace(changes=changes))
            needed = (needed - one.binds).union(one.reads, *(function.reads for function in called))
    chosen.reverse()
    once = {one.text if one.text.startswith(("import ", "from ")) else at: one.text for at, one in enumerate(chosen)}
    lines = list(once.values())
    if theirs := [name for name in given if any(name in one.binds | one.changes for one in chosen)]:
        lines.insert(0, f"# The agent had a copy. Here this changes your own {', '.join(theirs)}.")
    return "\n".join(lines)


def until_it_stopped(code: str, cell: Cell) -> str:
    """The cell's statements that ran to their end, with the rest as comments."""
    tree, stop = parse(code), _failing_line(cell)
    ends = [node.end_lineno or 0 for node in tree.body] if tree else []
    last = max((end for end in ends if end < stop), default=0)
    lines = re.split(r"\r\n|\r|\n", code)
    why = cell.error.type if cell.status == "error" and cell.error else cell.status
    return "\n".join([*lines[:last], f"# It stopped here ({why}):", *(f"# {line}" for line in lines[last:])])


def _reached(names: set[str], functions: Mapping[str, _Statement]) -> Iterator[_Statement]:
    seen = list(names & functions.keys())
    for name in seen:
        yield functions[name]
        seen += (functions[name].reads & functions.keys()).difference(seen)


def _statements(cell: CellRow, is_wanted: bool, is_last: bool, aliases: Aliases) -> Iterator[_Statement]:
    """Those that ran to their end."""
    tree, lines = parse(cell.code), re.split(r"\r\n|\r|\n", cell.code)
    if tree is None or cell.code.startswith("%%"):
        if is_wanted:
            yield _Statement(cell.number, cell.code.strip(), set(re.findall(r"\w+", cell.code)), set(), set())
        return
    stop, start = _failing_line(cell), 0
    for node in tree.body:
        end = node.end_lineno or node.lineno
        if end >= stop:
            return
        first = min([node.lineno, *(mark.lineno for mark in getattr(node, "decorator_list", ()))])
        # Magics and comments above it stay with it, and statements that share a line are parted.
        above = "".join(f"{line}\n" for line in lines[start : first - 1] if is_wanted)
        shares = sum(
            other.lineno <= end and (other.end_lineno or 0) >= first for other in tree.body if ";" in cell.code
        )
        text, start = ast.unparse(node) if shares > 1 else "\n".join(lines[first - 1 : end]), end
        finishes = isinstance(node, ast.Expr) and _called(node.value) == "finish"
        if finishes or (isinstance(node, ast.Expr) and node is tree.body[-1] and _has_a_value(cell)):
            text = _as_shown(node, text, finishes, is_last)
        elif re.search(r"\bfinish\(", text):
            text = ast.unparse(_Unfinish().visit(node))
        # In a notebook, another backend would show no figure from then on.
        if text and not re.match(r"(matplotlib|mpl)\.use\(|plt\.switch_backend\(", text):
            _note_aliases(node, aliases)
            changes = set(_changes(node)).union(*(aliases.get(name, ()) for name in _in_place(node)))
            yield _Statement(cell.number, above + text, _reads(node), _binds(node), changes)
        if finishes:
            break
    else:
        if is_wanted and (rest := "\n".join(lines[start:]).strip()):
            yield _Statement(cell.number, rest, set(re.findall(r"\w+", rest)), set(), set())
    # A notebook closes its figures after each cell. Without that, the next would be drawn over this one.
    if is_wanted and not is_last and any(map(picture, cell.outputs)) and re.search(r"plt\.|plot|sns\.", cell.code):
        for text in _SHOW_FIGURE.split("\n") if "plt.show()" not in cell.code else ():
            yield _Statement(cell.number, text, set(), set(), set())


def _failing_line(cell: CellRow | Cell) -> float:
    if cell.status == "ok":
        return float("inf")
    errors = "\n".join(output_text(output) for output in cell.outputs if output["output_type"] == "error")
    found = re.search(r'File "<cell[^"]*", line (\d+), in <module>', errors)
    return int(found[1]) if found else 0


def _has_a_value(cell: CellRow) -> bool:
    return any(output["output_type"] == "execute_result" for output in cell.outputs) and not any(
        map(picture, cell.outputs)
    )


def _as_shown(node: ast.stmt, text: str, finishes: bool, is_last: bool) -> str:
    """Only a cell's last expression is shown by itself."""
    assert isinstance(node, ast.Expr)
    value = node.value
    if finishes:
        assert isinstance(value, ast.Call)
        answers = [*value.args, *(keyword.value for keyword in value.keywords)]
        if not answers or isinstance(answers[0], ast.Constant):
            return ""
        value, text = answers[0], ast.unparse(answers[0])
    return text if is_last else f"display({ast.unparse(value)})"


class _Unfinish(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.Name:
        return ast.Name("display", node.ctx) if node.id == "finish" else node


def _called(node: ast.AST) -> str | None:
    return getattr(node.func, "id", None) if isinstance(node, ast.Call) else None


def _reads(node: ast.stmt) -> set[str]:
    names = {part.id for part in ast.walk(node) if isinstance(part, ast.Name) and isinstance(part.ctx, ast.Load)}
    if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
        return names - {part.arg for part in ast.walk(node.args) if isinstance(part, ast.arg)}
    own = (part.target for part in ast.walk(node) if isinstance(part, ast.comprehension | ast.For))
    return names - {name for target in own for name in _stored(target)} | set(_changes(node))


def _binds(node: ast.stmt) -> set[str]:
    if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
        return {node.name}
    if isinstance(node, ast.Import | ast.ImportFrom):
        return {alias.asname or alias.name for alias in node.names if alias.asname or "." not in alias.name}
    return set(_stored(node)) if isinstance(node, ast.Assign | ast.AnnAssign) else set()


def _stored(node: ast.AST) -> Iterator[str]:
    if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
        yield node.id
    elif isinstance(node, ast.alias):
        yield node.asname or node.name.partition(".")[0]
    elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
        yield node.name
    elif not isinstance(node, ast.comprehension | ast.Lambda):
        for part in ast.iter_child_nodes(node):
            yield from _stored(part)


def _changes(node: ast.stmt) -> Iterator[str]:
    yield from set(_stored(node)) - _binds(node)
    yield from _in_place(node)


def _note_aliases(node: ast.stmt, aliases: Aliases) -> None:
    """After `b = a`, `b = a["key"]` or `for b in a`, a change to `b` is one to `a`."""
    for part in ast.walk(node):
        if isinstance(part, ast.For):
            targets, owners = [part.target], [one.id for one in ast.walk(part.iter) if isinstance(one, ast.Name)]
        elif isinstance(part, ast.Assign):
            is_part = isinstance(getattr(part.value, "slice", ast.Constant(0)), ast.Constant)
            targets, owners = part.targets, list(_root(part.value)) if is_part else []
        else:
            continue
        found = set(owners).union(*(aliases.get(owner, ()) for owner in owners))
        aliases.update((name, found) for target in targets for name in _stored(target))


def _in_place(node: ast.stmt) -> Iterator[str]:
    for part in ast.walk(node):
        if isinstance(part, ast.Global):
            yield from part.names
        elif isinstance(part, ast.Subscript | ast.Attribute) and not isinstance(part.ctx, ast.Load):
            yield from _root(part)
        elif isinstance(part, ast.Expr):
            call = part.value.value if isinstance(part.value, ast.Await) else part.value
            yield from _affected(call) if isinstance(call, ast.Call) else ()
        elif isinstance(part, ast.Call) and getattr(part.func, "attr", "") in ("pop", "fit", "fit_transform"):
            yield from _root(part.func)


def _affected(call: ast.Call) -> Iterator[str]:
    """A call whose value is dropped was made for its effect, on what it belongs to or on what it is given."""
    method, owners = getattr(call.func, "attr", None), list(_root(call.func))
    if _called(call) in _SHOWING or _PLOTTING.intersection(owners) or (method and _ONLY_LOOKS.fullmatch(method)):
        return
    if method:
        yield from owners
    if not method or method in ("shuffle", "heappush", "heapify", "insort"):
        for argument in call.args:
            yield from _root(argument)


def _root(node: ast.AST) -> Iterator[str]:
    """The variable that `a.b[c]` is a part of. The value of a call is a new one, as a rule."""
    while (
        isinstance(node, ast.Subscript | ast.Attribute)
        or getattr(getattr(node, "func", None), "attr", "") == "setdefault"
    ):
        node = node.func if isinstance(node, ast.Call) else node.value  # type: ignore[attr-defined]
    if isinstance(node, ast.Name):
        yield node.id
