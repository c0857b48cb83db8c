"""hostbridge beside its peers: `python benchmarks/run.py [ROW ...]`. Needs the `bench` extra and Python 3.12+."""

import argparse
import asyncio
import os
import subprocess
import sys
import tempfile

import bridge
import interpreters
import sandboxes
import starting
from harness import compare, contend, report

import agents

ROWS = {row.name: row for module in (bridge, sandboxes, starting, interpreters, agents) for row in module.ROWS}


def isolate(home):
    """Default settings, an empty store, and compiled bytecode as an installed package has it."""
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    with open(f"{home}/empty.toml", "w"):
        os.environ.update(HOSTBRIDGE_HOME=home, HOSTBRIDGE_CONFIG=f"{home}/empty.toml", IPYTHONDIR=f"{home}/ipython")


def build_guest(python=sys.executable):
    """Or a session would do that in the background, while it is timed."""
    command = [python, "-m", "hostbridge", "sandbox"]
    subprocess.run(command, input=b'{"code": "1"}', stdout=subprocess.DEVNULL, check=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"of {', '.join(ROWS)}; by default all")
    parser.add_argument("--against", metavar="PYTHON", help="in place of the peers, the hostbridge that this has")
    parser.add_argument("--rounds", type=int, help="in place of each row's own number")
    options = parser.parse_args()
    if unknown := set(options.rows) - ROWS.keys():
        parser.error(f"no such row: {', '.join(unknown)}. There are: {', '.join(ROWS)}")
    print("| Work | Contender | Median | p99 | CPU | Peak memory | hostbridge is faster by |\n" + "|---" * 7 + "|")
    with tempfile.TemporaryDirectory() as home:
        isolate(home)
        for python in filter(None, [sys.executable, options.against]):
            build_guest(python)
        for row in map(ROWS.get, options.rows or ROWS):
            row.rounds = options.rounds or row.rounds
            if not options.against:
                report(row, compare(row, {name: (sys.executable, name) for name in row.contenders}))
                continue
            for name in (name for name in row.contenders if name.startswith("hostbridge")):
                both = {name: (sys.executable, name), "the other version": (options.against, name)}
                report(row, compare(row, both))


if __name__ == "__main__":
    if sys.argv[1:2] == ["--contend"]:
        asyncio.run(contend(ROWS[sys.argv[2]].contenders[sys.argv[3]]()))
    else:
        main()
