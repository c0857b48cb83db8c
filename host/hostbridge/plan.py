"""A Plan: the sealed part of the table that one caller may use. It can be narrowed and never widened."""

import fnmatch
import hashlib
import json
from collections.abc import Iterable, Mapping
from functools import cached_property
from types import MappingProxyType

from .table import Handler


def granted(name: str, grants: Iterable[str]) -> bool:
    """A grant is a type, or a pattern such as `files.*`."""
    return any(fnmatch.fnmatchcase(name, grant) for grant in grants)


class Plan:
    def __init__(self, handlers: Mapping[str, Handler], max_calls: int | None = None) -> None:
        self.handlers = MappingProxyType(dict(handlers))
        self.max_calls = max_calls

    def narrow(self, grants: Iterable[str], max_calls: int | None = None) -> "Plan":
        grants = list(grants)
        limits = [limit for limit in (self.max_calls, max_calls) if limit is not None]
        handlers = {name: entry for name, entry in self.handlers.items() if granted(name, grants)}
        return Plan(handlers, min(limits, default=None))

    def without(self, names: Iterable[str]) -> "Plan":
        names = list(names)
        return Plan({name: entry for name, entry in self.handlers.items() if not granted(name, names)}, self.max_calls)

    @cached_property
    def sha256(self) -> str:
        terms = {
            name: [entry.effect, entry.approval, entry.timeout_s, entry.max_calls]
            for name, entry in self.handlers.items()
        }
        return hashlib.sha256(json.dumps([terms, self.max_calls], sort_keys=True).encode()).hexdigest()
