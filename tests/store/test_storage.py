"""The store as a file: other writers, its size, its formats, and deleting from it."""

import asyncio
import contextlib
import json
import shutil
import sqlite3
import time
import tracemalloc
from types import SimpleNamespace

import pytest

import tools
from hostbridge import HostError, Message, Session
from hostbridge.records.events import MessageAdded, ModelCallEnded
from hostbridge.records.messages import Image, Text
from hostbridge.records.usage import Usage
from hostbridge.reports import record
from hostbridge.store import database, locks
from hostbridge.store.database import Database
from hostbridge.store.history import History
from hostbridge.testing import Code, ScriptedModel
from hostbridge.util.disks import size_of
from support import ROOT, cli, failure, obedient, stored, value

FORMATS = ROOT / "tests/formats"
pytestmark = pytest.mark.usefixtures("guest")


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOSTBRIDGE_HOME", str(tmp_path / "home"))
    return tmp_path / "home"


def connect(home):
    return contextlib.closing(sqlite3.connect(home / "store.sqlite", isolation_level=None))


def everything(session_id="last"):
    with contextlib.closing(Database()) as opened:
        history = History(opened)
        return json.loads("".join(record.pieces(history, history.find(session_id))))


@pytest.mark.slow
async def test_while_another_writer_holds_the_store_only_what_must_be_on_disk_first_waits(home):
    async with Session([tools]) as session:
        await value(session, "await host.slow.write(0, 'first')")
        with connect(home) as other:
            other.execute("BEGIN IMMEDIATE")
            await value(session, "import asyncio; write = asyncio.create_task(host.slow.write(0, 'second')); None")
            assert await value(session, "await asyncio.sleep(0.2); await host.math.add(a=1), write.done()") == (
                1,
                False,
            )
            assert (await session.sandbox.run("41 + 1")).result == 42
        await value(session, "await write")
        assert "started second" in tools.seen


@pytest.mark.slow
async def test_a_store_that_stays_held_is_said_to_be_held(home, monkeypatch):
    monkeypatch.setattr(database, "BUSY_S", 0.1)
    async with Session([tools]) as session:
        await value(session, "await host.slow.write(0)")
        with connect(home) as other:
            other.execute("BEGIN IMMEDIATE")
            assert "another program is holding it" in (await failure(session, "await host.slow.write(0)"))[2]


@pytest.mark.slow
async def test_a_live_session_that_has_only_run_cells_cannot_be_resumed_or_deleted():
    async with Session() as session:
        await value(session, "1")
        await stored(session, lambda history: None)
        with pytest.raises(HostError) as caught:
            async with Session(resume=session.id):
                pass
        assert caught.value.code == "session_busy"
        assert "running in another host" in (await cli("sessions", "delete", session.id))[2]
        await value(session, "2")
    assert [cell["code"] for cell in everything()["agents"][0]["cells"]] == ["1", "2"]


async def test_looking_whether_a_session_is_live_never_keeps_a_host_out():
    locks.claim("one").close()
    looking = True

    def look():
        while looking:
            locks.is_live("one")

    looker = asyncio.create_task(asyncio.to_thread(look))
    await asyncio.sleep(0.01)
    try:
        for _ in range(300):
            locks.claim("one").close()
    finally:
        looking = False
        await looker
    with locks.claim("one"):
        assert locks.is_live("one")


@pytest.mark.slow
async def test_the_prompt_of_a_map_is_stored_once(home):
    prompt = "Say what this is. " * 6000
    async with Session(model=ScriptedModel(["A number."]), agents={"runtime": "sandbox"}) as session:
        await value(session, "len(await rlm.map('Say what this is. ' * 6000, range(30)))")
    assert size_of(home) < 6 * len(prompt)
    for agent in everything()["agents"][1:]:
        assert agent["task"]["prompt"] == prompt
        assert agent["messages"][0]["text"].startswith(f"{prompt}\n\n`context` is")


@pytest.mark.slow
async def test_the_context_of_a_refused_ask_is_not_kept_and_the_next_ask_works(home):
    async with Session(model=obedient()) as session:
        await value(session, "text = 'x' * 10**6; _ = await rlm.run('__import__(\"time\").sleep(60)', name='taken')")
        for options in ("context=text, name='taken'", "context=text, model='other'", "context='small', name='taken'"):
            await failure(session, f"await rlm.ask('finish()', {options})")
        assert list(home.glob("sessions/*/contexts/*")) == []
        assert await value(session, "await rlm.ask('finish(len(context))', context=text)") == 10**6


@pytest.mark.slow
async def test_the_store_holds_images_and_all_that_a_plain_call_said():
    message = Message(
        "user", parts=[Text("\x01blob:0"), Image("image/png", bytes(range(256)) * 9), Text("\udce9" * 600)]
    )
    async with Session(model=ScriptedModel(["Hello."])) as session:
        await value(session, "await rlm.llm('Hi.', system='Be brief.')")
        events, person = session._host.events, session._host.tree.person.id
        events.publish(MessageAdded(person, message))
        assert await stored(session, lambda history: history.messages(person)) == [message]
    (call,) = everything()["model_calls"]
    said = call["prompt"]["system"], call["prompt"]["messages"][0]["text"], call["reply"]["text"]
    assert said == ("Be brief.", "Hi.", "Hello.")


@pytest.mark.slow
async def test_showing_a_session_takes_no_more_memory_for_more_receipts(home):
    async with Session([tools]) as session:
        await value(session, "await host.math.add(a=1)")
    peaks = []
    for count in (2000, 18_000):
        with connect(home) as store:
            store.execute(f"WITH n(i) AS (SELECT 1 UNION SELECT i + 1 FROM n WHERE i < {count}) INSERT INTO receipts SELECT receipts.* FROM n, receipts WHERE receipts.rowid = 1")  # fmt: skip
        tracemalloc.start()
        shown = sum("math.add" in piece for piece in record.pieces(History(Database()), session.id))
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert shown > 20_000
    assert peaks[1] < 1.5 * peaks[0]


@pytest.mark.parametrize(("kind", "mode"), [("nfs4", "delete"), ("fuse.sshfs", "delete"), ("ext4", "wal")])
def test_a_store_on_a_network_file_system_has_no_write_ahead_log(home, monkeypatch, kind, mode):
    shutil.copytree(FORMATS / "store-1", home)
    mounts = [SimpleNamespace(mountpoint="/", fstype="ext4"), SimpleNamespace(mountpoint=str(home), fstype=kind)]
    monkeypatch.setattr("psutil.disk_partitions", lambda all: mounts)
    with contextlib.closing(Database()) as opened:
        assert opened.query("PRAGMA journal_mode")[0][0] == mode


def test_a_migration_that_fails_midway_leaves_the_store_as_it_was(home):
    shutil.copytree(FORMATS / "store-1", home)
    with connect(home) as store:
        store.execute("CREATE TABLE batches (in_the_way)")
        before = list(store.iterdump())
        with pytest.raises(HostError):
            everything()
        assert list(store.iterdump()) == before
        assert store.execute("PRAGMA user_version").fetchone() == (1,)
        store.execute("DROP TABLE batches")
    assert everything() == json.loads((FORMATS / "store-1.json").read_text())


@pytest.mark.slow
async def test_a_store_of_version_2_opens_whole_and_resumes(home):
    shutil.copytree(FORMATS / "store-2", home)
    assert everything() == json.loads((FORMATS / "store-2.json").read_text())
    async with Session(resume="last", model=ScriptedModel(lambda prompt: Code("finish(context)"))) as session:
        assert await session.resume("Again.") == "the context"


@pytest.mark.slow
async def test_a_store_of_version_3_opens_whole_and_resumes_with_its_variables(home):
    shutil.copytree(FORMATS / "store-3", home)
    assert everything() == json.loads((FORMATS / "store-3.json").read_text())
    async with Session(resume="last", model=ScriptedModel(lambda prompt: Code("finish([context, kept])"))) as session:
        assert await session.resume("Again.") == ["the context", {"size": 11}]


@pytest.mark.slow
async def test_deleting_and_pruning_free_the_space_and_leave_the_rest(home):
    ids = []
    for _ in range(3):
        async with Session(model=obedient(), kernel=False) as session:
            await session.ask("import os; print(os.urandom(10**6).hex()); finish()", context="x" * 10**6)
        ids.append(session.id)
    kept, full = everything(ids[2]), size_of(home)
    assert (await cli("sessions", "delete", ids[0]))[1].startswith("Deleted 1 session, and freed 3.")
    with connect(home) as store:
        long_ago = time.time() - 40 * 86_400
        store.execute("UPDATE sessions SET created = ?", [long_ago])  # the last began then too, but was in use since
        store.execute("UPDATE receipts SET time = ? WHERE session_id = ?", [long_ago, ids[1]])
        store.execute("UPDATE model_calls SET started = ? WHERE session_id = ?", [long_ago, ids[1]])
        store.execute("UPDATE cells SET started = ? WHERE agent_id != ?", [long_ago, kept["agents"][-1]["id"]])
    assert (await cli("sessions", "prune", "--older-than", "30d", "--dry-run"))[1].split() == [ids[1]]
    assert (await cli("sessions", "prune", "--older-than", "30d"))[0] == 0
    assert [one["id"] for one in json.loads((await cli("sessions", "list", "--json"))[1])] == [ids[2]]
    assert everything(ids[2]) == kept | {"created": long_ago}
    assert size_of(home) < 0.4 * full


async def test_of_the_totals_in_one_commit_the_last_is_stored():
    async with Session(kernel=False) as session:
        events, person = session._host.events, session._host.tree.person.id
        for seconds in (1.0, 2.5):
            events.publish(ModelCallEnded("call", person, Usage(), None, seconds, None))
        assert await stored(session, lambda history: history.session(session.id).seconds) == 2.5
