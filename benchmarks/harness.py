"""Runs the contenders of one row side by side: each in a process of its own, taking turns round by round.

A contender is an async generator that sets itself up, then yields one round's timings each time it is asked.
"""

import asyncio
import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from dataclasses import dataclass, field
from pathlib import Path

import psutil


@dataclass
class Row:
    name: str
    title: str
    contenders: dict  # hostbridge first
    per: int = 1  # items of work in one sample
    rounds: int = 7


@dataclass
class Result:
    samples: list = field(default_factory=list)
    cpu: float = 0
    memory: int = 0

    @property
    def median(self):
        return statistics.median(self.samples)

    @property
    def p99(self):
        return sorted(self.samples)[int(len(self.samples) * 0.99)]


async def timed(work, times=1, gap=0):
    samples = []
    for _ in range(times):
        if gap:
            await asyncio.sleep(gap)
        began = time.perf_counter()
        outcome = work()
        if hasattr(outcome, "__await__"):
            await outcome
        samples.append(time.perf_counter() - began)
    return samples


def pss(pid=None):
    """Of a process and all below it. Shared pages are divided among those who share them."""
    total, root = 0, psutil.Process(pid)
    for process in (root, *root.children(recursive=True)):
        with contextlib.suppress(psutil.Error):
            total += process.memory_full_info().pss
    return total


def busy_seconds():
    """Of the whole machine, so that work done ahead or in other processes counts."""
    times = psutil.cpu_times()
    return times.user + times.nice + times.system + times.irq + times.softirq


async def contend(generator):
    """In the contender's process."""
    reports = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    async with contextlib.aclosing(generator):
        while await asyncio.to_thread(sys.stdin.readline):
            print(json.dumps(await anext(generator)), file=reports, flush=True)


def compare(row, entrants):
    """`entrants` gives each name in the table a Python, and the contender that it is to run."""
    command = [str(Path(__file__).with_name("run.py")), "--contend", row.name]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    results = {name: Result() for name in entrants}
    with contextlib.ExitStack() as exits:

        def start(python, contender):
            home = exits.enter_context(tempfile.TemporaryDirectory())  # two versions cannot share a store
            environment = os.environ | {"HOSTBRIDGE_HOME": home}
            return exits.enter_context(subprocess.Popen([python, *command, contender], env=environment, **pipes))

        processes = {name: start(*entrant) for name, entrant in entrants.items()}

        def one_round(name):
            print(file=processes[name].stdin, flush=True)
            samples = json.loads(processes[name].stdout.readline())
            time.sleep(0.3)  # whatever it prepares for next time is paid for in its own turn
            return samples

        for name in results:
            one_round(name)  # warms up, untimed
        for _ in range(row.rounds):
            for name, result in results.items():
                before = busy_seconds()
                result.samples += one_round(name)
                result.cpu += busy_seconds() - before
        for name, result in results.items():  # watching memory costs time, so it gets a round of its own
            last = threading.Thread(target=one_round, args=(name,))
            last.start()
            while last.is_alive():
                result.memory = max(result.memory, pss(processes[name].pid))
                last.join(0.05)
    return results


def show_time(seconds):
    return f"{seconds:.2f} s" if seconds >= 1 else f"{seconds * 1000:.3g} ms"


def report(row, results):
    ours = next(iter(results.values()))
    for number, (name, result) in enumerate(results.items()):
        cells = [
            show_time(seconds / row.per) for seconds in (result.median, result.p99, result.cpu / len(result.samples))
        ]
        ratio = f"{result.median / ours.median:.2f}x" if number else ""
        cells = ["" if number else row.title, name, *cells, f"{result.memory >> 20} MB", ratio]
        print(f"| {' | '.join(cells)} |".replace("|  |", "| |"), flush=True)
