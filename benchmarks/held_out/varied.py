# %% invoice with tax
from decimal import ROUND_HALF_EVEN, Decimal

items = [("bolt", 120, "0.085"), ("plate", 14, "12.40"), ("labour", 3, "64.50"), ("paint", 2, "18.99")]
net = sum(count * Decimal(price) for _, count, price in items)
tax = (net * Decimal("0.19")).quantize(Decimal("0.01"), ROUND_HALF_EVEN)
for name, count, price in items:
    print(f"{name:<10}{count:>5} x {price:>7}")
print("total", net + tax)
# %% slowest endpoints
import re
from collections import defaultdict

paths = ["/login", "/cart", "/search", "/item", "/pay"]
log = [
    f"10.0.{n % 7}.{n % 31} GET {paths[n * n % 5]}?id={n} {200 + n % 11 // 10 * 300} {n * 37 % 420}ms"
    for n in range(250)
]
line = re.compile(r"GET (/\w+)\S* (\d{3}) (\d+)ms")
times = defaultdict(list)
for entry in log:
    path, status, took = line.search(entry).groups()
    if status == "200":
        times[path].append(int(took))
print({path: sorted(values)[len(values) * 95 // 100] for path, values in sorted(times.items())})
# %% free slots in a calendar
from datetime import datetime, timedelta

day = datetime(2025, 3, 4, 9)
busy = sorted((day + timedelta(minutes=m), day + timedelta(minutes=m + d)) for m, d in [(30, 45), (60, 30), (200, 60)])
free, at = [], day
for start, end in busy:
    if start - at >= timedelta(minutes=30):
        free.append((at, start))
    at = max(at, end)
print([f"{a:%H:%M}-{b:%H:%M}" for a, b in free])
# %% flatten a configuration
import json


def flatten(value, prefix=""):
    if not isinstance(value, dict):
        return {prefix: value}
    flat = {}
    for key, inner in value.items():
        flat.update(flatten(inner, f"{prefix}.{key}" if prefix else key))
    return flat


text = '{"db": {"host": "a", "pool": {"min": 1, "max": 9}}, "debug": false, "tags": ["x", "y"]}'
print(json.dumps(flatten(json.loads(text))))


# %% check card numbers
def valid(number):
    digits = [int(c) for c in reversed(number) if c.isdigit()]
    return (sum(digits[::2]) + sum(sum(divmod(2 * d, 10)) for d in digits[1::2])) % 10 == 0


print([n for n in range(1000, 1060) if valid(f"4000 0000 0000 {n}")])
# %% loan schedule
balance, rate, months = 250_000.0, 0.042 / 12, 360
payment = balance * rate / (1 - (1 + rate) ** -months)
interest = 0.0
for month in range(1, months + 1):
    interest += balance * rate
    balance += balance * rate - payment
    if month % 120 == 0:
        print(f"{month:4d} {abs(balance):12,.2f} {interest:12,.2f}")
# %% rank documents
import math
from collections import Counter

words = "tide moon rope sail wind salt deck mast gull reef".split()
documents = [[words[(d * 3 + n * n) % 10] for n in range(20 + d)] for d in range(25)]
spread = Counter(word for document in documents for word in set(document))


def score(document, query):
    counts = Counter(document)
    return sum(counts[w] / len(document) * math.log(26 / (1 + spread[w])) for w in query)


print(sorted(range(25), key=lambda d: -round(score(documents[d], ["salt", "gull"]), 9))[:5])
# %% distances between cities
from itertools import combinations
from math import asin, cos, radians, sin, sqrt

cities = {
    "Oslo": (59.9, 10.8),
    "Lima": (-12.0, -77.0),
    "Pune": (18.5, 73.9),
    "Perth": (-32.0, 115.9),
    "Accra": (5.6, -0.2),
}


def km(a, b):
    (p, q), (r, s) = map(radians, a), map(radians, b)
    return 12742 * asin(sqrt(sin((r - p) / 2) ** 2 + cos(p) * cos(r) * sin((s - q) / 2) ** 2))


print(max((round(km(cities[a], cities[b])), a, b) for a, b in combinations(cities, 2)))
# %% order of versions
tags = [f"v{n % 3}.{n * 7 % 12}.{n * 5 % 11}{'-rc1' * (n % 6 == 0)}" for n in range(80)]


def key(tag):
    core, _, early = tag[1:].partition("-")
    return *map(int, core.split(".")), not early


print(sorted(set(tags), key=key)[-4:])
# %% stock ledger
from dataclasses import dataclass, field


@dataclass
class Shelf:
    name: str
    lots: list = field(default_factory=list)

    def take(self, wanted):
        cost = 0
        while wanted:
            count, price = self.lots.pop(0)
            used = min(count, wanted)
            cost, wanted = cost + used * price, wanted - used
            if count > used:
                self.lots.insert(0, (count - used, price))
        return cost


shelf = Shelf("rice", [(10, 3), (5, 4), (20, 5)])
print(shelf.take(12), shelf.take(8), shelf)
# %% markdown table
rows = [{"name": f"part {n}", "grams": n * n * 3, "ok": n % 3 > 0} for n in range(12)]
widths = {key: max(len(key), *(len(str(row[key])) for row in rows)) for key in rows[0]}
lines = [[key.ljust(width) for key, width in widths.items()], ["-" * width for width in widths.values()]]
lines += [[str(row[key]).ljust(width) for key, width in widths.items()] for row in rows]
print("\n".join("| " + " | ".join(cells) + " |" for cells in lines))
# %% one sum
print(round(1250 * 1.07**8, 2))
# %% letters in a word
print("possessiveness".count("s"), "possessiveness"[::-1])
# %% subnets
import ipaddress

network = ipaddress.ip_network("172.16.0.0/20")
parts = list(network.subnets(new_prefix=24))
print(len(parts), next(part for part in parts if ipaddress.ip_address("172.16.9.77") in part))
# %% signed token
import base64
import hashlib
import hmac
import json


def part(data):
    return base64.urlsafe_b64encode(data).rstrip(b"=")


body = b".".join(part(json.dumps(each).encode()) for each in ({"alg": "HS256"}, {"sub": 17, "scope": ["read"]}))
print((body + b"." + part(hmac.new(b"example", body, hashlib.sha256).digest())).decode())
# %% least squares
xs = [n / 4 for n in range(120)]
ys = [3 * x + 2 + (n * 17 % 7 - 3) / 10 for n, x in enumerate(xs)]
mx, my = sum(xs) / len(xs), sum(ys) / len(ys)
slope = sum((x - mx) * (y - my) for x, y in zip(xs, ys)) / sum((x - mx) ** 2 for x in xs)
print(f"y = {slope:.3f}x + {my - slope * mx:.3f}")
# %% duplicates among contacts
import unicodedata

names = ["Zoë  Ångström", "zoe angstrom", "José Peña", "PENA, JOSE", "Li Wei", "Wei  Li", "Ana Ruiz"] * 6
groups = {}
for name in names:
    plain = unicodedata.normalize("NFKD", name).encode("ascii", "ignore").decode().lower().replace(",", " ")
    groups.setdefault(" ".join(sorted(plain.split())), set()).add(name)
print({key: len(found) for key, found in groups.items()})
# %% league table
from itertools import permutations

teams = {name: {"points": 0, "goals": 0} for name in "ABCDEFGH"}
for n, (home, away) in enumerate(permutations(teams, 2)):
    a, b = n * 7 % 4, n * 5 % 3
    teams[home]["points"] += 3 if a > b else a == b
    teams[away]["points"] += 3 if b > a else a == b
    teams[home]["goals"] += a - b
    teams[away]["goals"] += b - a
for place, (name, row) in enumerate(sorted(teams.items(), key=lambda t: (-t[1]["points"], -t[1]["goals"])), 1):
    print(place, name, row)


# %% validate records
def problems(record):
    if "@" not in record.get("mail", ""):
        yield "mail"
    try:
        if not 0 < int(record["age"]) < 120:
            yield "age out of range"
    except (KeyError, ValueError) as error:
        yield type(error).__name__


records = [{"mail": f"u{n}" + "@x.org" * (n % 9 > 0), "age": str(n * 3) if n % 13 else "n/a"} for n in range(60)]
print({n: found for n, record in enumerate(records) if (found := list(problems(record)))})
# %% read a feed
import xml.etree.ElementTree as ET

feed = (
    "<feed>"
    + "".join(f'<entry id="{n}"><title>Note {n}</title><by>w{n % 4}</by></entry>' for n in range(40))
    + "</feed>"
)
print([entry.findtext("title") for entry in ET.fromstring(feed) if entry.findtext("by") == "w3"])
# %% reverse complement
strand = "".join("ACGT"[(n * n + n // 3) % 4] for n in range(900))
other = strand.translate(str.maketrans("ACGT", "TGCA"))[::-1]
codons = [other[at : at + 3] for at in range(0, len(other), 3)]
print(
    f"{(strand.count('G') + strand.count('C')) / len(strand):.1%}",
    len(set(codons)),
    max(sorted(codons), key=codons.count),
)
# %% odds of dice
from fractions import Fraction
from itertools import product

throws = list(product(range(1, 7), repeat=3))
print(Fraction(sum(sum(throw) >= 14 for throw in throws), len(throws)))
# %% pivot sales
import csv

lines = ["month;shop;units"] + [f"2024-{n % 12 + 1:02};{'NSEW'[n % 7 % 4]};{n * 13 % 50}" for n in range(150)]
pivot = {}
for month, shop, units in list(csv.reader(lines, delimiter=";"))[1:]:
    quarter = pivot.setdefault(f"Q{(int(month[5:]) + 2) // 3}", dict.fromkeys("NSEW", 0))
    quarter[shop] += int(units)
print(pivot)
# %% outliers
import statistics

readings = [20 + (n * 29 % 17) / 10 + 15 * (n in (31, 77)) for n in range(100)]
low, _, high = statistics.quantiles(readings)
print([n for n, value in enumerate(readings) if not low - 1.5 * (high - low) <= value <= high + 1.5 * (high - low)])
# %% tree of paths
from pathlib import PurePosixPath

tree = {}
for n in range(30):
    node = tree
    for part in PurePosixPath(f"src/m{n % 3}/p{n % 5}/f{n}.py").with_suffix(".txt").parts:
        node = node.setdefault(part, {})


def size(node):
    return 1 + sum(map(size, node.values()))


print(size(tree), sorted(tree["src"]["m1"]))


# %% traffic lights
class Light:
    order = {"red": ("green", 4), "green": ("amber", 3), "amber": ("red", 1)}

    def __init__(self):
        self.colour, self.waited = "red", 0

    def tick(self):
        following, duration = self.order[self.colour]
        self.waited += 1
        if self.waited == duration:
            self.colour, self.waited = following, 0
        return self.colour[0]


light = Light()
print("".join(light.tick() for _ in range(70)))
# %% settle debts
paid = {"ada": 9000, "bo": 1250, "cy": 0, "di": 4310, "ed": 440}
share = sum(paid.values()) // len(paid)
balances = {name: amount - share for name, amount in paid.items()}
while max(balances.values()) > 0:
    debtor, creditor = min(balances, key=balances.get), max(balances, key=balances.get)
    amount = min(-balances[debtor], balances[creditor])
    balances[debtor] += amount
    balances[creditor] -= amount
    print("%s pays %s %.2f" % (debtor, creditor, amount / 100))
# %% clean tracking links
from urllib.parse import parse_qsl, urlencode, urlsplit

for n in range(8):
    parts = urlsplit(f"https://shop.example/p/{n}?utm_source=mail&size=x+l&ref={n * 11}#top")
    kept = [(key, value) for key, value in parse_qsl(parts.query) if not key.startswith("utm_")]
    print(parts._replace(query=urlencode(kept), fragment="").geturl())
# %% sensor frames
import struct
import zlib

frames = b"".join(struct.pack("<HIf", n % 4, 1000 + n, n / 8) for n in range(200))
latest = {sensor: (at, value) for sensor, at, value in struct.iter_unpack("<HIf", frames)}
print(latest, hex(zlib.crc32(frames)))
# %% chunks with overlap
text = " ".join(f"Sentence {n} says {'very ' * (n % 5)}little." for n in range(120))
chunks, current = [], []
for sentence in text.split(". "):
    if sum(map(len, current)) + len(sentence) > 300:
        chunks.append(". ".join(current))
        current = current[-1:]
    current.append(sentence)
print(len(chunks), max(map(len, chunks)), chunks[3][:40])
