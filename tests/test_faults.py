"""Injected faults. `HOSTBRIDGE_TEST_SOAK=1 pytest tests/test_faults.py` is the long soak."""

import asyncio
import contextlib
import gc
import hashlib
import json
import os
import random
import re
import resource
import shutil
import signal
import sqlite3
import subprocess
import sys
import threading
from pathlib import Path

import psutil
import pytest

import crash_workload
import tools
from hostbridge import Capsule, Sandbox, Session
from hostbridge.sandbox.wasm import artifact
from hostbridge.testing import Code, ScriptedModel
from support import cli, descendants, failure, obedient, spawn, until, value

SOAK = bool(os.environ.get("HOSTBRIDGE_TEST_SOAK"))
TARGETS = [("session", victim) for victim in ("self", "kernel", "template", "worker")]
TARGETS += [("frontend", victim) for victim in ("self", "host", "kernel", "template")]
pytestmark = [pytest.mark.usefixtures("guest"), pytest.mark.timeout(1800 if SOAK else 180)]


def started_in(folder):
    """The processes whose working folder is below `folder`, which is every one of a trial's."""
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process.cwd().startswith(str(folder)) and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process.cmdline())
    return found


@pytest.mark.parametrize("seed", range(200 if SOAK else len(TARGETS)))
@pytest.mark.slow
async def test_sigkill_at_a_random_moment_loses_and_leaves_nothing(short_tmp, seed):
    chance, (mode, victim) = random.Random(seed), TARGETS[seed % len(TARGETS)]
    config = f"handlers = [{crash_workload.__file__!r}]\nagents.grants = ['mark']\n"
    (short_tmp / "c.toml").write_text(f"{config}[sandbox]\ngrants = ['mark']\nworkspace.publish_to = 'capsules'")
    env = {"TMPDIR": str(short_tmp), "HOSTBRIDGE_HOME": f"{short_tmp}/home", "HOSTBRIDGE_CONFIG": f"{short_tmp}/c.toml"}
    process = await spawn(crash_workload.__file__, mode, cwd=short_tmp, env=env, stderr=None)
    assert await process.stdout.readline() == b"ready\n"
    await asyncio.sleep(chance.uniform(0, 0.3))
    process.stdin.write(b"\n")
    victims = json.loads(await process.stdout.readline())
    with contextlib.suppress(ProcessLookupError):  # a worker may just have ended by itself
        os.kill(chance.choice(victims.get(victim) or victims["template"]), signal.SIGKILL)
    process.stdin.close()
    assert await asyncio.wait_for(process.stdout.read(), 60) == (b"" if victim == "self" else b"settled\n")
    await process.wait()
    await until(lambda: not started_in(short_tmp) and not list(short_tmp.glob("hostbridge-*")))
    for capsule in (short_tmp / "capsules").iterdir():
        Capsule(capsule).verify()
    marks = (short_tmp / "marks").read_text().split()
    assert len(marks) == len(set(marks))
    assert set((short_tmp / "acknowledged").read_text().split()) <= set(marks)
    with contextlib.closing(sqlite3.connect(short_tmp / "home/store.sqlite")) as store:
        assert store.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
        receipts = {digest for (digest,) in store.execute("SELECT arguments_sha256 FROM receipts WHERE dispatched")}
    assert {hashlib.sha256(b'{"name":"%b"}' % name.encode()).hexdigest() for name in marks} <= receipts


def footprint():
    gc.collect()
    processes = [psutil.Process(), *map(psutil.Process, descendants(os.getpid()))]
    memory = sum(process.memory_full_info().pss for process in processes) >> 20
    return memory, threading.active_count() + len(processes), psutil.Process().num_fds()


async def flat(work, rounds):
    """After a quarter of the rounds every cache is full. From there on, nothing may grow."""
    for number in range(rounds):
        await work()
        if number == rounds // 4:
            early = footprint()
    late = footprint()
    print("MB, threads and processes, descriptors:", early, late)
    assert all(after - before <= slack for before, after, slack in zip(early, late, (40, 6, 12), strict=True)), (
        early,
        late,
    )


@pytest.mark.slow
async def test_many_requests_have_no_wrong_answer_and_a_flat_footprint(open_session):
    session = await open_session([tools])
    code = (
        "import asyncio; await asyncio.gather(*(host.math.add(a=n, b=1) for n in range(5000))) == list(range(1, 5001))"
    )

    async def work():
        assert await value(session, code) is True

    await flat(work, 200 if SOAK else 4)


@pytest.mark.slow
async def test_many_runs_have_no_wrong_answer_and_a_flat_footprint():
    async with Sandbox([tools]) as sandbox:

        async def work():
            for base in range(0, 250, 5):
                runs = (
                    sandbox.run("print(inputs); await host.math.add(a=inputs, b=1)", inputs=n)
                    for n in range(base, base + 5)
                )
                assert [(run.stdout, run.result) for run in await asyncio.gather(*runs)] == [
                    (f"{n}\n", n + 1) for n in range(base, base + 5)
                ]

        await flat(work, 200 if SOAK else 4)


@pytest.mark.slow
async def test_a_damaged_cache_is_rebuilt_once_by_two_runs_at_once(tmp_path):
    source = artifact.locate(Path(os.environ["HOSTBRIDGE_CACHE"]), [])
    copy = Path(shutil.copytree(source, tmp_path / source.name))
    os.truncate(copy / artifact.COMPILED, 1000)
    runs = [cli("sandbox", stdin=b'{"code": "41 + 1"}', env={"HOSTBRIDGE_CACHE": str(tmp_path)}) for _ in range(2)]
    outcomes = await asyncio.gather(*runs)
    assert [json.loads(out)["result"] for _, out, _ in outcomes] == [42, 42]
    assert sum("Compiling" in err for _, _, err in outcomes) == 1


async def in_a_mount_namespace(script, folder):
    unshare = ["unshare", "--user", "--map-root-user", "--mount"]
    if not shutil.which("unshare") or subprocess.run([*unshare, "true"], capture_output=True).returncode:
        pytest.skip("needs user namespaces")
    process = await spawn(
        "-c", "import os, sys; os.execvp(sys.argv[1], sys.argv[1:])", *unshare, sys.executable, "-c", script, cwd=folder
    )
    out, err = await process.communicate()
    assert process.returncode == 0, err.decode()
    return out.decode().splitlines()


@pytest.mark.slow
async def test_a_full_disk_is_a_clear_error_that_runs_nothing_and_loses_nothing(tmp_path):
    script = f"""
import asyncio, contextlib, os, subprocess, sys
sys.path.insert(0, {str(Path(__file__).parent)!r})
import tools
from hostbridge import Session
from support import failure, obedient, stored, value
os.mkdir("disk")
subprocess.run("mount -t tmpfs -o size=8m tmpfs disk".split(), check=True)
os.environ["HOSTBRIDGE_HOME"] = "disk"
async def main():
    async with Session([tools], model=obedient(), sandbox={{"workspace": {{}}}}) as session:
        await value(session, "await host.slow.write(0, 'before')")
        with contextlib.suppress(OSError), open("disk/filler", "wb", buffering=0) as filler:
            while True:
                filler.write(bytes(4096))
        for call in ("host.slow.write(0, 'during')", "rlm.llm('Hello.')", "rlm.ask('1', context='x' * 10**6)"):
            print((await failure(session, "await " + call))[0], session.usage.calls)
        print((await session.sandbox.run("42")).error.code, await value(session, "await host.math.add(a=1)"))
        os.remove("disk/filler")
        await value(session, "await host.slow.write(0, 'after')")
        print([event[8:] for event in tools.seen if event.startswith("started")], (await session.sandbox.run("42")).status)
        print([row.receipt.outcome for row in await stored(session, lambda history: list(history.receipts(session.id))) if "." in row.receipt.capability[4:5]])
asyncio.run(main())
"""
    lines = await in_a_mount_namespace(script, tmp_path)
    assert lines == ["store_failed 0"] * 3 + [
        "publish_failed 1",
        "['before', 'after'] ok",
        "['ok', 'denied', 'ok', 'ok']",
    ]


@pytest.mark.slow
async def test_on_a_disk_smaller_than_its_limit_an_endless_writer_leaves_room_for_its_sibling(short_tmp):
    script = f"""
import asyncio, os, subprocess, sys
sys.path.insert(0, {str(Path(__file__).parent)!r})
from hostbridge import Session
from support import obedient
os.mkdir("disk")
subprocess.run("mount -t tmpfs -o size=200m tmpfs disk".split(), check=True)
os.environ["TMPDIR"] = os.path.abspath("disk")
writers = [
    "with open('big', 'wb') as file:\\n for n in range(300): file.write(bytes(1 << 20))",
    "import time\\nfor n in range(300): open(str(n), 'wb').write(bytes(1 << 20)); time.sleep(0.005)",
]
sibling = "import time\\nfor n in range(200): open('note', 'wb').write(bytes(1 << 19)); time.sleep(0.01)\\nfinish('fine')"
async def main():
    async with Session(model=obedient(), kernel=False) as session:
        for writer in writers:
            print(repr(await asyncio.gather(session.ask(writer), session.ask(sibling), return_exceptions=True)))
asyncio.run(main())
"""
    one_file, many_files = await in_a_mount_namespace(script, short_tmp)
    assert re.search("less on a small disk.*'fine'", one_file)
    assert re.search("more than was left free on the disk.*'fine'", many_files)


@pytest.mark.slow
async def test_a_read_only_cache_serves_if_it_is_whole_and_says_so_if_it_is_empty(tmp_path):
    script = """
import asyncio, os, subprocess
from hostbridge import Sandbox
os.mkdir("empty")
for cache in (os.environ["HOSTBRIDGE_CACHE"], os.path.abspath("empty")):
    subprocess.run(["mount", "--bind", "-o", "ro", cache, cache], check=True)
    os.environ["HOSTBRIDGE_CACHE"] = cache
    async def main():
        async with Sandbox() as sandbox:
            response = await sandbox.run("42")
            print(response.result or response.error.message.partition("; ")[2])
    asyncio.run(main())
"""
    assert await in_a_mount_namespace(script, tmp_path) == ["42", "set HOSTBRIDGE_CACHE to a writable folder"]


@pytest.mark.slow
async def test_with_no_descriptors_left_calls_fail_clearly_and_then_work_again(open_session, caplog):
    session = await open_session(model=obedient(), sandbox={"workspace": {}}, agents={"runtime": "sandbox"})
    assert await value(session, "await rlm.ask('finish(1)')") == 1
    limits, held = resource.getrlimit(resource.RLIMIT_NOFILE), []
    try:
        resource.setrlimit(resource.RLIMIT_NOFILE, (psutil.Process().num_fds() + 500, limits[1]))
        with contextlib.suppress(OSError):
            while True:
                held.append(os.open(os.devnull, os.O_RDONLY))
        response = await session.sandbox.run("1")
        on_the_spare_worker = await value(session, "await rlm.ask('finish(5)')")
        two = "await __import__('asyncio').gather(rlm.ask('finish(1)'), rlm.ask('finish(1)'))"
        code, _, message = await failure(session, two)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        for fd in held:
            os.close(fd)
    assert (response.status, response.started, "Too many open files" in response.error.message) == (
        "failed",
        False,
        True,
    )
    assert on_the_spare_worker == 5
    assert "not saved" not in caplog.text  # it had no variables
    assert (code, "Too many open files" in message) == ("start_failed", True)
    assert await value(session, "await rlm.ask('finish(2)'), (await host.sandbox.run(code='3'))['result']") == (2, 3)


async def test_an_endless_request_is_refused_under_a_cap_on_memory_and_time():
    def cap():
        resource.setrlimit(resource.RLIMIT_DATA, (500 << 20,) * 2)
        resource.setrlimit(resource.RLIMIT_CPU, (10, 10))

    code, out, _ = await cli("sandbox", "/dev/zero", preexec_fn=cap)
    assert (code, json.loads(out)["error"]["code"]) == (2, "too_large")


@pytest.mark.slow
async def test_each_stated_limit_of_a_session_refuses(open_session, monkeypatch):
    monkeypatch.setattr("hostbridge.broker.broker.MAX_IN_FLIGHT", 50)
    session = await open_session([tools], model=obedient())
    for call, code in (
        (
            "host_request('echo', {'value': eval('[' * 150 + 'eval(\"[\" * 150 + \"]\" * 150)' + ']' * 150)})",
            "invalid_arguments",
        ),
        ("host_request('echo', {'value': [bytes(1 << 28)] * 5})", "too_large"),
        ("host_request('rlm.map', {'prompt': 'x', 'items': [{}] * 20_001})", "invalid_arguments"),
        ("rlm.llm(['x'] * 100_001)", "invalid_arguments"),
        ("rlm.run('x', output_schema={'title': 'x' * (1 << 20)})", "invalid_arguments"),
        ("__import__('asyncio').gather(*(host.slow.read(1) for _ in range(51)))", "overloaded"),
    ):
        assert (await failure(session, f"await {call}"))[0] == code
    assert session.usage.calls == 0


FORMATS = Path(__file__).with_name("formats")


def test_a_capsule_of_format_version_1_opens_whole():
    capsule = Capsule(FORMATS / "capsule-1.tar")
    assert {name: capsule.read(name) for name in capsule.files} == {"kept.txt": b"kept", "new/é.bin": b"\x00\xff"}
    assert (capsule.changes.added, capsule.changes.deleted) == (["new/é.bin"], ["gone.txt"])


@pytest.mark.slow
async def test_a_store_of_format_version_1_opens_whole_and_resumes(tmp_path, monkeypatch):
    monkeypatch.setenv("HOSTBRIDGE_HOME", str(shutil.copytree(FORMATS / "store-1", tmp_path / "home")))
    record = json.loads((await cli("sessions", "show", "last", "--json"))[1])
    assert record == json.loads((FORMATS / "store-1.json").read_text())
    model = ScriptedModel(
        lambda prompt: Code(
            "await host.goal.complete(); finish([context, (await host.goal.get())['goal']['objective']])"
        )
    )
    async with Session(resume="last", model=model) as session:
        assert await session.resume() == ["the context", "Finish the job"]
        assert (await value(session, "await host.agent_message.receive()"))["messages"][0]["message"] == "unread"
    assert "A lesson." in "".join(message.text for message in model.prompts[0].messages)
