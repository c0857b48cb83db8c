"""Images for a model call. They are read, drawn and scaled here, in the runtime that has them."""

import importlib
import io
import os
from pathlib import Path
from typing import Any

_LONGEST_SIDE = 2000  # providers scale a larger one down, or refuse it
_MOST_PIXELS = 100_000_000
_MOST_BYTES = 3_500_000


def encoded(attachments: Any) -> list[bytes]:
    """Each is a path, an image's bytes, a matplotlib figure or a PIL image."""
    return [_scaled(_bytes(one)) for one in (attachments if isinstance(attachments, list | tuple) else [attachments])]


def _bytes(attachment: Any) -> bytes:
    if isinstance(attachment, str | os.PathLike):
        return _read(Path(attachment).expanduser().absolute())
    if isinstance(attachment, bytes | bytearray):
        return bytes(attachment)
    figure = getattr(attachment, "figure", attachment)  # of the axes that pandas' `plot` returns
    save = getattr(figure, "savefig", None) or getattr(attachment, "save", None)
    if save is None:
        raise TypeError(f"an attachment is a path, bytes, a figure or a PIL image, not a {type(attachment).__name__}")
    save(file := io.BytesIO(), format="png")
    return file.getvalue()


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        advice = "a string in `attachments` is the path of an image file, and text goes in the prompt"
        raise type(error)(f"cannot read the attachment {str(path)[:300]}: {error.strerror}; {advice}") from None


def _scaled(data: bytes) -> bytes:
    try:
        image = importlib.import_module("PIL.Image").open(io.BytesIO(data))
    except (ImportError, OSError):  # then it goes as it is, and the host says if it is no image
        return data
    if image.width * image.height > _MOST_PIXELS:
        raise ValueError(f"an attachment may have {_MOST_PIXELS:,} pixels, and this one is {image.size}")
    if max(image.size) <= _LONGEST_SIDE and len(data) <= _MOST_BYTES and image.format in ("PNG", "JPEG", "GIF", "WEBP"):
        return data
    is_photo = image.format == "JPEG" or len(data) > _MOST_BYTES
    image = importlib.import_module("PIL.ImageOps").exif_transpose(image)
    image.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
    image.convert("RGB" if is_photo else "RGBA").save(file := io.BytesIO(), format="jpeg" if is_photo else "png")
    return file.getvalue()
