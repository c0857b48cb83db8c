"""The live tree of agents, from the host's `tree` event."""

import time
from typing import Any

from ..text import one_line
from .markup import CLIPPED, MONO, QUIET, ROW, Bundle, Html, badge, card, colour, count, gist, quiet, tag, usage_text

_BAR_CHARS = 24


def tree_bundle(tree: dict[str, Any]) -> Bundle:
    totals = tag("span", _totals(tree), style=QUIET)
    head = tag("div", tag("b", headline(tree), style="flex:1 1 auto"), totals, style=f"{ROW};flex-wrap:wrap;row-gap:0")
    notes = [tag("div", line, style="padding:2px 0") for line in _notes(tree)]
    return {"text/plain": tree_text(tree), "text/html": card(head, rows_html(tree, notes))}


def tree_text(tree: dict[str, Any]) -> str:
    return "\n".join([f"{headline(tree)} · {_totals(tree)}", *rows_text(tree), *_notes(tree)])


def as_of(event: dict[str, Any]) -> str:
    """A live display may be the last that is ever drawn, so it says when it was true."""
    moment = time.strftime("%H:%M:%S %Z", time.localtime(event["at"]))
    return (
        f"The host ended, and all its work with it. This is the state at {moment}."
        if event.get("lost")
        else f"as of {moment}"
    )


def headline(tree: dict[str, Any]) -> str:
    if agents := ", ".join(f"{number:,} {status}" for status, number in tree["counts"].items()):
        return f"Agents{' when the host ended' * bool(tree.get('lost'))}: {agents}"
    stopped = tree["total"] - tree["done"] - tree["failed"] if not tree.get("live") else 0
    outcomes = [f"{number:,} {word}" for number, word in ((tree["failed"], "failed"), (stopped, "cancelled")) if number]
    return f"Model calls: {', '.join(outcomes)}" if outcomes else "Model calls"


def rows_text(tree: dict[str, Any]) -> list[str]:
    lines = []
    if tree["total"] > 1:
        done, failed = (_BAR_CHARS * tree[key] // tree["total"] for key in ("done", "failed"))
        lines.append(f"[{('#' * done + 'x' * failed).ljust(_BAR_CHARS, '.')}] {tree['done']:,}/{tree['total']:,}")
    for failure in tree["failures"]:
        lines += [f"{failure['count']:,} failed: {failure['cause']}"]
        lines += [f"  {one_line(item['name'], 40)} {item['hint']}" for item in failure["items"]]
    lines += _other_failures(tree)
    for row in tree["agents"]:
        detail = " · ".join(filter(None, [row["status"], row["step"], usage_text(row["usage"])]))
        text = row["cause"] or one_line(row["text"], 80) or row["hint"]
        lines.append(f"{'  ' * row['level']}- {one_line(row['name'], 40)} ({detail}) {text}".rstrip())
    return [*lines, *_hidden(tree)]


def rows_html(tree: dict[str, Any], notes: object = None) -> list[object]:
    return [
        tree["total"] > 1 and _bar(tree),
        notes,
        list(map(_failure, tree["failures"])),
        [tag("div", line, style=f"color:{colour('failed')}") for line in _other_failures(tree)],
        list(map(_row, tree["agents"])),
        [tag("div", line, style=QUIET) for line in _hidden(tree)],
    ]


def _totals(tree: dict[str, Any]) -> str:
    moment = [as_of(tree)] if tree.get("live") and not tree.get("lost") else []
    return " · ".join([usage_text(tree["usage"]), f"{tree['seconds']:.1f} s", *moment])


def _notes(tree: dict[str, Any]) -> list[str]:
    if tree.get("lost"):
        return [as_of(tree)]
    notes = [one_line(line, 300) for line in tree["waiting"]]
    if rerun := tree.get("rerun"):
        kept = f"{count(rerun['kept'], 'finished answer')} {'is' if rerun['kept'] == 1 else 'are'} kept."
        again = "Run the cell again" + " without fresh=True" * rerun["fresh"]
        notes.append(f"{kept} {again} to pay only for the other {rerun['missing']:,}.")
    return notes


def _hidden(tree: dict[str, Any]) -> list[str]:
    return [f"… and {tree['hidden']:,} more"] if tree["hidden"] else []


def _other_failures(tree: dict[str, Any]) -> list[str]:
    others = tree["failed"] - sum(failure["count"] for failure in tree["failures"])
    return [f"… and {others:,} failed of other causes"] if others else []


def _bar(tree: dict[str, Any]) -> Html:
    total = tree["total"]
    pieces = [
        tag("div", style=f"width:{100 * tree[key] / total:.1f}%;min-width:3px;background:{colour(tone)}")
        for key, tone in (("done", "completed"), ("failed", "failed"))
        if tree[key]
    ]
    track = "display:flex;flex:1;height:6px;border-radius:3px;overflow:hidden;background:rgba(128,128,128,.2)"
    counted = quiet(f"{tree['done']:,} / {total:,}")
    return tag("div", tag("div", pieces, style=track), counted, style=f"{ROW};align-items:center")


def _failure(failure: dict[str, Any]) -> Html:
    red, more = colour("failed"), failure["count"] - len(failure["items"])
    return tag(
        "div",
        tag("div", tag("b", f"{failure['count']:,} failed ", style=f"color:{red}"), failure["cause"]),
        [
            tag("div", bool(item["name"]) and _name(item["name"]), _hint(item["hint"]), style=ROW)
            for item in failure["items"]
        ],
        more > 0 and tag("div", f"… and {more:,} more", style=QUIET),
        style=f"margin:6px 0;padding:4px 10px;border-left:3px solid {red};background:rgba(229,83,75,.08)",
    )


def _name(name: str) -> Html:
    return tag("span", one_line(name, 40), style="white-space:nowrap;font-weight:600;min-width:4.2em")


def _hint(hint: str) -> Html:
    return tag("span", hint, style=f"{CLIPPED};{QUIET}")


def _row(row: dict[str, Any]) -> Html:
    usage, text = row["usage"], gist(row["text"])
    cost = f"${usage['usd']:.4f}" if usage["usd"] else f"{usage['input_tokens'] + usage['output_tokens']:,} tokens"
    line = tag(
        "div",
        _name("└ " * bool(row["level"]) + row["name"]),
        tag("span", badge(row["status"]), style="min-width:5.6em"),
        _hint(row["hint"]),
        bool(row["step"])
        and tag("span", quiet(row["step"], " "), tag("span", text, style=MONO), style=f"{CLIPPED};flex:2"),
        bool(usage["input_tokens"]) and quiet(cost),
        style=ROW,
    )
    cause = bool(row["cause"]) and tag("div", row["cause"], style=f"color:{colour('failed')};margin-left:18px")
    return tag("div", line, cause, style=f"margin-left:{18 * row['level']}px")
