# %% dataclasses
from dataclasses import asdict, dataclass, field


@dataclass(order=True)
class Item:
    price: float
    name: str = "thing"
    tags: list = field(default_factory=list)


assert asdict(min(Item(3), Item(1, "pen"))) == {"price": 1, "name": "pen", "tags": []}
# %% enums
from enum import Enum, auto


class Light(Enum):
    RED = auto()
    GREEN = auto()


assert Light["GREEN"].value == 2 and [light.name for light in Light] == ["RED", "GREEN"]
# %% named tuples
from typing import NamedTuple


class Point(NamedTuple):
    x: int
    y: int = 0


assert Point(1)._replace(y=2) == (1, 2)
# %% abstract classes
from abc import ABC, abstractmethod


class Shape(ABC):
    @abstractmethod
    def area(self): ...


class Square(Shape):
    def area(self):
        return 4


assert Square().area() == 4


# %% bank account
class Account:
    def __init__(self):
        self.balance = 0

    def withdraw(self, amount):
        if amount > self.balance:
            raise ValueError("insufficient funds")
        self.balance -= amount


try:
    Account().withdraw(5)
except ValueError as error:
    message = str(error)
assert message == "insufficient funds"


# %% operators
class Vector:
    def __init__(self, *parts):
        self.parts = parts

    def __add__(self, other):
        return Vector(*(a + b for a, b in zip(self.parts, other.parts)))


assert (Vector(1, 2) + Vector(3, 4)).parts == (4, 6)


# %% generators
def chunks(items, size):
    for start in range(0, len(items), size):
        yield items[start : start + size]


assert [len(chunk) for chunk in chunks(list(range(25)), 10)] == [10, 10, 5]
# %% retry decorator
import functools


def retry(function):
    @functools.wraps(function)
    def wrapper():
        for _ in range(3):
            try:
                return function()
            except IndexError:
                attempts.append(1)

    return wrapper


attempts = []
assert retry(lambda: attempts[1])() == 1
# %% context managers
import contextlib
import io

with contextlib.redirect_stdout(io.StringIO()) as captured, contextlib.suppress(KeyError):
    print("inside")
    {}["missing"]
assert captured.getvalue() == "inside\n"


# %% pattern matching
def evaluate(node):
    match node:
        case ["+", left, right]:
            return evaluate(left) + evaluate(right)
        case {"value": value}:
            return value


assert evaluate(["+", {"value": 1}, ["+", {"value": 2}, {"value": 3}]]) == 6
# %% syntax trees
import ast

tree = ast.parse("def f(a):\n    return g(a) + h(a)")
assert sorted(node.func.id for node in ast.walk(tree) if isinstance(node, ast.Call)) == ["g", "h"]
# %% signatures
import inspect

assert list(inspect.signature(lambda a, *, b=2: 0).parameters) == ["a", "b"]
# %% logging
import io
import logging

stream = io.StringIO()
logging.basicConfig(stream=stream, format="%(levelname)s %(message)s", level=logging.INFO, force=True)
logging.getLogger("job").info("done in %d steps", 3)
assert stream.getvalue() == "INFO done in 3 steps\n"
# %% arguments
import argparse

parser = argparse.ArgumentParser(prog="tool")
parser.add_argument("--count", type=int, default=1)
assert parser.parse_args(["--count", "3"]).count == 3
# %% unit tests
import unittest


class Checks(unittest.TestCase):
    def test_upper(self):
        self.assertEqual("a".upper(), "A")


outcome = unittest.TestResult()
unittest.defaultTestLoader.loadTestsFromTestCase(Checks).run(outcome)
assert outcome.wasSuccessful() and outcome.testsRun == 1
# %% tracebacks
import traceback

try:
    int("x")
except ValueError as error:
    line = traceback.format_exception_only(error)[0]
assert line.startswith("ValueError")
# %% sets
evens, squares = set(range(0, 200, 2)), {n * n for n in range(15)}
assert sorted(evens & squares) == [0, 4, 16, 36, 64, 100, 144, 196]
# %% reduce
from functools import partial, reduce

pipeline = [str.strip, str.title, partial(str.split, sep=" ")]
assert reduce(lambda value, step: step(value), pipeline, " ada lovelace ") == ["Ada", "Lovelace"]
# %% priority queue
from queue import PriorityQueue

jobs = PriorityQueue()
for job in [(2, "write"), (1, "plan"), (3, "ship")]:
    jobs.put(job)
assert [jobs.get()[1] for _ in range(3)] == ["plan", "write", "ship"]
# %% state machine
moves = {("idle", "coin"): "ready", ("ready", "push"): "idle"}
state = "idle"
for event in ["push", "coin", "coin", "push", "coin"]:
    state = moves.get((state, event), state)
assert state == "ready"
