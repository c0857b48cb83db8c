"""How often each part of the program runs. A profile steers the inlining, and can change nothing but speed.

`python benchmarks/guest_builds.py profile` writes the one that is kept here.
"""

import collections
import gzip
import json
from pathlib import Path
from typing import NamedTuple

from .instructions import BR_IF, CALL_INDIRECT, ELSE, END, IF, LOOP
from .program import Function

FILE = Path(__file__).with_name("profile.json.gz")
TOTAL = 10_000_000  # what the counts of all stretches add up to
# A stretch is code that runs from its start to its end: one begins a function, and one follows each of these.
BEFORE_A_STRETCH = frozenset([LOOP, IF, ELSE, END, BR_IF])


class Counts(NamedTuple):
    """Of one function, in the order of its code."""

    stretches: list[float]
    targets: list[dict[str, float]]  # for each indirect call, how often it reaches which function

    def fit(self, function: Function) -> bool:
        found = collections.Counter(opcode for opcode, _ in function.code)
        stretches = sum(found[opcode] for opcode in BEFORE_A_STRETCH)  # the last `end` stands for the first stretch
        return (stretches, found[CALL_INDIRECT]) == (len(self.stretches), len(self.targets))


Profile = dict[str, Counts]  # by the function's name


def load() -> Profile:
    return {name: Counts(*counts) for name, counts in json.loads(gzip.decompress(FILE.read_bytes())).items()}


def save(profile: Profile) -> None:
    FILE.write_bytes(gzip.compress(json.dumps(profile, sort_keys=True, separators=(",", ":")).encode(), mtime=0))
