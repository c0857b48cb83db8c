"""What saving an agent's variables costs: `python benchmarks/saving.py [WORD ...]`, for the rows that have a word.

A save runs in the background, so a turn pays only the wait of a cell that arrives during one.
"""

import asyncio
import statistics
import sys
import tempfile
import time
from pathlib import Path

from harness import show_time
from run import isolate

ROUNDS = 7
NUMBERS = "import numpy as np, pandas as pd\nframe = pd.DataFrame({n: np.random.rand(1_250_000) for n in range(10)})"
TEXT = "import pandas as pd\nframe = pd.DataFrame({'text': [f'{n:050}' for n in range(2_000_000)]}, dtype=%s)"
SMALL = "import json\ndef count(rows): return len(rows)\nrows = [{'n': n} for n in range(100)]"
RECORDS = "rows = [{'n': n, 'text': f'{n:050}'} for n in range(100_000)]"
# A row's runtime, what it holds, and the cell that runs before each save.
ROWS = {
    "No variables, kernel": ("kernel", "", "1"),
    "No variables, guest": ("sandbox", "", "1"),
    "A function and 100 records, kernel": ("kernel", SMALL, "rows[0]['n'] += 1"),
    "A function and 100 records, guest": ("sandbox", SMALL, "rows[0]['n'] += 1"),
    "100,000 records, guest": ("sandbox", RECORDS, "rows[0]['n'] += 1"),
    "100 MB frame of numbers, unchanged": ("kernel", NUMBERS, "1"),
    "100 MB frame of numbers, one column changed": ("kernel", NUMBERS, "frame.loc[:, 0] += 1"),
    "100 MB frame of numbers, all changed": ("kernel", NUMBERS, "frame += 1"),
    "100 MB frame of text, unchanged": ("kernel", TEXT % "'string[pyarrow]'", "1"),
    "100 MB frame of Python strings, unchanged": ("kernel", TEXT % "object", "1"),
}


async def seconds(work):
    began = time.perf_counter()
    await work
    return time.perf_counter() - began


async def measure(kept, setup, change):
    await kept.run(setup)
    await kept.save()
    saves, alone, waits = [], [], []
    for _ in range(ROUNDS):
        alone.append(await seconds(kept.run("1")))
        await kept.run(change)
        saves.append(await seconds(kept.save()))
    for number in range(ROUNDS):  # at moments spread over the save
        await kept.run(change)
        saving = asyncio.create_task(kept.save())
        await asyncio.sleep(statistics.median(saves) * number / ROUNDS)
        waits.append(max(0, await seconds(kept.run("1")) - statistics.median(alone)))
        await saving
    load = await seconds(kept.load())
    return statistics.median(saves), statistics.median(waits), max(waits), load


async def main(words):
    sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
    from kept import kept_in, new_session

    print("| Variables | Save | A cell's wait, median | Longest | New runtime and load |\n" + "|---" * 5 + "|")
    async with new_session() as session:
        for title, (runtime, *cells) in ROWS.items():
            if not words or any(word in title for word in words):
                async with kept_in(session, runtime) as kept:
                    print(f"| {title} | {' | '.join(map(show_time, await measure(kept, *cells)))} |", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as home:
        isolate(home)
        asyncio.run(main(sys.argv[1:]))
