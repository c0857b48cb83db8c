"""What is recorded, and what can be done with it after a crash."""

import asyncio
import json
import os
import sqlite3
import stat
from pathlib import Path

import nbformat
import pytest

from hostbridge import HostError, Session
from model_server import Say
from support import TOOLS, cli, obedient, spawn, until, value

MODEL = ["--model", "openai-chat:scripted"]


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOSTBRIDGE_HOME", str(tmp_path / "home"))
    return tmp_path / "home"


async def shown(session_id="last"):
    return json.loads((await cli("sessions", "show", session_id, "--json"))[1])


@pytest.mark.slow
async def test_ask_prints_only_the_answer_and_the_session_is_on_record(server, tmp_path, home):
    (tmp_path / "a.txt").write_bytes(b"one\r\ntwo")
    hostile = "display({'text/html': '<script>alert(1)</script>', 'text/plain': '<b>'}, raw=True)"
    root = f"print('noise'); {hostile}; finish({{'lines': await rlm.ask('child', context=context)}})"
    server.script = lambda asked: Say(code="finish(context.split())" if asked.task.startswith("child") else root)
    code, out, err = await cli("ask", "<script>Lines?</script>", "--context", tmp_path / "a.txt", *MODEL)
    assert (code, out) == (0, '{"lines": ["one", "two"]}\n'), err
    (listed,) = json.loads((await cli("sessions", "list", "--json"))[1])
    assert (listed["status"], listed["agent_count"], listed["usage"]["input_tokens"]) == (
        "completed",
        2,
        server.input_tokens,
    )
    record = await shown(listed["id"][-8:])
    assert record["agents"][-1]["task"]["cell_source"] == root
    assert [receipt["outcome"] for receipt in record["receipts"] if receipt["capability"] == "rlm.ask"] == ["ok"]
    assert "child-1 (completed" in (await cli("sessions", "show", "last"))[1]
    paths = (await cli("sessions", "export", "last", "-o", tmp_path / "out"))[1].split()
    assert len(paths) == 2
    for path in paths:
        nbformat.validate(nbformat.read(path, 4))
    _, cell = [cell for cell in nbformat.read(paths[0], 4).cells if cell.cell_type == "code"]
    assert (cell.source, cell.outputs[0].text, cell.outputs[1].data) == (root, "noise\n", {"text/plain": "<b>"})
    assert "may hold your edits" in (await cli("sessions", "export", "last", "-o", tmp_path / "out"))[2]
    await cli("sessions", "export", "last", "--html", "-o", tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert "Lines?" in page
    assert "<script>Lines?" not in page
    assert [stat.S_IMODE(path.stat().st_mode) for path in (home, home / "store.sqlite")] == [0o700, 0o600]


@pytest.mark.slow
async def test_after_sigkill_a_resume_repeats_no_cell_and_no_recorded_call(server, tmp_path):
    marks, crashed = tmp_path / "marks", False
    marks.mkdir()
    mark = f"open('{marks}/log', 'a').write({{!r}})".format
    steps = [
        f"total = 1; {mark('a')}; quick = await rlm.ask('quick')",
        f"{mark('b')}; await rlm.llm('paid'); await rlm.run('slow'); await host.slow.write(600)",
        "finish([await rlm.llm('paid'), context, [await child.result() for child in await rlm.list_subagents()]])",
    ]

    async def script(asked):
        if asked.task == "slow" and not crashed:
            await asyncio.sleep(600)
        return Say(code=steps[asked.step]) if asked.task.startswith("Root.") else f"{asked.task} done"

    server.script = script
    (tmp_path / "context").write_text("kept")
    settings = ["--set", f"handlers=[{TOOLS!r}]"]
    options = ["--context", tmp_path / "context", "--write", marks, "--grant", "slow.write", *MODEL, *settings]
    host = await spawn("-m", "hostbridge", "ask", "Root.", *options)
    await until(lambda: any(asked.task == "slow" for asked in server.requests))
    assert "another host" in (await cli("sessions", "resume", "last", *settings))[2]
    host.kill()
    await host.wait()
    crashed, record = True, await shown()
    assert record["status"] == "interrupted"
    assert [(one["outcome"], one["dispatched"]) for one in record["receipts"] if one["capability"] == "slow.write"] == [
        ("ambiguous", True)
    ]
    code, out, err = await cli("sessions", "resume", "last", *settings)
    assert (code, json.loads(out)) == (0, ["paid done", "kept", ["quick done", "slow done"]]), err
    assert (marks / "log").read_text() == "ab"
    assert sorted(asked.task[:5] for asked in server.requests) == ["Root."] * 3 + ["paid", "quick", "slow", "slow"]
    last = json.dumps(next(asked for asked in server.requests if asked.step == 2).messages[-2:])
    assert "It was not run again" in last
    assert "these variables are gone: total, quick" in last
    usage = (await shown())["usage"]
    assert (usage["calls"], usage["input_tokens"], usage["unconfirmed_tokens"] > 0) == (7, server.input_tokens, True)
    assert json.loads((await cli("sessions", "resume", "last"))[1]) == json.loads(out)
    assert len(server.requests) == 7


@pytest.mark.slow
async def test_a_resume_keeps_the_budget_and_can_take_a_new_prompt(server):
    server.script = lambda asked: f"reply {asked.step} to {asked.last}"
    await cli("ask", "First.", *MODEL, "--set", "budget.calls=2")
    assert (await cli("sessions", "resume", "last", "Second."))[1] == "reply 1 to Second.\n"
    assert "budget.calls" in (await cli("sessions", "resume", "last", "Third."))[2]
    assert (await cli("sessions", "resume", "last", "--set", "budget.calls=3"))[1] == "reply 2 to Third.\n"


@pytest.mark.slow
async def test_several_hosts_share_one_new_store(server):
    server.script = lambda asked: asked.task
    results = await asyncio.gather(*(cli("ask", f"Task {n}", *MODEL) for n in range(4)))
    assert [out for _, out, _ in results] == [f"Task {n}\n" for n in range(4)]
    assert [one["status"] for one in json.loads((await cli("sessions", "list", "--json"))[1])] == ["completed"] * 4


async def test_a_store_from_a_later_version_is_left_alone(home):
    home.mkdir()
    with sqlite3.connect(home / "store.sqlite") as database:
        database.execute("PRAGMA user_version = 99")
    code, _, err = await cli("sessions", "list")
    assert (code, "upgrade hostbridge" in err) == (1, True)


async def test_an_unknown_session_is_an_error():
    with pytest.raises(HostError, match="no session matches"):
        async with Session(resume="nothing"):
            pass
    code, _, err = await cli("sessions", "resume", "nothing")
    assert code == 1
    assert "no session matches" in err


@pytest.mark.slow
async def test_the_loop_runs_while_a_resume_waits_for_the_store(home):
    async with Session() as session:
        await value(session, "1")
    other = sqlite3.connect(home / "store.sqlite", isolation_level=None)
    other.execute("PRAGMA locking_mode = EXCLUSIVE")  # keeps out readers too
    other.execute("BEGIN EXCLUSIVE")
    asyncio.get_running_loop().call_later(0.05, other.close)
    async with Session(resume="last", kernel=False) as resumed:
        assert resumed.id == session.id


@pytest.mark.slow
async def test_a_persons_children_are_there_after_a_resume():
    async with Session(model=obedient()) as session:
        await value(session, "await rlm.ask('finish(b\"raw\")', name='kid')")
    async with Session(model=obedient(), resume=session.id) as resumed:
        assert await value(resumed, "[(c.name, await c.result()) for c in await rlm.list_subagents()]") == [
            ("kid", b"raw")
        ]
        assert resumed.usage == session.usage
    assert Path(os.environ["HOSTBRIDGE_HOME"], "sessions", session.id).is_dir()
