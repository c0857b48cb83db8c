"""A 100 MB DataFrame to an agent and back, beside an Arrow IPC file: `python benchmarks/data.py [ROUNDS]`.

All three are timed in one cell of a person's kernel, in turn, round by round. Each starts from a DataFrame and ends
when a copy of it has been summed. `in` and `back` are each a whole turn of a live agent with a scripted model.
Then small values: a request that carries one, with and without the checks that `finish` and its caller make.
"""

import asyncio
import json
import statistics
import sys
import tempfile
from typing import Any

from run import isolate

from hostbridge import Session, handler
from hostbridge.testing import Code, ScriptedModel

CELL = """
import json, os, pathlib, time
import numpy as np, pandas as pd, pyarrow as pa

home, chance = pathlib.Path(os.environ["HOSTBRIDGE_HOME"]), np.random.default_rng(0)
rows = 1_560_000
frames = {
    "numeric": pd.DataFrame({f"c{n}": chance.random(1_250_000) if n % 2 else chance.integers(0, 1 << 40, 1_250_000) for n in range(10)}),
    "mixed": pd.DataFrame({
        "c0": np.arange(rows),
        "x": chance.random(rows),
        "at": pd.date_range("2020", periods=rows, freq="s"),
        "kind": pd.Categorical(chance.choice(list("abc"), rows)),
        "name": [f"name {n}" for n in range(rows)],
        "city": chance.choice(["Zürich", "São Paulo", "Reykjavík, Iceland"], rows),
    }),
}
agent = await rlm.agent()

async def arrow(df):
    table = pa.Table.from_pandas(df)
    with pa.OSFile(str(home / "df.arrow"), "wb") as file, pa.ipc.new_file(file, table.schema) as writer:
        writer.write_table(table)
    with pa.OSFile(str(home / "df.arrow")) as file:
        return pa.ipc.open_file(file).read_all().to_pandas().c0.sum()

async def down(df):
    return await agent.send("RUN finish(df.c0.sum())", variables={"df": df})

async def up(df):
    return (await agent.send("RUN df.iloc[1, 0] -= 1; df.iloc[2, 0] += 1; finish(df)")).c0.sum()

found = {}
for name, df in frames.items():
    found[label := f"{name}, {df.memory_usage(deep=True).sum() / 1e6:.0f} MB"] = times = {"arrow": [], "in": [], "back": []}
    for number in range(ROUNDS + 1):
        df.iloc[0, 0] = number  # so that the store never has it already
        for way, work in (("arrow", arrow), ("in", down), ("back", up)):
            began = time.perf_counter()
            total = await work(df)
            times[way] += [time.perf_counter() - began] * bool(number)
            assert total == df.c0.sum()
            for file in (*home.glob("df.arrow"), *home.glob("sessions/*/contexts/data-*")):
                file.unlink()

from hostbridge_protocol import answers, contexts

async def bare(value):
    return host_request_sync("echo", {"value": value})

async def checked(value):
    assert contexts.is_json(value, answers.plain_number)
    return await contexts.received(None, host_request_sync("echo", {"value": value}))

for label, value in (("a number", 42), ("a dict of 20", {f"key {n}": [n, "text"] for n in range(20)})):
    found[label] = times = {"request": [], "with the checks": []}
    for number in range(200 * ROUNDS):
        for way, work in (("request", bare), ("with the checks", checked))[:: 1 if number % 2 else -1]:
            began = time.perf_counter()
            await work(value)
            times[way].append(time.perf_counter() - began)
(home / "times.json").write_text(json.dumps(found))
"""


@handler("echo", effect="pure")
async def echo(value: Any) -> Any:
    return value


async def main(home, rounds):
    model = ScriptedModel(lambda prompt: Code(prompt.messages[-1].text.partition("RUN ")[2].partition("\n")[0]))
    # A save of the agent's variables would run on into Arrow's turn.
    async with Session(
        [echo], model=model, budget={"calls": 100_000}, agents={"runtime": "kernel", "saved_mb": 0}
    ) as session:
        cell = await session.execute(CELL.replace("ROUNDS", str(rounds)))
        if cell.status != "ok":
            sys.exit(cell.transcript())
    print("| Value | Way | Best | Median | Median of each round's ratio to the first |\n" + "|---" * 5 + "|")
    with open(f"{home}/times.json") as file:
        for frame, times in json.load(file).items():
            for way, seconds in times.items():
                pairs = zip(seconds, next(iter(times.values())), strict=True)
                ratio = statistics.median(ours / theirs for ours, theirs in pairs)
                best, median = min(seconds) * 1000, statistics.median(seconds) * 1000
                print(f"| {frame} | {way} | {best:.3g} ms | {median:.3g} ms | {ratio:.2f}x |")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        isolate(folder)
        asyncio.run(main(folder, int(sys.argv[1]) if sys.argv[1:] else 21))
