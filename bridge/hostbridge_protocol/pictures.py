"""The images that an agent's cell displays. Its runtime makes them fit for a model, and the host only checks that."""

import base64
import importlib
import io
import struct
from typing import Any

from .attachments import encoded
from .errors import describe
from .text import one_line

TYPES = ("image/png", "image/jpeg", "image/gif", "image/webp")
EVENT = "image"  # the kind of a request's event that has the `data` of an image to display
MOST_BYTES = 3_750_000  # 5 MB as base64, which is the lowest of the large providers' limits
LONGEST_SIDE = 8000

_MOST_CHUNKS = 100_000


def media_type(data: bytes) -> str | None:
    starts: Any = (b"\x89PNG\r\n\x1a\n", b"\xff\xd8\xff", (b"GIF87a", b"GIF89a"))
    if data.startswith(b"RIFF") and data[8:12] == b"WEBP":
        return "image/webp"
    return next((kind for kind, start in zip(TYPES, starts, strict=False) if data.startswith(start)), None)


def is_whole(data: bytes) -> bool:
    """By its headers and its end alone."""
    match media_type(data):
        case "image/png":
            return _png_is_whole(data)
        case "image/jpeg":
            return data.rstrip(b"\0").endswith(b"\xff\xd9")
        case "image/gif":
            return data.endswith(b"\0;")
        case "image/webp":
            return int.from_bytes(data[4:8], "little") + 8 == len(data)
    return False


def _png_is_whole(data: bytes) -> bool:
    at, kinds = 8, list[bytes]()
    while at + 12 <= len(data) and len(kinds) < _MOST_CHUNKS:
        length, kind = struct.unpack_from(">I4s", data, at)
        at += 12 + length
        kinds.append(kind)
    return at == len(data) and kinds[:1] == [b"IHDR"] and kinds[-1] == b"IEND" and b"IDAT" in kinds


def bundle_of(data: bytes) -> dict[str, Any]:
    """The display of an image file's bytes."""
    return {"text/plain": "<Image>", media_type(data) or TYPES[0]: data}


def fitted(bundle: dict[str, Any]) -> dict[str, Any]:
    """The display with one raster image at most, as base64 and scaled down. If it cannot be, its text says why."""
    kinds = [kind for kind in TYPES if kind in bundle]
    if not kinds:
        return bundle
    rest = {kind: value for kind, value in bundle.items() if kind not in TYPES}
    given = bundle[kinds[0]]
    try:
        data = _fit(base64.b64decode(given) if isinstance(given, str) else bytes(given))
    except Exception as error:
        why = one_line(str(error) if type(error) is ValueError else describe(error), 300)
        why = why.replace("an attachment", "an image")
        return rest | {"text/plain": f"{rest.get('text/plain', '')}\n[This image is not shown: {why}]".lstrip()}
    return rest | {str(media_type(data)): base64.b64encode(data).decode()}


def _fit(data: bytes) -> bytes:
    (data,) = encoded([data])
    if media_type(data) is None:
        raise ValueError("it is no PNG, JPEG, GIF or WebP image")
    try:
        library = importlib.import_module("PIL.Image")
    except ImportError:  # then the host leaves it out, if it is too large or cut short
        return data
    image = library.open(io.BytesIO(data))
    image.load()
    if len(data) > MOST_BYTES or not is_whole(data):  # noise that grew as it was scaled, or bytes after its end
        image.convert("RGB").save(file := io.BytesIO(), format="jpeg")
        return file.getvalue()
    return data
