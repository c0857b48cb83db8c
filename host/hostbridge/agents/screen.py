"""A cell's outputs as a person would see them: its text, and its pictures."""

import base64
import collections
import re

from hostbridge_protocol.pictures import LONGEST_SIDE, MOST_BYTES, TYPES, is_whole, media_type
from hostbridge_protocol.text import clip, plain
from hostbridge_protocol.views.agents import output_text

from ..models.ledger import ADVICE
from ..records.cells import Cell, Output
from ..records.messages import Image
from ..records.pixels import dimensions

MOST_PICTURES = 8

# These objects' plain text is only the name of their class.
_RICH_TEXT = ("text/markdown", "text/latex", "text/html", "application/json")
# A progress bar redraws its line after a carriage return.
_OVERWRITTEN = re.compile(r"^[^\n]*\r(?=[^\r\n])", re.MULTILINE)


def screen(cell: Cell, limit: int) -> str:
    text = ""
    outputs = cell.outputs
    if sum(len(output.get("text", "")) for output in outputs) > limit:
        # The end of a long stream comes after the value or the error, which must not be cut away with its middle.
        outputs = sorted(outputs, key=lambda output: output["output_type"] in ("execute_result", "error"))
    for output in outputs:
        is_stream = output["output_type"] == "stream"
        text += _text(output) if is_stream else "\n" * (text[-1:] not in "\n") + _text(output) + "\n"
    if "\r" in text:
        text = re.sub(r"\r+(?=\n|\Z)", "", _OVERWRITTEN.sub("", text))
    if cell.error and not any(output["output_type"] == "error" for output in cell.outputs):
        text += f"\n{cell.error.type}: {cell.error.message}"
    text = ADVICE.sub(r"You cannot raise it. Tell your user, who can set budget.\1 and have you go on", text)
    notes = (f"\n[Images that you are not shown: {count:,} {why}.]" for why, count in _sorted(cell)[1].items())
    return (clip(plain(text).rstrip().lstrip("\n"), limit) + "".join(notes)).lstrip("\n")


def pictures(cell: Cell) -> list[Image]:
    """Those that a model is sent. `screen` tells it of the others."""
    return _sorted(cell)[0]


def _sorted(cell: Cell) -> tuple[list[Image], collections.Counter[str]]:
    """The images to send, and how many are left out for each reason."""
    images: list[Image] = []
    left_out: collections.Counter[str] = collections.Counter()
    for bundle in (output["data"] for output in cell.outputs if "data" in output):
        if (text := next((bundle[kind] for kind in TYPES if kind in bundle), None)) is None:
            if "image/svg+xml" in bundle:
                left_out["in SVG; display a PNG instead"] += 1
        elif len(images) >= MOST_PICTURES:
            left_out[f"past the first {MOST_PICTURES} of this cell"] += 1
        elif isinstance(image := _checked(text), str):
            left_out[image] += 1
        elif image not in images:
            images.append(image)
    return images, left_out


def _checked(text: object) -> Image | str:
    """The image, or what is wrong with it. Only its headers are read."""
    too_large = f"of more than {MOST_BYTES:,} bytes or {LONGEST_SIDE:,} pixels a side"
    if isinstance(text, str) and len(text) > 2 * MOST_BYTES:
        return too_large
    try:
        data = base64.b64decode(text) if isinstance(text, str) else b""
    except ValueError:
        data = b""
    kind, size = media_type(data), dimensions(data)
    if not (kind and size and min(size) and is_whole(data)):
        return "cut short, or not PNG, JPEG, GIF or WebP"
    return too_large if len(data) > MOST_BYTES or max(size) > LONGEST_SIDE else Image(kind, data)


def _text(output: Output) -> str:
    text, data = output_text(output), output.get("data", {})
    if text.startswith(("<IPython.", "[")) and text.endswith((" object>", f"{', '.join(data)}]")):
        return next((str(data[kind]) for kind in _RICH_TEXT if kind in data), text)
    return text
