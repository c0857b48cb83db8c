"""What the record of a large map costs to export and to use: `python benchmarks/exports.py [AGENTS]`.

Each agent makes two model calls and runs two cells, and one in forty fails. The model is scripted. It needs the
`browser` extra, and Chromium on the path. Times are of the CPU: of each command, and of the page's main thread.
"""

import asyncio
import resource
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from harness import show_time
from playwright.sync_api import sync_playwright
from run import isolate

from hostbridge import ModelError, Session
from hostbridge.testing import Code, ScriptedModel
from hostbridge.util.disks import size_of

ROUNDS = 3
SEARCHES = ["e", "ticket 19", "no such words", "refused"]
# From the keystroke to the new layout.
SEARCH = """words => {
    const box = document.querySelector("input");
    box.value = words;
    box.dispatchEvent(new Event("input"));
    return document.body.offsetHeight;
}"""


def script(prompt):
    if len(prompt.messages) == 1:
        return Code("words = context.split()\nprint(len(words), words)")
    if int(prompt.messages[0].text.split("Ticket ")[1].split(":")[0]) % 40 == 0:
        raise ModelError("the model refused the request", "refused")
    return Code("finish('money' in words)")


async def record(agents):
    items = f"[f'Ticket {{n}}: order {{7 * n}} came broken, and I want my money back.' for n in range({agents})]"
    async with Session(model=ScriptedModel(script), agents={"runtime": "sandbox"}) as session:
        cell = await session.execute(f"_ = await rlm.map('Is this a refund?', {items}, return_exceptions=True)")
        assert cell.status == "ok", cell.transcript()


def seconds(clock, work, *arguments, **options):
    began = clock()
    work(*arguments, **options)
    return clock() - began


def of_commands():
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def in_browser(browser, address):
    """The seconds to open it, and those of its slowest search."""
    page = browser.new_page(offline=True)
    tools = page.context.new_cdp_session(page)
    tools.send("Performance.enable", {"timeDomain": "threadTicks"})

    def clock():
        return next(
            one["value"] for one in tools.send("Performance.getMetrics")["metrics"] if one["name"] == "TaskDuration"
        )

    page.goto(address)
    return clock(), max(seconds(clock, page.evaluate, SEARCH, words) for words in SEARCHES)


def command(title, output, *arguments):
    times = []
    for _ in range(ROUNDS):
        shutil.rmtree(output, ignore_errors=True)
        with open(output if "show" in arguments else output.with_name("printed"), "w") as printed:
            line = [sys.executable, "-m", "hostbridge", "sessions", *arguments]
            times.append(seconds(of_commands, subprocess.run, line, stdout=printed, check=True))
    size = size_of(output) if output.is_dir() else output.stat().st_size
    print(f"| {title} | {show_time(min(times))}, {size / 1e6:.1f} MB |", flush=True)


def main(agents):
    with tempfile.TemporaryDirectory() as home:
        isolate(home)
        asyncio.run(record(agents))
        out = Path(home)
        command("`sessions show`", out / "tree.txt", "show", "last")
        command("`sessions show --json`", out / "record.json", "show", "last", "--json")
        command("`sessions export`", out / "notebooks", "export", "last", "-o", out / "notebooks")
        command("`sessions export --html`", out / "page.html", "export", "last", "--html", "-o", out / "page.html")
        with sync_playwright() as driver:
            browser = driver.chromium.launch(executable_path=shutil.which("chromium"), args=["--disable-quic"])
            rounds = [in_browser(browser, (out / "page.html").as_uri()) for _ in range(ROUNDS)]
            load, search = map(min, zip(*rounds, strict=True))
        print(f"| Opening the page | {show_time(load)} |\n| Its slowest of four searches | {show_time(search)} |")


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 2000)
