# %% recursion
def fib(n):
    return n if n < 2 else fib(n - 1) + fib(n - 2)


print(fib(26))
# %% counting in a dict
counts = {}
for n in range(150_000):
    counts[n % 997] = counts.get(n % 997, 0) + 1
print(len(counts))
# %% sorting text
words = sorted(str(n * 7919 % 100_003) for n in range(50_000))
print(len(" ".join(words).split()))
# %% orbits
import math

bodies = [[float(n), n * 0.5, -n * 0.25, 0.0, 0.1 * n, 0.0, 1.0 + n] for n in range(5)]


def advance(dt):
    for i, a in enumerate(bodies):
        for b in bodies[i + 1 :]:
            dx, dy, dz = a[0] - b[0], a[1] - b[1], a[2] - b[2]
            pull = dt / (math.sqrt(dx * dx + dy * dy + dz * dz) + 0.1) ** 3
            for axis, d in ((3, dx), (4, dy), (5, dz)):
                a[axis] -= d * b[6] * pull
                b[axis] += d * a[6] * pull
    for body in bodies:
        for axis in range(3):
            body[axis] += dt * body[axis + 3]


for _ in range(1200):
    advance(0.001)
print(round(bodies[0][0], 3))


# %% search tree
class Node:
    def __init__(self, key):
        self.key = key
        self.left = self.right = None

    def add(self, key):
        side = "left" if key < self.key else "right"
        if getattr(self, side) is None:
            setattr(self, side, Node(key))
        else:
            getattr(self, side).add(key)

    def __iter__(self):
        if self.left:
            yield from self.left
        yield self.key
        if self.right:
            yield from self.right


root = Node(5000)
for n in range(6000):
    root.add(n * 7717 % 10_007)
print(sum(root))


# %% vectors
class Vector:
    __slots__ = ("x", "y")

    def __init__(self, x, y):
        self.x, self.y = x, y

    def __add__(self, other):
        return Vector(self.x + other.x, self.y + other.y)

    def scaled(self, by=1.0):
        return Vector(self.x * by, self.y * by)


class Ball:
    def __init__(self):
        self.place, self.speed, self.bounces = Vector(0.0, 9.0), Vector(1.0, 0.0), 0

    def step(self, dt):
        self.speed += Vector(0.0, -9.8).scaled(dt)
        self.place += self.speed.scaled(by=dt)
        if self.place.y < 0 and self.speed.y < 0:
            self.speed.y = abs(self.speed.y)
            self.bounces += 1


ball = Ball()
for _ in range(15_000):
    ball.step(0.01)
print(ball.bounces)
# %% maze
from collections import deque


def distances(size):
    seen, waiting = {(0, 0): 0}, deque([(0, 0)])
    while waiting:
        x, y = here = waiting.popleft()
        for there in ((x + 1, y), (x - 1, y), (x, y + 1), (x, y - 1)):
            if 0 <= there[0] < size and 0 <= there[1] < size and there not in seen and (x * 3 + there[1] * 5) % 11:
                seen[there] = seen[here] + 1
                waiting.append(there)
    return seen


print(max(distances(140).values()))


# %% sieve and bits
def primes(limit):
    marks = [True] * limit
    for n in range(2, limit):
        if marks[n]:
            yield n
            for multiple in range(n * n, limit, n):
                marks[multiple] = False


state = 1
for prime in primes(120_000):
    state = (state * 31 + prime) & 0xFFFFFFFF
    state ^= state >> 7 | prime << 3
print(state)


# %% digits
def steps(n):
    count = 0
    while n != 1:
        n = 3 * n + 1 if n % 2 else n // 2
        count += 1
    return count


print(max(range(1, 2500), key=steps), sum(map(int, str(3**3000))))
# %% packing
best = [0] * 1501
for item in range(1, 70):
    weight, worth = item * 17 % 90 + 5, item * 29 % 400
    for room in range(1500, weight - 1, -1):
        best[room] = max(best[room], best[room - weight] + worth)
print(best[-1], min(best[100:]))


# %% queens
def place(row, columns, rising, falling):
    if row == 8:
        return [[]]
    free = [c for c in range(8) if c not in columns and row + c not in rising and row - c not in falling]
    return [[c, *rest] for c in free for rest in place(row + 1, columns | {c}, rising | {row + c}, falling | {row - c})]


for _ in range(4):
    found = place(0, set(), set(), set())
print(len(found), all(any(c == 0 for c in board) for board in found))
# %% records
import csv
import io
import json
from collections import Counter, defaultdict

text = "".join(f"{n},Name {n % 211},{n * 0.37:.2f},2024-{n % 12 + 1:02d}-01\n" for n in range(6000))
rows = [dict(zip(("id", "name", "amount", "day"), row)) for row in csv.reader(io.StringIO(text))]
by_month = defaultdict(list)
for row in json.loads(json.dumps(rows)):
    by_month[row["day"][:7]].append((float(row["amount"]), int(row["id"])))
print({month: round(sum(a for a, _ in sorted(pairs))) for month, pairs in by_month.items()})
print(Counter(row["name"] for row in rows).most_common(1))
# %% scanning text
import re

text = "The 3 quick foxes, aged 12 and 7, met Dr. Brown (again) at noon! " * 700
tokens, word = [], ""
for character in text:
    if character.isalnum():
        word += character
    elif word:
        tokens.append(word.lower() if word[0] != "D" else word)
        word = ""
print(
    len(set(tokens)),
    len(re.sub(r"\d+", lambda m: str(int(m[0]) + 1), text)),
    len(re.findall(r"[A-Z]\w+|\(.*?\)", text)),
)
print(sum(token.startswith("a") or token.strip("s") == "foxe" for token in tokens))
# %% matrices and chance
import random

draw = random.Random(1)
matrix = [[draw.random() for _ in range(45)] for _ in range(45)]
square = [[sum(a * b for a, b in zip(row, column)) for column in zip(*matrix)] for row in matrix]
inside = sum(draw.random() ** 2 + draw.random() ** 2 <= 1 for _ in range(20_000))
print(round(square[3][4], 6), inside, sum(draw.randint(1, 6) for _ in range(5000)))
# %% errors and closures
import functools
import heapq


def counted(function):
    @functools.wraps(function)
    def wrapper(*arguments, **options):
        wrapper.calls += 1
        return function(*arguments, **options)

    wrapper.calls = 0
    return wrapper


@counted
def parse(text, base=10):
    try:
        return int(text, base)
    except ValueError:
        return None


heap = []
for n in range(15_000):
    if isinstance(value := parse(f"{n * 613 % 9973:x}", base=13), int):
        heapq.heappush(heap, (value, n))
print(parse.calls, [heapq.heappop(heap) for _ in range(len(heap))][-1])
