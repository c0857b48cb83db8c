"""An agent's outputs, cut down to bounded parts that hold no markup: text, Markdown, tables and raster figures."""

import base64
import binascii
import re
from collections.abc import Sequence
from typing import Any

from hostbridge_protocol.text import clip, plain
from hostbridge_protocol.views.agents import output_text, picture
from hostbridge_protocol.views.frames import table_of

from ..records.cells import Output
from ..records.pixels import dimensions

Part = dict[str, Any]

_MOST_PARTS = 24
_TEXT_CHARS, _ALL_TEXT_CHARS = 6000, 24_000
_LAST_LINES, _LAST_CHARS = 12, 1500
_MOST_PIXELS = 40_000_000
_OVERWRITTEN = re.compile(r"^[^\n]*\r(?=[^\r\n])", re.MULTILINE)  # by a progress bar


def parts(outputs: Sequence[Output], figure_bytes: int, running: bool = False) -> list[Part]:
    """Figures take up to `figure_bytes` together. Of a cell that is `running`, only the latest lines are kept."""
    found: list[Part] = []
    for output in outputs:
        last, data = found[-1] if found else {}, output.get("data", {})
        if len(found) >= _MOST_PARTS and output["output_type"] != "error":
            if "more" not in last:
                found.append(last := {"kind": "note", "more": 0})
            last["more"] += 1
            last["text"] = f"… and {last['more']:,} more outputs"
        elif figure := picture(output):
            found.append(part := _figure(*figure, figure_bytes))
            figure_bytes -= len(part.get("data", ""))
        elif table := table_of(output):
            found.append({"kind": "table", **table, "text": _text(output_text(output), _TEXT_CHARS)})
        elif isinstance(data.get("text/markdown"), str):
            found.append({"kind": "markdown", "text": clip(data["text/markdown"], _TEXT_CHARS)})
        elif output["output_type"] == "error":
            found.append({"kind": "error", "text": _text(output_text(output), _TEXT_CHARS)})
        else:
            text = output_text(output) + "\n" * (output["output_type"] != "stream")
            if last.get("kind") != "text":
                found.append(last := {"kind": "text", "pieces": []})
            last["pieces"].append(text)
    texts = [part for part in found if part["kind"] == "text"]
    for part in texts:
        text = "".join(part.pop("pieces"))
        part["text"] = _latest(text) if running else _text(text, min(_TEXT_CHARS, _ALL_TEXT_CHARS // len(texts)))
    return [part for part in found if part["kind"] == "figure" or part["text"].strip() or part["kind"] == "table"]


def _figure(media_type: str, data: str, room: int) -> Part:
    try:
        size = dimensions(base64.b64decode(data)) if len(data) <= room else None
    except binascii.Error:
        size = None
    if size is None or size[0] * size[1] > _MOST_PIXELS:
        return {"kind": "note", "text": f"A figure of {len(data) * 3 // 4:,} bytes is too large or cannot be read."}
    return {"kind": "figure", "type": media_type, "data": data, "width": size[0], "height": size[1]}


def _text(text: str, limit: int) -> str:
    return clip(_on_screen(clip(text, 16 * limit)), limit)


def _latest(text: str) -> str:
    lines = _on_screen(text[-16 * _LAST_CHARS :])[-_LAST_CHARS:].split("\n")
    return "\n".join(["…", *lines[-_LAST_LINES:]] if len(lines) > _LAST_LINES else lines)


def _on_screen(text: str) -> str:
    return plain(_OVERWRITTEN.sub("", text).replace("\r", "")).strip("\n")
