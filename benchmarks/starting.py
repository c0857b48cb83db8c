"""How long kernels and the command take to start."""

import asyncio
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

from harness import Row, timed


async def stock_manager(name):
    """From the start to the first cell's result."""
    from jupyter_client.manager import start_new_async_kernel

    while True:
        began = time.perf_counter()
        manager, client = await start_new_async_kernel(kernel_name=name, stderr=subprocess.DEVNULL)
        await client.execute_interactive("41 + 1", output_hook=lambda message: None)
        seconds = time.perf_counter() - began
        client.stop_channels()
        await manager.shutdown_kernel(now=True)
        await asyncio.sleep(0.3)
        yield [seconds]


async def confined_children(in_a_row):
    """A whole agent, whose model answers at once. In a row, no kernel is ready ahead."""
    from hostbridge import Session
    from hostbridge.testing import Code, ScriptedModel

    async with Session(model=ScriptedModel([Code("finish(41 + 1)")]), kernel=False) as session:
        while True:
            yield await timed(lambda: session.ask("Go."), *((30, 0) if in_a_row else (5, 0.3)))


async def command(*arguments):
    run = partial(subprocess.run, arguments, input=b'{"code": "41 + 1"}', stdout=subprocess.DEVNULL, check=True)
    while True:
        yield await timed(run, 3)


ROWS = [
    Row(
        "child-kernel",
        "A confined child kernel, to its first cell's result",
        {
            "hostbridge": partial(confined_children, False),
            "hostbridge, one straight after another": partial(confined_children, True),
            "stock `KernelManager`": partial(stock_manager, "python3"),
        },
    ),
    Row(
        "frontend",
        "Kernel start under a stock frontend",
        {"hostbridge": partial(stock_manager, "hostbridge"), "ipykernel": partial(stock_manager, "python3")},
        rounds=15,
    ),
    Row(
        "command",
        "`hostbridge sandbox`, whole process",
        {
            "hostbridge": partial(command, str(Path(sys.executable).with_name("hostbridge")), "sandbox"),
            "`import pydantic, wasmtime`": partial(command, sys.executable, "-c", "import pydantic, wasmtime"),
        },
    ),
]
