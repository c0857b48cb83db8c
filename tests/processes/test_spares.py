"""What is kept ready is used again with nothing of its last user's, and is given back when nobody wants it."""

import asyncio

import psutil
import pytest

from hostbridge import Session
from hostbridge.processes import spares, template
from hostbridge.sandbox.wasm import pool
from support import chatty, is_gone, obedient, until

LEAVE_TRACES = """
import builtins, os
found = [hasattr(builtins, "trace"), os.listdir("/tmp")]
builtins.trace = open("/tmp/trace", "w")
finish(found)"""


def processes_below(known=frozenset()):
    return {process.pid for process in psutil.Process().children(recursive=True)} - known


async def test_an_agents_worker_serves_the_next_with_a_fresh_guest(guest):
    async with Session(model=obedient(), agents={"runtime": "sandbox"}) as session:
        cell = f"print(await rlm.ask({LEAVE_TRACES!r}))"
        first, processes = await session.execute(cell), processes_below()
        second = await session.execute(cell)
        assert processes_below() == processes
    assert first.stdout == second.stdout == "[False, []]\n"


@pytest.mark.slow
async def test_an_idle_session_gives_back_what_it_kept_ready_and_goes_on(guest, monkeypatch):
    monkeypatch.setattr(spares, "KEPT_S", 0.2)
    monkeypatch.setattr(template, "IDLE_S", 0.3)
    work = """
print(await rlm.map("finish(1)", [0, 1], output_schema={"type": "integer"}), await rlm.ask("finish(2)", runtime="sandbox"))
print((await host.sandbox.run(code="3"))["result"])"""
    others = processes_below()
    async with Session(model=obedient()) as session:
        for _ in range(2):
            assert (await session.execute(work)).stdout == "[1, 1] 2\n3\n"
            async with asyncio.timeout(20):
                while len(processes_below(others)) > 2:  # the person's kernel and its template
                    await asyncio.sleep(0.05)


async def test_a_template_that_keeps_an_image_stays(guest, monkeypatch):
    monkeypatch.setattr(spares, "KEPT_S", 0.01)
    monkeypatch.setattr(template, "IDLE_S", 0.05)
    async with Session(kernel=False) as session:
        image = await session.sandbox.prepare("kept = 7")
        await asyncio.sleep(0.3)
        assert (await image.run("kept")).result == 7


@pytest.mark.slow
async def test_a_missing_guest_is_built_in_the_background_and_that_ends_with_the_session(tmp_path, monkeypatch):
    monkeypatch.setenv("HOSTBRIDGE_CACHE", str(tmp_path))
    monkeypatch.setattr(pool, "BUILD_AFTER_S", 0)

    def builders():
        return [p for p in psutil.Process().children(recursive=True) if "hostbridge.sandbox.wasm.build" in p.cmdline()]

    async with Session(kernel=False):
        (builder,) = await until(builders)
        assert builder.nice() > psutil.Process().nice()
    await until(lambda: is_gone(builder.pid))


@pytest.mark.slow
async def test_an_agent_that_runs_no_cell_does_not_wait_for_the_guests_build(tmp_path, monkeypatch):
    monkeypatch.setenv("HOSTBRIDGE_CACHE", str(tmp_path))
    async with Session(model=(model := chatty()), kernel=False, agents={"runtime": "sandbox"}) as session:
        assert await session.ask("Say: one") == "one"
        agent = await session.agent()  # which comes in the middle of the build
        assert [await agent.send("Say: two"), await agent.send("Say: three")] == ["two", "three"]
        assert [message.text for message in model.prompts[-1].messages[1:]] == ["two", "Say: three"]
        assert list(tmp_path.glob("*/manifest.json")) == []
