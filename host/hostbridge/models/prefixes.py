"""Prompts that begin alike. A provider's cache holds their common start only once a first reply has begun."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Callable, Sequence
from os.path import commonprefix
from typing import NamedTuple

from ..records.messages import Prompt, Reply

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


class Held(NamedTuple):
    """A prompt's start in the provider's cache: its tokens by the provider's count, and its size by ours."""

    tokens: int = 0
    size: int = 0
    since: float = 0


class Prefixes:
    def __init__(self) -> None:
        self._held: dict[int, Held] = {}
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

    def counted(self, model: str, prompt: Prompt, size: int, counts: Reply) -> None:
        """Keep what the provider says that it has cached of this prompt."""
        cached, count = counts.cache_read_tokens + counts.cache_write_tokens, counts.input_tokens
        if not (prompt.cache and cached and count):
            return
        starts = {_key(model, prompt): prompt.shared_size() if prompt.cache == "all" else size}
        if prompt.cache == "all":
            starts[_key_up_to(len(prompt.messages), model, prompt)] = size
        for key, start in starts.items():
            tokens = min(cached, count * start // size)
            self._held.pop(key, None)
            self._held[key] = Held(tokens, size * tokens // count, time.monotonic())
            if len(self._held) > _REMEMBERED:
                del self._held[next(iter(self._held))]

    def held(self, model: str, prompt: Prompt) -> Held:
        """The longest known start: all of it, all before the model's last reply, or what other prompts share."""
        replies = [at for at, message in enumerate(prompt.messages) if message.role == "assistant"]
        keys = [*(_key_up_to(end, model, prompt) for end in (len(prompt.messages), *replies[-1:])), _key(model, prompt)]
        found = (self._held[key] for key in keys if key in self._held)
        return next((held for held in found if time.monotonic() - held.since < _LASTS_S), Held())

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


def _key_up_to(end: int, model: str, prompt: Prompt) -> int:
    return hash((_key(model, prompt), *(message.parts for message in prompt.messages[:end])))
