# %% primes
limit = 5000
sieve = [True] * limit
for n in range(2, 71):
    if sieve[n]:
        sieve[n * n :: n] = [False] * len(sieve[n * n :: n])
primes = [n for n in range(2, limit) if sieve[n]]
assert len(primes) == 669
print(primes[-3:])
# %% fizzbuzz
words = ["Fizz" * (n % 3 == 0) + "Buzz" * (n % 5 == 0) or str(n) for n in range(1, 101)]
assert words.count("FizzBuzz") == 6
print(" ".join(words[:15]))
# %% memoised fibonacci
from functools import lru_cache


@lru_cache(maxsize=None)
def fib(n):
    return n if n < 2 else fib(n - 1) + fib(n - 2)


assert fib(90) == 2880067194370816120
print(fib(200))


# %% merge sort
def merge_sort(items):
    if len(items) < 2:
        return items
    left, right, merged = merge_sort(items[::2]), merge_sort(items[1::2]), []
    while left and right:
        merged.append((left if left[0] <= right[0] else right).pop(0))
    return merged + left + right


numbers = [n * 7919 % 503 for n in range(400)]
assert merge_sort(numbers) == sorted(numbers)
# %% shortest path
import heapq

graph = {n: [((n * 3 + 1) % 200, 2), ((n + 1) % 200, 5)] for n in range(200)}
best, queue = {}, [(0, 0)]
while queue:
    cost, node = heapq.heappop(queue)
    if node not in best:
        best[node] = cost
        for other, step in graph[node]:
            heapq.heappush(queue, (cost + step, other))
assert len(best) == 200 and best[1] == 2
print(max(best.values()))
# %% maze
from collections import deque

maze = ["S..#....", ".#.#.##.", ".#...#..", ".####.#.", "......#E"]
seen, queue = {(0, 0): 0}, deque([(0, 0)])
while queue:
    y, x = queue.popleft()
    for place in ((y + 1, x), (y - 1, x), (y, x + 1), (y, x - 1)):
        if 0 <= place[0] < 5 and 0 <= place[1] < 8 and maze[place[0]][place[1]] != "#" and place not in seen:
            seen[place] = seen[y, x] + 1
            queue.append(place)
assert seen[4, 7] == 15


# %% edit distance
def distance(a, b):
    row = list(range(len(b) + 1))
    for i, x in enumerate(a, 1):
        above, row = row, [i]
        for j, y in enumerate(b, 1):
            row.append(min(above[j] + 1, row[-1] + 1, above[j - 1] + (x != y)))
    return row[-1]


assert distance("kitten", "sitting") == 3
print(distance("the quick brown fox jumps", "a quick brown dog jumped"))
# %% knapsack
best = [0] * 101
for weight, worth in [(12, 4), (20, 21), (31, 30), (9, 10), (44, 50), (25, 22)]:
    for room in range(100, weight - 1, -1):
        best[room] = max(best[room], best[room - weight] + worth)
assert best[100] == 103


# %% queens
def place(columns):
    if len(columns) == 6:
        return 1
    free = [c for c in range(6) if all(c != o and abs(c - o) != len(columns) - r for r, o in enumerate(columns))]
    return sum(place([*columns, c]) for c in free)


assert place([]) == 4
# %% matrix product
a = [[i + j for j in range(12)] for i in range(12)]
product = [[sum(x * y for x, y in zip(row, column)) for column in zip(*a)] for row in a]
assert product[0][0] == 506
print(product[-1])
# %% union find
parent = list(range(300))


def find(n):
    while parent[n] != n:
        parent[n] = n = parent[parent[n]]
    return n


for n in range(293):
    parent[find(n + 7)] = find(n)
assert len({find(n) for n in range(300)}) == 7
# %% trie
root = {}
for word in "tea ten to inn in tent team".split():
    node = root
    for letter in word:
        node = node.setdefault(letter, {})
    node["$"] = word


def below(node):
    for key, child in node.items():
        yield from [child] if key == "$" else below(child)


assert sorted(below(root["t"]["e"])) == ["tea", "team", "ten", "tent"]
# %% game of life
from collections import Counter

cells = {(0, 1), (1, 2), (2, 0), (2, 1), (2, 2)}
start = set(cells)
for _ in range(40):
    near = Counter((y + a, x + b) for y, x in cells for a in (-1, 0, 1) for b in (-1, 0, 1) if a or b)
    cells = {cell for cell, n in near.items() if n == 3 or (n == 2 and cell in cells)}
assert cells == {(y + 10, x + 10) for y, x in start}


# %% collatz
def steps(n):
    count = 0
    while n != 1:
        n, count = (3 * n + 1 if n % 2 else n // 2), count + 1
    return count


assert max(range(1, 200), key=steps) == 171
# %% roman numerals
pairs = list(zip([1000, 900, 500, 400, 100, 90, 50, 40, 10, 9, 5, 4, 1], "M CM D CD C XC L XL X IX V IV I".split()))


def roman(n):
    text = ""
    for worth, letters in pairs:
        times, n = divmod(n, worth)
        text += letters * times
    return text


assert roman(1994) == "MCMXCIV"
# %% merge intervals
merged = []
for start, end in sorted([(8, 10), (1, 3), (2, 6), (15, 18), (17, 20)]):
    if merged and start <= merged[-1][1]:
        merged[-1][1] = max(end, merged[-1][1])
    else:
        merged.append([start, end])
assert merged == [[1, 6], [8, 10], [15, 20]]
# %% grades by bisect
import bisect

grades = ["FDCBA"[bisect.bisect([60, 70, 80, 90], score)] for score in (33, 99, 77, 70, 89)]
assert grades == list("FACCB")
# %% build order
from graphlib import TopologicalSorter

order = list(TopologicalSorter({"app": ["db", "ui"], "ui": ["core"], "db": ["core"]}).static_order())
assert order[0] == "core" and order[-1] == "app"
# %% combinations
from itertools import accumulate, combinations, permutations

assert sum(1 for hand in combinations(range(12), 4) if sum(hand) == 22) == 33
assert len(set(permutations("level"))) == 30
print(list(accumulate(range(10))))


# %% brackets
def balanced(text):
    stack = []
    for char in text:
        if char in "([{":
            stack.append(")]}"["([{".index(char)])
        elif char in ")]}" and (not stack or stack.pop() != char):
            return False
    return not stack


assert balanced("f(a[1], {2: 3})") and not balanced("(]")
# %% reverse polish
import operator

operations = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}
stack = []
for token in "5 1 2 + 4 * + 3 -".split():
    stack.append(operations[token](stack.pop(-2), stack.pop()) if token in operations else int(token))
assert stack == [14]
# %% least recently used
from collections import OrderedDict

cache, hits = OrderedDict(), 0
for key in [n * n % 17 for n in range(500)]:
    hits += key in cache
    cache[key] = True
    cache.move_to_end(key)
    if len(cache) > 5:
        cache.popitem(last=False)
assert len(cache) == 5
print(hits)
# %% luhn
digits = [int(d) for d in "79927398713"][::-1]
assert (sum(digits[::2]) + sum(sum(divmod(2 * d, 10)) for d in digits[1::2])) % 10 == 0
