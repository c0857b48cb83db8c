"""How often a real small model answers rightly: `python benchmarks/small_model.py MODEL [measured|tuning]`.

The short prompt is worded with the `tuning` questions at hand. The `measured` ones give the figure in the docs.
"""

import asyncio
import csv
import json
import re
import sys
import tempfile
from pathlib import Path

from run import isolate

from hostbridge import HostError, Session

ROOT = Path(__file__).parents[1]
PENGUINS = (ROOT / "notebooks/data/penguins.csv").read_text()
ROWS = list(csv.DictReader(PENGUINS.splitlines()))
LICENSE = (ROOT / "LICENSE").read_text()
LOG = "".join(
    f"2026-03-{n % 28 + 1:02} {('INFO', 'INFO', 'WARNING', 'ERROR', 'INFO', 'DEBUG', 'INFO')[n * n % 7]} user={('ann', 'bo', 'cy')[n % 3]} took {n * 37 % 900} ms\n"
    for n in range(600)
)
ORDERS = [{"id": n, "city": ("Oslo", "Lima", "Kyiv", "Oslo")[n % 4], "total": n * 53 % 211} for n in range(1, 301)]
STOCK = {f"part-{n}": n * 29 % 97 + (n == 71) * 100 for n in range(150)}
NUMBERS = [n * 7919 % 1013 for n in range(500)]
STAFF = "name,team,salary\n" + "".join(
    f"p{n},{('ops', 'dev', 'sales')[n * n % 3]},{3000 + n * 17 % 900}\n" for n in range(400)
)

QUESTIONS = {
    "measured": [
        ("How many penguins are of the species Adelie?", PENGUINS, sum(row["species"] == "Adelie" for row in ROWS)),
        ("How many different islands are there?", PENGUINS, len({row["island"] for row in ROWS})),
        ("How many rows are from the year 2008?", PENGUINS, sum(row["year"] == "2008" for row in ROWS)),
        ("What is the largest body_mass_g?", PENGUINS, max(int(row["body_mass_g"]) for row in ROWS if row["body_mass_g"].isdigit())),
        ("How many lines of the log contain WARNING?", LOG, LOG.count("WARNING")),
        ("How many lines does the log have?", LOG, 600),
        ("What is the sum of total over all orders?", ORDERS, sum(order["total"] for order in ORDERS)),
        ("How many orders are from the city Lima?", ORDERS, sum(order["city"] == "Lima" for order in ORDERS)),
        ("Which key has the largest value?", STOCK, "part-71"),
        ("How many of the numbers are even?", NUMBERS, sum(number % 2 == 0 for number in NUMBERS)),
        ("How many times does the word Software occur, with a capital S and the rest in lower case?", LICENSE, LICENSE.count("Software")),
        ("What is 2 to the power of 40, minus 12345?", None, 2**40 - 12345),
    ],
    "tuning": [
        ("How many people are in the team dev?", STAFF, STAFF.count(",dev,")),
        ("What is the lowest salary?", STAFF, 3000),
        ("How often does user=bo occur?", LOG, LOG.count("user=bo")),
        ("What is the highest total of an order?", ORDERS, max(order["total"] for order in ORDERS)),
        ("What is the sum of the values?", STOCK, sum(STOCK.values())),
        ("How many words does the text have?", LICENSE, len(LICENSE.split())),
        ("What is the sum of the squares of 1 to 300?", None, sum(n * n for n in range(301))),
    ],
}  # fmt: skip


def is_right(answer, expected):
    """The value itself, or a sentence whose last number or name it is."""
    text = answer if isinstance(answer, str) else json.dumps(answer)
    found = re.findall(r"part-\d+|\d+(?:\.\d+)?", text.replace(",", "") if isinstance(answer, str) else text)
    return bool(found) and not isinstance(answer, list | dict) and found[-1].removesuffix(".0") == str(expected)


async def main(model, which="measured"):
    right = wrong = 0
    settings = {"agents": {"prompt": "short", "max_turns": 4}, "models": {"temperature": 0, "max_output_tokens": 300}}
    async with Session(model=model, kernel=False, **settings) as session:
        for question, context, expected in QUESTIONS[which]:
            try:
                answer = await session.ask(question, context=context)
                verdict = "right" if is_right(answer, expected) else "wrong"
            except HostError as error:
                answer, verdict = error.code, "error"
            right, wrong = right + (verdict == "right"), wrong + (verdict == "wrong")
            print(f"{verdict}: {question} {answer!r:.80} (expected {expected!r})", flush=True)
    print(f"{right} right and {wrong} wrong of {len(QUESTIONS[which])}, in {session.usage.calls} calls")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as home:
        isolate(home)
        asyncio.run(main(*sys.argv[1:]))
