"""An agent's turn, from the host's `turn` events: its finished blocks, and the end of it that still changes."""

import textwrap
from collections.abc import Sequence
from typing import Any

from hostbridge_protocol.text import clip, one_line, plain
from hostbridge_protocol.views.frames import table_html
from hostbridge_protocol.views.markup import MONO, QUIET, Bundle, Html, colour, count, gist, page, tag, usage_text
from hostbridge_protocol.views.tree import as_of, headline, rows_html, rows_text

from .prose import EDGE, PRE, TINT, markdown, python

Block = dict[str, Any]

_SEEN_UNFOLDED = ("figure", "table", "markdown", "note")
_AT_WORK = ("writing", "running")
_MARKS = {"ok": "✓", "completed": "✓", "error": "✕", "failed": "✕", "died": "✕", "writing": "●", "running": "●"}
_ENDINGS = {"completed": "Done", "failed": "Failed", "cancelled": "Stopped"}
_BOX = f"border:{EDGE};border-radius:6px;overflow:hidden;margin:2px 0"
_HEAD = f"padding:3px 10px;font-size:12px;background:{TINT};white-space:nowrap;overflow:hidden;text-overflow:ellipsis"
_RED = colour("error")
_LAST_CODE_LINES = 24
_PLAIN_CHARS = 1500


def blocks_bundle(blocks: Sequence[Block]) -> Bundle:
    return {"text/plain": "\n".join(map(_block_text, blocks)), "text/html": page(list(map(_block_html, blocks)))}


def end_bundle(turn: dict[str, Any], held: int = 0) -> Bundle:
    """`held` blocks are finished, but not yet drawn."""
    current, children = turn["current"], turn["children"]
    notes = [f"… {count(held, 'more step')}, shown when the turn ends"] * bool(held)
    state, facts = _state(turn), _facts(turn)
    lines = [*notes, *([_block_text(current)] if current else ())]
    lines += [_sub(children), *rows_text(children)] if children else ()
    tone = "failed" if turn.get("lost") else "running" if turn["live"] else turn["outcome"]
    html = page(
        [tag("div", note, style=QUIET) for note in notes],
        current and _block_html(current),
        children and _children_html(children, turn["live"]),
        tag(
            "div",
            tag("span", _mark(tone), tag("span", state, style=QUIET), style="flex:1 1 auto"),
            tag("span", facts, style=QUIET),
            style="display:flex;flex-wrap:wrap;column-gap:16px;font-size:12px;padding:4px 0",
        ),
    )
    return {"text/plain": "\n".join([*lines, f"{state} · {facts}"]), "text/html": html}


def _children_html(children: dict[str, Any], live: bool) -> Html:
    """In full while any is at work or has failed."""
    counts, title = children["counts"], tag("b", _sub(children))
    rows = tag("div", rows_html(children), style="padding:4px 10px;font-size:13px")
    is_open = not counts.keys() <= {"completed", "cancelled"}
    if live:
        return tag("div", tag("div", title, style=_HEAD), is_open and rows, style=f"{_BOX};margin-top:8px")
    summary = tag("summary", title, style=f"{_HEAD};cursor:pointer")
    return tag("details", summary, rows, style=_BOX, **({"open": ""} if is_open else {}))


def _sub(children: dict[str, Any]) -> str:
    return headline(children).replace("Agents", "Sub-agents", 1)


def _state(turn: dict[str, Any]) -> str:
    if turn.get("lost"):
        return as_of(turn)
    if turn["live"]:
        return f"{one_line('; '.join(turn['waiting']), 400)}, {as_of(turn)}"
    steps = [count(turn["steps"], "step")] if turn["steps"] else []
    return " · ".join([_ENDINGS[turn["outcome"]], *steps, one_line(turn["model"], 60)])


def _facts(turn: dict[str, Any]) -> str:
    facts = f"{usage_text(turn['usage'])} · {turn['seconds']:.1f} s"
    if total := turn["conversation"]:
        tokens = f"{total['input_tokens'] + total['output_tokens']:,} tokens"
        facts += f" · conversation: {tokens}" + f", ${total['usd']:.4f}" * bool(total["usd"])
        if total["unconfirmed_tokens"]:
            more = (
                f"${total['unconfirmed_usd']:.4f}" if total["unconfirmed_usd"] else f"{total['unconfirmed_tokens']:,}"
            )
            facts += f" and {more} unconfirmed"
    return facts


def _mark(status: str) -> Html:
    tone = colour("running" if status in _AT_WORK else "interrupted" if status == "cancelled" else status)
    return tag("span", _MARKS.get(status, "■"), style=f"color:{tone};margin-right:6px")


def _block_html(block: Block) -> list[object]:
    if "code" not in block:
        return [markdown(block["prose"])]
    shown = [_part_html(part) for part in block["outputs"] if part["kind"] in _SEEN_UNFOLDED]
    return [markdown(block["prose"]), _step_html(block), shown]


def _step_html(step: Block) -> Html:
    status, code = step["status"], step["code"]
    texts = [_part_html(part) for part in step["outputs"] if part["kind"] not in _SEEN_UNFOLDED]
    title = [_mark(status), tag("span", f"Step {step['number']}", style="font-weight:600;margin-right:10px")]
    if status in _AT_WORK:  # no fold and no scroll bar, since each redraw would reset them
        lines = code.split("\n")
        if len(lines) > _LAST_CODE_LINES:
            lines = ["…", *lines[-_LAST_CODE_LINES:]] if status == "writing" else [*lines[:_LAST_CODE_LINES], "…"]
        source = tag("pre", python("\n".join(lines)), style=f"{PRE};white-space:pre-wrap")
        return tag("div", tag("div", title, style=_HEAD), source, texts, style=_BOX)
    trouble = step.get("error") if status == "error" else None
    about = tag("span", trouble or gist(code), style=f"{MONO};{f'color:{_RED}' if trouble else QUIET}")
    facts = [status] * (status not in ("ok", "error"))
    if step.get("seconds", 0) >= 0.1:
        facts.append(f"{step['seconds']:.1f} s")
    aside = tag("span", " · ".join(facts), style=f"{QUIET};margin-left:12px")
    line = tag("span", title, about, style="flex:1;min-width:0;overflow:hidden;text-overflow:ellipsis")
    summary = tag("span", line, aside, style="display:inline-flex;width:96%;width:calc(100% - 16px)")
    source = tag("pre", python(code), style=f"{PRE};max-height:32em")
    return tag("details", tag("summary", summary, style=f"{_HEAD};cursor:pointer"), source, texts, style=_BOX)


def _part_html(part: dict[str, Any]) -> Html:
    match part["kind"]:
        case "figure":
            source = f"data:{part['type']};base64,{part['data']}"
            style = "display:block;max-width:100%;height:auto;margin:8px 0;border-radius:4px;background:#fff"
            return tag("img", src=source, alt="figure", width=part["width"], height=part["height"], style=style)
        case "table":
            return table_html(part)
        case "markdown":
            return markdown(part["text"])
        case "note":
            return tag("div", part["text"], style=f"{QUIET};font-size:12px")
    tint = ";background:rgba(229,83,75,.08);white-space:pre-wrap" * (part["kind"] == "error")
    return tag("pre", part["text"], style=f"{PRE};max-height:24em;border-top:{EDGE}{tint}")


def _block_text(block: Block) -> str:
    lines = [block["prose"]] if block["prose"] else []
    if "code" in block:
        lines.append(f"Step {block['number']} ({block['status']})")
        lines.append(textwrap.indent(clip(block["code"], _PLAIN_CHARS), "  > ", lambda line: True))
        for part in block["outputs"]:
            text = f"[figure, {part['width']} x {part['height']}]" if part["kind"] == "figure" else part["text"]
            lines.append(textwrap.indent(clip(text, _PLAIN_CHARS), "  "))
    return plain("\n".join(lines))
