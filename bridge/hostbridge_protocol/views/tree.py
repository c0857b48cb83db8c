"""The live tree of agents, from the host's `tree` event."""

from typing import Any

from ..text import one_line
from .markup import CLIPPED, MONO, QUIET, ROW, Bundle, Html, badge, card, colour, quiet, tag, usage_text

_BAR_CHARS = 24


def tree_bundle(tree: dict[str, Any]) -> Bundle:
    return {"text/plain": tree_text(tree), "text/html": _tree_html(tree)}


def tree_text(tree: dict[str, Any]) -> str:
    lines = [f"{_headline(tree)} · {usage_text(tree['usage'])} · {tree['seconds']:.1f} s"]
    if tree["total"] > 1:
        filled = _BAR_CHARS * tree["done"] // tree["total"]
        lines.append(f"[{'#' * filled}{'.' * (_BAR_CHARS - filled)}] {tree['done']:,}/{tree['total']:,}")
    for row in tree["agents"]:
        detail = " · ".join(filter(None, [row["status"], row["step"], usage_text(row["usage"])]))
        lines.append(
            f"{'  ' * row['level']}- {one_line(row['name'], 40)} ({detail}) {one_line(row['text'], 80)}".rstrip()
        )
    if tree["hidden"]:
        lines.append(f"… and {tree['hidden']:,} more")
    return "\n".join([*lines, *(one_line(line, 300) for line in tree["waiting"])])


def _headline(tree: dict[str, Any]) -> str:
    agents = ", ".join(f"{number:,} {status}" for status, number in tree["counts"].items())
    return f"Agents: {agents}" if agents else "Model calls"


def _tree_html(tree: dict[str, Any]) -> Html:
    totals = quiet(f"{usage_text(tree['usage'])} · {tree['seconds']:.1f} s")
    return card(
        tag("div", tag("b", _headline(tree), style=CLIPPED), totals, style=ROW),
        tree["total"] > 1 and _bar(tree["done"], tree["total"]),
        [_row(row) for row in tree["agents"]],
        tree["hidden"] > 0 and tag("div", f"… and {tree['hidden']:,} more", style=QUIET),
        [tag("div", one_line(line, 300), style=QUIET) for line in tree["waiting"]],
    )


def _bar(done: int, total: int) -> Html:
    tone = colour("completed" if done == total else "running")
    filled = tag("div", style=f"width:{100 * done / total:.1f}%;height:6px;border-radius:3px;background:{tone}")
    track = tag("div", filled, style="flex:1;border-radius:3px;background:rgba(128,128,128,.2)")
    return tag("div", track, quiet(f"{done:,} / {total:,}"), style=f"{ROW};align-items:center")


def _row(row: dict[str, Any]) -> Html:
    return tag(
        "div",
        tag(
            "span",
            "└ " * bool(row["level"]),
            one_line(row["name"], 40),
            style="white-space:nowrap;font-weight:600",
        ),
        badge(row["status"]),
        bool(row["step"]) and quiet(row["step"]),
        tag("span", one_line(row["text"], 160), style=f"{CLIPPED};{MONO}"),
        quiet(usage_text(row["usage"])),
        style=f"{ROW};margin-left:{18 * row['level']}px",
    )
