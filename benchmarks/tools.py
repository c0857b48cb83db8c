"""What one call of a tool costs, through each interface: `python benchmarks/tools.py`. The model is scripted.

The agent's own code times the calls, so starting it is not counted. A granted handler is there to compare with.
"""

import asyncio
import json
import os
import sys
import tempfile
from pathlib import Path

from run import isolate

from hostbridge import Session, handler

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from model_server import ModelServer, Say

MODEL = "openai-chat:scripted"
ECHO = "def echo(value):\n    return value\n"
TIMING = """
import statistics, time
def median(value, times):
    samples = []
    for _ in range(times):
        began = time.perf_counter()
        assert CALL == value
        samples.append(time.perf_counter() - began)
    return 1000 * statistics.median(samples)
finish([median(1, 300), median('x' * 10_000_000, 3)])
"""


def echo(value):
    return value


@handler("granted.echo", effect="pure")
async def granted(value: int | str) -> int | str:
    return value


def script(asked):
    as_handler = "echo(value)" not in asked.system
    call = "host_request_sync('granted.echo', {'value': value})" if as_handler else "echo(value)"
    return Say(code=TIMING.replace("CALL", call))


async def interfaces(runtime, home):
    async with Session(
        model=MODEL, handlers=[granted], agents={"runtime": runtime, "grants": ["granted.*"]}
    ) as session:
        await session.execute(ECHO)
        for name, cell in (
            ("`rlm.ask`", "answer = await rlm.ask('Go.', tools=[echo])"),
            ("`%%ask`", "%%ask --tools echo\nGo."),
        ):
            ran = await session.execute(cell)
            assert ran.status == "ok", ran.transcript()
            yield name, json.loads((await session.execute("print(answer)")).stdout)
        yield "`Session.ask`", await session.ask("Go.", tools=[echo])
        yield "A granted handler", await session.ask("Go.")
    Path(home, "echo.py").write_text(ECHO)
    words = ["-m", "hostbridge", "ask", "Go.", "--model", MODEL, "--runtime", runtime, "--tool", f"{home}/echo.py:echo"]
    process = await asyncio.create_subprocess_exec(sys.executable, *words, stdout=asyncio.subprocess.PIPE)
    yield "`hostbridge ask`", json.loads((await process.communicate())[0])


async def main(home):
    print("| Given through | Runtime | A number, ms | 10 MB each way, ms |\n|---|---|---|---|")
    async with ModelServer(script) as server:
        os.environ.update(server.environment())
        for runtime in ("kernel", "sandbox"):
            async for name, (small, large) in interfaces(runtime, home):
                print(f"| {name} | {runtime} | {small:.2f} | {large:.0f} |", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        isolate(folder)
        asyncio.run(main(folder))
