"""Approvals under a frontend that has only stdin, and what a Stop says about a write."""

import asyncio
import os

import pytest

from frontends import stock_frontend
from support import TOOLS, until

pytestmark = pytest.mark.slow

HANDLERS = """
import asyncio, pathlib
from hostbridge import handler

@handler("refund", approval=True, max_calls=1)
async def refund(order: int, whole: bool = True) -> str:
    return "refunded"

@handler("ledger.append")
async def append(begun: str) -> None:
    pathlib.Path(begun).touch()
    await asyncio.sleep(600)
"""


@pytest.fixture(scope="module")
async def frontend(guest, tmp_path_factory):
    folder = tmp_path_factory.mktemp("questions")
    (folder / "own.py").write_text(HANDLERS)
    (folder / "c.toml").write_text(f"handlers = [{TOOLS!r}, 'own.py']\nsandbox.grants = ['ledger.*']")
    async with stock_frontend(env={**os.environ, "HOSTBRIDGE_CONFIG": str(folder / "c.toml"), "PATH": "/bin"}) as one:
        await one.run("import asyncio")
        yield one


async def test_each_call_under_gather_is_asked_once_and_gets_its_own_answer(frontend):
    calls = "host.slow.read(0.01), *(host.mail.send(to=name) for name in 'abc')"
    code = f"[getattr(one, 'code', one) for one in await asyncio.gather({calls}, return_exceptions=True)][1:]"
    assert await frontend.run(code, ["y", "n", "y"]) == "['sent', 'approval_rejected', 'sent']"
    assert [prompt.splitlines()[1] for prompt in frontend.prompts] == ["  to = 'a'", "  to = 'b'", "  to = 'c'"]


async def test_defaults_are_shown_and_a_no_uses_up_no_call(frontend):
    assert "rejected" in await frontend.run("await host.refund(7)", "n")
    assert "order = 7\n  whole = True" in frontend.prompts[0]
    assert await frontend.run("await host.refund(7)", "y") == "'refunded'"
    assert "all 1 calls" in await frontend.run("await host.refund(7)", "y")


@pytest.mark.parametrize("call", ["await host.mail.send(to='a')", "host_request_sync('mail.send', {'to': 'a'})"])
async def test_a_cell_is_asked_after_a_subshells_cell_has_come_and_gone(frontend, tmp_path, call):
    client = frontend.client
    client.control_channel.send(client.session.msg("create_subshell_request", {}))
    aside = client.session.msg("execute_request", {"code": "side.set()", "silent": False, "allow_stdin": False})
    aside["header"]["subshell_id"] = (await client.get_control_msg(timeout=30))["content"]["subshell_id"]
    code = f"import threading, time\nside = threading.Event()\nopen('{tmp_path}/on', 'w').close()\nside.wait()\ntime.sleep(0.1)\n{call}"
    running = asyncio.create_task(frontend.run(code, "y"))
    await until((tmp_path / "on").exists)
    client.shell_channel.send(aside)
    assert await running == "'sent'"


@pytest.mark.parametrize("cell", ["await task", "%approvals"])
async def test_a_background_tasks_question_is_announced_and_put_under_a_later_cell(frontend, cell):
    later = "async def later():\n    await asyncio.sleep(0.2)\n    return await host.mail.send(to='late')\n"
    await frontend.run(later + "task = asyncio.create_task(later())", [])
    while (notice := await frontend.client.get_iopub_msg(timeout=30))["msg_type"] != "display_data":
        pass
    assert notice["content"]["data"] == {
        "text/plain": "Waiting for your approval: mail.send. Run %approvals to answer."
    }
    assert await frontend.run("1 + 1", []) == "2"
    await frontend.run(cell, ["y"])
    assert "to = 'late'" in frontend.prompts[0]
    assert await frontend.run("await task") == "'sent'"


async def test_an_answer_to_another_question_approves_nothing(frontend):
    client = frontend.client

    def yes_to_another():
        client.stdin_channel.send(client.session.msg("input_reply", {"value": "y"}, parent={"msg_id": "other"}))
        return "n"

    assert "rejected" in await frontend.run("await host.mail.send(to='a')", yes_to_another)


@pytest.mark.parametrize(
    "call",
    [
        "await host.ledger.append('FILE')",
        "host_request_sync('ledger.append', {'begun': 'FILE'})",
        "%%sandbox\nawait host.ledger.append('FILE')",
    ],
)
async def test_a_stop_during_a_write_says_that_its_outcome_is_unknown(frontend, tmp_path, call):
    running = asyncio.create_task(frontend.run(call.replace("FILE", str(tmp_path / "begun"))))
    await until((tmp_path / "begun").exists)
    await frontend.manager.interrupt_kernel()
    assert "Stopped. ledger.append had begun to write, and the outcome is unknown" in await running


async def test_a_stop_during_a_read_or_before_a_yes_speaks_of_no_write(frontend):
    client = frontend.client
    client.execute("await asyncio.gather(host.slow.read(600), host.mail.send(to='a'))", stop_on_error=False)
    await client.get_stdin_msg(timeout=30)
    await frontend.manager.interrupt_kernel()
    while (error := await client.get_iopub_msg(timeout=30))["msg_type"] != "error":
        pass
    assert error["content"]["traceback"] == ["Stopped."]


async def test_the_hosts_own_requests_and_its_command_need_no_prefix(frontend):
    assert await frontend.run("(await host.status()) == (await host.host.status())") == "True"
    assert await frontend.run("sorted({'status', 'reload', 'host'} & set(dir(host)))") == "['reload', 'status']"
    assert "Usage: hostbridge" in await frontend.run("!hostbridge --help")
