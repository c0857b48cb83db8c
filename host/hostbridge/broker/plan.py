"""A Plan: the sealed part of the table that one caller may use. It can be narrowed and never widened."""

import fnmatch
import hashlib
import json
from collections.abc import Iterable, Mapping
from functools import cached_property
from types import MappingProxyType

from .handler import Handler


def granted(name: str, grants: Iterable[str]) -> bool:
    """A grant is a type, or a pattern such as `files.*`."""
    return any(fnmatch.fnmatchcase(name, grant) for grant in grants)


class Plan:
    def __init__(self, handlers: Mapping[str, Handler], max_calls: int | None = None) -> None:
        self.handlers = MappingProxyType(dict(handlers))
        self.max_calls = max_calls
        self._narrowed: dict[object, Plan] = {}

    def narrow(self, grants: Iterable[str], max_calls: int | None = None, never: Iterable[str] = ()) -> "Plan":
        """What `grants` names and `never` does not. Every Run asks for the same, so the answer is kept."""
        key = grants, never, _ = tuple(grants), tuple(never), max_calls
        if key not in self._narrowed:
            limits = [limit for limit in (self.max_calls, max_calls) if limit is not None]
            names = (name for name in self.handlers if granted(name, grants) and not granted(name, never))
            self._narrowed[key] = Plan({name: self.handlers[name] for name in names}, min(limits, default=None))
        return self._narrowed[key]

    @cached_property
    def sha256(self) -> str:
        terms = {
            name: [entry.effect, entry.approval, entry.timeout_s, entry.max_calls]
            for name, entry in self.handlers.items()
        }
        return hashlib.sha256(json.dumps([terms, self.max_calls], sort_keys=True).encode()).hexdigest()
