"""Requests from a cell, against the same thing built from stock ipykernel comms and jupyter_client."""

import asyncio
import json
from functools import partial
from pathlib import Path
from typing import Any

from harness import Row

PRELUDE = """
import asyncio, time
text = 'x' * 10_000_000
data = text.encode()
async def add(n):
    assert await host_request('math.add', {'a': n, 'b': 1}) == n + 1
async def write(n):
    assert await host_request('notes.add', {'a': n, 'b': 1}) == n + 1
async def many(count):
    await asyncio.gather(*map(add, range(count)))
async def many_writes(count):
    await asyncio.gather(*map(write, range(count)))
async def echo(value):
    assert len(await host_request('echo', {'value': value})) == len(value)
async def timed(work, argument, times):
    samples = []
    for _ in range(times):
        began = time.perf_counter()
        await work(argument)
        samples.append(time.perf_counter() - began)
    print(samples)
"""


def handlers():
    from hostbridge import handler

    @handler("math.add", effect="pure")
    async def add(a: int, b: int) -> int:
        return a + b

    @handler("notes.add")  # it writes, by default, so its receipt is committed before it is called
    async def write(a: int, b: int) -> int:
        return a + b

    @handler("echo", effect="pure")
    async def echo(value: Any) -> Any:
        return value

    return [add, write, echo]


async def ours(arguments):
    from hostbridge import Session

    async with Session(handlers()) as session:
        await session.execute(PRELUDE)
        while True:
            yield json.loads((await session.execute(f"await timed({arguments})")).stdout)


async def stock(arguments):
    from jupyter_client.manager import start_new_async_kernel

    manager, client = await start_new_async_kernel(kernel_name="python3", extra_arguments=["--log-level=ERROR"])

    async def execute(code):
        msg_id, printed = client.execute(code), ""
        while True:
            message = await client.get_iopub_msg()
            kind, content = message["msg_type"], message["content"]
            if kind == "comm_open":
                payload = content["data"]["payload"]
                result = payload["value"] if "value" in payload else payload["a"] + payload["b"]
                reply = {"comm_id": content["comm_id"], "data": {"status": "ok", "result": result}}
                client.control_channel.send(client.session.msg("comm_msg", reply))
            elif kind == "stream":
                printed += content["text"]
            elif content.get("execution_state") == "idle" and message["parent_header"].get("msg_id") == msg_id:
                return printed

    try:
        await execute(Path(__file__).with_name("stock_cell.py").read_text() + PRELUDE)
        while True:
            yield json.loads(await asyncio.wait_for(execute(f"await timed({arguments})"), 120))
    finally:
        client.stop_channels()
        await manager.shutdown_kernel(now=True)


def row(name, title, arguments, stock_arguments=None):
    return Row(
        name,
        title,
        {"hostbridge": partial(ours, arguments), "stock recipe": partial(stock, stock_arguments or arguments)},
    )


ROWS = [
    row("write", "One `host_request` after another, to a writing handler", "write, 1, 400"),
    row("request", "One after another, to a pure handler", "add, 1, 400"),
    row("gather-writes", "1,000 requests under `gather`, to a writing handler", "many_writes, 1000, 2"),
    row("gather", "1,000 under `gather`, to a pure handler", "many, 1000, 2"),
    row("echo", "10 MB echoed (bytes; text for the recipe)", "echo, data, 4", "echo, text, 4"),
]
