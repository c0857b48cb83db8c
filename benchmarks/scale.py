"""How cost grows, and what the large cases take: `python benchmarks/scale.py [NAME ...]`. The model is scripted."""

import asyncio
import gc
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
from bridge import PRELUDE, handlers
from harness import pss, show_time, timed
from run import build_guest, isolate

from agents import MODEL, scripted_model
from hostbridge import Sandbox, Session, handler
from hostbridge.processes.spares import KEPT_S
from hostbridge.store.database import Database
from hostbridge.store.history import History
from hostbridge.testing import Code, ScriptedModel

MB = 1 << 20
add, write, echo = handlers()


async def cell(session, code):
    ran = await session.execute(code)
    assert ran.status == "ok", ran.transcript()


def case(title, measured):
    print(f"| {title} | {measured} |", flush=True)


async def tenfold(title, usual, work):
    """`work(size)` sets a size up, and returns what to time."""
    seconds = [min(await timed(await work(size), 3)) for size in (usual, usual * 10)]
    print(
        f"| {title} | {usual:,} | {show_time(seconds[0])} | {show_time(seconds[1])} | {seconds[1] / seconds[0]:.1f}x |",
        flush=True,
    )


async def growth():
    print("| What grows | Usual size | Time | At ten times the size | Growth |\n|---|---|---|---|---|")
    model = ScriptedModel(lambda prompt: Code("finish(1)"))
    async with Session([echo], model=model, agents={"runtime": "sandbox"}) as session, Sandbox() as sandbox:

        async def in_flight(count):
            return lambda: cell(
                session, f"import asyncio; _ = await asyncio.gather(*(host.echo(value=n) for n in range({count})))"
            )

        async def payload(rows):
            await cell(session, f"rows = [{{'n': n, 'text': 'row'}} for n in range({rows})]")
            return lambda: cell(session, "_ = await host.echo(value=rows)")

        async def inputs(rows):
            data = [{"n": n, "text": "row"} for n in range(rows)]
            return lambda: sandbox.run("len(inputs)", inputs=data)

        async def children(count):
            return lambda: cell(session, f"_ = await rlm.map('Go.', range({count}))")

        await tenfold("Requests in flight", 2000, in_flight)
        await tenfold("Rows in a payload", 20_000, payload)
        await tenfold("Rows of inputs", 20_000, inputs)
        await tenfold("Sandbox children", 50, children)

    async def files(count):
        source = Path(tempfile.mkdtemp(dir=os.environ["HOSTBRIDGE_HOME"]))
        for number in range(count):
            (source / str(number)).write_text("content")

        async def work():
            async with Sandbox(workspace={"source": source}) as sandbox:
                assert (await sandbox.run("1")).workspace.published

        return work

    async def transcript(steps):
        async def work():
            model = ScriptedModel([*[Code("print('x' * 1000)")] * steps, "Done."])
            async with Session(
                model=model, kernel=False, agents={"max_turns": steps + 1, "runtime": "sandbox"}
            ) as session:
                await session.ask("Go.")

        return work

    async def stored(count):
        database = Database()
        model = ScriptedModel([*[Code("print('x' * 1000)")] * 3, "Done."])
        for _ in range(count - len(History(database).sessions(count))):
            async with Session(model=model, agents={"runtime": "sandbox"}, kernel=False) as session:
                await asyncio.gather(*(session.ask("Go.") for _ in range(5)))

        def work():
            assert [row.agent_count for row in History(database).sessions(10)] == [5] * 10

        return work

    await tenfold("Workspace files", 500, files)
    await tenfold("Steps in a transcript", 30, transcript)
    os.environ["HOSTBRIDGE_HOME"] += "/listed"  # a store with these sessions only
    await tenfold("Stored sessions of 5 agents and 20 model calls each, to list 10", 10, stored)


async def alive():
    """1,000 sandbox children at once, each waiting in a cell until all are there."""
    count, peak = 1000, 0
    everyone = asyncio.Barrier(count)

    @handler("meet", effect="pure")
    async def meet() -> None:
        nonlocal peak
        if await everyone.wait() == 0:
            peak = pss()

    agents = {"runtime": "sandbox", "max_live": count, "grants": ["meet"]}
    async with Session(
        [meet], model=ScriptedModel([Code("await host.meet(); finish(context)")], delay_s=0.2), agents=agents
    ) as session:
        before = pss()
        (seconds,) = await timed(
            lambda: cell(session, f"assert await rlm.map('Go.', range({count})) == list(range({count}))")
        )
    each = (peak - before) / count / MB
    case(
        f"{count:,} sandbox children alive at once",
        f"{peak / 2**30:.2f} GB in all, {each:.1f} MB each; {seconds:.1f} s",
    )


async def kernels():
    count, sizes = 32, []
    everyone = asyncio.Barrier(count)

    @handler("meet", effect="pure")
    async def meet(pid: int) -> None:
        await everyone.wait()
        sizes.append(pss(pid))
        await everyone.wait()

    model = ScriptedModel([Code("import os; await host.meet(pid=os.getpid()); finish()")])
    async with Session([meet], model=model, agents={"grants": ["meet"]}) as session:
        await cell(session, f"await rlm.map('Go.', range({count}))")
    case(f"{count} confined kernels", f"{statistics.mean(sizes) / MB:.1f} MB each")


async def in_turn():
    model = ScriptedModel([Code("finish(context)")])
    async with Session(model=model, agents={"runtime": "sandbox"}) as session:
        sizes = []
        for _ in range(4):
            await cell(session, "for n in range(500): assert await rlm.ask('Go.', context=n) == n")
            model.prompts.clear()
            gc.collect()
            sizes.append(f"{pss() // MB} MB")
    case("2,000 children in turn", f"{sizes[0]} after 500, and {sizes[-1]} at the end")


async def prepared():
    everyone, peak = asyncio.Barrier(100), 0

    @handler("meet", effect="pure")
    async def meet() -> None:
        nonlocal peak
        if await everyone.wait() == 0:
            peak = pss()

    async with Sandbox([meet]) as sandbox:
        began = time.perf_counter()
        image = await sandbox.prepare("import os\nblocks = {n: os.urandom(1 << 16) for n in range(1600)}")
        case("Preparing an image of 100 MB", show_time(time.perf_counter() - began))
        for title, gap in (("back to back", 0), ("10 ms apart", 0.01)):
            runs = [lambda: sandbox.run("41 + 1"), lambda: image.run("len(blocks[7])")]
            empty, full = [statistics.median(await timed(run, 200, gap)) for run in runs]
            case(f"A Run on that image, {title}", f"{show_time(full)}, which is {full / empty:.1f}x an empty Run")
        for title, reading in (("a few", "range(10)"), ("all", "blocks")):
            before, code = pss(), f"total = sum(blocks[n][0] for n in {reading})\nawait host.meet()"
            responses = await asyncio.gather(*(image.run(code) for _ in range(100)))
            assert {response.status for response in responses} == {"ok"}
            case(
                f"100 Runs on it at once, each reading {title} of its 1,600 objects", f"{(peak - before) // MB} MB more"
            )
            await asyncio.sleep(1)


async def idle():
    def held():
        processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
        used = sum(sum(process.cpu_times()[:2]) for process in processes)
        return f"{len(processes)} processes, {pss() // MB} MB", used

    async with Session(model=ScriptedModel([Code("finish(1)")])) as session:
        await cell(session, "await rlm.map('Go.', range(32)); [await host.sandbox.run(code='1') for _ in range(5)]")
        await asyncio.sleep(2)
        ready, before = held()
        await asyncio.sleep(10)
        case("A session just after 32 children and some Runs", f"{ready}; {held()[1] - before:.2f} s of CPU in 10 s")
        await asyncio.sleep(KEPT_S - 10)
        case(f"The same, idle for {KEPT_S:g} s", held()[0])


async def first_second():
    """The provider's client is imported meanwhile, so nothing in this process may have done that before."""
    async with scripted_model(), Session([add, write, echo], model=MODEL) as session:
        await cell(session, PRELUDE)

        async def one_second():
            samples = []
            while sum(samples) < 1:
                samples += json.loads((await session.execute("await timed(add, 1, 400)")).stdout)
            return show_time(statistics.median(samples))

        first = await one_second()
        await session.llm("Hello.")
        case("A request in a session's first second, with a model set", f"{first}; later {await one_second()}")


async def placement():
    """Set HOSTBRIDGE_CLUSTER__RAY_ADDRESS to measure a cluster."""
    async with Session(
        [echo], model=ScriptedModel([Code("finish(1)")]), kernel=False, sandbox={"grants": ["echo"]}
    ) as session:
        works = {
            "a Run": (lambda: session.sandbox.run("41 + 1"), 100, 0.01),
            "a sandbox child": (lambda: session.ask("Go.", runtime="sandbox"), 30, 0.01),
            "a kernel child": (lambda: session.ask("Go.", runtime="kernel"), 20, 0.3),
        }
        for title, (work, times, gap) in works.items():
            await timed(work, 4)
            print(f"{title}: {show_time(statistics.median(await timed(work, times, gap)))}")
        flood = "import asyncio\nfor _ in range(5): await asyncio.gather(*(host.echo(value=n) for n in range(500)))"
        own, began = time.process_time(), time.perf_counter()
        responses = await asyncio.gather(*(session.sandbox.run(flood) for _ in range(8)))
        calls = sum(len(response.receipts) for response in responses)
        rate, ceiling = calls / (time.perf_counter() - began), calls / (time.process_time() - own)
        print(f"host calls from 8 Runs: {rate:,.0f} a second; the host's own CPU time allows {ceiling:,.0f}")


CASES = {run.__name__: run for run in (first_second, idle, kernels, in_turn, prepared, alive)}


def large():
    """Each in a process of its own, which holds no memory of the others."""
    print("| Case | Measured |\n|---|---|", flush=True)
    for name in CASES:
        subprocess.run([sys.executable, __file__, name], check=True)


if __name__ == "__main__":
    parts = {"growth": growth, "large": large, "placement": placement, **CASES}
    if unknown := set(sys.argv[1:]) - parts.keys():
        sys.exit(f"no such part: {', '.join(unknown)}. There are: {', '.join(parts)}")
    for name in sys.argv[1:] or ("growth", "large", "placement"):
        with tempfile.TemporaryDirectory() as home:
            isolate(home)
            build_guest()
            if running := parts[name]():
                asyncio.run(running)
