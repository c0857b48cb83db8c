"""What the code in a runtime can reach. To load a pickle is to run its writer's code, so this must not have grown."""

import os
from collections.abc import Iterable, Sequence
from pathlib import PurePath
from typing import NamedTuple

from ..broker.plan import granted


class Authority(NamedTuple):
    runtime: str
    grants: list[str]
    ceiling: list[str] | None  # the only handlers that it may call, whatever its grants
    read: list[str]
    write: list[str]
    hidden: list[str]
    network: bool
    tools: Sequence[str] = ()  # those that it was given itself, by name, as grants are

    def beyond(self, other: "Authority") -> str | None:
        """The first thing that this has and `other` has not."""
        if self.runtime != other.runtime:
            return f'the runtime is now "{self.runtime}" and was "{other.runtime}"'
        for grant in self.grants:
            if not _covered(grant, other.grants):
                return f'agents.grants now has "{grant}"'
        for tool in sorted(set(self.tools) - set(other.tools)):
            return f"it now has the tool {tool}"
        if other.ceiling is not None and (self.ceiling is None or set(self.ceiling) - set(other.ceiling)):
            return "it is no longer held to the grants of the Run that started it"
        return self._reach_beyond(other) if self.runtime == "kernel" else None

    def _reach_beyond(self, other: "Authority") -> str | None:
        if self.network and not other.network:
            return "agents.network is now on"
        for path in self.write:
            if not _below(path, other.write):
                return f"agents.write now has {path}"
        for path in self.read:
            if not _below(path, [*other.read, *other.write]):
                return f"agents.read now has {path}"
        for path in other.hidden:
            if _below(path, self.read) and not _below(path, self.hidden) and os.path.exists(path):
                return f"{path} is no longer hidden from it"
        return None


def _covered(grant: str, grants: list[str]) -> bool:
    if not set(grant) & set("*?["):
        return granted(grant, grants)
    prefixes = (one[:-1] for one in grants if one.endswith("*") and not set(one[:-1]) & set("*?["))
    return grant in grants or grant.startswith(tuple(prefixes))


def _below(path: str, folders: Iterable[str]) -> bool:
    return any(PurePath(path).is_relative_to(folder) for folder in folders)
