"""Fresh sandboxed Runs, against pyeryx (CPython on wasmtime, in process) and Monty (a Python subset)."""

import contextlib
import re
from functools import cache, partial

from harness import Row, timed
from programs import load_programs

CALLS = 500
VARIED, BOUND = (list(load_programs(f"held_out/{name}.py").values()) for name in ("varied", "bound"))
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
async def eryx(imports_of=(), callbacks=False):
    """Its documented fast path is a snapshot with the very modules that the programs import, and their callbacks."""
    import eryx

    options = {"callbacks": [{"name": "add", "fn": add, "description": "Adds."}]} if callbacks else {}
    if imports_of:
        found = re.findall(r"(?m)^(?:import|from) ([\w.]+)", "\n".join(imports_of))
        options["imports"] = sorted({*found, "_strptime"})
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


@cache
def in_montys_subset():
    from pydantic_monty import Monty, MontyError

    able = []
    with Monty() as pool:
        for code in VARIED:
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
BEST = "pyeryx, imports in its snapshot"
ROWS = [
    row(
        "programs",
        f"{len(VARIED)} varied programs, each fresh, in total",
        VARIED,
        {BEST: partial(eryx, VARIED), "pyeryx": eryx},
        times=3,
    ),
    row("subset", "Those of them that Monty can run", in_montys_subset, {"Monty": monty}),
    row("tiny", "Fresh `41 + 1`, back to back", ["41 + 1"], BOTH, times=300),
    row("spaced", "Fresh `41 + 1`, 10 ms apart", ["41 + 1"], BOTH, times=60, gap=0.01),
    row("compute", f"{len(BOUND)} CPU-bound programs, in total", BOUND, {BEST: partial(eryx, BOUND)}),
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
