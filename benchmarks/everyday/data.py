# %% json round trip
import json

rows = [{"id": n, "name": f"user{n}", "tags": ["a", "b"], "score": n / 4} for n in range(200)]
assert json.loads(json.dumps(rows, indent=2)) == rows
print(json.dumps(rows[3], sort_keys=True))
# %% csv totals
import csv
import io

text = "region,amount\n" + "".join(f'"r{n % 4}, east",{n}\n' for n in range(300))
totals = {}
for row in csv.DictReader(io.StringIO(text)):
    totals[row["region"]] = totals.get(row["region"], 0) + int(row["amount"])
assert sum(totals.values()) == 44850
print(totals)
# %% csv writer
import csv
import io

out = io.StringIO()
csv.writer(out, lineterminator="\n").writerows([["a", 'say "hi"'], [1, None]])
assert out.getvalue() == 'a,"say ""hi"""\n1,\n'
# %% sql report
import sqlite3

db = sqlite3.connect(":memory:")
db.execute("create table sale (shop text, amount int)")
db.executemany("insert into sale values (?, ?)", [(f"s{n % 3}", n) for n in range(200)])
rows = db.execute("select shop, sum(amount) from sale group by shop order by 2 desc").fetchall()
assert rows[0] == ("s1", 6700)
db.close()
# %% xml
import xml.etree.ElementTree as ET

root = ET.fromstring("<shop>" + "".join(f'<item price="{n}">n{n}</item>' for n in range(50)) + "</shop>")
assert sum(int(item.get("price")) for item in root.iter("item")) == 1225
# %% toml
import tomllib

settings = tomllib.loads('[server]\nport = 8080\nhosts = ["a", "b"]\n[server.tls]\non = true')
assert settings["server"]["tls"]["on"] is True
# %% ini
import configparser

parser = configparser.ConfigParser()
parser.read_string("[DEFAULT]\nroot = /srv\n[app]\nlogs = %(root)s/logs\nworkers = 4")
assert parser["app"]["logs"] == "/srv/logs" and parser.getint("app", "workers") == 4
# %% pickle
import pickle

data = {"points": [(n, n * 0.5) for n in range(100)], "names": {"a", "b"}}
assert pickle.loads(pickle.dumps(data)) == data
# %% struct
import struct

packed = b"".join(struct.pack("<Hf", n, n / 2) for n in range(100))
assert sum(value for _, value in struct.iter_unpack("<Hf", packed)) == 2475
# %% base64
import base64

assert base64.b64decode(base64.b64encode(bytes(range(256)))) == bytes(range(256))
print(base64.urlsafe_b64encode(b"host?bridge>").decode())
# %% digests
import hashlib

assert hashlib.sha256(b"abc").hexdigest().startswith("ba7816bf")
print(hashlib.md5(b"abc" * 1000).hexdigest())
# %% signature
import hmac

signature = hmac.new(b"key", b"message", "sha256").hexdigest()
assert hmac.compare_digest(signature, hmac.digest(b"key", b"message", "sha256").hex())
# %% zlib
import zlib

text = b"to be or not to be " * 500
assert zlib.decompress(zlib.compress(text)) == text
print(zlib.crc32(text))
# %% zip archive
import io
import zipfile

buffer = io.BytesIO()
with zipfile.ZipFile(buffer, "w") as archive:
    archive.writestr("a/readme.txt", "hello")
assert zipfile.ZipFile(buffer).read("a/readme.txt") == b"hello"
# %% group by
from itertools import groupby
from operator import itemgetter

rows = sorted(({"team": "abc"[n % 3], "points": n} for n in range(90)), key=itemgetter("team"))
totals = {team: sum(row["points"] for row in group) for team, group in groupby(rows, itemgetter("team"))}
assert totals == {"a": 1305, "b": 1335, "c": 1365}
# %% pivot
from collections import defaultdict

table = defaultdict(lambda: defaultdict(int))
for n in range(600):
    table[n % 5][n % 3] += n
assert sum(table[0].values()) == 35700
# %% join
users = {n: f"user{n}" for n in range(50)}
orders = [{"user": n * 7 % 60, "total": n} for n in range(200)]
joined = [(users[order["user"]], order["total"]) for order in orders if order["user"] in users]
assert len(joined) < len(orders)
print(sorted(joined, key=lambda pair: -pair[1])[:3])


# %% flatten
def flatten(value, prefix=""):
    if not isinstance(value, dict):
        return {prefix[:-1]: value}
    return {k: v for key, item in value.items() for k, v in flatten(item, f"{prefix}{key}.").items()}


assert flatten({"a": {"b": 1, "c": {"d": 2}}, "e": 3}) == {"a.b": 1, "a.c.d": 2, "e": 3}
# %% deduplicate
emails = [f"User{n % 40}@Example.org " for n in range(300)]
assert len(dict.fromkeys(email.strip().lower() for email in emails)) == 40
# %% deep copy
import copy

original = {"rows": [[n] for n in range(50)]}
clone = copy.deepcopy(original)
clone["rows"][0].append(1)
assert original["rows"][0] == [0]
# %% pretty print
import pprint

text = pprint.pformat({"numbers": list(range(12)), "nested": {"key": "value " * 4}}, width=60)
assert "\n" in text
print(text)
# %% identifiers
import uuid

assert uuid.uuid4().version == 4
print(uuid.uuid5(uuid.NAMESPACE_DNS, "example.org"))
# %% subnets
import ipaddress

network = ipaddress.ip_network("192.0.2.0/24")
assert ipaddress.ip_address("192.0.2.77") in network
print([str(part) for part in network.subnets(2)])
# %% urls
from urllib.parse import parse_qs, urlencode, urlparse

url = urlparse("https://example.org/search?" + urlencode({"q": "a b&c", "page": 2}))
assert parse_qs(url.query) == {"q": ["a b&c"], "page": ["2"]}
# %% paths
from pathlib import PurePosixPath

path = PurePosixPath("/data/2026/report.final.csv")
assert (path.suffix, path.parent.name, path.with_suffix(".json").name) == (".csv", "2026", "report.final.json")
# %% mail
from email import message_from_string

message = message_from_string("From: a@example.org\nSubject: Hello\n\nBody text\n")
assert (message["subject"], message.get_payload()) == ("Hello", "Body text\n")
