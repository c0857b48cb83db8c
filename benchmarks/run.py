"""hostbridge beside its peers: `python benchmarks/run.py [ROW ...]`. Needs the `bench` extra and Python 3.12+."""

import asyncio
import os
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


def main(names):
    if unknown := set(names) - ROWS.keys():
        sys.exit(f"no such row: {', '.join(unknown)}. There are: {', '.join(ROWS)}")
    print("| Work | Contender | Median | p99 | CPU | Peak memory | hostbridge is faster by |\n" + "|---" * 7 + "|")
    with tempfile.TemporaryDirectory() as home:
        isolate(home)
        for name in names or ROWS:
            report(ROWS[name], compare(ROWS[name]))


if __name__ == "__main__":
    if sys.argv[1:2] == ["--contend"]:
        asyncio.run(contend(ROWS[sys.argv[2]].contenders[sys.argv[3]]()))
    else:
        main(sys.argv[1:])
