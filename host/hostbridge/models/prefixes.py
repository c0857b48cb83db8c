"""Prompts that begin alike. A provider's cache holds their common start only once a first reply has begun."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Callable, Sequence
from os.path import commonprefix

from ..records.messages import Prompt

SHORTEST = 3000  # characters; providers cache nothing under about 1,000 tokens
_LASTS_S = 240  # they keep it for five minutes after its last use
_LEAD_S = 15
_REMEMBERED = 1000


def common_lengths(texts: Sequence[str], before: int = 0) -> list[int]:
    """For each text, how much of its start it shares with a group of the others. `before` comes first in all."""
    order, lengths = sorted(range(len(texts)), key=texts.__getitem__), [0] * len(texts)
    group: list[int] = []
    shared = ""

    def close_group() -> None:
        # At the end of a line, since a server may put a line break between two parts.
        end = shared.rfind("\n") + 1 if "\n" in shared[-200:] else len(shared)
        while end > 0 and any(not texts[at][end:].strip() and len(texts[at]) > end for at in group):
            end = len(shared[:end].rstrip()) - 1  # a part may not be blank
        for at in group if len(group) > 1 and end > 0 and before + end >= SHORTEST and shared[:end].strip() else ():
            lengths[at] = end

    for at in order:
        common = shared if texts[at].startswith(shared) else commonprefix([shared, texts[at]])  # noqa: RUF071
        if group and before + len(common) >= SHORTEST and (len(group) == 1 or len(common) * 2 >= len(shared)):
            shared = common
        else:
            close_group()
            group, shared = [], texts[at]
        group.append(at)
    close_group()
    return lengths


class Prefixes:
    def __init__(self) -> None:
        self._used: dict[int, float] = {}
        self._leaders: dict[int, asyncio.Event] = {}

    def is_known(self, model: str, prompt: Prompt) -> bool:
        """Whether a prompt with this start has been sent lately."""
        key = _key(model, prompt)
        return key in self._leaders or time.monotonic() - self._used.get(key, -_LASTS_S) < _LASTS_S

    def note(self, model: str, prompt: Prompt) -> None:
        self._used.pop(key := _key(model, prompt), None)
        self._used[key] = time.monotonic()
        if len(self._used) > _REMEMBERED:
            del self._used[next(iter(self._used))]

    @contextlib.asynccontextmanager
    async def in_turn(self, model: str, prompt: Prompt) -> AsyncIterator[Callable[[], None]]:
        """The first prompt with a start goes alone, until it calls what this gives: its reply has begun."""
        key = _key(model, prompt, cached=True)
        if leader := self._leaders.get(key):
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(leader.wait(), _LEAD_S)
        elif time.monotonic() - self._used.get(key, -_LASTS_S) >= _LASTS_S:
            self._leaders[key] = asyncio.Event()
        self._used[key] = time.monotonic()
        own = None if leader else self._leaders.get(key)

        def begun() -> None:
            if own and not own.is_set():
                own.set()
                del self._leaders[key]

        try:
            yield begun
        finally:
            begun()


def _key(model: str, prompt: Prompt, cached: bool = False) -> int:
    return hash((model, cached, prompt.system, prompt.with_tool, prompt.thinking, prompt.shared))
