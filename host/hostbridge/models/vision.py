"""Which of a prompt's images a model is sent. A line of text stands in for each of the others."""

import collections
import itertools
from dataclasses import replace

from ..records.messages import Image, Part, Prompt, Text
from .base import ImagesRefused

# Anthropic's limits on a request, which are the lowest of the large providers': 100 images, and 32 MB as base64.
_MOST_IMAGES = 100
_MOST_BYTES = 20 << 20

_UNSEEN = Text("\n[An image is here, but you cannot see images. Print the values that you need.]\n")
_UNREADABLE = Text("\n[An image is here, but you cannot see it: your server could not read it.]\n")
_DROPPED = Text("\n[An image is here, but you cannot see it: only the latest images are sent.]\n")


class Vision:
    """Learned for one model, from its server's refusals."""

    def __init__(self, takes_images: bool) -> None:
        self.takes_images = takes_images
        self._most = _MOST_IMAGES
        self._taken: set[int] = set()
        self._unreadable: set[int] = set()

    def shown(self, prompt: Prompt) -> Prompt:
        if prompt.needs_images or not prompt.images:
            return prompt
        dropped, numbers = self._dropped(prompt), itertools.count()

        def shown(part: Part) -> Part:
            if not isinstance(part, Image):
                return part
            if not self.takes_images:
                return _UNSEEN
            return _UNREADABLE if hash(part) in self._unreadable else _DROPPED if next(numbers) < dropped else part

        messages = [replace(one, parts=tuple(map(shown, one.parts))) if one.images else one for one in prompt.messages]
        return replace(prompt, messages=messages)

    def taken(self, images: list[Image]) -> None:
        self._taken.update(map(hash, images))

    def refused(self, sent: Prompt, refusal: ImagesRefused) -> bool:
        """Whether there is now another way to send it, with fewer images."""
        images = sent.images
        if refusal.why == "no vision":
            self.takes_images = False
        elif refusal.why == "too many":
            stated = refusal.most or len(images)
            self._most = min(self._most, stated if stated < len(images) else max(1, len(images) // 2))
        elif not sent.needs_images:
            self._unreadable |= set(map(hash, images)) - self._taken  # the server does not say which
        return len(self.shown(sent).images) < len(images)

    def _dropped(self, prompt: Prompt) -> int:
        """How many of the oldest go. Half go at a time, since the provider's cache is lost each time."""
        kept: collections.deque[int] = collections.deque()
        dropped = 0
        for _, turn in itertools.groupby(prompt.messages, lambda message: message.role == "assistant"):
            new = [len(image.data) for one in turn for image in one.images if hash(image) not in self._unreadable]
            kept += new
            if new and self._is_over(kept, 1):
                while self._is_over(kept, 0.5 if len(kept) > len(new) else 1):
                    kept.popleft()
                    dropped += 1
        return dropped

    def _is_over(self, sizes: collections.deque[int], share: float) -> bool:
        return len(sizes) > self._most * share or sum(sizes) > _MOST_BYTES * share
