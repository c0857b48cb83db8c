"""Other builds of the guest than the product's, all from one snapshot and run in this process.

python benchmarks/guest_builds.py profile        writes the rewriter's profile, from `everyday/` and `training/`
python benchmarks/guest_builds.py passes         what each pass earns on `held_out/`
python benchmarks/guest_builds.py same [TESTS]   compares a plain guest with a rewritten one: on the programs here,
                                                 or on these files of CPython's `Lib/test`
"""

import collections
import gc
import os
import shutil
import statistics
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import wasmtime
from programs import load_programs
from wasmtime.component import Component

from hostbridge.sandbox.wasm import build, rewriter
from hostbridge.sandbox.wasm.engine import THREAD_STACK_BYTES, new_config
from hostbridge.sandbox.wasm.machine import Instance, Machine
from hostbridge.sandbox.wasm.rewriter import counting, linking, profiles, writing
from hostbridge.util import paths
from hostbridge_protocol import packets, values

TRAINING = ("everyday/*.py", "training/*.py")
REGRESSION = """
import random, sys, sysconfig, unittest
sysconfig.get_config_vars()["CONFIG_ARGS"] = ""  # test.support cannot split the guest's
sys.path.insert(0, "/library")
import test.support
test.support.use_resources, test.support.verbose = {{}}, 0
log = open("/library/log", "a", buffering=1, errors="replace")

def unseen(suite):
    for test in suite:
        if isinstance(test, unittest.TestSuite):
            yield from unseen(test)
        elif test.id() not in {seen!r}:
            yield test

class Outcomes(unittest.TestResult):
    def startTest(self, test):
        random.seed(0)
        self.outcome = "passed"
        log.write(f"crashed {{test.id()}}\\n")
    def stopTest(self, test):
        log.write(f"{{self.outcome}} {{test.id()}}\\n")
    def addError(self, test, error):
        self.outcome = error[0].__name__
    def addSubTest(self, test, part, error):
        if error:
            self.addError(test, error)
    def addSkip(self, test, reason):
        self.outcome = "skipped"
    addFailure = addError

unittest.TestSuite(unseen(unittest.defaultTestLoader.loadTestsFromName("test.{name}"))).run(Outcomes())
"""


class Builds:
    def __init__(self, work):
        self.work = Path(work)
        paths.cache().mkdir(parents=True, exist_ok=True)
        self.component = build.take_snapshot(paths.cache(), self.work)

    def link(self):
        return linking.link(self.component, rewriter.PROCEDURES)

    def plain(self):
        """componentize-py's own libraries, with the patches. wasmtime copies their data over the image."""
        return self._assemble(self.component, self.link()[1])

    def rewritten(self):
        return self._assemble(*rewriter.rewrite(self.component))

    def of(self, program, image):
        return self._assemble(writing.write(program), image)

    def _assemble(self, code, image):
        folder = Path(tempfile.mkdtemp(dir=self.work))
        build.assemble(self.work, Component(wasmtime.Engine(new_config()), code).serialize(), image, folder)
        return Machine(folder)


Outcome = collections.namedtuple("Outcome", "report printed seconds")


def run(machine, code, folders=()):
    """In a fresh guest, whose memory can be read afterwards. The seconds are of CPU."""
    packet = packets.encode(packets.EXECUTE, packets.KEEP, *values.pack({"mode": "program", "code": code}))
    machine.receive = lambda seconds: time.sleep(seconds) or b""
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryFile() as printed:
        guest = Instance(machine, 1 << 30, {"/tmp": scratch, **dict(folders)})
        guest.warm("/tmp")
        ours = os.dup(1)
        os.dup2(printed.fileno(), 1)
        began = time.thread_time()
        try:
            returned = packets.decode(guest.execute(packet))
            report = values.unpack(returned.text, returned.buffers)
        except wasmtime.WasmtimeError as error:
            report = {"error": str(error).strip().splitlines()[-1]}
        seconds = time.thread_time() - began
        guest.close()
        os.dup2(ours, 1)
        os.close(ours)
        printed.seek(0)
        return Outcome(report, printed.read(), seconds)


def profile(builds):
    """Each set of programs weighs the same, and so does each program in its set."""
    program, image = builds.link()
    counters = counting.Counters(program, image)
    machine, totals = builds.of(program, image), {}
    for files in TRAINING:
        programs = load_programs(files)
        for name, code in programs.items():
            report = run(machine, code).report
            assert "error" not in report, (name, report)
            counted = counters.read(machine.memory.contents())
            length = sum(sum(counts.stretches) for counts in counted.values())
            weight = profiles.TOTAL / len(TRAINING) / len(programs) / length
            for function, counts in counted.items():
                totals[function] = added(totals.get(function), counts, weight)
    profiles.save({function: rounded(counts) for function, counts in totals.items()})
    print(f"{len(totals)} functions are in {profiles.FILE}")


def added(total, counts, weight):
    total = total or profiles.Counts([0] * len(counts.stretches), [collections.Counter() for _ in counts.targets])
    for reached, more in zip(total.targets, counts.targets, strict=True):
        reached.update({name: hits * weight for name, hits in more.items()})
    return total._replace(stretches=[a + b * weight for a, b in zip(total.stretches, counts.stretches, strict=True)])


def rounded(counts):
    def short(count):
        return float(f"{count:.2g}")

    targets = [{name: short(hits) for name, hits in reached.items()} for reached in counts.targets]
    return profiles.Counts(list(map(short, counts.stretches)), targets)


def passes(builds):
    """The least CPU time of each program inside the guest, with the builds taking turns."""
    machines = {"plain": builds.plain(), "linked": builds.of(*builds.link()), "and inlined": builds.rewritten()}
    for files, rounds in (("held_out/varied.py", 15), ("held_out/bound.py", 7)):
        least = []
        for code in load_programs(files).values():
            turns = [[run(machine, code).seconds for machine in machines.values()] for _ in range(rounds)]
            least.append(list(map(min, zip(*turns, strict=True))))
        for at, name in enumerate(machines):
            gain = statistics.geometric_mean(times[max(0, at - 1)] / times[at] for times in least)
            print(f"{files}, {name}: {sum(times[at] for times in least) * 1000:.1f} ms, {gain:.2f}x the one before")


def program_outcomes(machine, code):
    report, printed, _ = run(machine, code)
    return {("error" if "error" in report else "passed", repr(report), printed)}


def test_outcomes(machine, name, library):
    """A test that crashes the guest has that outcome, and a new guest goes on with the rest."""
    outcomes, log = {}, library / "log"
    while True:
        log.write_text("")
        report = run(machine, REGRESSION.format(name=name, seen={"", *outcomes}), {"/library": str(library)}).report
        found = {test: outcome for outcome, test in (line.split(" ", 1) for line in log.read_text().splitlines())}
        outcomes |= found
        if "error" not in report or not found:
            return {(outcome, test) for test, outcome in outcomes.items()} or {("did not load", name)}


def same(builds, *tests):
    (builds.work / "app" / "census").write_bytes(b"")  # a plain guest has no immortal objects, and some tests can tell
    machines, totals, differing = (builds.plain(), builds.rewritten()), collections.Counter(), 0
    cases = {name: partial(program_outcomes, code=code) for name, code in load_programs().items()}
    if tests:
        library = Path(tempfile.mkdtemp(dir=builds.work))
        shutil.copytree(Path(tests[0]).parent, library / "test")
        cases = {Path(test).stem: partial(test_outcomes, name=Path(test).stem, library=library) for test in tests}
    for name, outcomes in cases.items():
        plain, rewritten = map(outcomes, machines)
        totals += (alike := collections.Counter(outcome for outcome, *_ in plain & rewritten))
        differing += len(plain - rewritten) or len(rewritten - plain)
        print(name, dict(alike), *sorted(plain - rewritten), *sorted(rewritten - plain), flush=True)
    print(f"alike in both: {dict(totals)}; different: {differing}")
    sys.exit(differing > 0)


if __name__ == "__main__":
    if not (command := {"profile": profile, "passes": passes, "same": same}.get("".join(sys.argv[1:2]))):
        sys.exit(__doc__)
    arguments = sys.argv[2:]
    gc.disable()
    threading.stack_size(THREAD_STACK_BYTES)
    with tempfile.TemporaryDirectory() as work, ThreadPoolExecutor(1) as thread:
        thread.submit(command, Builds(work), *arguments).result()
