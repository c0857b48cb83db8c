"""HTML that escapes by default: a child of `tag` is text unless `tag` made it."""

import html
import re
from collections.abc import Iterable

from ..text import one_line, plain

Bundle = dict[str, str]

# Inline styles survive Jupyter's sanitiser, and these colours read on a light and on a dark page.
_COLOURS = {"good": "#2e9e5b", "bad": "#e5534b", "busy": "#3b8eea", "warn": "#c98a1b", "quiet": "#8a8f98"}
_TONES = {
    "good": "ok completed pure",
    "bad": "error failed denied rejected died",
    "busy": "running waiting workspace_read external_read",
    "warn": "timeout ambiguous unsupported interrupted workspace_write external_write approval",
}
_TONE = {word: tone for tone, words in _TONES.items() for word in words.split()}
QUIET = "opacity:.66"  # of the theme's own colour: no one grey has enough contrast on both
# The sanitiser drops a `var`, and the declaration before it then holds.
MONO = "font-family:monospace;font-family:var(--jp-code-font-family,monospace);font-size:12px"
ROW = "display:flex;gap:10px;align-items:baseline;padding:2px 0"
CLIPPED = "flex:1;min-width:0;overflow:hidden;text-overflow:ellipsis;white-space:nowrap"
_STARTS_A_FORMULA = re.compile(r"[$\\]")


class Html(str):
    """Markup that is safe as it stands."""


def tag(name: str, *children: object, **attributes: object) -> Html:
    written = "".join(f' {key.rstrip("_")}="{html.escape(str(value))}"' for key, value in attributes.items())
    if name in ("img", "hr"):
        return Html(f"<{name}{written}>")
    return Html(f"<{name}{written}>{join(children, is_code=name in ('pre', 'code'))}</{name}>")


def join(children: Iterable[object], is_code: bool = False) -> Html:
    return Html("".join(_markup(child, is_code) for child in children))


def _markup(child: object, is_code: bool) -> str:
    if isinstance(child, Html):
        return child
    if isinstance(child, list):
        return join(child, is_code)
    text = "" if child is None or child is False else html.escape(plain(str(child)))
    # MathJax can load files and set styles. It leaves code alone, and finds no formula across two elements.
    return text if is_code else _STARTS_A_FORMULA.sub(r"<span>\g<0></span>", text)


def colour(word: str) -> str:
    return _COLOURS[_TONE.get(word, "quiet")]


def badge(word: str) -> Html:
    style = f"color:{colour(word)};border:1px solid;border-radius:9px;padding:0 7px;font-size:11px;white-space:nowrap"
    return tag("span", word, style=style)


def quiet(*children: object) -> Html:
    return tag("span", *children, style=f"{QUIET};white-space:nowrap")


def block(text: object, tone: str = "") -> Html:
    edge = colour(tone) if tone else "rgba(128,128,128,.35)"
    style = f"{MONO};margin:4px 0;padding:4px 8px;white-space:pre-wrap;max-height:22em;overflow:auto"
    return tag("pre", text, style=f"{style};background:rgba(128,128,128,.08);border-left:3px solid {edge}")


def fold(summary: object, *children: object, is_open: bool = False) -> Html:
    attributes = {"open": ""} if is_open else {}
    return tag("details", tag("summary", summary, style="cursor:pointer;padding:2px 0"), *children, **attributes)


def card(*children: object) -> Html:
    style = "border:1px solid rgba(128,128,128,.35);border-radius:6px;padding:8px 12px;font-size:13px;line-height:1.5"
    return page(*children, style=style)


def page(*children: object, style: str = "line-height:1.5") -> Html:
    classes = "hostbridge tex2jax_ignore mathjax_ignore"
    return tag("div", *children, class_=classes, style=f"{style};max-width:980px;box-sizing:border-box")


def usage_text(usage: dict[str, float]) -> str:
    """All that counts against a budget, and what a cache or a replay has saved."""
    tokens = f"{int(usage['input_tokens'] + usage['output_tokens']):,} tokens"
    if cached := usage.get("cache_read_tokens"):
        tokens += f" ({int(cached):,} cached)"
    parts = [count(int(usage["calls"]), "call"), tokens, *([f"${usage['usd']:.4f}"] if usage["usd"] else [])]
    if unconfirmed := usage["unconfirmed_tokens"]:
        usd = f" and ${usage['unconfirmed_usd']:.4f}" * bool(usage["unconfirmed_usd"])
        parts.append(f"{int(unconfirmed):,} tokens{usd} more unconfirmed")
    if replayed := usage.get("replayed_calls"):
        usd = f" (first cost ${usage.get('replayed_usd', 0):.4f})" * bool(usage.get("replayed_usd"))
        parts.append(f"{int(replayed):,} replayed{usd}")
    return " · ".join(parts)


def gist(code: str) -> str:
    """Code in one line: its opening comment, or else what follows its imports."""
    lines = [line for line in code.split("\n") if line.strip()]
    own = [line for line in lines if not line.startswith(("import ", "from "))] or lines or [""]
    return one_line(own[0], 140) + " …" * (len(own) > 1 and not own[0].startswith("#"))


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
