"""Replies that were paid for before."""

import collections
import hashlib
import json
from typing import Protocol

from ..records.messages import Prompt
from ..records.rows import Recorded


class Recall(Protocol):
    async def by_key(self, key: str) -> Recorded | None:
        """From any session."""

    async def of_agent(self, agent_id: str, digest: str, before: float, skip: int) -> Recorded | None: ...


class Replays:
    def __init__(self, recall: Recall, everywhere: bool) -> None:
        self._recall = recall
        self.everywhere = everywhere
        self._asked: collections.Counter[str] = collections.Counter()
        self._unanswered: dict[str, list[int]] = {}
        self._recalled: collections.Counter[tuple[str, str, float]] = collections.Counter()

    def key(self, name: str, prompt: Prompt) -> str:
        """The same request answered n times has n keys, so that a replay keeps its samples apart."""
        messages = [[message.role, message.text, message.calls] for message in prompt.messages]
        request = [
            name,
            prompt.system,
            messages,
            prompt.with_tool,
            prompt.thinking,
            prompt.temperature,
            prompt.max_tokens,
        ]
        request += [hashlib.sha256(image.data).hexdigest() for message in prompt.messages for image in message.images]
        digest = hashlib.sha256(json.dumps(request).encode()).hexdigest()[:32]
        if free := self._unanswered.get(digest):
            return f"{digest}-{free.pop()}"
        self._asked[digest] += 1
        return f"{digest}-{self._asked[digest]}"

    def give_back(self, key: str) -> None:
        """It got no answer."""
        digest, _, number = key.partition("-")
        self._unanswered.setdefault(digest, []).append(int(number))

    async def find(self, key: str, agent_id: str, revived: float | None) -> Recorded | None:
        """An agent that was stopped has lost its variables, so it gets each of its earlier replies once more."""
        if revived is not None:
            place = agent_id, key.partition("-")[0], revived
            self._recalled[place] += 1
            if found := await self._recall.of_agent(*place, self._recalled[place] - 1):
                return found
        return await self._recall.by_key(key) if self.everywhere else None
