"""An agent's cells as one cell for a person: those of a turn that worked, after what they need of the earlier ones."""

import ast
import re
import textwrap
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from hostbridge_protocol.views.agents import output_text, picture

from ..records.cells import Cell
from ..records.rows import CellRow
from .code import parse
from .effects import Effects, Reader, called

_SHOW_FIGURE = ("import matplotlib.pyplot as plt", "plt.show()")


class _Statement(NamedTuple):
    cell: int
    text: str
    effects: Effects
    needs_saying: bool = True  # in a cell that is wanted; else only if something needs it


def as_one_cell(cells: Sequence[CellRow], wanted: Collection[int], arrivals: Sequence[tuple[str, int]]) -> str:
    """`arrivals` has each copy of a variable of the caller's, with the number of cells before it came."""
    last, reader = max(wanted, default=0), Reader()
    statements = [
        one for cell in cells for one in _statements(cell, cell.number in wanted, cell.number == last, reader)
    ]
    for name, after in arrivals:
        at = sum(one.cell <= after for one in statements)
        statements.insert(at, _Statement(after, "", Effects(set(), {name}, set()), needs_saying=False))
    needed: set[str] = set()
    chosen: list[_Statement] = []
    for one in reversed(statements):
        reads, binds, changes = one.effects
        if (one.cell in wanted and one.needs_saying) or needed & (binds | changes):
            chosen.insert(0, one)
            needed = (needed - binds) | reads
    texts = _on_copies(chosen, list(dict.fromkeys(name for name, _ in arrivals)))
    return "\n".join(
        {text if text.startswith(("import ", "from ")) else at: text for at, text in enumerate(texts)}.values()
    )


def _on_copies(chosen: list[_Statement], given: list[str]) -> list[str]:
    """The agent changed copies. So must this, or a second run would not give what the first did."""
    changed = {name for one in chosen if one.text for name in one.effects.binds | one.effects.changes}
    words = set(re.findall(r"\w+", "\n".join(one.text for one in chosen)))
    names = {name: _unused(f"{name}_copy", words) for name in given if name in changed}
    texts = ["import copy"] * bool(names)
    for one in chosen:
        if one.text:
            texts.append(_renamed(one.text, names))
        for name in () if one.text else one.effects.binds & names.keys():
            texts.append(f"{names[name]} = copy.deepcopy({name})  # as the agent had it: your {name} stays as it is")
    return texts


def _unused(name: str, words: set[str]) -> str:
    return _unused(f"{name}_", words) if name in words else name


def _renamed(text: str, names: dict[str, str]) -> str:
    if not names or (tree := parse(text)) is None:
        return text
    nodes: list[ast.AST] = [tree]
    found: list[ast.Name] = []
    for node in nodes:
        if isinstance(node, ast.Name) and node.id in names:
            found.append(node)
        elif isinstance(node, ast.Global):
            node.names = [names.get(name, name) for name in node.names]
        # A function with such a parameter has its own.
        parameters = (
            ast.walk(node.args) if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda) else ()
        )
        if not any(getattr(one, "arg", None) in names for one in parameters):
            nodes += ast.iter_child_nodes(node)
    if found and any(
        isinstance(node, ast.JoinedStr | ast.Global) for node in nodes
    ):  # these do not say where a name is
        for node in found:
            node.id = names[node.id]
        return ast.unparse(tree)
    lines = [line.encode() for line in text.split("\n")]
    for node in sorted(found, key=lambda node: (node.lineno, node.col_offset), reverse=True):
        line = lines[node.lineno - 1]
        lines[node.lineno - 1] = line[: node.col_offset] + names[node.id].encode() + line[node.end_col_offset :]
    return b"\n".join(lines).decode()


def until_it_stopped(code: str, cell: Cell) -> str:
    """The cell's statements that ran to their end, with the rest as comments."""
    tree, stop = parse(code), _failing_line(cell)
    ends = [node.end_lineno or 0 for node in tree.body] if tree else []
    last = max((end for end in ends if end < stop), default=0)
    lines = re.split(r"\r\n|\r|\n", code)
    why = cell.error.type if cell.status == "error" and cell.error else cell.status
    return "\n".join([*lines[:last], f"# It stopped here ({why}):", *(f"# {line}" for line in lines[last:])])


def _statements(cell: CellRow, is_wanted: bool, is_last: bool, reader: Reader) -> Iterator[_Statement]:
    """Those that ran."""

    def unread(text: str) -> _Statement:
        return _Statement(cell.number, text, Effects(set(re.findall(r"\w+", text)), set(), set()))

    tree, lines = parse(cell.code), re.split(r"\r\n|\r|\n", cell.code)
    if tree is None or cell.code.startswith("%%"):
        yield unread(cell.code.strip())
        return
    stop, start = _failing_line(cell), 0
    for node in tree.body:
        end = node.end_lineno or node.lineno
        if end >= stop:
            yield from _in_part(cell, [one for one in tree.body if one.lineno <= stop <= (one.end_lineno or 0)], reader)
            return
        first = min([node.lineno, *(mark.lineno for mark in getattr(node, "decorator_list", ()))])
        # Magics and comments above it stay with it, and statements that share a line are parted.
        above = "".join(f"{line}\n" for line in lines[start : first - 1] if is_wanted)
        others = (other for other in tree.body if other is not node) if ";" in cell.code else ()
        shares = any(other.lineno <= end and (other.end_lineno or 0) >= first for other in others)
        text, start = ast.unparse(node) if shares else "\n".join(lines[first - 1 : end]), end
        finishes = isinstance(node, ast.Expr) and called(node.value) == "finish"
        if finishes or (isinstance(node, ast.Expr) and node is tree.body[-1] and _has_a_value(cell)):
            text = _as_shown(node, text, finishes, is_last)
        elif re.search(r"\bfinish\(", text):
            text = ast.unparse(_Unfinish().visit(node))
        # In a notebook, another backend would show no figure from then on.
        if text and not re.match(r"(matplotlib|mpl)\.use\(|plt\.switch_backend\(", text):
            yield _Statement(cell.number, above + text, reader.read(node))
        if finishes:
            break
    else:
        if rest := "\n".join(lines[start:]).strip():
            yield unread(rest)
    # A notebook closes its figures after each cell. Without that, the next would be drawn over this one.
    draws = any(map(picture, cell.outputs)) and re.search(r"plt\.|plot|sns\.", cell.code)
    if draws and not is_last and "plt.show()" not in cell.code:
        yield from map(unread, _SHOW_FIGURE)


def _in_part(cell: CellRow, nodes: list[ast.stmt], reader: Reader) -> Iterator[_Statement]:
    """The statements in which a cell stopped, if they may have done some of their work by then."""
    is_simple = len(nodes) == 1 and not hasattr(nodes[0], "body")
    if not nodes or (
        is_simple and not isinstance(nodes[0], ast.Expr) and not called(getattr(nodes[0], "value", nodes[0]))
    ):
        return
    effects = [reader.read(node) for node in nodes]
    changes = {name for one in effects for name in (one.changes if is_simple else one.binds | one.changes)}
    if not changes or (is_simple and isinstance(nodes[0], ast.Expr) and not called(nodes[0].value)):
        return
    code = "\n".join(map(ast.unparse, nodes))
    if cell.status == "error":
        rest = "except Exception:\n    pass  # it failed part-way for the agent too"
        text = f"try:\n{textwrap.indent(code, '    ')}\n{rest}"
    else:
        why = "# The agent was stopped part-way through this, so its values may differ from these:"
        text = f"{why}\n{textwrap.indent(code, '# ')}"
    yield _Statement(cell.number, text, Effects(set().union(*(one.reads for one in effects)), set(), changes))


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
