# %% game of life
from collections import Counter

cells = {(x, y) for x in range(40) for y in range(40) if (x * x + y * 7 + x * y) % 5 < 2}
for _ in range(25):
    near = Counter((x + a, y + b) for x, y in cells for a in (-1, 0, 1) for b in (-1, 0, 1) if a or b)
    cells = {cell for cell, count in near.items() if count == 3 or (count == 2 and cell in cells)}
print(len(cells))
# %% k means
points = [((n * 37 % 101) / 10, (n * 53 % 89) / 10, (n % 13) / 2) for n in range(600)]
centres = points[:6]
for _ in range(6):
    groups = [[] for _ in centres]
    for point in points:
        distances = [sum((a - b) ** 2 for a, b in zip(point, centre)) for centre in centres]
        groups[distances.index(min(distances))].append(point)
    centres = [tuple(sum(axis) / len(group) for axis in zip(*group)) for group in groups]
print([len(group) for group in groups])
# %% longest common subsequence
a = "".join("abcde"[n * n % 7 % 5] for n in range(420))
b = "".join("abcde"[n * 3 % 11 % 5] for n in range(420))
table = [[0] * (len(b) + 1) for _ in range(len(a) + 1)]
for i in range(len(a)):
    for j in range(len(b)):
        table[i + 1][j + 1] = table[i][j] + 1 if a[i] == b[j] else max(table[i][j + 1], table[i + 1][j])
print(table[-1][-1])
# %% queue at a bank
import heapq
import random


class Customer:
    def __init__(self, arrives, needs):
        self.arrives, self.needs, self.served = arrives, needs, None

    @property
    def waited(self):
        return self.served - self.arrives


draw, now, customers, tellers = random.Random(4), 0.0, [], [0.0] * 4
for _ in range(20_000):
    now += draw.expovariate(1.0)
    customers.append(customer := Customer(now, draw.uniform(1, 6)))
    customer.served = max(now, heapq.heappop(tellers))
    heapq.heappush(tellers, customer.served + customer.needs)
print(round(sum(customer.waited for customer in customers) / len(customers), 3))
# %% index of words
import re

syllables = ["ka", "lo", "mi", "ren", "tu", "sha", "vo"]
pages = [
    " ".join(syllables[(p + n) % 7] + syllables[n * p % 7].upper() + ",."[n % 2] * (n % 5 == 0) for n in range(150))
    for p in range(150)
]
index = {}
for number, page in enumerate(pages):
    for place, word in enumerate(re.findall(r"\w+", page.lower())):
        index.setdefault(word, {}).setdefault(number, []).append(place)
print(len(index), max(sum(map(len, places.values())) for places in index.values()))


# %% stack machine
def run(program):
    stack, slots, at = [], {}, 0
    while at < len(program):
        operation, *rest = program[at]
        at += 1
        if operation == "push":
            stack.append(rest[0])
        elif operation == "load":
            stack.append(slots.get(rest[0], 0))
        elif operation == "store":
            slots[rest[0]] = stack.pop()
        elif operation == "add":
            stack.append(stack.pop() + stack.pop())
        elif operation == "below" and stack.pop() < rest[0]:
            at = rest[1]
    return slots


source = "load s,load i,add,store s,load i,push 1,add,store i,load i,below 9000 0"
print(run([[int(word) if word.isdigit() else word for word in line.split()] for line in source.split(",")]))
# %% orders by customer
import json

orders = [
    {"id": n, "who": f"c{n * 31 % 400}", "lines": [{"sku": n % 50 + k, "price": k + 0.5} for k in range(3)]}
    for n in range(3500)
]
totals = {}
for order in json.loads(json.dumps(orders)):
    totals[order["who"]] = totals.get(order["who"], 0) + sum(line["price"] * line["sku"] for line in order["lines"])
print(sorted(totals.items(), key=lambda pair: (-pair[1], pair[0]))[:3])


# %% heat in a plate
def relax(plate):
    size = len(plate)
    for row in range(1, size - 1):
        above, here, below = plate[row - 1 : row + 2]
        for column in range(1, size - 1):
            here[column] = 0.25 * (above[column] + below[column] + here[column - 1] + here[column + 1])


plate = [[100.0] * 50] + [[0.0] * 50 for _ in range(49)]
for _ in range(80):
    relax(plate)
print(round(plate[10][25], 4))


# %% knight's tours
def tours(square, left):
    if not left:
        return 1
    return sum(tours(to, left - {to}) for to in moves[square] if to in left)


board = frozenset((row, column) for row in range(4) for column in range(5))
moves = {(r, c): [(y, x) for y, x in sorted(board) if abs((y - r) * (x - c)) == 2] for r, c in board}
print(tours((0, 0), board - {(0, 0)}))


# %% amicable numbers
def divisors(n):
    total, d = 1, 2
    while d * d <= n:
        if n % d == 0:
            total += d if d * d == n else d + n // d
        d += 1
    return total


print([n for n in range(2, 4500) if (m := divisors(n)) != n and divisors(m) == n])
