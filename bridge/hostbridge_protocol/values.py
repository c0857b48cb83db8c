"""Values on the wire: JSON with exact integers, plus bytes that travel beside it as buffers."""

import base64
import json
import math
import re
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from .errors import HostError

MAX_DEPTH = 200
MAX_MESSAGE_BYTES = 1 << 30
_MAX_INT = 10**4300
_HINTS = {
    **dict.fromkeys(("date", "datetime", "time", "Timestamp"), "use .isoformat()"),
    **dict.fromkeys(("datetime64", "Decimal"), "use str() of it"),
    **dict.fromkeys(("Series", "DataFrame"), "use .to_dict()"),
    "PosixPath": "use .read_text() or .read_bytes()",
}

Path = list[str | int]
Packed = tuple[bytes, list[bytes]]
Convert = Callable[[Any], Any]


class UnsendableError(TypeError):
    """A value that the wire cannot carry exactly."""


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not JSON")


# A cycle ends as a RecursionError, which the slow path explains; tracking ids would tax every message.
_encode = json.JSONEncoder(check_circular=False, allow_nan=False, separators=(",", ":")).encode
_decode = json.JSONDecoder(parse_constant=_refuse_constant).raw_decode
# What JSON makes of a key that is not text. Only such a key can come out the same as another.
_OTHER_KEY = re.compile(r'"(?:-?\d[\d.e+-]*|true|false|null)":')
# How such a key ends. Looking for that first is quicker: it stops at each colon, where the above stops at each quote.
_OTHER_KEYS_END = re.compile(r':(?<=[0-9el]":)(?:(?<=[0-9]":)|(?<="true":)|(?<="false":)|(?<="null":))')
_CHARS_FOR_A_VALUE = 1024  # searching this much text takes about as long as looking at one value


def _refuse_repeats(pairs: list[tuple[str, Any]]) -> None:
    if len(dict(pairs)) < len(pairs):
        raise ValueError("two keys are the same")


def _only_text_keys(data: dict[str, Any], most_values: int) -> bool:
    """Spares a few long texts the search. False also if there are too many values to look at."""
    values: list[Any] = [data]
    for value in values:
        if isinstance(value, dict | list | tuple):
            if len(values) + len(value) > most_values:
                return False
            if isinstance(value, dict) and not all(isinstance(key, str) for key in value):
                return False
            values += value.values() if isinstance(value, dict) else value
    return True


def pack(data: dict[str, Any], convert: Convert | None = None) -> Packed:
    """Encode an envelope. Bytes move to buffers, and `buffer_paths` says where each one belongs.

    `convert` may turn an object that the wire would refuse into one that it takes, or else return it.
    """
    try:
        text = _encode(data)
        cleared = len(text) > _CHARS_FOR_A_VALUE and _only_text_keys(data, len(text) // _CHARS_FOR_A_VALUE)
        if not cleared and _OTHER_KEYS_END.search(text) and _OTHER_KEY.search(text):
            json.loads(text, object_pairs_hook=_refuse_repeats)
        return text.encode(), []
    except (TypeError, ValueError, RecursionError):
        found: list[tuple[Path, bytes]] = []
        plain = _lift(data, [], found, convert)
    if found:
        plain["buffer_paths"] = [path for path, _ in found]
    return _encode(plain).encode(), [buffer for _, buffer in found]


def exact_json(value: Any) -> str | None:
    """Its JSON, unless it has none or a key in it may have been something other than text."""
    try:
        text = _encode(value)
    except (TypeError, ValueError, RecursionError):
        return None
    return None if may_have_changed_keys(text) else text


def may_have_changed_keys(text: str) -> bool:
    return bool(_OTHER_KEYS_END.search(text) and _OTHER_KEY.search(text))


def loads(text: bytes) -> dict[str, Any]:
    """Decode one JSON object from a peer that may be broken."""
    try:
        data, end = _decode(source := text.decode().strip())
    except RecursionError:
        raise HostError("the message is nested too deeply", "too_large") from None
    except ValueError as error:
        raise HostError(f"the message is not JSON: {error}", "protocol_error") from None
    if type(data) is not dict or end != len(source):
        raise HostError("the message is not a JSON object", "protocol_error")
    return data


def restore(data: dict[str, Any], buffers: Sequence[bytes]) -> dict[str, Any]:
    """Put `buffers` back where the envelope's `buffer_paths` says."""
    if not buffers and "buffer_paths" not in data:
        return data
    try:
        for (*parents, last), buffer in zip(data.pop("buffer_paths"), buffers, strict=True):
            place = data
            for key in parents:
                place = place[key]
            place[last] = buffer
    except (LookupError, TypeError, ValueError):
        raise HostError("buffer_paths does not match the message's buffers", "protocol_error") from None
    return data


def unpack(text: bytes, buffers: Sequence[bytes] = ()) -> dict[str, Any]:
    return restore(loads(text), buffers)


def size(packed: Packed) -> int:
    text, buffers = packed
    return len(text) + sum(map(len, buffers)) if buffers else len(text)


def printable(value: Any, indent: int | None = None) -> str:
    """JSON text for people and files, in which bytes appear as `{"$base64": ...}`."""
    return json.dumps(value, indent=indent, default=lambda raw: {"$base64": base64.b64encode(raw).decode()})


def _lift(value: Any, path: Path, found: list[tuple[Path, bytes]], convert: Convert | None) -> Any:
    """Copy `value` with its bytes moved to `found`; raise at the first thing that JSON would change."""
    if value is None or isinstance(value, str):
        return value
    if isinstance(value, int):
        return value if abs(value) < _MAX_INT else _refuse("an int of more than 4,300 digits", path)
    if isinstance(value, float):
        return value if math.isfinite(value) else _refuse(f"the float {value}", path)
    if isinstance(value, bytes | bytearray | memoryview):
        found.append((path, bytes(value)))
        return None
    if len(path) > MAX_DEPTH:
        _refuse(f"circular or nested more than {MAX_DEPTH} deep", path[:4])
    if isinstance(value, dict):
        pairs = ((_key(key, path, convert), item) for key, item in value.items())
        lifted = {key: _lift(item, [*path, key], found, convert) for key, item in pairs}
        return lifted if len(lifted) == len(value) else _refuse("a dict with two keys that are the same as text", path)
    if isinstance(value, list | tuple):
        return [_lift(item, [*path, index], found, convert) for index, item in enumerate(value)]
    if hasattr(type(value), "__host_value__"):
        return _lift(value.__host_value__(), path, found, convert)
    if convert and (converted := convert(value)) is not value:
        return _lift(converted, path, found, convert)
    return _refuse(f"of type {type(value).__name__}", path)


def _key(key: Any, path: Path, convert: Convert | None) -> str:
    if isinstance(key, str):
        return key
    if key is None or isinstance(key, int | float):
        return _encode(_lift(key, path, [], None))
    if convert:
        return _key(convert(key), path, None)
    return _refuse(f"a dict with a key of type {type(key).__name__}", path)


def _refuse(what: str, path: Path) -> NoReturn:
    place = f"{path[0]}{''.join(f'[{key!r}]' for key in path[1:])}" if path else "the value"
    hint = _HINTS.get(what.removeprefix("of type "), "use None, bool, int, finite float, str, bytes, list or dict")
    raise UnsendableError(f"{place} is {what}, which cannot cross the bridge; {hint}") from None
