"""One endpoint's queue, for the whole tree: who may send next, and when."""

import asyncio
import heapq
import itertools
from collections.abc import Callable
from typing import Literal

from .allowance import Allowance
from .pace import Pace

Busy = Literal["rate limit", "outage"]
Place = tuple[int, int]  # lower goes first

_FIRST_BURST = 4
_DOUBT_S = 0.15  # a refusal comes quickly, so a request that has had none for this long counts as taken
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.25, 15
_MINUTE_S = 60  # most limits are by the minute
_LONGEST_HINT_S = 10  # of a wait that rests on headers alone
_TAKEN_PER_SLOT = 14  # before one more may be in flight
_TAKEN_TO_FORGET = 25  # with no refusal; from then on each one adds a slot


class Ticket:
    """Leave to send one request. Its holder says how that went, and then releases it."""

    def __init__(self, round_: int) -> None:
        self.round = round_
        self.state: Literal["in doubt", "taken", "over"] = "in doubt"
        self.sent_at: float | None = None
        self.timer: asyncio.TimerHandle | None = None


class Governor:
    """`on_wait` is told what the queue waits for and for how long, and None once it moves again."""

    def __init__(self, most: int, on_wait: Callable[[Busy | None, float], None], cautious: bool = True) -> None:
        self.has_answered = False
        self._most = self._window = most
        self._on_wait = on_wait
        self._loop = asyncio.get_running_loop()
        self._queue: list[tuple[Place, int, asyncio.Future[Ticket]]] = []
        self._numbers = itertools.count()
        self._in_flight = self._in_doubt = self._since_growth = 0
        self._refused_at: list[int] = []
        self._pace = Pace()
        self._round = 0  # one for each pause. Refusals of requests from before it are no news.
        self._first_burst = _FIRST_BURST if cautious else most
        self._room: int | None = None  # by the headers
        self._doubt_s = _DOUBT_S
        self._paused_until = self._next_at = 0.0
        self._full_since = 0.0  # the first of the refusals in a row
        self._by_the_minute = False  # the last pause was until a minute after that
        self._pause_s = 0.0  # of the last pause, while nothing has been taken since
        self._failing_since: float | None = None
        self._idle_since: float | None = None
        self._why: Busy = "rate limit"
        self._told = False
        self._timer: asyncio.TimerHandle | None = None

    @property
    def demand(self) -> int:
        return min(self._most, self._in_flight + len(self._queue))

    @property
    def failing_s(self) -> float:
        """For how long it has taken nothing that was offered."""
        return 0 if self._failing_since is None else self._loop.time() - self._failing_since

    def place(self, urgent: bool) -> Place:
        """A request keeps its place in the queue through its attempts."""
        return int(not urgent), next(self._numbers)

    async def admit(self, place: Place) -> Ticket:
        if self._idle_since is not None:
            self._pace.idled(max(0, self._loop.time() - max(self._idle_since, self._next_at, self._paused_until)))
            self._idle_since = None
        turn: asyncio.Future[Ticket] = self._loop.create_future()
        heapq.heappush(self._queue, (place, next(self._numbers), turn))
        self._serve()
        try:
            return await turn
        except asyncio.CancelledError:
            if turn.done() and not turn.cancelled():
                self.release(turn.result())
            self._serve()
            raise

    def sent(self, ticket: Ticket) -> None:
        if ticket.sent_at is None:
            ticket.sent_at = self._loop.time()
            ticket.timer = self._loop.call_later(self._doubt_s, self._count_as_taken, ticket)

    def taken(self, ticket: Ticket, allowance: Allowance | None = None) -> None:
        self.has_answered = True
        if ticket.round == self._round:
            self._failing_since = None
            if allowance:
                self._room = allowance.requests
                hinted = (ticket.sent_at or 0) + min(allowance.wait_s, _LONGEST_HINT_S)
                self._next_at, self._why = max(self._next_at, hinted), "rate limit"
        self._count_as_taken(ticket)

    def refused(self, ticket: Ticket, why: Busy, retry_after_s: float) -> float:
        """Returns for how long this has paused the queue. `retry_after_s` is 0 if the endpoint did not say."""
        now, pause_s = self._loop.time(), 0.0
        if ticket.state == "taken":
            self._pace.taken = max(0, self._pace.taken - 1)
        if ticket.sent_at is not None:
            self._doubt_s = min(1, max(0.8 * self._doubt_s, 1.5 * (now - ticket.sent_at) + 0.01))
        if ticket.round == self._round:
            self._round, self._why, self._room = self._round + 1, why, None
            self._failing_since = now if self._failing_since is None else self._failing_since
            renewal_s = 0 if retry_after_s or why == "outage" else self._until_renewal_s(now)
            self._by_the_minute = bool(renewal_s)
            self._pause_s = min(_LONGEST_PAUSE_S, max(_FIRST_PAUSE_S, self._pace.spacing_s, 1.5 * self._pause_s))
            pause_s, self._first_burst = retry_after_s or renewal_s or self._pause_s, 1
            others = self._in_flight - 1
            if why == "outage":
                self._pace = Pace()
            elif self._limits_in_flight(others, retry_after_s):
                self._window, self._since_growth, self._pace, pause_s = others, 0, Pace(), 0
            else:
                self._pace.refused(now, pause_s, self._by_the_minute)
        self._paused_until = max(self._paused_until, now + (pause_s or retry_after_s))
        self.release(ticket)
        return pause_s

    def release(self, ticket: Ticket) -> None:
        if ticket.state != "over":
            self._in_flight -= 1
            self._in_doubt -= ticket.state == "in doubt"
            ticket.state = "over"
            if ticket.timer:
                ticket.timer.cancel()
            self._serve()

    def give_up(self, error: Exception) -> None:
        """Fail all that wait. The next to come starts afresh."""
        waiting, self._queue = self._queue, []
        self._failing_since, self._pause_s = None, 0
        for _, _, turn in waiting:
            if not turn.done():
                turn.set_exception(error)
        self._serve()

    def _until_renewal_s(self, now: float) -> float:
        """A minute after it was full, a window that slides has all its room back. 0 if to try before that."""
        if not self._pause_s:
            self._full_since = now
            return _MINUTE_S if self._by_the_minute and self._pace.took_a_whole_run else 0
        rest_s = self._full_since + _MINUTE_S - now
        return rest_s if _FIRST_PAUSE_S < rest_s < 1.5 * min(self._pause_s, _LONGEST_PAUSE_S) else 0

    def _limits_in_flight(self, others: int, retry_after_s: float) -> bool:
        """A limit on the number in flight shows as refusals in a row that name no time, and come at the same number."""
        self._refused_at = [*self._refused_at[-2:], 0 if retry_after_s else others]
        return others > 0 and self._refused_at == [others] * 3

    def _count_as_taken(self, ticket: Ticket) -> None:
        if ticket.state == "in doubt":
            ticket.state, self._in_doubt = "taken", self._in_doubt - 1
            self._pace.taken += 1
            if ticket.round == self._round:
                self._pause_s, self._refused_at = 0, []
            self._since_growth += 1
            if self._window < self._most and self._since_growth >= _TAKEN_PER_SLOT:
                self._window, self._since_growth = (
                    self._window + 1,
                    0 if self._pace.taken < _TAKEN_TO_FORGET else _TAKEN_PER_SLOT,
                )
        self._serve()

    def _most_in_doubt(self) -> int:
        """All of these may be refused, so they stay few beside those that were taken."""
        if self._pause_s:
            return 1
        if self._room is not None:
            return max(1, self._room // 2)
        return max(self._first_burst, self._pace.likely_room // 6, self._pace.taken // (8 if self._round else 2))

    def _serve(self) -> None:
        queue, now = self._queue, self._loop.time()
        while queue:
            if queue[0][2].done():
                heapq.heappop(queue)
                continue
            if self._in_flight >= self._window or self._in_doubt >= self._most_in_doubt():
                return
            if (start := max(self._paused_until, self._next_at)) > now:
                if self._timer is None or self._timer.when() != start:
                    self._wake_at(start)
                return
            self._in_flight, self._in_doubt = self._in_flight + 1, self._in_doubt + 1
            self._next_at = now + self._pace.interval_s()
            heapq.heappop(queue)[2].set_result(Ticket(self._round))
        if self._idle_since is None:
            self._idle_since = now
        if self._told:
            self._told = False
            self._on_wait(None, 0)

    def _wake_at(self, moment: float) -> None:
        def wake() -> None:
            self._timer = None
            self._serve()

        if self._timer:
            self._timer.cancel()
        self._timer, self._told = self._loop.call_at(moment, wake), True
        self._on_wait(self._why, moment - self._loop.time())
