"""Sync handlers that never return hold a bounded number of threads, and hold up only their own caller."""

import threading

import pytest

import tools
from hostbridge import Sandbox, handler
from support import failure, obedient, value

FLOOD = """
import asyncio
for _ in range(4):
    await asyncio.gather(*(host_request('hang', timeout=0.3) for _ in range(250)), return_exceptions=True)
"""


class Hanging:
    def __init__(self):
        self.threads = []
        self.release = threading.Event()

    @handler("hang", effect="pure")
    def hang(self) -> None:
        self.threads.append(threading.get_ident())
        self.release.wait()


@pytest.fixture
def hanging():
    hanging = Hanging()
    yield hanging
    hanging.release.set()


@pytest.mark.slow
async def test_a_thousand_sync_handlers_that_time_out_hold_64_threads(hanging, open_session):
    await value(await open_session([hanging]), FLOOD)
    assert len(hanging.threads) == 64


@pytest.mark.slow
async def test_a_call_that_finds_no_thread_says_so_and_the_threads_come_back(hanging, open_session):
    session = await open_session([hanging, tools])
    await value(session, FLOOD)
    code, effects, message = await failure(session, "await host_request('fail.unexpectedly', timeout=0.1)")
    assert (code, effects) == ("timeout", "not_started")
    assert "waiting for a thread" in message
    hanging.release.set()
    assert await value(session, "len(await asyncio.gather(*(host.hang() for _ in range(200))))") == 200


@pytest.mark.slow
async def test_runs_share_the_threads_of_their_caller_and_still_start(guest, hanging):
    async with Sandbox([hanging]) as sandbox:
        for _ in range(3):
            assert (await sandbox.run(FLOOD.replace("range(4)", "range(1)").replace("250", "50"))).status == "ok"
    assert len(hanging.threads) == 64


@pytest.mark.slow
async def test_an_agent_that_holds_all_its_threads_starves_nobody_else(guest, hanging, open_session):
    session = await open_session([hanging, tools], model=obedient(), agents={"grants": ["hang", "whoami"]})
    await session.ask(f"{FLOOD}finish(1)")
    assert len(hanging.threads) == 64
    assert await session.ask("finish((await host.whoami())['run'] or context)", context="served") == "served"
    assert await value(session, "(await host.whoami())['run']") is None
