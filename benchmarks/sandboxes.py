"""Fresh sandboxed Runs, against pyeryx (CPython on wasmtime, in process) and Monty (a Python subset)."""

import contextlib
import re
from functools import cache, partial

from harness import Row, timed
from programs import load_programs

CALLS = 500
COMPUTE = [
    "def fib(n):\n    return n if n < 2 else fib(n - 1) + fib(n - 2)\nassert fib(26) == 121393",
    "counts = {}\nfor n in range(200_000):\n    counts[n % 997] = counts.get(n % 997, 0) + 1\nassert len(counts) == 997",
    "words = sorted(str(n * 7919 % 100_003) for n in range(60_000))\nassert len(' '.join(words).split()) == 60_000",
]
# None of them is among the first uses that the build runs, so no answer is in sympy's cache.
SYMPY = [
    f"import sympy\nx = sympy.Symbol('x')\nstr(sympy.{call})"
    for call in (
        "expand((x + 1) ** 5)",
        "diff(x**2 * sympy.sin(x), x)",
        "factor(x**2 - 1)",
        "solve(x**2 - 4, x)",
        "integrate(x**2, x)",
    )
]
CALLING = f"total = 0\nfor n in range({CALLS}):\n    total += {{}}\nassert total == {CALLS * (CALLS + 1) // 2}"


def add(a: int, b: int) -> int:
    return a + b


@contextlib.asynccontextmanager
async def ours(**settings):
    from hostbridge import Sandbox, handler

    @handler("add", effect="pure")
    async def add_there(a: int, b: int) -> int:
        return a + b

    async with Sandbox([add_there], **settings) as sandbox:

        async def run(code):
            response = await sandbox.run(code)
            assert response.status == "ok", response.error

        yield run


@contextlib.asynccontextmanager
async def eryx(preimport=False, callbacks=False):
    import eryx

    options = {"callbacks": [{"name": "add", "fn": add, "description": "Adds."}]} if callbacks else {}
    if preimport:  # its documented fast path: a snapshot with the very modules that the programs import
        found = re.findall(r"(?m)^(?:import|from) ([\w.]+)", "\n".join(load_programs().values()))
        options["imports"] = sorted(
            {*found, "_strptime"} - {"sqlite3"} if not _eryx_runs("import sqlite3") else {*found, "_strptime"}
        )
    sandbox = eryx.SandboxFactory(**options).create_sandbox() if options else eryx.Sandbox()
    yield sandbox.execute  # which starts from a fresh instance each time


@contextlib.asynccontextmanager
async def monty():
    from pydantic_monty import Monty

    with Monty() as pool:

        def run(code):
            with pool.checkout() as session:
                session.feed_run(code, external_lookup={"add": add}, print_callback=lambda *_: None)

        yield run


def _eryx_runs(code):
    import eryx

    with contextlib.suppress(eryx.EryxError):
        return eryx.Sandbox().execute(code)
    return None


@cache
def everyday():
    """Those that pyeryx can run too."""
    return [code for code in load_programs().values() if _eryx_runs(code)]


@cache
def in_montys_subset():
    from pydantic_monty import Monty, MontyError

    able = []
    with Monty() as pool:
        for code in everyday():
            with contextlib.suppress(MontyError), pool.checkout() as session:
                session.feed_run(code, print_callback=lambda *_: None)
                able.append(code)
    return able


async def rounds(opened, programs, times=1, gap=0):
    programs = programs() if callable(programs) else programs
    async with opened as run:

        async def run_all():
            for code in programs:
                if hasattr(outcome := run(code), "__await__"):
                    await outcome

        while True:
            yield await timed(run_all, times, gap)


async def sympy_runs(times=6, **settings):
    async with ours(packages=["sympy"], **settings) as run:
        while True:
            yield [sample for code in SYMPY for sample in await timed(partial(run, code), times, gap=0.02)]


def row(name, title, programs, peers, **options):
    makers = {"hostbridge": ours, **peers}
    return Row(
        name, title, {who: lambda make=make: rounds(make(), programs, **options) for who, make in makers.items()}
    )


BOTH = {"pyeryx": eryx, "Monty": monty}
ERYX = {"pyeryx": eryx, "pyeryx, imports in its snapshot": partial(eryx, preimport=True)}
ROWS = [
    row("programs", "The everyday programs, each fresh, in total", everyday, ERYX),
    row("subset", "Those of them that Monty can run", in_montys_subset, {"Monty": monty}),
    row("tiny", "Fresh `41 + 1`, back to back", ["41 + 1"], BOTH, times=300),
    row("spaced", "Fresh `41 + 1`, 10 ms apart", ["41 + 1"], BOTH, times=60, gap=0.01),
    row("compute", "Three CPU-bound programs", COMPUTE, BOTH, times=2),
    Row(
        "sympy",
        "A fresh Run that uses sympy, 20 ms apart",
        {
            "hostbridge": sympy_runs,
            # The imports would take more than half of this, so they are left to each Run.
            "hostbridge, importing in each Run": partial(sympy_runs, times=1, memory_mb=100),
        },
    ),
    Row(
        "call",
        "One granted host call from a guest",
        {
            "hostbridge": lambda: rounds(ours(), [CALLING.format("await host.add(a=n, b=1)")], 3),
            "pyeryx": lambda: rounds(eryx(callbacks=True), [CALLING.format("await add(a=n, b=1)")], 3),
            "Monty": lambda: rounds(monty(), [CALLING.format("add(a=n, b=1)")], 3),
        },
        per=CALLS,
    ),
]
