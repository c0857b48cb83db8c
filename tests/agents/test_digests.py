"""When a tool or a score function counts as the same."""

import subprocess
import sys

import pytest

from hostbridge_protocol.digests import digest


def defined(source):
    exec("import collections, functools, itertools, math, re\n" + source, names := {"__name__": "__main__"})
    return names["f"]


@pytest.mark.parametrize(
    "source",
    [
        "def f(n): return n + X",
        "def f(n, step=X): return n + step",
        "def f(n, *, steps=[X]): return n + steps[0]",
        "f = (lambda step: lambda n: n + step)(X)",
        "f = functools.partial(math.pow, X)",
        "f = functools.partial(lambda n, step: n + step, step=X)",
        "@functools.cache\ndef f(n): return n + X",
        "def helper(n): return n + X\ndef f(n): return [helper(n) for _ in 'a']",
        "STEPS = {'a': [lambda n: n + X]}\ndef f(n): return STEPS['a'][0](n)",
        "PATTERN = re.compile('X')\ndef f(n): return PATTERN.match(str(n))",
        "LIMIT = X * 10 ** 5000\ndef f(n): return n < LIMIT",
        "LOOP = [X]; LOOP.append(LOOP)\ndef f(n): return LOOP[0]",
        "class Shop:\n def rate(self): return X\n def price(self, n): return n * self.rate()\nf = Shop().price",
        "class Scale:\n def __init__(self, k): self.k = k\n def __call__(self, n): return n * self.k\nf = Scale(X)",
        "class Shop:\n def rate(self): return X\nshop = Shop()\ndef f(n): return shop.rate()",
        "class Shop:\n def __init__(self, k): self.k = k\nshop = Shop(X)\ndef f(n): return shop.k",
        "def f(n): return f(n - 1) if n else X",
    ],
)
def test_an_edit_counts_and_a_new_definition_does_not(source):
    first, same, edited = (defined(source.replace("X", number)) for number in "112")
    first(1)
    assert digest(first) == digest(same) != digest(edited)


@pytest.mark.parametrize(
    "source",
    [
        "log = []\ndef f(n): log.append(n)",
        "log = {'a': []}\ndef f(n):\n log['a'].append(\n  n)",
        "seen = {}\ndef note(n): seen[n] = 1\ndef f(n): return note(n), len(seen)",
        "seen = collections.Counter()\ndef f(n): seen[n] += 1",
        "seen = collections.defaultdict(int)\ndef f(n): return seen[n]",
        "count = 0\ndef f(n):\n global count\n count += 1",
        "def make(count=0):\n def f(n):\n  nonlocal count\n  count += 1\n return f\nf = make()",
        "ids = itertools.count()\ndef f(n): return next(ids)",
        "def f(n, cache={}): cache[n] = n",
        "class Shop:\n calls = 0\n def price(self, n): self.calls += 1\nf = Shop().price",
        "class Shop:\n calls = 0\n def price(self): self.calls += 1\nshop = Shop()\ndef f(n): shop.price()",
    ],
)
def test_what_its_own_calls_change_does_not_count(source):
    before = digest(function := defined(source))
    function(1)
    assert digest(function) == before


def test_it_is_the_same_in_another_process():
    code = "from hostbridge_protocol.digests import digest; A = [set('abcdef'), object()]\n"
    code += "print(digest(lambda n: n in {'a', 'b', 'c', 'd'} or A))"
    first, second = (subprocess.check_output([sys.executable, "-c", code], env={"PYTHONHASHSEED": s}) for s in "12")
    assert first == second
