"""What a frontend is sent while a cell waits for agents or models, and after Stop. The model is scripted."""

import asyncio
import contextlib
import json
import os
import re
import signal

import psutil
import pytest
from jupyter_client import AsyncKernelManager

from model_server import ModelServer, Refuse, Say

pytestmark = pytest.mark.slow

FIGURE = "display(__import__('PIL.Image').Image.new('RGB', (9, 9)))"
FOREVER = "print('begun', flush=True); __import__('time').sleep(600)"


async def script(asked):
    """A task is its replies as JSON, and a plain call's prompt is one word."""
    if "refused" in asked.task.rpartition("]")[2]:
        return Refuse(400, "the scripted cause")
    if asked.task.startswith("never"):
        await asyncio.sleep(600)
    if not asked.task.startswith("["):
        return Say("fine")
    replies, _ = json.JSONDecoder().raw_decode(asked.task)
    return Say(**replies[min(asked.step, len(replies) - 1)])


def task(*replies):
    return json.dumps([{"code": reply} if isinstance(reply, str) else reply for reply in replies])


class Cell:
    """Its outputs, as a notebook keeps them."""

    def __init__(self, client, code):
        self.client, self.id = client, client.execute(code, stop_on_error=False)
        self.outputs, self.messages, self.idle = {}, [], False

    @property
    def text(self):
        return "\n".join(data["text/plain"] for data in self.outputs.values())

    @property
    def html(self):
        return "".join(data.get("text/html", "") for data in self.outputs.values())

    async def until(self, text=None):
        while not self.idle and (text is None or text not in self.text):
            message = await self.client.get_iopub_msg(timeout=60)
            kind, content = message["msg_type"], message["content"]
            if message["parent_header"].get("msg_id") != self.id:
                continue
            self.idle = content.get("execution_state") == "idle"
            if kind not in ("status", "execute_input"):
                data = content.get("data") or {"text/plain": content.get("text") or "\n".join(content["traceback"])}
                self.outputs[content.get("transient", {}).get("display_id", len(self.messages))] = data
                self.messages.append((kind, data))
        assert text is None or text in self.text
        return self

    @property
    def errors(self):
        return [data["text/plain"] for kind, data in self.messages if kind == "error"]


class Notebook:
    def __init__(self, manager, client, server):
        self.manager, self.client, self.server = manager, client, server

    async def run(self, code, until=None):
        return await Cell(self.client, code).until(until)

    async def stop(self, cell):
        await self.manager.interrupt_kernel()
        await cell.until()
        while (reply := await self.client.get_shell_msg(timeout=60))["parent_header"]["msg_id"] != cell.id:
            pass
        assert reply["content"]["status"] == "error"  # so that Run All stops
        assert cell.errors == ["Stopped."]
        assert "as of" not in cell.text


@pytest.fixture(scope="module")
async def notebook(guest, tmp_path_factory):
    folder = tmp_path_factory.mktemp("displays")
    (folder / "c.toml").write_text("model = 'openai-chat:scripted'\nagents = {runtime = 'sandbox', max_turns = 60}")
    async with ModelServer(script) as server:
        manager = AsyncKernelManager(kernel_name="hostbridge")
        env = {**os.environ, **server.environment(), "HOSTBRIDGE_CONFIG": str(folder / "c.toml")}
        await manager.start_kernel(env=env, cwd=str(folder))
        client = manager.client()
        client.start_channels()
        try:
            await client.wait_for_ready(60)
            yield Notebook(manager, client, server)
        finally:
            client.stop_channels()
            await manager.shutdown_kernel(now=True)


async def calls(notebook):
    return int((await notebook.run("(await host.host.status())['usage']['calls']")).text)


async def test_a_turn_shows_steps_figures_tables_sub_agents_and_its_reply_once(notebook):
    table = "display({'text/html': '<table id=x><tr><td>Gentoo</td></tr></table>', 'text/plain': 'T'}, raw=True)"
    steps = [{"text": "First a *look*.", "code": f"print(6 * 7); {FIGURE}; {table}"}, "1 / 0"]
    child = f"await rlm.ask({task('finish(1)')!r}, name='helper', runtime='sandbox')"
    cell = await notebook.run(f"%%ask --runtime kernel\n{task(*steps, child, {'text': 'It is **so**.'})}")
    unfolded = re.sub(r"<details.*?</details>", "", cell.html, flags=re.DOTALL)
    for markup in ("<em>look</em>", "<img", "<td>Gentoo</td>", "<strong>so</strong>"):
        assert markup in unfolded
    assert "<pre" not in unfolded
    assert re.search(r"> print\(6 \* 7\).*\n  42\n.*ZeroDivisionError.*helper \(completed", cell.text, re.DOTALL)
    assert "Done · 3 steps · openai-chat:scripted · 5 calls" in cell.text
    assert cell.text.count("It is **so**.") == 1
    console = "\n".join(data["text/plain"] for kind, data in cell.messages if kind == "display_data")
    assert [console.count(text) for text in ("  42\n", "It is **so**.", "Done ·")] == [1, 1, 1]


async def test_a_long_turn_sends_each_fold_once_and_fits_the_outputs_that_jupyterlab_shows(notebook):
    steps = [f"print('output', {number})" for number in range(55)]
    cell = await notebook.run(f"%%ask\n{task(*steps, {'text': 'The end.'})}")
    assert sum(data["text/html"].count("<details") for _, data in cell.messages) == 55
    assert re.findall(r"output (\d+)", cell.text) == list(map(str, range(55)))
    assert len(cell.outputs) < 50
    assert "The end." in cell.text


async def test_a_conversations_turn_shows_its_own_steps_and_cost_beside_the_total(notebook):
    await notebook.run(f"%%chat\n{task('first = 1', {'text': 'One.'}, {'text': 'Two.'})}")
    cell = await notebook.run("%%chat\nAnd now?")
    shown = re.fullmatch(r"Two.\nDone · \S+ · 1 call · ([\d,]+) tokens .* conversation: ([\d,]+) tokens", cell.text)
    own, total = (int(number.replace(",", "")) for number in shown.groups())
    assert total > 2 * own


async def test_a_reply_streams_as_prose_and_then_code_with_no_reasoning(notebook):
    reply = {"thinking": "In private.", "text": "I will **count**.", "code": "counted = 'so far'\n" * 400}
    notebook.server.piece_delay_s = 0.02
    cell = await notebook.run(f"%%ask\n{task(reply)}", until="> counted = 'so far'")
    notebook.server.piece_delay_s = 0
    assert cell.text.startswith("I will **count**.\nStep 1 (writing)\n")
    await notebook.stop(cell)
    assert "Step 1 (not run)" in cell.text
    assert "In private" not in str(cell.messages)


async def test_a_turn_says_what_it_waits_for(notebook):
    await notebook.stop(await notebook.run("%%ask\nnever", until="Waiting for the model, as of"))
    code = task("await rlm.llm('never')")
    await notebook.stop(await notebook.run(f"%%ask\n{code}", until="Waiting for rlm.llm, as of"))


async def test_a_reply_that_was_sent_back_is_not_left_beside_the_answer(notebook):
    cell = await notebook.run(f"%%ask\n{task({'text': 'Let me check that.'}, {'text': 'Yes.'})}")
    assert cell.text.startswith("Yes.\nDone")


async def test_stop_leaves_a_turn_with_the_output_so_far_and_its_cost(notebook):
    cell = await notebook.run(f"%%ask\n{task(FOREVER)}", until="\n  begun")
    assert "Running step 1, as of" in cell.text
    await notebook.stop(cell)
    assert re.search(r"Step 1 \(interrupted\).*\n  begun\nStopped · 1 step · \S+ · 1 call", cell.text, re.DOTALL)


async def test_stop_leaves_a_map_with_its_final_state_and_what_is_kept(notebook):
    code = task(f"if context == 'slow': {FOREVER}\nfinish(1)")
    cell = await notebook.run(f"await rlm.map({code!r}, ['a', 'b', 'slow'])", until="1 running, 2 completed")
    await cell.until("if context == 'slow'")
    assert '"code"' not in cell.text
    await notebook.stop(cell)
    assert cell.text.startswith("Agents: 1 cancelled, 2 completed · 3 calls")
    assert re.search(r"\(cancelled .*\) slow", cell.text)
    assert "2 finished answers are kept. Run the cell again to pay only for the other 1." in cell.text


async def test_stop_leaves_a_blocking_batch_with_its_unconfirmed_cost(notebook):
    cell = await notebook.run("host_request_sync('rlm.llm', {'prompts': ['a', 'never'], 'fresh': True})", until="1/2")
    await notebook.stop(cell)
    assert re.match(r"Model calls: 1 cancelled · 2 calls · .* more unconfirmed", cell.text)
    assert "Run the cell again without fresh=True" in cell.text


async def test_stop_ends_all_that_its_cell_started_and_nothing_else(notebook):
    await notebook.run("earlier = await rlm.run('never', name='earlier')")
    code = "import asyncio\ncall = asyncio.create_task(rlm.llm('never'))\n"
    code += "three = [await rlm.run('never', name=f'of-three-{n}') for n in range(3)]\nawait three[0].result()"
    cell = await notebook.run(code, until="3 running")
    await cell.until("waiting for the model")
    await notebook.stop(cell)
    assert cell.text.startswith("Agents: 3 cancelled")
    after = "[one.name for one in await rlm.list_subagents() if one.status == 'running'], call.cancelled()"
    assert (await notebook.run(after)).text == "(['earlier'], True)"
    await notebook.run("await earlier.cancel()")


async def test_a_wait_that_times_out_leaves_a_true_display(notebook):
    cell = await notebook.run("import asyncio\nawait asyncio.wait_for(rlm.ask('never'), 0.6)")
    assert cell.text.startswith("Agents: 1 cancelled")


async def test_children_awaited_twice_and_single_calls_add_up_to_the_ledger(notebook):
    before = await calls(notebook)
    code = f"children = [await rlm.run({task('finish(1)')!r}) for _ in range(15)]\n"
    code += "for child in children * 2: await child.result()\nfor _ in range(3): await rlm.llm('a')"
    cell = await notebook.run(code)
    assert await calls(notebook) - before == 18
    assert cell.text.startswith("Agents: 15 completed · 18 calls")
    assert "18/18" in cell.text


async def test_failures_come_first_with_their_cause(notebook):
    items = ["fine"] * 14 + ["refused"] * 14
    cell = await notebook.run(f"_ = await rlm.map({task('finish(context)')!r}, {items}, return_exceptions=True)")
    head, bar, cause, item, *_ = cell.text.splitlines()
    assert head.startswith("Agents: 14 failed, 14 completed")
    assert bar.endswith("############xxxxxxxxxxxx] 14/28")
    assert re.match(r"14 failed: .*the scripted cause", cause)
    assert item.startswith("  item-14 ")
    assert cell.text.endswith(
        "… and 2 more\n14 finished answers are kept. Run the cell again to pay only for the other 14."
    )


async def test_a_batch_that_all_failed_has_no_green(notebook):
    cell = await notebook.run("_ = await rlm.llm(['refused'] * 5, return_exceptions=True)")
    assert re.search(r"0/5\n5 failed: .*the scripted cause", cell.text)
    assert set(re.findall(r"background:(#\w+)", cell.html)) == {"#e5534b"}


@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("await host_request('host.describe', {'a': object()})", "of type object"),
        ("%%sandbox unsendable\n1", "of type object"),
        ("%%ask unsendable\nGo.", "unsendable|context"),
        ("%%sandbox\n1 / 0", "division by zero"),
        ("%%ask\nrefused", "the scripted cause"),
    ],
)
async def test_an_error_is_one_line_and_shown_once(notebook, code, words):
    await notebook.run("unsendable = object()")
    cell = await notebook.run(code)
    (error,) = cell.errors
    assert "\n" not in error
    assert re.search(words, error)
    assert not re.search(words, cell.html)


async def test_a_type_error_of_the_persons_own_keeps_its_traceback(notebook):
    (error,) = (await notebook.run("def own(): len(1)\nown()")).errors
    assert "Traceback" in error


async def test_a_display_says_so_when_the_host_has_died(notebook):
    """The last test: its kernel has no host afterwards."""
    cell = await notebook.run("await rlm.ask('never')", until="1 running")
    hosts = psutil.Process(notebook.manager.provisioner.pid).children()
    assert hosts
    for host in hosts:
        with contextlib.suppress(psutil.NoSuchProcess):
            host.send_signal(signal.SIGKILL)
    await cell.until()
    assert "The host ended" in cell.text
    assert "as of" not in cell.text
