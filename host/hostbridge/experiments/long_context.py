"""Long-context tasks with known answers, over a made-up log of support tickets.

No ticket names its topic, and each may mention another topic's words, so a search for keywords miscounts.
"""

import collections
import random
from collections.abc import Callable, Iterable
from typing import Any, Literal, NamedTuple

Shape = Literal["needle", "aggregate", "pairs"]

MOST_LINES = 1_000_000
_THINGS = ("kettle", "desk lamp", "backpack", "blender", "keyboard", "tent", "mirror", "toaster", "radio", "chair")
_COMPLAINTS = {
    "billing": (
        "my card was charged twice for the {}",
        "I paid more for the {} than the page said",
        "the voucher was not taken off the price of the {}",
        "the receipt for the {} has the wrong tax on it",
        "money left my bank again for a {} that I had paid for",
        "I am still owed the difference on the {}",
    ),
    "delivery": (
        "the {} has not come after three weeks",
        "the courier left my {} at another house",
        "tracking for the {} has not moved since Monday",
        "I waited in all day and nobody brought the {}",
        "the {} is stuck at a depot far from here",
        "the van went past and my {} was sent back",
    ),
    "login": (
        "my password is refused, so I cannot look at the {}",
        "the site throws me out each time I try to review the {}",
        "the code by text never comes, so I cannot get in to order a {}",
        "my account is locked and I want to see the {} that I saved",
        "the reset link has expired and I cannot reach my list with the {}",
        "it says that my email is unknown when I sign in to buy a {}",
    ),
    "damage": (
        "the {} was in pieces when I opened the box",
        "there is a long crack down the side of the {}",
        "the {} came with a deep dent",
        "one corner of the {} is crushed",
        "the {} was soaked through and is ruined",
        "a part of the {} had snapped off",
    ),
}
_ALL_IS_WELL = {
    "billing": ("The charge on my card was right", "The price was fine"),
    "delivery": ("The courier was on time last month", "Your tracking page has always been good"),
    "login": ("My password works again", "I can sign in with no trouble"),
    "damage": ("My last order had no crack or dent", "Nothing was broken last time"),
}
_TOPICS = list(_COMPLAINTS)
_ABOUT = (
    "`context` is a log of support tickets, one to a line, oldest first. Each complains of exactly one of these: "
    "billing, delivery, login, damage. The topic is not written down, and has to be read from the complaint."
)


class _Ticket(NamedTuple):
    customer: str
    topic: str
    text: str


def long_context_cases(
    shapes: Shape | Iterable[Shape] = ("needle", "aggregate", "pairs"), count: int = 5, lines: int = 1000, seed: int = 0
) -> list[dict[str, Any]]:
    """`count` cases of each shape for `evaluate`, each over its own log of about 100 characters a line.

    A `needle` asks for a fact in one line, `aggregate` for a count that needs a label on every line, and `pairs` for a
    count over pairs of lines. Every answer is an integer. The same arguments give the same cases.
    """
    shapes = [shapes] if isinstance(shapes, str) else list(shapes)
    for shape in set(shapes) - _QUESTIONS.keys():
        raise ValueError(f"there is no shape {shape!r}; there are {', '.join(_QUESTIONS)}")
    if count < 1 or lines < 10 or lines * count * len(shapes) > 10 * MOST_LINES or lines > MOST_LINES:
        limits = f"10 to {MOST_LINES:,} lines, and all of them {10 * MOST_LINES:,}"
        raise ValueError(f"count must be 1 or more. A case may have {limits}")
    return [_case(shape, number, lines, seed) for shape in shapes for number in range(count)]


def _case(shape: Shape, number: int, lines: int, seed: int) -> dict[str, Any]:
    chance = random.Random(f"{shape} {number} {lines} {seed}")
    customers = [f"C{at:06d}" for at in chance.sample(range(1_000_000), max(2, lines // 8))]
    weights = [chance.uniform(1, 4) for _ in _TOPICS]  # so that a quarter of the lines is no good guess
    tickets = [_ticket(chance, chance.choice(customers), topic) for topic in chance.choices(_TOPICS, weights, k=lines)]
    prompt, expected = _QUESTIONS[shape](chance, tickets)
    log = "".join(f"T{at:07d} | {ticket.customer} | {ticket.text}\n" for at, ticket in enumerate(tickets, 1))
    case = {"name": f"{shape}-{number}", "shape": shape, "prompt": prompt, "context": log, "expected": expected}
    return case | {"output_schema": {"type": "integer"}}


def _ticket(chance: random.Random, customer: str, topic: str) -> _Ticket:
    complaint = chance.choice(_COMPLAINTS[topic]).format(chance.choice(_THINGS))
    if chance.random() < 0.5:
        return _Ticket(customer, topic, f"{complaint[0].upper()}{complaint[1:]}.")
    aside = chance.choice(_ALL_IS_WELL[chance.choice([other for other in _TOPICS if other != topic])])
    return _Ticket(customer, topic, f"{aside}, but {complaint}.")


def _needle(chance: random.Random, tickets: list[_Ticket]) -> tuple[str, int]:
    """Several customers leave a code, so that the first that a search finds is seldom the one."""
    places = {tickets[at].customer: at for at in chance.sample(range(len(tickets)), 8)}
    codes = dict(zip(places, chance.sample(range(10_000, 100_000), len(places)), strict=True))
    for customer, at in places.items():
        tickets[at] = tickets[at]._replace(text=f"{tickets[at].text} The door code is {codes[customer]}.")
    wanted = chance.choice(list(codes))
    about = "`context` is a log of support tickets, one to a line."
    return f"{about} What door code did customer {wanted} give?", codes[wanted]


def _aggregate(chance: random.Random, tickets: list[_Ticket]) -> tuple[str, int]:
    topic = chance.choice(_TOPICS)
    return f"{_ABOUT} How many tickets are about {topic}?", sum(ticket.topic == topic for ticket in tickets)


def _pairs(chance: random.Random, tickets: list[_Ticket]) -> tuple[str, int]:
    (first, second), before, pairs = chance.sample(_TOPICS, 2), collections.Counter[str](), 0
    for ticket in tickets:
        pairs += before[ticket.customer] * (ticket.topic == second)
        before[ticket.customer] += ticket.topic == first
    which = f"from the same customer, with the earlier one about {first} and the later one about {second}"
    return f"{_ABOUT} How many pairs of tickets are {which}? The two need not be next to each other.", pairs


_QUESTIONS: dict[str, Callable[[random.Random, list[_Ticket]], tuple[str, int]]] = {
    "needle": _needle,
    "aggregate": _aggregate,
    "pairs": _pairs,
}
