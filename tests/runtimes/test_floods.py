"""A runtime that floods the host with output, or does not read its replies, costs a bounded amount of memory."""

import asyncio
import threading
import time

import psutil
import pytest

from hostbridge import Context, Sandbox, handler
from hostbridge.broker import backlog
from hostbridge.records.cells import MAX_DISPLAY_BYTES, Collector
from hostbridge.testing import Code, ScriptedModel
from support import until, value

MIB = 1 << 20
RESIDENT = "int(open('/proc/self/statm').read().split()[1]) * 4096 >> 20"
# Each is one cell's 100 MiB, and ends with a mark.
FLOODS = {
    "stdout": "for n in range(100): print(str(n % 10) * 2**20)\nprint('THE' + 'END')",
    "stderr": "for n in range(100): print(str(n % 10) * 2**20, file=sys.stderr)\nprint('THE' + 'END', file=sys.stderr)",
    "subprocess": "status = os.system('yes | head -c 100m; echo THEEND')",
    "display": "display({'text/plain': 'x' * 100 * 2**20 + 'THE' + 'END'}, raw=True)",
    "value": "class Long:\n    __repr__ = lambda self: 'x' * 100 * 2**20 + 'THE' + 'END'\nLong()",
}


@pytest.mark.parametrize("way", FLOODS)
@pytest.mark.slow
async def test_an_agents_kernel_does_not_keep_what_it_has_printed(open_session, way):
    steps = [f"import os, sys; before = {RESIDENT}", FLOODS[way], FLOODS[way], f"finish(({RESIDENT}) - before)"]
    model = ScriptedModel(list(map(Code, steps)))
    session = await open_session(model=model, agents={"runtime": "kernel"})
    assert await session.ask("Print.") < 100
    assert "THEEND" in model.prompts[2].messages[-1].text


@pytest.mark.slow
async def test_an_agents_kernel_does_not_keep_every_last_value(open_session):
    make = "class Big(bytearray):\n    __repr__ = lambda self: 'big'\nimport weakref; alive = weakref.WeakValueDictionary()"
    steps = [make, *(f"alive.setdefault({n}, Big())" for n in range(6)), "finish(sorted(alive))"]
    session = await open_session(model=ScriptedModel(list(map(Code, steps))), agents={"runtime": "kernel"})
    assert await session.ask("Show.") == [3, 4, 5]


async def test_a_huge_error_keeps_its_head_and_tail(session):
    cell = await session.execute("raise ValueError('first' + 'x' * 70 * 2**20 + 'last')")
    (shown,) = cell.outputs
    assert (shown["evalue"][:5], shown["evalue"][-4:]) == ("first", "last")
    assert len(cell.transcript()) < 4 * MIB


def display(outputs, kind, name, text):
    outputs.message(kind, {"data": {"text/plain": text}, "transient": {"display_id": name}}, len(text))


def test_updates_cannot_grow_a_cells_displays_past_their_bound():
    outputs, large = Collector(), "x" * MIB
    for name in map(str, range(200)):
        display(outputs, "display_data", name, "small")
        display(outputs, "update_display_data", name, large)
    assert sum(len(output["data"]["text/plain"]) for output in outputs.finish()[:-1]) <= MAX_DISPLAY_BYTES


def test_one_display_can_be_updated_without_end():
    outputs, large = Collector(), "x" * MIB
    display(outputs, "display_data", "bar", "")
    for text in [large] * 200 + ["done"]:
        display(outputs, "update_display_data", "bar", text)
    assert [output["data"] for output in outputs.finish()] == [{"text/plain": "done"}]


def test_many_tiny_outputs_are_bounded_and_lose_neither_text_nor_the_error():
    outputs = Collector()
    for _ in range(100_000):
        outputs.stream("stdout", "o")
        outputs.stream("stderr", "e")
    outputs.message("error", {"ename": "KeyError", "evalue": "", "traceback": []}, 50)
    kept = outputs.finish()
    assert len(kept) < 70_000
    assert "".join(output["text"] for output in kept if output.get("name") == "stdout") == "o" * 100_000
    assert [output["ename"] for output in kept if "ename" in output] == ["KeyError"]


@pytest.mark.slow
async def test_handlers_wait_while_a_kernel_does_not_read_and_no_reply_is_lost(open_session):
    served, stopped = [], threading.Event()

    @handler("page", effect="pure")
    def page() -> bytes:
        stopped.wait()
        served.append(1)
        return bytes(MIB)

    session = await open_session([page])
    kernel = psutil.Process(await value(session, "import asyncio, os; os.getpid()"))
    code = "async def size(): return len(await host.page())\nsum(await asyncio.gather(*(size() for _ in range(400))))"
    asking = asyncio.create_task(value(session, code))
    try:
        await until(lambda: len(session._host.broker.calls) == 400)
        kernel.suspend()
        stopped.set()
        await until(lambda: len(served) >= 64)
        await asyncio.sleep(1)
        assert len(served) < 140  # 64 MiB, and the 64 handlers that had started by then
    finally:
        stopped.set()
        kernel.resume()
    assert await asking == 400 * MIB


@pytest.mark.slow
async def test_handlers_wait_while_a_guest_does_not_read_and_no_reply_is_lost(guest):
    served = []

    @handler("page", effect="pure")
    async def page() -> bytes:
        served.append(time.time())
        return bytes(MIB)

    code = """
import asyncio, time
async def size(): return len(await host.page())
sizes = asyncio.gather(*(size() for _ in range(150)))
await asyncio.sleep(0)
reads_from = time.time() + 1
while time.time() < reads_from: pass
[reads_from, sum(await sizes)]
"""
    async with Sandbox([page]) as sandbox:
        reads_from, total = (await sandbox.run(code)).result
    assert sum(moment < reads_from for moment in served) < 70
    assert total == 150 * MIB


@pytest.mark.parametrize("runtime", ["kernel", "sandbox"])
@pytest.mark.slow
async def test_an_agent_that_never_reads_loses_its_runtime_and_is_told_why(guest, open_session, monkeypatch, runtime):
    monkeypatch.setattr(backlog, "PAUSE_BYTES", 4 * MIB)
    monkeypatch.setattr(backlog, "MAX_BYTES", 16 * MIB)

    @handler("watch", effect="pure")
    async def watch(ctx: Context, pid: int | None) -> None:
        if pid:  # a kernel reads in a thread of its own, unless the whole process is stuck
            psutil.Process(pid).suspend()
        for _ in range(40):
            ctx.emit(page=bytes(MIB))

    deaf = f"import os; await host.watch(pid={'os.getpid()' if runtime == 'kernel' else None})"
    model = ScriptedModel([Code(deaf), Code("finish('went on')")])
    session = await open_session([watch], model=model, agents={"runtime": runtime, "grants": ["watch"]})
    assert await session.ask("Watch.") == "went on"
    assert "16 MiB of replies unread" in model.prompts[-1].messages[-1].text


@pytest.mark.slow
async def test_replies_that_come_between_a_guests_cells_are_bounded_too(guest, open_session):
    served = []

    @handler("page", effect="pure")
    async def page() -> bytes:
        served.append(1)
        return bytes(10 * MIB)

    async def script(prompt):
        if len(prompt.messages) == 1:
            return Code(
                "import asyncio; left = [asyncio.create_task(host.page()) for _ in range(64)]; await asyncio.sleep(0)"
            )
        await until(lambda: len(served) == 64)
        return Code("finish('went on')")

    model = ScriptedModel(script)
    session = await open_session([page], model=model, agents={"runtime": "sandbox", "grants": ["page"]})
    assert await session.ask("Ask.") == "went on"
    assert "512 MiB of replies unread" in model.prompts[-1].messages[-1].text
