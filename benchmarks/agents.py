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


async def serve():
    sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
    from model_server import ModelServer, Say

    def script(asked):
        server.requests.clear()
        if asked.body.get("tools"):
            return Say(code="finish(len(context))")
        return "```repl\nanswer['content'] = len(context)\nanswer['ready'] = True\n```" if asked.system else "ok"

    async with ModelServer(script, delay_s=0.2) as server:
        print(json.dumps(server.environment()), flush=True)
        await asyncio.to_thread(sys.stdin.read)


@contextlib.asynccontextmanager
async def scripted_model():
    pipe = asyncio.subprocess.PIPE
    process = await asyncio.create_subprocess_exec(sys.executable, __file__, stdin=pipe, stdout=pipe)
    os.environ.update(json.loads(await process.stdout.readline()))
    try:
        yield
    finally:
        await process.communicate(b"\n")


async def ours(cell):
    from hostbridge import Session

    async with scripted_model(), Session(model=MODEL) as session:
        await session.execute("text = 'x' * 100_000_000" if "text" in cell else "")

        async def run():
            ran = await session.execute(cell)
            assert ran.status == "ok", ran.transcript()

        while True:
            if "text" in cell:  # a new text each time, or the host would have it already
                await session.execute("text = text[1:] + 'y'")
            yield await timed(run)


def backend():
    return {
        "model_name": "scripted",
        "base_url": os.environ["OPENAI_BASE_URL"],
        "api_key": os.environ["OPENAI_API_KEY"],
    }


async def rlms_children(count, size=5):
    """Each child is an RLM with a kernel process of its own, and all start at once."""
    from rlm import RLM

    context = "x" * size

    def child(_):
        agent = RLM("openai", backend(), environment="ipython", environment_kwargs={"kernel_mode": "subprocess"})
        assert str(agent.completion(context).response) == str(size)

    stderr = os.fdopen(os.dup(2), "w")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # each of its kernels warns about TCP
    async with scripted_model():
        for _ in range(20):  # with many kernels starting at once, one often fails; that round is not timed
            try:
                with ThreadPoolExecutor(count) as threads:
                    while True:
                        yield await timed(lambda: list(threads.map(child, range(count))))
            except Exception as error:
                print(f"rlms failed, and repeats the round: {error!r}", file=stderr, flush=True)


async def rlms_calls(count, in_flight):
    from rlm.clients import get_client
    from rlm.core.lm_handler import LMHandler
    from rlm.environments.local_repl import LocalREPL

    def run():
        with LMHandler(get_client("openai", backend()), batch_max_concurrent=in_flight) as calls:
            ran = LocalREPL(calls.address).execute_code(f"print(llm_query_batched(['Hello.'] * {count}).count('ok'))")
        assert ran.stdout == f"{count}\n", ran

    async with scripted_model():
        while True:
            yield await timed(partial(asyncio.to_thread, run))


def children(count, runtime):
    return partial(ours, f"assert await rlm.map('Count.', ['xxxxx'] * {count}, runtime={runtime!r}) == [5] * {count}")


ROWS = [
    Row("child", "1 child, kernel runtime", {"hostbridge": children(1, "kernel"), "rlms": partial(rlms_children, 1)}),
    Row(
        "children",
        "32 children at once, kernel runtime",
        {"hostbridge": children(32, "kernel"), "rlms": partial(rlms_children, 32)},
        rounds=3,
    ),
    Row(
        "guests",
        "32 children at once, sandbox runtime",
        {"hostbridge": children(32, "sandbox"), "rlms": partial(rlms_children, 32)},
        rounds=3,
    ),
    Row(
        "context",
        "A 100 MB context to one child",
        {
            "hostbridge": partial(ours, "assert await rlm.ask('Count.', context=text) == len(text)"),
            "rlms": partial(rlms_children, 1, 100_000_000),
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
    asyncio.run(serve())
