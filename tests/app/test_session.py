"""The life of a Session's kernel."""

import asyncio
import os
import signal

import psutil
import pytest

from hostbridge import Session
from hostbridge.kernels.kernel import Kernel
from support import descendants, is_gone, spawn, until, value


async def test_a_cell_has_all_its_outputs_in_order(session):
    code = """
import sys
from IPython.display import display, HTML
print('out', flush=True); print('err', file=sys.stderr, flush=True)
display(HTML('<b>a</b>'), display_id=True).update(HTML('<b>b</b>'))
6 * 7
"""
    cell = await session.execute(code)
    assert (cell.status, cell.stdout, cell.stderr, cell.text, cell.error) == ("ok", "out\n", "err\n", "42", None)
    assert [output["output_type"] for output in cell.outputs] == ["stream", "stream", "display_data", "execute_result"]
    assert cell.outputs[2]["data"]["text/html"] == "<b>b</b>"


async def test_an_error_has_its_type_message_and_a_plain_traceback(session):
    cell = await session.execute("print('before')\n1 / 0")
    assert (cell.status, cell.stdout) == ("error", "before\n")
    assert (cell.error.type, cell.error.message) == ("ZeroDivisionError", "division by zero")
    assert "1 / 0" in cell.error.traceback
    assert "\x1b" not in cell.error.traceback


@pytest.mark.parametrize(
    "code",
    ["time.sleep(60)", "while True: pass", "await asyncio.sleep(60)", "await asyncio.sleep(0)\nwhile True: pass"],
)
@pytest.mark.slow
async def test_a_timeout_stops_the_cell_and_keeps_the_variables(session, code):
    cell = await session.execute(f"kept = 5; print('so far')\n{code}", timeout=0.5)
    assert (cell.status, cell.stdout) == ("timeout", "so far\n")
    assert await value(session, "kept") == 5


async def test_cancelling_execute_interrupts_the_cell(session):
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(session.execute("time.sleep(60)"), 0.3)
    assert await value(session, "1 + 1") == 2


async def test_concurrent_cells_take_turns(session):
    cells = await asyncio.gather(*(session.execute(f"print({number})") for number in range(20)))
    assert [cell.stdout for cell in cells] == [f"{number}\n" for number in range(20)]


@pytest.mark.slow
async def test_a_dead_kernel_is_reported_and_replaced_and_the_cell_is_not_replayed(open_session, tmp_path):
    session, marks = await open_session(), tmp_path / "marks"
    cell = await session.execute(f"import os; open({str(marks)!r}, 'a').write('x'); os.kill(os.getpid(), 9)")
    assert cell.status == "died"
    assert "SIGKILL" in cell.error.message
    pid = await value(session, "import os; os.getpid()")
    os.kill(pid, signal.SIGKILL)
    await until(lambda: is_gone(pid))
    assert (await session.execute(f"open({str(marks)!r}, 'a').write('y')")).status == "died"
    assert await value(session, "'os' in globals()") is False
    assert marks.read_text() == "x"


@pytest.mark.slow
async def test_escalation_ends_a_cell_that_ignores_signals_and_its_grandchild(open_session):
    session = await open_session()
    code = """
import os, signal, subprocess, time
for number in (signal.SIGINT, signal.SIGTERM):
    signal.signal(number, signal.SIG_IGN)
print(os.getpid(), subprocess.Popen(['sleep', '600']).pid, flush=True)
time.sleep(600)
"""
    cell = await session.execute(code, timeout=1)
    assert (cell.status, cell.lost_state) == ("timeout", True)
    await until(lambda: all(is_gone(int(pid)) for pid in cell.stdout.split()))
    assert len(cell.stdout.split()) == 2
    assert await value(session, "1") == 1


@pytest.mark.slow
async def test_restart_gives_a_new_kernel_and_lets_the_old_one_flush(open_session, tmp_path):
    session = await open_session(cwd=tmp_path)
    await value(session, "file = open('left_open', 'w'); file.write('kept')")
    await session.restart()
    assert await value(session, "'file' in globals(), host_request_sync('goal.get')['goal']") == (False, None)
    assert (tmp_path / "left_open").read_text() == "kept"


async def test_a_gigabyte_of_output_keeps_its_head_and_tail_in_flat_memory(session):
    before = psutil.Process().memory_info().rss
    cell = await session.execute("print('first')\nfor _ in range(1000): print('x' * 10**6)\nprint('last')")
    assert cell.stdout.startswith("first\n")
    assert cell.stdout.endswith("last\n")
    assert cell.stdout.count("characters cut") == 1
    assert psutil.Process().memory_info().rss - before < 100 << 20


@pytest.mark.slow
async def test_files_in_the_working_folder_do_not_shadow_the_bridge(open_session, tmp_path, monkeypatch):
    for name in ("rlm.py", "json.py", "host/__init__.py", "zmq.py"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("raise SystemExit('shadowed')")
    (tmp_path / "mine.py").write_text("x = 4")
    monkeypatch.chdir(tmp_path)
    code = "import rlm, mine\n(await rlm.host_request('goal.get'))['goal'], mine.x"
    assert await value(await open_session(), code) == (None, 4)


@pytest.mark.slow
async def test_provider_keys_stay_in_the_host(open_session, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-secret")
    monkeypatch.setenv("MAPS_API_KEY", "mine")
    monkeypatch.setenv("HOSTBRIDGE_KEEP_ENV", "MAPS_API_KEY")
    code = "import os; 'sk-secret' in repr(os.environ) + open('/proc/self/environ').read(), os.environ['MAPS_API_KEY']"
    assert await value(await open_session(), code) == (False, "mine")


@pytest.mark.slow
async def test_a_hundred_kernels_come_up_at_once(session):
    kernels = [Kernel(session._host.kernel_template, {"env": {}, "cwd": "/"}) for _ in range(100)]
    try:
        await asyncio.gather(*(kernel.launch() for kernel in kernels))
        cells = await asyncio.gather(*(kernel.execute("get_ipython().kernel.ident") for kernel in kernels))
        assert len({cell.text for cell in cells}) == 100
    finally:
        await asyncio.gather(*(kernel.close() for kernel in kernels))


@pytest.mark.slow
async def test_killing_the_host_leaves_no_process_or_folder(guest, short_tmp):
    script = """
import asyncio, hostbridge
async def main():
    async with hostbridge.Session() as session:
        await session.execute("import subprocess; subprocess.Popen(['sleep', '600'])")
        spinning = asyncio.create_task(session.sandbox.run("while True: pass", output_schema={}))
        await asyncio.sleep(1.5)
        print("ready", flush=True)
        await session.execute("10**10**9")
asyncio.run(main())
"""
    host = await spawn("-c", script, env={"TMPDIR": str(short_tmp)})
    await host.stdout.readline()
    processes = descendants(host.pid)
    assert len(processes) >= 5
    assert list(short_tmp.iterdir())
    host.kill()
    await until(lambda: all(map(is_gone, processes)) and not list(short_tmp.iterdir()))
    await host.wait()


@pytest.mark.slow
async def test_a_closed_session_leaves_no_process_or_descriptor():
    async def use():
        async with Session() as session:
            await session.execute("1")

    await use()
    processes, descriptors = descendants(os.getpid()), psutil.Process().num_fds()
    await use()
    await until(lambda: set(descendants(os.getpid())) <= set(processes) and psutil.Process().num_fds() <= descriptors)
