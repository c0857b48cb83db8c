"""Stock frontends start the installed kernelspec, and get a working host."""

import asyncio
import os
import signal
import sys

import nbformat
import papermill
import pexpect
import pytest
import zmq
from jupyter_client.manager import AsyncKernelManager
from nbclient import NotebookClient
from nbformat import v4

from frontends import Frontend, stock_frontend
from support import TOOLS, cli, descendants, is_gone, spawn, until

CELLS = [
    "print(await host.slow.read(0.5, 'slow'))",
    "print(host_request_sync('echo', {'value': {'state': 'running'}}))",
    "import os; print('sk-secret' in repr(os.environ) + open('/proc/self/environ').read())",
    "print((await host.sandbox.run(code='6 * 7'))['result'])",
]
PRINTED = ["slow\n", "{'state': 'running'}\n", "False\n", "42\n"]


@pytest.fixture(autouse=True)
def configured(guest, tmp_path, monkeypatch):
    (tmp_path / "config.toml").write_text(f"handlers = [{TOOLS!r}]\n[sandbox]\ngrants = ['mail.send']")
    monkeypatch.setenv("HOSTBRIDGE_CONFIG", str(tmp_path / "config.toml"))
    monkeypatch.setenv("OPENAI_API_KEY", "sk-secret")


def notebook(*sources):
    spec = {"name": "hostbridge", "display_name": "hostbridge", "language": "python"}
    return v4.new_notebook(cells=list(map(v4.new_code_cell, sources)), metadata={"kernelspec": spec})


def printed(document):
    return ["".join(output.get("text", "") for output in cell.outputs) for cell in document.cells]


@pytest.fixture
async def frontend():
    async with stock_frontend() as frontend:
        yield frontend


@pytest.mark.slow
async def test_nbclient(tmp_path):
    (tmp_path / "json.py").write_text("raise SystemExit('shadowed')")
    client = NotebookClient(notebook(*CELLS), resources={"metadata": {"path": str(tmp_path)}})
    assert printed(await client.async_execute()) == PRINTED


@pytest.mark.slow
async def test_papermill(tmp_path):
    nbformat.write(notebook(*CELLS), tmp_path / "in.ipynb")
    document = await asyncio.to_thread(papermill.execute_notebook, tmp_path / "in.ipynb", None, progress_bar=False)
    assert printed(document) == PRINTED


@pytest.mark.slow
def test_jupyter_console():
    arguments = ["-m", "jupyter_console", "--kernel", "hostbridge", "--simple-prompt"]
    with pexpect.spawn(sys.executable, arguments, timeout=60, encoding="utf-8") as console:
        console.expect(r"In \[1\]")
        console.sendline("await host.math.add(a=40_000, b=2)")
        console.expect("40002")
        console.sendline("await host.mail.send(to='ada')")
        console.expect(r"to = 'ada'\s+Approve\? \[y/N\] ")
        console.sendline("y")
        console.expect("'sent'")
        console.sendline("exit")
        console.expect(pexpect.EOF)


@pytest.mark.slow
async def test_a_dead_host_is_host_gone_and_a_restart_brings_a_new_one(frontend):
    assert await frontend.run("kept = await host.math.add(a=1); kept") == "1"
    host = descendants(frontend.manager.provisioner.pid)[0]
    asyncio.get_running_loop().call_later(0.5, os.kill, host, signal.SIGKILL)
    code = "try: await host.slow.write(60)\nexcept HostError as e: print(e.code, e.effects, kept)"
    assert await frontend.run(code) == "host_gone ambiguous 1\n"
    assert await frontend.run(code) == "host_gone not_started 1\n"
    await frontend.manager.restart_kernel()
    await frontend.client.wait_for_ready(60)
    assert await frontend.run("await host.math.add(a=2)") == "2"


@pytest.mark.slow
async def test_an_interrupt_passes_the_host_by(frontend):
    await frontend.run("await host.math.add(a=1)")
    running = asyncio.create_task(frontend.run("await host.slow.read(600)"))
    await asyncio.sleep(0.5)
    await frontend.manager.interrupt_kernel()
    await running
    assert await frontend.run("await host.math.add(a=2)") == "2"


@pytest.mark.slow
async def test_killing_the_frontend_leaves_no_process_or_folder(short_tmp):
    script = """
from jupyter_client.manager import start_new_kernel
manager, client = start_new_kernel(kernel_name="hostbridge")
client.execute_interactive("await host.sandbox.run(code='1');")
print("ready", flush=True)
input()
"""
    process = await spawn("-c", script, env={"TMPDIR": str(short_tmp)})
    await process.stdout.readline()
    processes = descendants(process.pid)
    assert len(processes) >= 4
    process.kill()
    await until(lambda: all(map(is_gone, processes)) and not list(short_tmp.glob("hostbridge-*")))
    await process.wait()


@pytest.mark.slow
async def test_a_broken_configuration_is_what_every_request_reports(tmp_path):
    (tmp_path / "config.toml").write_text("[agents]\nmax_dept = 3")
    code = "try: await host.describe()\nexcept HostError as error: print(error.code, error)"
    (text,) = printed(await NotebookClient(notebook(code)).async_execute())
    assert "config_error" in text
    assert "agents.max_dept: no such setting" in text


@pytest.mark.slow
async def test_an_approval_is_asked_on_stdin_while_the_cell_waits_or_blocks(frontend):
    assert await frontend.run("await host.mail.send(to='a@example.org')", answer="y") == "'sent'"
    assert "mail.send\n  to = 'a@example.org'" in frontend.prompts[0]
    assert await frontend.run("host_request_sync('mail.send', {'to': 'b'})", answer=" Yes ") == "'sent'"
    assert "rejected" in await frontend.run("host_request_sync('mail.send', {'to': 'b'})", answer="")
    assert "'sent'" in await frontend.run("%%sandbox\nawait host.mail.send(to='c\\nApprove?')", answer="y")
    assert frontend.prompts[0].startswith("Sandboxed code asks to call mail.send\n  to = 'c\\nApprove?'")
    assert "there is nobody to ask" in await frontend.run("await host.mail.send(to='d')")
    assert await frontend.run("input('name? ')", answer="Ada") == "'Ada'"


@pytest.mark.slow
async def test_completion_and_help_know_the_handlers(frontend):
    await frontend.run("await host.math.add(a=1)")
    client = frontend.client
    matches = (await client.complete("host.slow.", reply=True, timeout=30))["content"]["matches"]
    assert {match.rpartition(".")[2] for match in matches} == {"limited", "read", "write"}
    shown = (await client.inspect("host.math.add", reply=True, timeout=30))["content"]["data"]["text/plain"]
    assert "host.math.add(a: int, b: int = 0) -> int" in shown
    assert "Add two integers." in shown


@pytest.mark.slow
async def test_widgets_pip_and_the_debugger_work_as_in_ipykernel(frontend):
    client = frontend.client
    await client.execute_interactive("import ipywidgets; slider = ipywidgets.IntSlider()", timeout=60)
    update = {"method": "update", "state": {"value": 7}, "buffer_paths": []}
    comm_id = (await frontend.run("print(slider.model_id)")).strip()
    client.shell_channel.send(client.session.msg("comm_msg", {"comm_id": comm_id, "data": update}))
    assert await frontend.run("slider.value") == "7"
    assert "pip " in await frontend.run("%pip --version")
    request = {"seq": 1, "type": "request", "command": "initialize", "arguments": {"adapterID": "test"}}
    client.control_channel.send(client.session.msg("debug_request", request))
    assert (await client.get_control_msg(timeout=60))["content"]["success"]


@pytest.mark.parametrize("name", ["hostbridge", "registered"])
@pytest.mark.slow
async def test_requests_are_answered_when_encryption_is_required(name, tmp_path, monkeypatch):
    if name == "registered":
        await cli("install", "--prefix", tmp_path, "--name", name)
        monkeypatch.setenv("JUPYTER_PATH", str(tmp_path / "share" / "jupyter"))
    manager = AsyncKernelManager(kernel_name=name, transport_encryption="required")
    await manager.start_kernel()
    client = manager.client()
    try:
        client.start_channels()
        await client.wait_for_ready(60)
        frontend = Frontend(manager, client)
        assert await frontend.run("get_ipython().kernel.control_stream.socket.mechanism") == str(int(zmq.CURVE))
        assert await frontend.run("len(await host.echo(value=bytes(2_000_000)))") == "2000000"
        assert await frontend.run("await host.mail.send(to='a@example.org')", answer="y") == "'sent'"
    finally:
        client.stop_channels()
        await manager.shutdown_kernel(now=True)
