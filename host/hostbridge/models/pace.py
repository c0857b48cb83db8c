"""How fast to send to an endpoint that has refused some requests, learned from the refusals alone."""

import math

_START, _GROWTH, _LATE_GROWTH = 0.9, 1.025, 1.2
_GENTLE_REQUESTS = 10
_REMEMBERED = 100  # requests, over which the rate is taken
_ENOUGH = 6  # requests taken for each refusal


class Pace:
    """At each refusal the endpoint had no room, so what it took between two of them is its rate.

    After a refusal the pace starts below that rate and rises through it. Little is lost that way, since a provider
    saves up what is not used, and the next refusal comes only after about ten requests.
    """

    def __init__(self) -> None:
        self.taken = 0  # since the last refusal
        self._rate: float | None = None
        self._start = _START
        self._cycles: list[tuple[int, float]] = []
        self._since: float | None = None
        self._longest_run = 0
        self._saved = 0  # room that the last pause has probably made

    def refused(self, now: float, pause_s: float, renews: bool) -> None:
        """With `renews`, the pause lasts until all that was taken in one run can be taken again."""
        self._longest_run = max(self._longest_run, self.taken)
        unused = self.likely_room * 3 // 4  # a window that slides gives its room back bit by bit
        if self._since is not None and self.taken > 0 and now > self._since:
            self._cycles.append((self.taken, now - self._since))
            while sum(count for count, _ in self._cycles[1:]) >= _REMEMBERED:
                del self._cycles[0]
            counts, seconds = zip(*self._cycles, strict=True)
            too_soon = self.taken < _ENOUGH and self.interval_s() > 0
            self._rate, self._start = sum(counts) / sum(seconds), max(0.5, self._start - 0.15) if too_soon else _START
        if self.taken > 0 or self._since is None:
            self._since, self.taken = now, 0
        # A long pause saves up room for many, and spacing those out would only be slow.
        saved = self._longest_run if renews else int((self._rate or 0) * pause_s)
        self._saved = saved if saved >= _ENOUGH else unused

    @property
    def spacing_s(self) -> float:
        return 1 / self._rate if self._rate else 0

    @property
    def likely_room(self) -> int:
        return max(0, self._saved - self.taken)

    @property
    def took_a_whole_run(self) -> bool:
        return 0.8 * self._longest_run <= self.taken <= 1.25 * self._longest_run

    def idled(self, seconds: float) -> None:
        """Time with nothing to send says nothing of the rate."""
        if self._since is not None:
            self._since += seconds

    def interval_s(self) -> float:
        if self._rate is None or self._saved:
            return 0
        late = max(0, self.taken - _GENTLE_REQUESTS)
        slowness = math.exp(-self.taken * math.log(_GROWTH) - late * math.log(_LATE_GROWTH))
        return slowness / (self._rate * self._start)
