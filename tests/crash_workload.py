"""What runs while test_faults.py kills something: `python crash_workload.py session|frontend`.

It prints `ready` and then the pids that may be killed, works until told to stop on stdin, and ends with `settled`.
"""

import asyncio
import json
import os
import sys

import psutil

from hostbridge import HostError, Session, handler

CELL = """
import asyncio, os, uuid
async def marked():
    name = uuid.uuid4().hex
    await host.mark(name=name)
    open('acknowledged', 'a').write(name + '\\n')
run = "import os, uuid; open('out', 'wb').write(os.urandom(500_000)); await host.mark(name=uuid.uuid4().hex)"
work = [*(marked() for _ in range(20)), *(host.sandbox.run(code=run) for _ in range(3)), rlm.ask(run + '; finish()')]
await asyncio.gather(*work, return_exceptions=True)
"""


@handler("mark")
async def mark(name: str) -> None:
    with open("marks", "a") as marks:
        marks.write(name + "\n")
    await asyncio.sleep(0.002)


def victims():
    found = {"self": [os.getpid()]}
    for process in psutil.Process().children(recursive=True):
        try:
            line, forked = " ".join(process.cmdline()), process.cmdline() == process.parent().cmdline()
        except (psutil.Error, AttributeError):
            continue
        kinds = {"hostbridge.app.frontend": "host", "wasm.worker": "worker", "hostbridge_kernel": "kernel"}
        kind = next((kind for text, kind in kinds.items() if text in line), "other")
        found.setdefault("template" if "forkserver" in line and not forked else kind, []).append(process.pid)
    return found


async def work(execute):
    await execute()
    print("ready", flush=True)
    stop = asyncio.create_task(asyncio.to_thread(converse))
    while not stop.done():
        await execute()
    await execute()


def converse():
    sys.stdin.readline()
    print(json.dumps(victims()), flush=True)
    sys.stdin.readline()


async def in_a_session():
    from support import obedient

    async with Session(model=obedient()) as session:

        async def execute():
            try:
                await session.execute(CELL)
            except HostError as error:  # its template died while the kernel was starting
                assert error.code in ("worker_lost", "start_failed")

        await work(execute)
        assert (await session.execute("(await host.sandbox.run(code='42'))['result']")).text == "42"


async def under_a_frontend():
    from jupyter_client.manager import start_new_async_kernel

    manager, client = await start_new_async_kernel(kernel_name="hostbridge")

    async def execute():
        running = asyncio.create_task(client.execute_interactive(CELL, output_hook=lambda message: None))
        while not running.done() and await manager.is_alive():
            await asyncio.wait([running], timeout=0.1)
        running.cancel()
        await asyncio.sleep(0.01)

    await work(execute)
    client.stop_channels()
    await manager.shutdown_kernel(now=True)


if __name__ == "__main__":
    asyncio.run(in_a_session() if sys.argv[1] == "session" else under_a_frontend())
    print("settled")
