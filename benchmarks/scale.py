"""How cost grows, and what the large cases take: `python benchmarks/scale.py [NAME ...]`. The model is scripted."""

import asyncio
import gc
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import psutil
from harness import pss, show_time, timed
from run import isolate

from hostbridge import Sandbox, Session, handler
from hostbridge.store.database import Database
from hostbridge.store.history import History
from hostbridge.testing import Code, ScriptedModel

MB = 1 << 20


@handler("echo", effect="pure")
async def echo(value: Any) -> Any:
    return value


async def cell(session, code):
    ran = await session.execute(code)
    assert ran.status == "ok", ran.transcript()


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
        for _ in range(count):
            async with Session(model=ScriptedModel(["Done."]), agents={"runtime": "sandbox"}, kernel=False) as session:
                await session.sandbox.run("await host.describe()")
        return lambda: History(database).sessions(50)

    await tenfold("Workspace files", 500, files)
    await tenfold("Steps in a transcript", 30, transcript)
    await tenfold("Stored sessions, to list 50", 100, stored)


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
    print(
        f"{count:,} sandbox children alive at once: {peak / 2**30:.2f} GB, {(peak - before) / count / MB:.1f} MB each, {seconds:.1f} s"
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
    print(f"{count} confined kernels: {statistics.mean(sizes) / MB:.1f} MB each")


async def in_turn():
    model = ScriptedModel([Code("finish(context)")])
    async with Session(model=model, agents={"runtime": "sandbox"}) as session:
        sizes = []
        for _ in range(4):
            await cell(session, "for n in range(500): assert await rlm.ask('Go.', context=n) == n")
            model.prompts.clear()
            gc.collect()
            sizes.append(f"{pss() // MB} MB")
    print(f"After each 500 of 2,000 children in turn: {', '.join(sizes)}")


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
        print(f"Preparing 100 MB: {show_time(time.perf_counter() - began)}")
        for title, gap in (("back to back", 0), ("10 ms apart", 0.01)):
            runs = [lambda: sandbox.run("41 + 1"), lambda: image.run("len(blocks[7])")]
            empty, full = [statistics.median(await timed(run, 200, gap)) for run in runs]
            print(f"A Run on it, {title}: {show_time(full)}, {full / empty:.1f}x an empty one")
        for title, reading in (("a few blocks", "range(10)"), ("every block", "blocks")):
            before, code = pss(), f"total = sum(blocks[n][0] for n in {reading})\nawait host.meet()"
            responses = await asyncio.gather(*(image.run(code) for _ in range(100)))
            assert {response.status for response in responses} == {"ok"}
            print(f"100 Runs on it at once, each reading {title}: {(peak - before) // MB} MB more")
            await asyncio.sleep(1)


async def idle():
    async with Session(model=ScriptedModel([Code("finish(1)")])) as session:
        await cell(session, "await rlm.ask('Go.'); [await host.sandbox.run(code='1') for _ in range(5)]")
        await asyncio.sleep(2)
        processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
        before = sum(sum(process.cpu_times()[:2]) for process in processes)
        await asyncio.sleep(10)
        used = sum(sum(process.cpu_times()[:2]) for process in processes) - before
        print(
            f"An idle session with all that it keeps ready: {len(processes)} processes, {pss() // MB} MB, {used:.2f} s of CPU in 10 s"
        )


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


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as home:
        isolate(home)
        for name in sys.argv[1:] or ("growth", "alive", "kernels", "in_turn", "prepared", "idle", "placement"):
            asyncio.run(globals()[name]())
