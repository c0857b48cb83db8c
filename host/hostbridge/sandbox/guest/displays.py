"""`display` in an agent's guest, for skills and models that were written for a kernel: plain text, and images."""

import builtins
import os
import sys
import types
from pathlib import Path
from typing import Any

from hostbridge_protocol import pictures
from hostbridge_protocol.envelopes import Envelope

_shown: list[dict[str, str]] = []
_room = _left = 0


class Image:
    """An image file's bytes, or its path."""

    def __init__(self, data: Any = None, url: None = None, filename: Any = None, **_: Any) -> None:
        source = data if filename is None else filename
        self.data = Path(source).read_bytes() if isinstance(source, str | os.PathLike) else bytes(source)

    def __repr__(self) -> str:
        return "<Image>"


def display(*items: Any, raw: bool = False, **_: Any) -> None:
    for item in items:
        if isinstance(item, bytes | bytearray) and pictures.media_type(bytes(item[:16])):
            item = Image(item)
        if raw and any(kind in item for kind in pictures.TYPES):
            _show(item)
        elif not show_if_image(item):
            print(item.get("text/plain", "") if raw else repr(item))


def show_if_image(item: Any) -> bool:
    data = item.data if isinstance(item, Image) else None
    for method in ("_repr_png_", "_repr_jpeg_"):
        if data is None and hasattr(type(item), method):
            data = getattr(item, method)()
    if data is not None:
        _show(pictures.bundle_of(data) if isinstance(data, bytes) else {"text/plain": "<Image>", "image/png": data})
    return data is not None


def show_event(event: Envelope) -> None:
    if _room and event.get("kind") == pictures.EVENT:
        _show(pictures.bundle_of(event["data"]))


def install(room: int) -> None:
    """A cell's images go with its report, in which they may take `room` bytes."""
    global _room, _left
    _room = _left = room
    package, module = types.ModuleType("IPython"), types.ModuleType("IPython.display")
    vars(module).update(display=display, Image=Image)
    vars(builtins)["display"] = display
    vars(package).update(display=module, get_ipython=lambda: None)
    sys.modules.update({"IPython": package, "IPython.display": module})


def take() -> list[dict[str, str]]:
    global _shown, _left
    shown, _shown, _left = _shown, [], _room
    return shown


def _show(bundle: dict[str, Any]) -> None:
    global _left
    fitted = pictures.fitted(bundle)
    bundle = {kind: str(fitted[kind]) for kind in ("text/plain", *pictures.TYPES) if kind in fitted}
    if (size := 100 + sum(map(len, bundle.values()))) > _left:
        print(f"[This image is not shown: the images of one cell may take {_room * 3 // 4:,} bytes.]")
    else:
        _left -= size
        _shown.append(bundle)
