"""The governor against simulated limiters, on a loop whose time jumps, so that an hour takes no time."""

import asyncio
import collections
import math
import random
import selectors

import pytest

from hostbridge.models import allowance
from hostbridge.models.governor import Governor

ROUND_TRIP_S = 0.1


class JumpingLoop(asyncio.SelectorEventLoop):
    now = 0.0

    def __init__(self):
        loop = self

        class Selector(selectors.DefaultSelector):
            def select(self, timeout=None):
                assert timeout is not None, "nothing is left to wake anyone"
                loop.now += timeout and timeout + 1e-9
                return []

        super().__init__(Selector())

    def time(self):
        return self.now


class Bucket:
    def __init__(self, size, period_s):
        self.size, self.level, self.rate, self.at = size, size, size / period_s, 0

    def take(self, now, cost):
        """The seconds until there is room, or 0."""
        self.level, self.at = min(self.size, self.level + (now - self.at) * self.rate), now
        if self.level < cost:
            return (cost - self.level) / self.rate
        self.level -= cost
        return 0

    def floor_s(self, costs):
        return (sum(costs) - self.size) / self.rate

    def headers(self):
        facts = {
            "limit": self.size,
            "remaining": int(self.level),
            "reset": f"{(self.size - self.level) / self.rate:.3f}s",
        }
        return {f"x-ratelimit-{fact}-tokens": str(value) for fact, value in facts.items()}


class SlidingWindow:
    def __init__(self, size, period_s):
        self.size, self.period_s, self.times = size, period_s, collections.deque(maxlen=size)

    def take(self, now, cost):
        if len(self.times) == self.size and now < self.times[0] + self.period_s:
            return self.times[0] + self.period_s - now
        self.times.append(now)
        return 0

    def floor_s(self, costs):
        return (math.ceil(len(costs) / self.size) - 1) * self.period_s


def simulate(limiter, costs, says, reply_s=2.0, most_at_once=math.inf):
    """The seconds that the work took, and the share of the requests that were refused."""
    refusals = busy = 0

    async def call(governor, cost):
        nonlocal refusals, busy
        place = governor.place(urgent=False)
        while True:
            governor.sent(ticket := await governor.admit(place))
            await asyncio.sleep(ROUND_TRIP_S / 2)
            wait_s = 1 if busy >= most_at_once else limiter.take(asyncio.get_running_loop().time(), cost)
            if not wait_s:
                break
            refusals += 1
            await asyncio.sleep(ROUND_TRIP_S / 2)
            told = {"nothing": 0, "exactly": wait_s}.get(says, math.ceil(wait_s))
            governor.refused(ticket, "rate limit", told)
        left, busy = allowance.read(limiter.headers(), cost) if says == "headers" else None, busy + 1
        await asyncio.sleep(reply_s)
        busy -= 1
        governor.taken(ticket, left)
        governor.release(ticket)

    async def work():
        governor = Governor(64, lambda *_: None)
        await asyncio.gather(*(call(governor, cost) for cost in costs))
        return asyncio.get_running_loop().time()

    with asyncio.Runner(loop_factory=JumpingLoop) as runner:
        return runner.run(work()), refusals / (refusals + len(costs))


MIXED = random.Random(1).choices([300, 1000, 5000], k=300)


@pytest.mark.parametrize("reply_s", [0.1, 5])
@pytest.mark.parametrize("says", ["seconds", "exactly", "headers", "nothing"])
@pytest.mark.parametrize(
    ("size", "period_s", "costs"),
    [(50, 60, [1] * 200), (20, 60, [1] * 100), (10, 2, [1] * 60), (500, 60, [1] * 2000), (30_000, 60, MIXED)],
)
@pytest.mark.slow
def test_under_a_bucket_the_work_ends_near_the_floor_with_few_refusals(size, period_s, costs, says, reply_s):
    bucket = Bucket(size, period_s)
    seconds, refused = simulate(bucket, costs, says, reply_s)
    assert seconds < 1.1 * (bucket.floor_s(costs) + reply_s)
    assert refused < 0.25


@pytest.mark.parametrize("says", ["seconds", "exactly", "nothing"])
@pytest.mark.parametrize(("size", "count"), [(50, 200), (10, 100)])
def test_under_a_sliding_window_too(size, count, says):
    window = SlidingWindow(size, 60)
    seconds, refused = simulate(window, [1] * count, says)
    assert seconds < 1.1 * (window.floor_s([1] * count) + 2)
    assert refused < 0.25


@pytest.mark.parametrize("most", [2, 10])
def test_the_number_in_flight_falls_to_what_an_endpoint_takes(most):
    seconds, refused = simulate(Bucket(10**9, 1), [1] * 300, "nothing", 5, most)
    assert seconds < 1.15 * 300 * 5 / most
    assert refused < 0.25


def test_with_no_limit_it_is_soon_out_of_the_way():
    seconds, refused = simulate(Bucket(10**9, 1), [1] * 640, "seconds", 5)
    assert seconds < 10 * 5 + 2
    assert refused == 0


async def test_an_agent_that_has_started_goes_before_new_ones_that_came_earlier():
    governor, order = Governor(1, lambda *_: None), []

    async def call(name, urgent):
        ticket = await governor.admit(governor.place(urgent))
        order.append(name)
        await asyncio.sleep(0)
        governor.release(ticket)

    await asyncio.gather(call("first", False), call("new", False), call("started", True))
    assert order == ["first", "started", "new"]
