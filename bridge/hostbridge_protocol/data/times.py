"""Dates, times and their zones."""

import datetime as dt
import re
from collections.abc import Callable
from typing import Any

from .nodes import UnfitError, expect, library, node

ZONE_NAME = re.compile(r"[\w+-]{1,40}(/[\w+-]{1,40}){0,3}", re.ASCII)
_HINT = "convert it to UTC or to a zoneinfo.ZoneInfo"


def encode(value: Any) -> Any:
    if type(value) is dt.date:
        return node("date", value.isoformat())
    if type(value) is dt.timedelta:
        return node("timedelta", value.days, value.seconds, value.microseconds)
    if isinstance(value, dt.tzinfo):
        return zone(value)
    fold = value.fold
    if (standard := _standard(value.tzinfo)) is not value.tzinfo:
        # pytz tells the two readings of a repeated hour apart by the zone object, and not by `fold`.
        folds = [n for n in (fold, 1 - fold) if value.replace(tzinfo=standard, fold=n).utcoffset() == value.utcoffset()]
        if not folds:
            raise UnfitError("a time whose offset is not that of its zone", _HINT)
        fold = folds[0]
    return node(type(value).__name__, value.replace(tzinfo=None).isoformat(), fold, zone(standard))


def zone(given: dt.tzinfo | None) -> Any:
    standard: Any = _standard(given)
    if standard is None:
        return None
    if type(standard) is dt.timezone:
        offset, *name = standard.__getinitargs__()  # type: ignore[attr-defined]
        return node("offset", encode(offset), *name)
    return node("zone", standard.key)


def _standard(given: Any) -> Any:
    """The standard library's zone for one of pytz or dateutil."""
    if given is None or type(given) is dt.timezone:
        return given
    package, kind = type(given).__module__.partition(".")[0], type(given).__name__
    if package in ("pytz", "dateutil") and kind in ("UTC", "tzutc", "tzoffset", "_FixedOffset"):
        return dt.timezone(given.utcoffset(None))
    name = getattr(given, {"zoneinfo": "key", "pytz": "zone", "dateutil": "_filename"}.get(package, ""), None)
    if not name or not ZONE_NAME.fullmatch(name := name.rpartition("zoneinfo/")[2]):
        raise UnfitError(f"in a time zone of type {kind} with no IANA name", _HINT)
    return given if package == "zoneinfo" else _named(name)


def _named(name: str) -> Any:
    expect(ZONE_NAME.fullmatch(name), "a time zone has no proper name")
    return library("zoneinfo").ZoneInfo(name)


DECODERS: dict[str, Callable[..., Any]] = {
    "date": dt.date.fromisoformat,
    "datetime": lambda text, fold, tz: dt.datetime.fromisoformat(text).replace(fold=fold, tzinfo=tz),
    "time": lambda text, fold, tz: dt.time.fromisoformat(text).replace(fold=fold, tzinfo=tz),
    "timedelta": dt.timedelta,
    "offset": dt.timezone,
    "zone": _named,
}
