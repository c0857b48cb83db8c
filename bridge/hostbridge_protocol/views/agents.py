"""One agent: its task, its cells with their outputs and figures, and its answer."""

import re
import time
from typing import Any

from ..text import clip, plain
from .frames import table_html, table_of
from .markup import CLIPPED, QUIET, ROW, Bundle, Html, badge, block, card, fold, quiet, tag, usage_text
from .tree import as_of

_BASE64 = re.compile(r"[A-Za-z0-9+/=\s]+")


def agent_bundle(agent: dict[str, Any]) -> Bundle:
    lines = [f"Child {agent['name']} · {agent['status']} · {agent['model']} · {usage_text(agent['usage'])}"]
    for cell in agent["cells"]:
        lines += [f">>> {cell['code']}", *(clip(output_text(output), 2000) for output in cell["outputs"])]
    moment = [as_of({"at": time.time()})] if agent["status"] in ("queued", "running") else []
    html = card(agent_html(agent), [quiet(line) for line in moment])
    return {"text/plain": plain("\n".join([*lines, *moment, agent["outcome"]])), "text/html": html}


def agent_html(agent: dict[str, Any], is_open: bool = True) -> list[object]:
    facts = tag("span", f"{agent['model']} · {usage_text(agent['usage'])}", style=QUIET)
    return [
        tag(
            "div",
            tag("b", agent["name"]),
            badge(agent["status"]),
            tag("span", style=CLIPPED),
            facts,
            style=f"{ROW};flex-wrap:wrap;row-gap:0",
        ),
        tag("div", clip(agent["prompt"], 2000), style=f"{QUIET};white-space:pre-wrap"),
        [
            fold(
                [f"Cell {cell['number']} ", badge(cell["status"])],
                block(cell["code"], "running"),
                [_output(output) for output in cell["outputs"]],
                is_open=is_open,
            )
            for cell in agent["cells"]
        ],
        bool(agent["outcome"]) and block(agent["outcome"], agent["status"]),
    ]


def output_text(output: dict[str, Any]) -> str:
    """A notebook output as text."""
    if output["output_type"] == "stream":
        return str(output["text"])
    if output["output_type"] == "error":
        return "\n".join(output["traceback"])
    return str(output["data"].get("text/plain", f"[{', '.join(output['data'])}]"))


def picture(output: dict[str, Any]) -> tuple[str, str] | None:
    """The type and base64 of an output's figure. Only raster ones count: SVG can carry scripts."""
    for kind in ("image/png", "image/jpeg"):
        data = output.get("data", {}).get(kind)
        if isinstance(data, str) and _BASE64.fullmatch(data):
            return kind, "".join(data.split())
    return None


def _output(output: dict[str, Any]) -> Html:
    # An agent's HTML and JavaScript are never passed on; its plain text stands in for them.
    if figure := picture(output):
        return tag(
            "img",
            src="data:{};base64,{}".format(*figure),
            alt="figure",
            style="max-width:100%;background:#fff",
        )
    if table := table_of(output):
        return table_html(table)
    return block(clip(output_text(output), 8000), "error" if output["output_type"] == "error" else "")
