"""A cell's outputs as a person would see them, in text."""

import re

from hostbridge_protocol.text import clip, plain
from hostbridge_protocol.views.agents import output_text

from ..records.cells import Cell, Output

# These objects' plain text is only the name of their class.
_RICH_TEXT = ("text/markdown", "text/latex", "text/html", "application/json")
# A progress bar redraws its line after a carriage return.
_OVERWRITTEN = re.compile(r"^[^\n]*\r(?=[^\r\n])", re.MULTILINE)


def screen(cell: Cell, limit: int) -> str:
    text = ""
    for output in cell.outputs:
        is_stream = output["output_type"] == "stream"
        text += _text(output) if is_stream else "\n" * (text[-1:] not in "\n") + _text(output) + "\n"
    if "\r" in text:
        text = re.sub(r"\r+(?=\n|\Z)", "", _OVERWRITTEN.sub("", text))
    if cell.error and not any(output["output_type"] == "error" for output in cell.outputs):
        text += f"\n{cell.error.type}: {cell.error.message}"
    return clip(plain(text).rstrip().lstrip("\n"), limit)


def _text(output: Output) -> str:
    text, data = output_text(output), output.get("data", {})
    if text.startswith(("<IPython.", "[")) and text.endswith((" object>", f"{', '.join(data)}]")):
        return next((str(data[kind]) for kind in _RICH_TEXT if kind in data), text)
    return text
