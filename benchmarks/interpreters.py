"""`Interpreter` beside a stock kernel through jupyter_client."""

import asyncio
import contextlib
import subprocess
import time
from functools import partial

from harness import Row

FIRST = "import pandas as pd; int(pd.DataFrame({'a': [20, 22]}).a.sum())"


@contextlib.contextmanager
def ours():
    from hostbridge import Interpreter

    with Interpreter() as py:
        yield lambda code: py.run(code).text


@contextlib.contextmanager
def stock():
    from jupyter_client.manager import start_new_kernel

    def run(code):
        outputs = []
        client.execute_interactive(code, output_hook=outputs.append)
        return next(one["content"]["data"]["text/plain"] for one in outputs if one["msg_type"] == "execute_result")

    manager, client = start_new_kernel(kernel_name="python3", stderr=subprocess.DEVNULL)
    try:
        yield run
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


def first_result(opened):
    began = time.perf_counter()
    with opened() as run:
        assert run(FIRST) == "42"
        return time.perf_counter() - began


async def starting(opened):
    while True:
        yield [await asyncio.to_thread(first_result, opened) for _ in range(3)]


def trivial_cells(opened):
    with opened() as run:
        while True:
            samples = []
            for _ in range(200):
                began = time.perf_counter()
                assert run("41 + 1") == "42"
                samples.append(time.perf_counter() - began)
            yield samples


async def cells(opened):
    """In one thread with no event loop, as a script has it."""
    from concurrent.futures import ThreadPoolExecutor

    rounds = trivial_cells(opened)
    with ThreadPoolExecutor(1) as thread:
        try:
            while True:
                yield thread.submit(next, rounds).result()
        finally:
            thread.submit(rounds.close).result()


ROWS = [
    Row(
        "interpreter-start",
        "A new interpreter, to its first pandas result",
        {"hostbridge": partial(starting, ours), "stock kernel": partial(starting, stock)},
    ),
    Row(
        "interpreter-cell",
        "`41 + 1` in an interpreter",
        {"hostbridge": partial(cells, ours), "stock kernel": partial(cells, stock)},
    ),
]
