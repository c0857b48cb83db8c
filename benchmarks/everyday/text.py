# %% word counts
import re
from collections import Counter

counts = Counter(re.findall(r"[a-z]+", "It was the best of times, it was the worst of times. ".lower() * 40))
assert counts["times"] == 80
print(counts.most_common(3))
# %% log lines
import re

lines = [f"2026-03-{n % 28 + 1:02} {'ERROR' if n % 9 == 0 else 'INFO'} took={n}ms" for n in range(200)]
pattern = re.compile(r"(?P<day>\S+) (?P<level>\w+) took=(?P<ms>\d+)ms")
assert sum(int(m["ms"]) for m in map(pattern.match, lines) if m["level"] == "ERROR") == 2277
# %% redact
import re

text = re.sub(r"[\w.]+@[\w.]+\w", "[email]", "Write to ada@example.org or bob.b@example.com.")
assert text == "Write to [email] or [email]."
# %% snake case
import re

assert re.sub(r"(?<!^)(?=[A-Z])", "_", "parseHttpResponse").lower() == "parse_http_response"
# %% wrap
import textwrap

lines = textwrap.wrap("A kernel asks its host for whatever needs authority. " * 5, 40)
assert max(map(len, lines)) <= 40
print("\n".join(lines))
# %% diff
import difflib

changes = list(difflib.unified_diff(["a", "b", "c"], ["a", "x", "c"], lineterm=""))
assert "+x" in changes
print(difflib.get_close_matches("appel", ["ape", "apple", "peach"]))
# %% template
from string import Template

assert Template("Dear $name, you owe $$${amount}.").substitute(name="Ada", amount=5) == "Dear Ada, you owe $5."
# %% caesar
import string

letters = string.ascii_lowercase
table = str.maketrans(letters, letters[13:] + letters[:13])
assert "hello".translate(table) == "uryyb"
# %% accents
import unicodedata

bare = "".join(c for c in unicodedata.normalize("NFKD", "Crème brûlée") if not unicodedata.combining(c))
assert bare == "Creme brulee"
# %% links in html
from html.parser import HTMLParser


class Links(HTMLParser):
    found = []

    def handle_starttag(self, tag, attrs):
        self.found += [value for name, value in attrs if name == "href"]


Links().feed("<p>" + "".join(f'<a href="/{n}">x</a>' for n in range(30)) + "</p>")
assert len(Links.found) == 30
# %% escape
import html

assert html.unescape(html.escape("<a & 'b'>")) == "<a & 'b'>"
# %% aligned table
rows = [("apples", 3, 1.5), ("kiwis", 12, 0.25), ("melons", 1, 1234.5)]
lines = [f"{name:<10}{count:>4}{price:>12,.2f}" for name, count, price in rows]
assert len(set(map(len, lines))) == 1
print("\n".join(lines))
# %% anagrams
groups = {}
for word in "listen silent enlist google gogole cat act dog".split():
    groups.setdefault("".join(sorted(word)), []).append(word)
assert sorted(map(len, groups.values())) == [1, 2, 2, 3]
# %% palindromes
letters = [c for c in "A man, a plan, a canal: Panama".lower() if c.isalnum()]
assert letters == letters[::-1]
# %% run lengths
from itertools import groupby

assert "".join(f"{len(list(run))}{char}" for char, run in groupby("aaabccdddd")) == "3a1b2c4d"
# %% shell words
import shlex

assert shlex.split("cp \"my file\" --to='a b'") == ["cp", "my file", "--to=a b"]
# %% wildcards
import fnmatch

assert fnmatch.filter(["a.py", "b.txt", "test_c.py"], "*.py") == ["a.py", "test_c.py"]
# %% encodings
assert "naïve €".encode("cp1252").decode("cp1252") == "naïve €".encode("utf-16").decode("utf-16")
# %% bigrams
words = ("one fish two fish red fish blue fish " * 30).split()
pairs = {}
for pair in zip(words, words[1:]):
    pairs[pair] = pairs.get(pair, 0) + 1
assert pairs["red", "fish"] == 30
# %% version order
versions = sorted(["1.10.0", "1.2.3", "1.9", "0.99.1"], key=lambda text: [int(part) for part in text.split(".")])
assert versions[-1] == "1.10.0"
