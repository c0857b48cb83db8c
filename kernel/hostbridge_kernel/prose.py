"""A model's Markdown and code as HTML. Only the tokens are read, and every tag is made here, from a fixed list."""

import functools
import itertools
import re

from markdown_it import MarkdownIt
from markdown_it.tree import SyntaxTreeNode
from pygments.lexers.python import PythonLexer
from pygments.token import Comment, Keyword, Number, Operator, String

from hostbridge_protocol.text import plain
from hostbridge_protocol.views.markup import MONO, QUIET, Html, join, tag

TINT, EDGE = "rgba(128,128,128,.09)", "1px solid rgba(128,128,128,.28)"
# Jupyter's own rules for `pre` give it wide margins and the page's background.
PRE = f"{MONO};margin:0;padding:6px 10px;line-height:1.45;white-space:pre;overflow:auto;background:transparent"

_STYLES = {
    "p": "margin:6px 0",
    "ul": "margin:6px 0;padding-left:24px",
    "ol": "margin:6px 0;padding-left:24px",
    "blockquote": "margin:6px 0;padding:0 12px;border-left:3px solid rgba(128,128,128,.35)",
    "hr": "margin:10px 0",
    **dict.fromkeys(("li", "em", "strong", "s", "thead", "tbody", "tr"), ""),
}
_HEADING_PX = {"h1": 18, "h2": 16}
_ALIGNED = re.compile(r"text-align:(left|right|center)")
# Each reads on a light and on a dark page.
_COLOURS = {Comment: "#8a8f98", Keyword: "#a862d6", Operator.Word: "#a862d6", String: "#2e9e5b", Number: "#c27a14"}
_MOST_COLOURED_CHARS = 8000

_parser = MarkdownIt("js-default", {"maxNesting": 20})
_lexer = PythonLexer(stripnl=False, ensurenl=False)


@functools.lru_cache(4)
def markdown(text: str) -> Html:
    try:
        return join(map(_node, SyntaxTreeNode(_parser.parse(plain(text))).children))
    except RecursionError:  # emphasis nests without bound
        return tag("p", text, style=f"{_STYLES['p']};white-space:pre-wrap")


@functools.lru_cache(16)
def python(code: str) -> Html:
    code = plain(code)
    if len(code) > _MOST_COLOURED_CHARS:
        return join([code], is_code=True)
    tokens = _lexer.get_tokens(code)
    runs = itertools.groupby(
        tokens, lambda token: next((hue for kind, hue in _COLOURS.items() if token[0] in kind), "")
    )
    texts = ((hue, "".join(text for _, text in run)) for hue, run in runs)
    return join((tag("span", text, style=f"color:{hue}") if hue else text for hue, text in texts), is_code=True)


def _node(node: SyntaxTreeNode) -> object:
    inside = list(map(_node, node.children))
    match node.type:
        case "text":
            return node.content
        case "softbreak" | "hardbreak":
            return Html("<br>")
        case "code_inline":
            return tag(
                "code", node.content, style=f"font-size:.9em;padding:1px 4px;border-radius:3px;background:{TINT}"
            )
        case "fence" | "code_block":
            code = node.content.rstrip("\n")
            shown = python(code) if node.info.strip().lower() in ("python", "py") else code
            return tag("pre", shown, style=f"{PRE};margin:8px 0;border-radius:6px;background:{TINT}")
        case "link" | "image":
            # No anchor: a browser may look up or connect to its host before any click.
            address = str(node.attrs.get("href") or node.attrs.get("src") or "")
            return inside if node.markup == "autolink" else [inside, tag("span", f" ({address})", style=QUIET)]
        case "heading":  # a real one would join the notebook's table of contents
            return tag(
                "div", inside, style=f"font-size:{_HEADING_PX.get(node.tag, 14)}px;font-weight:600;margin:12px 0 4px"
            )
        case "table":
            return tag("div", tag("table", inside, style="margin:0;font-size:13px"), style="margin:8px 0;overflow:auto")
        case "th" | "td":
            aligned = _ALIGNED.fullmatch(str(node.attrs.get("style")))
            return tag(node.type, inside, style=aligned[0] if aligned else "text-align:left")
        case "ordered_list":
            return tag("ol", inside, start=int(node.attrs.get("start", 1)), style=_STYLES["ol"])
    if node.tag not in _STYLES or node.hidden:
        return inside
    return tag(node.tag, inside, style=_STYLES[node.tag]) if _STYLES[node.tag] else tag(node.tag, inside)
