"""Sub-agents and model calls against rlms, with a scripted model that takes 200 ms. It is not a real model."""

import asyncio
import contextlib
import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from harness import Row, timed

MODEL = "openai-chat:scripted"
# What a child is scripted to run. Each leaves the length of its context in `result`.
NOTHING = "result = len(context)"
PANDAS = """\
import pandas as pd
frame = pd.DataFrame({'letter': list(context), 'count': 1})
result = int(frame.groupby('letter')['count'].sum().sum())"""
FIGURE = f"""\
{PANDAS}
import matplotlib.pyplot as plt
plt.plot(frame['count'].cumsum())
plt.show()"""


async def serve(work):
    sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
    from model_server import ModelServer, Say

    def script(asked):
        server.requests.clear()
        if asked.body.get("tools"):
            return Say(code=f"{work}\nfinish(result)")
        return f"```repl\n{work}\nanswer['content'] = result\nanswer['ready'] = True\n```" if asked.system else "ok"

    async with ModelServer(script, delay_s=0.2) as server:
        print(json.dumps(server.environment()), flush=True)
        await asyncio.to_thread(sys.stdin.read)


@contextlib.asynccontextmanager
async def scripted_model(work=NOTHING):
    pipe = asyncio.subprocess.PIPE
    process = await asyncio.create_subprocess_exec(sys.executable, __file__, work, stdin=pipe, stdout=pipe)
    os.environ.update(json.loads(await process.stdout.readline()))
    try:
        yield
    finally:
        await process.communicate(b"\n")


async def ours(cell, work=NOTHING, first=False):
    """With `first`, each round is the first cell of a new session."""
    from hostbridge import Session

    async def run():
        ran = await session.execute(cell)
        assert ran.status == "ok", ran.transcript()

    async with scripted_model(work):
        while True:
            async with Session(model=MODEL) as session:
                if "text" in cell:
                    await session.execute("text = 'x' * 100_000_000")
                samples = await timed(run)
                while not first:
                    yield samples
                    if "text" in cell:  # a new text each time, or the host would have it already
                        await session.execute("text = text[1:] + 'y'")
                    samples = await timed(run)
            yield samples


def backend():
    return {
        "model_name": "scripted",
        "base_url": os.environ["OPENAI_BASE_URL"],
        "api_key": os.environ["OPENAI_API_KEY"],
    }


async def rlms_children(options, count, work=NOTHING, size=5):
    """Each child is an RLM, and all start at once. A persistent one serves again in the next round."""
    from rlm import RLM

    context, kept, folder = "x" * size, {}, os.getcwd()

    def child(number):
        agent = kept.get(number) or RLM("openai", backend(), **options)
        if agent.persistent:
            kept[number] = agent
        assert str(agent.completion(context).response) == str(size)

    stderr = os.fdopen(os.dup(2), "w")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # each of its kernels warns about TCP
    async with scripted_model(work):
        for _ in range(20):  # with many kernels starting at once, one often fails; that round is not timed
            try:
                with ThreadPoolExecutor(count) as threads:
                    while True:
                        os.chdir(folder)  # its threads race to change it, and may leave one that is deleted
                        yield await timed(lambda: list(threads.map(child, range(count))))
            except Exception as error:
                print(f"rlms failed, and repeats the round: {error!r}", file=stderr, flush=True)
            finally:
                while kept:
                    kept.popitem()[1].close()


async def rlms_calls(count, in_flight):
    from rlm.clients import get_client
    from rlm.core.lm_handler import LMHandler
    from rlm.environments.local_repl import LocalREPL

    code = f"print(llm_query_batched(['Hello.'] * {count}).count('ok'))"

    def run(repl):
        assert (ran := repl.execute_code(code)).stdout == f"{count}\n", ran

    async with scripted_model():
        while True:  # its handler's start and stop are not timed, as a session's are not
            with LMHandler(get_client("openai", backend()), batch_max_concurrent=in_flight) as calls:
                samples = await timed(partial(asyncio.to_thread, run, LocalREPL(calls.address)))
            yield samples


def children(count, runtime="kernel", work=NOTHING, first=False):
    cell = f"assert await rlm.map('Count.', ['xxxxx'] * {count}, runtime={runtime!r}) == [5] * {count}"
    return partial(ours, cell, work, first)


KERNELS = {"environment": "ipython", "environment_kwargs": {"kernel_mode": "subprocess"}}
EACH, WARM = "rlms, a new kernel each", "rlms, kernels kept warm"
DEFAULT, DEFAULT_WARM = "rlms, in process (its default)", "rlms, in process and kept warm"
MODES = {EACH: KERNELS, WARM: {**KERNELS, "persistent": True}, DEFAULT: {}, DEFAULT_WARM: {"persistent": True}}
FIRST = "hostbridge, in a session's first cell"


def rlms(*arguments, modes=(EACH, WARM, DEFAULT), **options):
    return {mode: partial(rlms_children, MODES[mode], *arguments, **options) for mode in modes}


ROWS = [
    Row("child", "1 child, kernel runtime", {"hostbridge": children(1), **rlms(1)}, rounds=3),
    Row("children", "32 children at once, kernel runtime", {"hostbridge": children(32), **rlms(32)}, rounds=3),
    Row(
        "guests",
        "32 children at once, sandbox runtime",
        {"hostbridge": children(32, "sandbox"), **rlms(32, modes=[DEFAULT])},
        rounds=3,
    ),
    Row(
        "pandas",
        "32 children that use pandas",
        {
            "hostbridge": children(32, work=PANDAS),
            FIRST: children(32, work=PANDAS, first=True),
            **rlms(32, PANDAS, modes=[EACH, WARM, DEFAULT_WARM]),
        },
        rounds=3,
    ),
    Row(
        "figures",
        "16 children that use pandas and draw a figure",
        {"hostbridge": children(16, work=FIGURE), FIRST: children(16, work=FIGURE, first=True)},
        rounds=3,
    ),
    Row(
        "context",
        "A 100 MB context to one child",
        {
            "hostbridge": partial(ours, "assert await rlm.ask('Count.', context=text) == len(text)"),
            **rlms(1, size=100_000_000, modes=[EACH, DEFAULT]),
        },
        rounds=3,
    ),
    Row(
        "llm",
        "256 plain model calls",
        {
            "hostbridge": partial(ours, "assert await rlm.llm(['Hello.'] * 256) == ['ok'] * 256"),
            "rlms": partial(rlms_calls, 256, 16),
            "rlms, its handler raised to 64 at once": partial(rlms_calls, 256, 64),
        },
        rounds=3,
    ),
]

if __name__ == "__main__":
    asyncio.run(serve(sys.argv[1]))
