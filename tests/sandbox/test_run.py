"""The life of a Run: admission, binding, the broker, the response, observation and cleanup."""

import asyncio
import json
import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import tools
from hostbridge import Sandbox, handler
from hostbridge.sandbox.wasm import artifact
from model_server import ModelServer
from support import is_gone, until, value

BOMB = {"$defs": {"0": {"type": "string"}}, "$ref": "#/$defs/40"}
BOMB["$defs"] |= {str(n): {"anyOf": [{"$ref": f"#/$defs/{n - 1}"}] * 2} for n in range(1, 41)}


def nested(depth):
    item = []
    for _ in range(depth):
        item = [item]
    return item


def outcomes(response):
    return [(receipt.capability, receipt.outcome, receipt.dispatched) for receipt in response.receipts]


@pytest.mark.parametrize(
    ("request_", "message"),
    [
        (b'{"code": "1", "code": "2"}', "duplicate key"),
        (b'{"code": "1", "inputs": {"a": [{"b": 1, "b": 2}]}}', "duplicate key"),
        (b'{"code": "1"} {}', "trailing"),
        (b'{"code": "1", "inputs": NaN}', "not valid JSON"),
        (b'{"code": "1", "inputs": 1e999}', "inf"),
        (b'{"code": "1", "inputs": ' + b"[" * 100_000, "recursion limit"),
        ('{"code": "1"}'.encode("utf-16"), "not UTF-8"),
        (b"", "not valid JSON"),
        (b"[]", "is an object"),
        ({}, 'missing field "code"'),
        ({"code": 1}, "code: Input should be a valid string"),
        ({"code": "1", "grants": ["mail.send"]}, 'unknown field "grants"'),
        ({"code": "1", "timeout_s": 999}, 'unknown field "timeout_s"'),
        ({"code": "1", "requirements": ["root"]}, "requirements.0"),
        ({"code": "1", "inputs": {"a": {1}}}, "inputs['a'] is of type set"),
        ({"code": "1", "inputs": nested(300)}, "nested more than 200"),
        ({"code": "1", "inputs": nested(100_000)}, "nested more than 200"),
        ({"code": "1", "inputs": "x" * (65 << 20)}, "max_request_mb"),
        ({"code": "1", "output_schema": {"type": "integr"}}, "output_schema is not usable"),
        ({"code": "1", "output_schema": {"$ref": Path(__file__).as_uri()}}, "only to its own parts"),
    ],
    ids=lambda item: repr(item)[:40] if isinstance(item, str | bytes) else "",
)
@pytest.mark.slow
async def test_a_bad_request_is_rejected_before_any_guest(sandbox, request_, message):
    response = await sandbox.submit(request_)
    assert (response.status, response.started, response.effects) == ("rejected", False, "not_started")
    assert response.execution_ref is None
    assert message in response.error.message


async def test_an_unmet_requirement_is_unsupported(sandbox):
    response = await sandbox.run("await host.slow.write(0)", requirements=["shell", "daemon"], run_id="mine")
    assert (response.status, response.started, response.run_id, tools.seen) == ("unsupported", False, "mine", [])
    assert "daemon, shell" in response.error.message


async def test_a_schema_fetches_nothing(sandbox):
    async with ModelServer() as server:
        response = await sandbox.run("1", output_schema={"$ref": f"{server.url}/schema.json"})
        assert (response.status, server.connections) == ("rejected", 0)


@pytest.mark.parametrize(
    ("schema", "code", "outcome"),
    [
        (BOMB, "1", "invalid_result"),
        ({"pattern": r"^(a+)+\1$"}, "'a' * 60 + 'b'", "invalid_result"),
        ({"$ref": "#", "type": "string"}, "1", "invalid_result"),
    ],
)
@pytest.mark.slow
async def test_a_schema_cannot_spin_or_crash_the_host(sandbox, schema, code, outcome):
    response = await asyncio.wait_for(sandbox.run(code, output_schema=schema), 60)
    assert (response.result, response.error.code) == (None, outcome)
    assert (await sandbox.run("1", output_schema={"type": "integer"})).status == "ok"


async def test_a_file_with_a_bom_and_crlf_reads_like_a_clean_one(sandbox):
    request = json.dumps({"code": "inputs['é']", "inputs": {"é": 2**70}}, indent=1, ensure_ascii=False)
    assert (await sandbox.submit(request.replace("\n", "\r\n").encode("utf-8-sig"))).result == 2**70


@pytest.mark.slow
async def test_tens_of_megabytes_of_inputs_are_admitted(sandbox):
    inputs = {"text": "é" * 3_000_000, "data": bytes(20_000_000), "rows": [{"n": n} for n in range(200_000)]}
    response = await sandbox.run("[len(item) for item in inputs.values()]", inputs=inputs)
    assert response.result == [3_000_000, 20_000_000, 200_000]


async def test_the_host_checks_the_output_schema(sandbox):
    schema = {"type": "object", "properties": {"n": {"type": "integer", "maximum": 2**70}}}
    assert (await sandbox.run("{'n': 2**70}", output_schema=schema)).status == "ok"
    response = await sandbox.run("{'n': 2**70 + 1}", output_schema=schema)
    assert (response.status, response.error.code, response.result) == ("error", "invalid_result", None)
    assert "['n']" in response.error.message


@pytest.mark.parametrize("damage", ["flip", "remove", "add", "manifest"])
@pytest.mark.slow
def test_a_damaged_artifact_fails_verification(guest, tmp_path, damage):
    source = artifact.locate(Path(os.environ["HOSTBRIDGE_CACHE"]), [])
    copy = Path(shutil.copytree(source, tmp_path / source.name))
    assert artifact.verify(copy)
    if damage == "flip":
        with (copy / artifact.COMPILED).open("r+b") as file:
            file.seek(10_000_000)
            file.write(b"damage")
    elif damage == "remove":
        (copy / "root" / "python").unlink()
    elif damage == "add":
        (copy / "root" / "packages" / "planted.py").touch()
    else:
        (copy / artifact.MANIFEST).write_text("{")
    assert artifact.verify(copy) is None


@pytest.mark.slow
async def test_only_granted_handlers_can_be_called(session):
    code = """
codes = []
for name in ('math.add', 'mail.send', 'no.such', 'sandbox.run', 'rlm.llm'):
    try:
        codes.append(await host_request(name, {'a': 1}))
    except HostError as error:
        codes.append(error.code)
codes, sorted((await host.describe())['types'])
"""
    response = await value(session, f"await host.sandbox.run(code={code!r})")
    assert response["result"] == [[1, "denied", "not_available", "denied", "denied"], ["host.describe", "math.add"]]
    assert [receipt["outcome"] for receipt in response["receipts"]] == ["ok", *["denied"] * 4, "ok"]


async def test_a_bad_request_from_a_cell_is_a_response_too(session):
    assert (await value(session, "await host.sandbox.run(code='1', mounts=['/'])"))["status"] == "rejected"


async def test_the_plan_is_named_by_its_hash_and_receipts_by_their_digests(sandbox):
    code = "[await host.math.add(a=n) for n in (1, 1, 2)], (await host.whoami())['run']"
    first, second = await sandbox.run(code, run_id="r1"), await sandbox.run("1")
    assert first.result == [[1, 1, 2], "r1"]
    assert first.plan_sha256 == second.plan_sha256
    same, again, other = [(receipt.arguments_sha256, receipt.result_sha256) for receipt in first.receipts[:3]]
    assert same == again != other
    async with Sandbox([tools.add]) as narrower:
        assert (await narrower.run("1")).plan_sha256 != first.plan_sha256


@pytest.mark.slow
async def test_budgets_hold_in_total_and_per_capability(guest):
    code = """
import asyncio
calls = [host.rationed() for _ in range(4)] + [host.math.add(a=1) for _ in range(4)]
[getattr(outcome, 'code', 'ok') for outcome in await asyncio.gather(*calls, return_exceptions=True)]
"""
    async with Sandbox([tools], max_calls=5) as sandbox:
        for _ in range(2):
            assert (await sandbox.run(code)).result == ["ok"] * 2 + ["budget_exceeded"] * 2 + ["ok"] * 3 + [
                "budget_exceeded"
            ]
        flood = await sandbox.run("while True:\n try: await host.math.add(a=1)\n except HostError: pass")
        assert (flood.status, flood.error.code) == ("error", "budget_exceeded")


@pytest.mark.slow
async def test_a_repeated_call_id_is_not_dispatched_again(sandbox):
    code = """
import time, wit_world
from hostbridge_protocol import packets
call = packets.encode(packets.CALL, 7, b'{"type": "slow.write", "payload": {"seconds": 0}}').decode('latin-1')
for _ in range(2):
    wit_world.send(call)
    time.sleep(0.1)
"""
    response = await sandbox.run(code)
    assert outcomes(response) == [("slow.write", "ok", True), ("slow.write", "denied", False)]
    assert tools.seen == ["started ", "finished "]


@pytest.mark.parametrize(
    ("answer", "delay", "code"),
    [(True, 0, None), (False, 0, "approval_rejected"), ("no", 0, "approval_rejected"), (True, 60, "approval_expired")],
)
@pytest.mark.slow
async def test_an_approval_is_a_lease(guest, answer, delay, code):
    asked = []

    async def approver(request):
        asked.append((request.type, request.arguments))
        await asyncio.sleep(delay)
        return answer

    async with Sandbox([tools], approver, approval_expires_s=0.3) as sandbox:
        response = await sandbox.run("await host.mail.send(to='ada')")
    assert asked == [("mail.send", {"to": "ada"})]
    assert (response.error and response.error.code) == code
    assert response.effects == ("not_started" if code else "settled")
    assert outcomes(response) == [("mail.send", "denied" if code else "ok", not code)]
    assert tools.seen == ([] if code else ["mailed ada"])


async def test_a_yes_that_comes_after_the_runs_end_dispatches_nothing(guest):
    async def approver(request):
        sandbox.cancel(request.run_id)
        try:
            await asyncio.sleep(60)
        except asyncio.CancelledError:
            return True

    async with Sandbox([tools], approver) as sandbox:
        response = await sandbox.run("await host.mail.send(to='ada')")
        await asyncio.sleep(0.05)
    assert (response.status, response.effects, tools.seen) == ("cancelled", "not_started", [])
    assert outcomes(response) == [("mail.send", "denied", False)]


@pytest.mark.slow
async def test_waiting_for_a_person_is_free_but_spinning_meanwhile_is_not(guest):
    async def approver(request):
        await asyncio.sleep(1.5 if request.arguments["to"] == "soon" else 600)
        return True

    async with Sandbox([tools], approver, timeout_s=1) as sandbox:
        assert (await sandbox.run("await host.mail.send(to='soon')")).result == "sent"
        spin = (
            "import asyncio\nasyncio.create_task(host.mail.send(to='never'))\nawait asyncio.sleep(0)\nwhile True: pass"
        )
        assert (await sandbox.run(spin)).status == "timeout"


@pytest.mark.parametrize("code", ["import time; time.sleep(600)", "10**10**8", "while True: pass"])
@pytest.mark.slow
async def test_a_timeout_keeps_output_and_receipts_and_the_next_run_works(guest, code):
    async with Sandbox([tools], timeout_s=1) as sandbox:
        response = await sandbox.run(f"print('so far', end='')\nawait host.slow.write(0)\n{code}")
        assert (response.status, response.stdout, response.effects) == ("timeout", "so far", "settled")
        assert outcomes(response) == [("slow.write", "ok", True)]
        assert is_gone(response.execution_ref["worker_pid"])
        assert (await sandbox.run("41 + 1")).result == 42


@pytest.mark.parametrize(
    ("name", "outcome", "effects"), [("write", "ambiguous", "ambiguous"), ("read", "error", "not_started")]
)
@pytest.mark.slow
async def test_a_handler_cut_off_is_ambiguous_only_if_it_writes(guest, name, outcome, effects):
    async with Sandbox([tools], timeout_s=1) as sandbox:
        response = await sandbox.run(f"await host.slow.{name}(600)")
    assert (response.status, response.effects) == ("timeout", effects)
    assert outcomes(response)[-1] == (f"slow.{name}", outcome, True)
    assert tools.seen == ["started ", "cancelled "]


async def test_a_handlers_exception_is_a_host_error_that_the_guest_can_catch(sandbox):
    response = await sandbox.run(
        "try: await host.fail.unexpectedly()\nexcept HostError as e: result = e.code, e.effects"
    )
    assert (response.status, response.result, response.effects) == ("ok", ["handler_error", "ambiguous"], "ambiguous")


@pytest.mark.slow
async def test_a_write_that_the_guest_left_behind_is_seen_to_its_end(sandbox):
    code = "import asyncio\nasyncio.create_task(host.slow.write(seconds=0.3))\nawait asyncio.sleep(0.05)"
    response = await sandbox.run(code)
    assert (response.status, response.effects, tools.seen) == ("ok", "settled", ["started ", "finished "])


async def test_a_lost_worker_fails_the_run_once_and_keeps_its_receipts(guest):
    @handler("kill")
    async def kill():
        tools.seen.append("kill")
        os.kill(worker, signal.SIGKILL)
        await asyncio.sleep(600)

    async with Sandbox([kill]) as sandbox:
        worker = (await sandbox.run("1")).execution_ref["worker_pid"]  # the longest idle takes the next Run
        response = await sandbox.run("await host.kill()")
        assert (response.status, response.error.code, response.effects) == ("failed", "worker_lost", "ambiguous")
        assert (outcomes(response), tools.seen) == ([("kill", "ambiguous", True)], ["kill"])
        assert (await sandbox.run("1")).status == "ok"


async def test_a_trap_is_failed(sandbox):
    response = await sandbox.run("import os\nprint('before')\nos.abort()")
    assert (response.status, response.error.code, response.stdout) == ("failed", "trap", "before\n")


FORGE = """
import sys
from hostbridge_protocol import values
sys.modules['hostbridge_guest.app'].interpreter._finish = lambda: ({}, [])
"""


@pytest.mark.parametrize(
    "report",
    [
        b'{"result": 1, "status": "ok"}',
        b'{"result": 1, "receipts": []}',
        b'{"result": 1, "plan_sha256": "x"}',
        b'{"error": {"code": "x", "message": "", "type": "", "traceback": "", "effects": "settled"}}',
        b'{"result": 1e999}',
        b'{"result": 1, "buffer_paths": [["result"]]}',
        b"not json",
        b"[" * 100_000,
    ],
    ids=lambda report: repr(report[:40]),
)
async def test_a_guest_cannot_supply_trusted_fields(sandbox, report):
    response = await sandbox.run(FORGE.replace("{}", repr(report)))
    assert (response.status, response.result) == ("error", None)


@pytest.mark.parametrize(
    "packet", ["packets.encode(packets.RETURNED, 0, b'{\"result\": 1}')", "b'short'", "b'\\xff' * 99"]
)
async def test_a_guest_cannot_speak_as_its_worker(sandbox, packet):
    code = f"import wit_world\nfrom hostbridge_protocol import packets\nwit_world.send(({packet}).decode('latin-1'))"
    assert (await sandbox.run(code)).error.code == "trap"


async def test_an_oversized_result_is_refused(guest):
    async with Sandbox(max_result_mb=1) as sandbox:
        response = await sandbox.run("'x' * 2_000_000")
        assert (response.status, response.error.code) == ("error", "too_large")


async def test_cancelling_the_task_ends_the_guest_and_raises(sandbox):
    running = asyncio.create_task(sandbox.run("await host.slow.write(600)"))
    await until(lambda: tools.seen)
    running.cancel()
    with pytest.raises(asyncio.CancelledError):
        await running
    assert tools.seen == ["started ", "cancelled "]


async def test_a_plain_thread_cancels_a_run_without_waiting_for_the_loop(sandbox):
    running = asyncio.create_task(sandbox.run("await host.slow.read(600)", run_id="doomed"))
    await until(lambda: tools.seen)
    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(sandbox.cancel, "doomed").result(timeout=10) == 1
    assert (await running).status == "cancelled"


async def test_closing_the_sandbox_answers_its_runs(guest):
    async with Sandbox([tools]) as sandbox:
        running = asyncio.create_task(sandbox.run("await host.slow.read(600)"))
        await until(lambda: tools.seen)
    assert (await running).status == "cancelled"


@pytest.mark.slow
async def test_runs_from_several_threads_and_loops_are_independent(sandbox):
    async def some(base):
        async with Sandbox() as own:
            responses = await asyncio.gather(
                *((own, sandbox)[n % 2].run(f"print({base}); 12 // {n}") for n in range(12))
            )
        return [(response.stdout, response.result or response.error.type) for response in responses]

    results = await asyncio.gather(*(asyncio.to_thread(asyncio.run, some(base)) for base in range(3)))
    for base, result in enumerate(results):
        assert result == [(f"{base}\n", 12 // n if n else "ZeroDivisionError") for n in range(12)]


async def test_the_event_log_is_ordered(guest):
    async with Sandbox([tools], observation="required") as sandbox:
        response = await sandbox.run("await host.math.add(a=1)")
    events = [json.loads(line) for line in Path(response.execution_ref["event_log"]).read_text().splitlines()]
    assert [event["seq"] for event in events] == list(range(len(events)))
    names = "admitted bound started call_dispatching call_settled responded closed ended"
    assert [event["event"] for event in events] == names.split()


@pytest.mark.parametrize(("mode", "status"), [("off", "ok"), ("best_effort", "ok"), ("required", "failed")])
async def test_an_unwritable_log_stops_only_a_run_that_requires_it(guest, tmp_path, monkeypatch, mode, status):
    monkeypatch.setenv("HOSTBRIDGE_HOME", str(tmp_path))
    (tmp_path / "runs").touch()
    async with Sandbox(observation=mode) as sandbox:
        response = await sandbox.run("1")
    assert (response.status, response.started) == (status, status == "ok")
    assert response.execution_ref.get("event_log_complete") == (None if mode == "off" else False)


@pytest.mark.parametrize(("event", "result", "ran"), [("call_dispatching", None, False), ("ended", "", True)])
async def test_a_log_that_fills_the_disk_midway_fails_the_run(guest, monkeypatch, event, result, ran):
    write = os.write

    def full(fd, data):
        if f'"event": "{event}"'.encode() in data:
            raise OSError(28, "No space left on device")
        return write(fd, data)

    monkeypatch.setattr(os, "write", full)
    async with Sandbox([tools], observation="required") as sandbox:
        response = await sandbox.run("await host.slow.write(seconds=0)")
    assert (response.status, response.error.code, response.result) == ("failed", "evidence_failed", result)
    assert bool(tools.seen) == ran


async def test_a_failed_close_is_never_ok_but_keeps_the_result(guest, tmp_path, monkeypatch):
    def refuse(folder):
        raise OSError(5, "Input/output error")

    async with Sandbox(workspace={"publish_to": tmp_path}) as sandbox:
        with monkeypatch.context() as patch:
            patch.setattr("hostbridge.sandbox.link.remove_tree", refuse)
            response = await sandbox.run("open('a', 'w').close(); 42")
    assert (response.status, response.error.code, response.cleanup) == ("failed", "cleanup_failed", "failed")
    assert (response.result, response.workspace.published, list(tmp_path.iterdir())) == (42, False, [])
