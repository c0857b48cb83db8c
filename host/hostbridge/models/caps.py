"""How long a reply may be under a budget, where its worst case must be reserved first."""

from ..records.messages import Prompt

_AT_FIRST, _LEAST, _USUAL, _MOST = 8192, 2048, 16_384, 65_536
_ENOUGH_REPLIES = 8
# What providers set aside for each level, and lower if the cap leaves no room for it.
_THINKING = {
    True: 10_000,
    "minimal": 1024,
    "low": 2048,
    "medium": 10_000,
    "high": 16_384,
    "xhigh": 32_768,
    "max": 32_768,
}
_AFTER_THINKING = 4096


class Caps:
    """Learned for one model. A small cap lets many calls be in flight, and a reply that meets it is wasted."""

    def __init__(self) -> None:
        self._replies = self._longest = 0
        self._ceiling = _MOST

    def bounds(self, prompt: Prompt, window: int | None, input_tokens: int) -> tuple[int, int]:
        """The cap that is worth waiting for, and the largest that is of use."""
        least = max(2 * self._longest, _LEAST if self._replies >= _ENOUGH_REPLIES else _AT_FIRST)
        if prompt.thinking:
            least = max(least, _THINKING[prompt.thinking] + _AFTER_THINKING)
        # Some servers refuse a request whose longest reply would not fit the context.
        ceiling = min(self._ceiling, max(window - input_tokens, window // 8)) if window else self._ceiling
        return min(least, ceiling), min(max(least, _USUAL), ceiling)

    def fewest(self, prompt: Prompt, cut_at: int) -> int:
        """Under this cap the reply would very likely be cut off, and paid for in vain. `cut_at` has cut it before."""
        return max(_THINKING[prompt.thinking] // 2 if prompt.thinking else 0, cut_at * 5 // 4)

    def saw(self, output_tokens: int) -> None:
        self._replies, self._longest = self._replies + 1, max(self._longest, output_tokens)

    def too_large(self, cap: int) -> bool:
        """The provider does not allow this cap. False if there is no smaller one to try."""
        self._ceiling = min(self._ceiling, 1 << ((cap - 1).bit_length() - 1))
        return cap > _LEAST
