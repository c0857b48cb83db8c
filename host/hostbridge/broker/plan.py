"""A Plan: the sealed part of the table that one caller may use. It can be narrowed and never widened."""

import fnmatch
import hashlib
import json
from collections.abc import Iterable, Mapping
from functools import cached_property
from types import MappingProxyType

from .caller import Audience
from .handler import Handler


def granted(name: str, grants: Iterable[str]) -> bool:
    """A grant is a type, or a pattern such as `files.*`."""
    return any(fnmatch.fnmatchcase(name, grant) for grant in grants)


class Plan:
    def __init__(self, handlers: Mapping[str, Handler], max_calls: int | None = None) -> None:
        self.handlers = MappingProxyType(dict(handlers))
        self.max_calls = max_calls
        self._narrowed: dict[object, Plan] = {}

    def narrow(
        self, grants: Iterable[str], max_calls: int | None = None, audiences: frozenset[Audience] | None = None
    ) -> "Plan":
        """What `grants` names, of what is meant for `audiences`. Every Run asks for the same, so the answer is kept."""
        key = grants, _, _ = tuple(grants), audiences, max_calls
        if key not in self._narrowed:
            limits = [limit for limit in (self.max_calls, max_calls) if limit is not None]
            kept = {
                name: entry
                for name, entry in self.handlers.items()
                if granted(name, grants) and (audiences is None or entry.audience in audiences)
            }
            self._narrowed[key] = Plan(kept, min(limits, default=None))
        return self._narrowed[key]

    @cached_property
    def sha256(self) -> str:
        terms = {
            name: [entry.effect, entry.approval, entry.timeout_s, entry.max_calls]
            for name, entry in self.handlers.items()
        }
        return hashlib.sha256(json.dumps([terms, self.max_calls], sort_keys=True).encode()).hexdigest()
