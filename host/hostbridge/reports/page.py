"""A recorded session as one page that needs no script and no network."""

import collections
from typing import Any

from hostbridge_protocol.text import one_line
from hostbridge_protocol.views.agents import agent_html
from hostbridge_protocol.views.markup import (
    CLIPPED,
    ROW,
    Html,
    badge,
    card,
    colour,
    fold,
    quiet,
    tag,
    usage_text,
)

from ..store.history import History
from . import answers
from .export import in_tree_order

Shown = dict[str, Any]  # an agent, a cell or a call, as the protocol's views take it

_HEAD = Html(
    '<meta charset="utf-8"><meta name="viewport" content="width=device-width">'
    '<meta http-equiv="Content-Security-Policy" '
    """content="default-src 'none'; style-src 'unsafe-inline'; img-src data:">"""
    "<style>:root{color-scheme:light dark}body{font:14px/1.5 system-ui,sans-serif;max-width:1006px;margin:2em auto;"
    "padding:0 1em}h1{font-size:20px}h2{font-size:16px;margin-top:1.6em}</style>"
)


def render(history: History, session_id: str) -> str:
    session = history.session(session_id)
    calls: dict[str, list[Shown]] = collections.defaultdict(list)
    for call in history.model_calls(session_id):
        calls[call.agent_id].append({"started": call.started, "ended": call.ended})
    agents = in_tree_order(history.agents(session_id))
    rows = [(depth, agent, answers.view(history, session_id, agent)) for depth, agent in agents]
    rows = [row for row in rows if row[1].spec or row[2]["cells"] or calls[row[1].id]]
    spans = [(view, depth, calls[agent.id], view["cells"]) for depth, agent, view in rows]
    moments = [
        time for *_, own, cells in spans for item in (*own, *cells) for time in (item["started"], item["ended"]) if time
    ]
    start, length = min(moments, default=0), max(moments, default=0) - min(moments, default=0) or 1
    body = tag(
        "body",
        tag("h1", f"Session {session_id} ", badge(session.status)),
        tag("p", f"{session.agent_count:,} agents · {usage_text(session.usage.to_dict())} · {length:.1f} s"),
        tag("h2", "Timeline"),
        card(
            [_lane(view, depth, own, cells, start, length) for view, depth, own, cells in spans],
            tag(
                "div",
                _key("running", "model call"),
                _key("ok", "cell"),
                _key("error", "failed cell"),
                style=ROW,
            ),
        ),
        tag("h2", "Tree"),
        [_branch(depth, view, is_open=len(rows) <= 3) for depth, _, view in rows],
    )
    head = tag("head", _HEAD, tag("title", f"hostbridge {session_id}"))
    return f"<!doctype html>\n{tag('html', head, body, lang='en')}\n"


def _lane(view: Shown, depth: int, calls: list[Shown], cells: list[Shown], start: float, length: float) -> Html:
    def bar(item: Shown, tone: str, title: str) -> Html:
        seconds = (item["ended"] or start + length) - item["started"]
        place = f"left:{100 * (item['started'] - start) / length:.2f}%;width:{100 * seconds / length:.2f}%"
        style = f"position:absolute;{place};min-width:2px;height:10px;border-radius:2px;background:{colour(tone)}"
        return tag("span", style=style, title=f"{title}: {seconds:.2f} s")

    bars = [bar(call, "running", "model call") for call in calls]
    bars += [bar(cell, "ok" if cell["status"] == "ok" else "error", f"cell {cell['number']}") for cell in cells]
    name = tag(
        "span",
        view["name"],
        style=f"{CLIPPED};flex:0 0 150px;box-sizing:border-box;padding-left:{12 * depth}px",
    )
    return tag("div", name, tag("span", bars, style="flex:1;position:relative;height:10px"), style=ROW)


def _key(tone: str, label: str) -> Html:
    return quiet(tag("span", "■ ", style=f"color:{colour(tone)}"), label)


def _branch(depth: int, view: Shown, is_open: bool) -> Html:
    summary = [tag("b", view["name"]), " ", badge(view["status"]), " ", quiet(one_line(view["outcome"], 90))]
    return tag("div", fold(summary, card(agent_html(view)), is_open=is_open), style=f"margin-left:{24 * depth}px")
