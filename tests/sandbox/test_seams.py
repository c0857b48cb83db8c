"""The seams beside the default path: prepared images, streaming, and the native backend."""

import asyncio
import contextlib
import os

import pytest

import tools
from hostbridge import Capsule, HostError, Sandbox
from hostbridge.processes import confinement
from support import is_gone, obedient, until, value

NATIVE = ["native_extension"]
SETUP = """
import random, sys, xmlrpc.client
print('setting up'); print('so far', file=sys.stderr)
open('/tmp/scrap', 'w').write('x')
table = {n: str(n) for n in range(inputs['size'])}
def lookup(n):
    return table[n]
result = 'not the result of any Run'
"""
confined = pytest.mark.skipif(confinement.why_not() is not None, reason=str(confinement.why_not()))


async def pieces(*texts, pause=0):
    for text in texts:
        if isinstance(text, Exception):
            raise text
        yield text
        await asyncio.sleep(pause)


@pytest.mark.slow
async def test_each_run_on_an_image_starts_from_its_own_copy(sandbox):
    image = await sandbox.prepare(SETUP, inputs={"size": 200_000})
    code = """
import os, uuid, wsgiref.util
before = [len(table), lookup(7), inputs['size'], os.listdir('/tmp'), await host.math.add(a=1)]
table.clear(); table = [bytes(10**6) for _ in range(30)]
open('/tmp/mine', 'w').write('x'); print('out'); print('err', file=sys.stderr)
before, random.random(), str(uuid.uuid4())
"""
    responses = await asyncio.gather(*(image.run(code) for _ in range(12)))
    assert [(r.error, r.stdout, r.stderr) for r in responses] == [(None, "out\n", "err\n")] * 12
    assert all(response.result[0] == [200_000, "7", 200_000, [], 1] for response in responses)
    assert len({number for response in responses for number in response.result[1:]}) == 24
    assert (await image.run("inputs", inputs=5)).result == 5
    assert 'File "<setup>", line 7, in lookup' in (await image.run("lookup(-1)")).error.traceback
    assert (await sandbox.run("table")).error.type == "NameError"
    image.release()
    assert (await image.run("1")).status == "rejected"


async def test_an_image_is_named_by_its_setup_and_data(sandbox):
    names = [(await sandbox.prepare(code, inputs=data)).name for code, data in (("1", 1), ("1", 1), ("1", 2), ("2", 1))]
    assert names[0] == names[1]
    assert len(set(names)) == 3


@pytest.mark.slow
async def test_a_setup_has_a_runs_limits_and_no_authority(guest, tmp_path):
    (tmp_path / "data.txt").write_text("mine")
    async with Sandbox([tools], timeout_s=1, workspace={"source": tmp_path}) as sandbox:
        for setup, code in (
            ("while True: pass", "timeout"),
            ("await host.math.add(a=1)", "denied"),
            ("open('data.txt')", "exception"),
        ):
            with pytest.raises(HostError) as caught:
                await sandbox.prepare(setup)
            assert caught.value.code == code
        response = await (await sandbox.prepare("suffix = '!'")).run(
            "open('new', 'w').write(open('data.txt').read() + suffix)"
        )
    assert Capsule(response.workspace.capsule).read("new") == b"mine!"


async def test_cells_and_sandbox_children_use_an_image(shared_tree):
    await value(shared_tree, f"image = await host.sandbox.prepare(code={SETUP!r}, inputs={{'size': 9}})")
    assert await value(shared_tree, "(await host.sandbox.run(code='lookup(3)', image=image))['result']") == "3"
    task = "print(table.pop(context)); finish(len(table))"
    assert await value(shared_tree, f"await rlm.map({task!r}, [1, 2], image=image)") == [8, 8]


async def test_output_streams_while_the_run_goes_on(sandbox):
    heard = []
    code = "print('early'); await host.slow.read(600)"
    running = asyncio.create_task(sandbox.run(code, run_id="talker", on_output=lambda *output: heard.append(output)))
    await until(lambda: "".join(text for _, text in heard) == "early\n")
    assert sandbox.cancel("talker") == 1
    assert (await running).stdout == "early\n"


async def test_statements_run_while_the_rest_is_arriving_and_writes_wait_for_the_end(sandbox):
    async def source():
        yield "await host.slow.read(0, 'ea"
        assert tools.seen == []
        yield "rly')\ntry:\n    await host.slow.write(0)\n"
        assert tools.seen == ["started early", "finished early"]
        yield "except HostError as error:\n    print(error.code)\n"
        yield "await host.slow.write(0, 'sealed')"

    response = await sandbox.run(source())
    assert (response.error, response.stdout, response.result) == (None, "", "sealed")
    early = await sandbox.run(pieces("await host.slow.write(0)\n", "1\n"))
    assert (early.error.code, early.effects) == ("denied", "not_started")


PROGRAM = '''import functools
text = """a
else: not code
"""
@functools.cache
# a comment
def f(n):

    return n + \\
1
if not text:
    x = 1

# between
elif text: x = [
2,
]
else:
    x = 3
for n in range(2): pass
else: print('done')
match x:
    case [two]: pass

    case _: two = 0
f(two), len(text)
'''


@pytest.mark.parametrize("size", [1, 3, 7, 40, 1000])
async def test_how_the_source_is_cut_changes_nothing(sandbox, size):
    response = await sandbox.run(pieces(*(PROGRAM[at : at + size] for at in range(0, len(PROGRAM), size))))
    assert (response.error, response.result, response.stdout) == (None, [3, 17], "done\n")
    failing = await sandbox.run(pieces("x = 1\n", "y = 2\n", "1 / 0\n"))
    assert "line 3" in failing.error.traceback


@pytest.mark.parametrize(("ending", "status"), [(ConnectionError("cut"), "cancelled"), ("1 / 0\n", "error")])
@pytest.mark.slow
async def test_an_unfinished_source_publishes_nothing(guest, tmp_path, ending, status):
    async with Sandbox(
        workspace={"publish_to": tmp_path, "disposition": "export_on_response"}, timeout_s=0.5
    ) as sandbox:
        response = await sandbox.run(pieces("open('a', 'w').close()\n", ending, "1\n", pause=0.6))
    assert (response.status, list(tmp_path.iterdir())) == (status, [])


async def test_a_cell_streams_source_and_hears_output(session):
    code = """
heard = []
handle = await host.sandbox.open(code='total = 0\\n')
for line in ('total += 2\\n', 'print(total)\\n'):
    await host_request('sandbox.feed', {'handle': handle, 'code': line}, on_event=heard.append)
await host.sandbox.feed(handle=handle, code='total * 21')
''.join(event['text'] for event in heard), (await host.sandbox.seal(handle=handle))['result']
"""
    assert await value(session, code) == ("2\n", 42)


@pytest.mark.parametrize("ending", ["finish(1)", "1 / 0"])
@pytest.mark.slow
async def test_a_run_that_an_agent_left_open_ends_with_it_and_frees_its_slot(guest, open_session, ending):
    session = await open_session(model=obedient(), agents={"runtime": "sandbox"}, sandbox={"max_parallel": 1})
    with contextlib.suppress(HostError):
        await session.ask(f"await host.sandbox.feed(handle=await host.sandbox.open(code=''), code='1\\n'); {ending}")
    assert await asyncio.wait_for(session.ask("finish((await host.sandbox.run(code='7'))['result'])"), 30) == 7


@confined
@pytest.mark.slow
async def test_only_the_configuration_enables_native_and_only_a_requirement_selects_it(sandbox):
    assert (await sandbox.run("1", requirements=NATIVE)).status == "unsupported"
    async with Sandbox([tools], native=True) as native:
        assert (await native.run("import numpy")).error.type == "ModuleNotFoundError"
        assert (await native.run("1", requirements=["daemon"])).status == "unsupported"
        code = """
import asyncio, pandas, subprocess
print(subprocess.Popen(['sleep', '600']).pid)
int(pandas.Series(inputs).sum()) + await asyncio.to_thread(host_request_sync, 'math.add', {'a': 1}) + await host.math.add(a=1)
"""
        response = await native.run(code, inputs=[1, 2], requirements=NATIVE)
    assert (response.error, response.result, len(response.receipts)) == (None, 5, 2)
    evidence = response.execution_ref
    assert [evidence[key] for key in ("backend", "process_group_gone", "scratch_removed", "lease_released")] == [
        "native",
        *[True] * 3,
    ]
    assert is_gone(int(response.stdout))


@confined
@pytest.mark.parametrize(
    ("code", "status", "error"),
    [
        (f"open({__file__!r})", "error", "PermissionError"),
        (f"open('/proc/{os.getpid()}/environ').read()", "error", "PermissionError"),
        ("import socket; socket.socket()", "error", "PermissionError"),
        ("bytearray(1 << 30)", "error", "MemoryError"),
        ("while True: pass", "timeout", "timeout"),
        ("import ctypes; ctypes.string_at(0)", "failed", "worker_lost"),
        ("for n in range(9): open(str(n), 'wb').write(bytes(900_000))", "error", "disk_limit"),
    ],
    ids=["file", "environment", "network", "memory", "time", "crash", "disk"],
)
@pytest.mark.slow
async def test_a_native_run_is_confined_and_bounded(code, status, error):
    async with Sandbox(native=True, timeout_s=1.5, workspace={"max_mb": 2}) as sandbox:
        response = await sandbox.run(f"print('so far', end='')\n{code}", requirements=NATIVE)
    assert (response.status, response.error.type or response.error.code, response.stdout) == (status, error, "so far")
    assert (response.cleanup, response.workspace.published) == ("done", False)


@confined
@pytest.mark.slow
async def test_a_native_run_publishes_its_workspace_and_an_agent_needs_a_grant_for_one(open_session):
    task = f"finish((await host.sandbox.run(code='1', requirements={NATIVE}))['status'])"
    for grants, status in (([], "unsupported"), (["sandbox.native"], "ok")):
        session = await open_session(
            model=obedient(), sandbox={"native": True, "workspace": {}}, agents={"grants": grants}
        )
        assert await session.ask(task) == status
    response = await session.sandbox.run("file = open('a', 'w'); file.write('x')", requirements=NATIVE)
    assert Capsule(response.workspace.capsule).read("a") == b"x"
