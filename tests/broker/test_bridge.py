"""Requests from a real kernel's cells to handlers and back."""

import asyncio

import pytest

import tools
from hostbridge import ConfigError, Context, Session, handler
from support import failure, until, value


@pytest.mark.parametrize(
    "call",
    [
        "await host_request('math.add', {'a': 1, 'b': 2})",
        "host_request_sync('math.add', {'a': 1, 'b': 2})",
        "await host.math.add(a=1, b=2)",
        "await host.math.add(1, 2)",
        "await rlm.host_request('math.add', {'a': 3})",
        "from rlm import host_request as imported\nawait imported('math.add', {'a': 3})",
        "await asyncio.to_thread(host_request_sync, 'math.add', {'a': 3})",
        "await asyncio.to_thread(asyncio.run, host.math.add(a=3))",
    ],
)
async def test_every_way_of_calling_gives_the_result(session, call):
    assert await value(session, call) == 3


@pytest.mark.parametrize(
    "literal",
    [
        "2**64 + 1",
        "-(10**4000)",
        "'naïve \\0 \\U0001f600'",
        "{'status': 'x', 'type': 'goal.get', 'state': 'running', 'buffer_paths': [['a']]}",
        "{'a': [b'\\x00\\xff', {'b': b''}], 'c': 0.1}",
        "bytes(range(256)) * 40_000",
    ],
)
async def test_values_arrive_unchanged(session, literal):
    assert await value(session, f"sent = {literal}\nawait host.echo(value=sent) == sent") is True


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ("host_request_sync('')", "non-empty str"),
        ("host_request_sync('echo', [1])", "payload must be a dict"),
        ("host_request_sync('echo', {}, 'soon')", "timeout must be"),
        ("host_request_sync('echo', {'value': [0, float('nan')]})", "payload['value'][1] is the float nan"),
        ("host_request_sync('echo', {'value': {'a': {1}}})", "payload['value']['a'] is of type set"),
        ("loop = []; loop.append(loop); host_request_sync('echo', {'value': loop})", "circular"),
    ],
)
async def test_a_malformed_call_is_a_type_error(session, call, message):
    caught = await value(session, f"try:\n    {call}\nexcept TypeError as error:\n    caught = str(error)\ncaught")
    assert message in caught


@pytest.mark.parametrize(
    ("call", "code", "effects", "message"),
    [
        (
            "host.no.such()",
            "not_available",
            "not_started",
            'host request type "no.such" is not available in this session',
        ),
        ("host.math.add(a='1')", "invalid_arguments", "not_started", "a: Input should be a valid integer"),
        ("host.math.add(a=1, c=2)", "invalid_arguments", "not_started", 'unknown field "c"'),
        ("host.math.add()", "invalid_arguments", "not_started", 'missing field "a"'),
        ("host.fail.result(kind='list')", "invalid_result", "not_started", "valid dictionary"),
        ("host.fail.result(kind='set')", "invalid_result", "not_started", "result['x'] is of type set"),
        ("host.fail.result(kind='nan')", "invalid_result", "not_started", "result['x'][0] is the float nan"),
        ("host.fail.unexpectedly()", "handler_error", "ambiguous", "KeyError: 'boom'"),
        ("host.fail.politely()", "not_found", "settled", "no such order"),
        ("host.slow.limited()", "timeout", "ambiguous", "within 0.2 s"),
        ("host.mail.send(to='x')", "approval_rejected", "not_started", "nobody to ask"),
        ("host_request('slow.read', {'seconds': 60}, timeout=0.1)", "timeout", "not_started", "within 0.1 s"),
        ("host_request('slow.write', {'seconds': 60}, timeout=0.1)", "timeout", "ambiguous", "within 0.1 s"),
    ],
)
@pytest.mark.slow
async def test_a_failure_has_a_code_and_says_whether_a_retry_is_safe(session, call, code, effects, message):
    caught = await failure(session, f"await {call}")
    assert caught[:2] == (code, effects)
    assert message in caught[2]


async def test_models_dates_and_bytes_mix_in_one_payload(session):
    sent = {"name": "a", "day": "2026-01-02", "data": b"\xff"}
    assert await value(session, f"await host.upload(file={sent})") == sent
    for wrong in ({"name": b"a"}, {"day": 5}, {"extra": 1}):
        code, _, message = await failure(session, f"await host.upload(file={sent | wrong})")
        assert code == "invalid_arguments"
        assert f"file.{next(iter(wrong))}" in message


async def test_an_error_shows_the_cells_lines_and_not_the_bridges(session):
    cell = await session.execute("def f():\n    host_request_sync('no.such')\nf()")
    assert cell.error.type == "HostError"
    assert "host_request_sync('no.such')" in cell.error.traceback
    assert "requests.py" not in cell.error.traceback


@pytest.mark.parametrize("call", ["await host_request", "host_request_sync"])
async def test_events_come_in_order_before_the_reply(session, call):
    code = f"events = []\nreply = {call}('count', {{'to': 50}}, on_event=events.append)\n[e['number'] for e in events], reply"
    assert await value(session, code) == (list(range(50)), "counted")


async def test_a_timeout_or_a_cancelled_task_cancels_the_handler(session):
    await failure(session, "host_request_sync('slow.read', {'seconds': 60, 'tag': 'a'}, 0.1)")
    await value(session, "task = asyncio.create_task(host.slow.read(60, 'b')); await asyncio.sleep(0.2); task.cancel()")
    await until(lambda: {"cancelled a", "cancelled b"} <= set(tools.seen))


@pytest.mark.parametrize(
    "waiting",
    [
        "await host.slow.read(60, 'own')",
        "host_request_sync('slow.read', {'seconds': 60, 'tag': 'own'})",
        "await asyncio.sleep(0); host_request_sync('slow.read', {'seconds': 60, 'tag': 'own'})",
        "async def f(): host_request_sync('slow.read', {'seconds': 60, 'tag': 'own'})\nawait asyncio.gather(f())",
    ],
)
@pytest.mark.slow
async def test_an_interrupt_cancels_the_cells_request_and_no_other(session, waiting):
    await value(session, "background = asyncio.create_task(host.slow.read(0.5, 'other')); await asyncio.sleep(0.01)")
    running = asyncio.create_task(session.execute(waiting))
    await until(lambda: "started own" in tools.seen)
    await session.interrupt()
    cell = await running
    assert (cell.status, cell.lost_state) == ("interrupted", False)
    await until(lambda: "cancelled own" in tools.seen)
    assert await value(session, "await background") == "other"


async def test_a_task_is_attributed_to_the_cell_that_made_it(session):
    first = "go = asyncio.Event()\nasync def later():\n    await go.wait()\n    return await host.whoami()\n"
    first += "task = asyncio.create_task(later())"
    await value(session, first)
    assert (await value(session, "go.set()\nawait task"))["source"] == first


async def test_a_bare_thread_is_attributed_to_the_active_cell(session):
    code = "got = []\nt = threading.Thread(target=lambda: got.append(host_request_sync('whoami')))\nt.start(); t.join(); got"
    assert (await value(session, code))[0]["source"] == code


async def test_a_forked_child_is_refused_and_the_kernel_goes_on(session):
    code = """
import os
if (pid := os.fork()) == 0:
    try:
        host_request_sync('math.add', {'a': 1})
    except HostError as error:
        os._exit(7 if error.code == 'host_gone' else 1)
os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), host_request_sync('math.add', {'a': 1})
"""
    assert await value(session, code) == (7, 1)


@pytest.mark.slow
async def test_none_of_twenty_thousand_concurrent_requests_is_lost(session):
    code = "await asyncio.gather(*(host.math.add(a=n, b=1) for n in range(20_000))) == list(range(1, 20_001))"
    assert await value(session, code) is True


async def test_a_request_does_not_close_an_open_figure(session):
    code = "import matplotlib.pyplot as plt\nplt.plot([1, 2])\nawait host.math.add(a=1)\nplt.plot([2, 1])\n"
    cell = await session.execute(f"{code}len(plt.gca().lines)")
    assert cell.text == "2"
    assert sum("image/png" in output.get("data", {}) for output in cell.outputs) == 1


async def test_stubs_and_describe_show_the_real_signature(session):
    assert (
        await value(session, "import inspect; str(inspect.signature(host.math.add))") == "(a: int, b: int = 0) -> int"
    )
    assert await value(session, "dir(host.slow)") == ["limited", "read", "write"]
    entry = await value(session, "(await host_request('host.describe'))['types']['math.add']")
    assert (entry["description"], entry["effect"]) == ("Add two integers.", "pure")
    assert (entry["input_schema"]["required"], entry["output_schema"]) == (["a"], {"type": "integer"})


@pytest.mark.slow
async def test_closing_waits_for_a_short_request_and_cancels_a_long_one():
    async with Session([tools]) as session:
        code = "import asyncio\ntasks = [asyncio.create_task(host.slow.write(s, str(s))) for s in (1, 60)]"
        await session.execute(code)
        await until(lambda: len(tools.seen) == 2)
    assert tools.seen[2:] == ["finished 1", "cancelled 60"]


@pytest.mark.slow
async def test_a_handler_that_ignores_its_cancellation_holds_up_nobody(open_session):
    release = asyncio.Event()

    @handler("stubborn", timeout_s=0.1)
    async def stubborn():
        try:
            await asyncio.sleep(60)
        finally:
            await release.wait()

    session = await open_session([stubborn])
    assert (await failure(session, "await host.stubborn()"))[:2] == ("timeout", "ambiguous")
    release.set()


@pytest.mark.slow
async def test_a_handlers_wait_does_not_count_and_it_can_call_another(open_session):
    @handler("patient", timeout_s=0.2)
    async def patient(ctx: Context):
        with ctx.waiting():
            await asyncio.sleep(0.5)
        return await ctx.request("math.add", {"a": 2, "b": 3})

    assert await value(await open_session([patient, tools]), "await host.patient()") == 5


@pytest.mark.slow
async def test_a_key_in_an_error_is_redacted(open_session, monkeypatch):
    monkeypatch.setenv("SOME_API_KEY", "sk-very-secret-value")

    @handler("leak")
    async def leak():
        raise ValueError("401 for sk-very-secret-value")

    assert "401 for [redacted]" in (await failure(await open_session([leak]), "await host.leak()"))[2]


def test_a_table_that_cannot_work_is_refused_at_once():
    class Opaque: ...

    @handler("opaque")
    def opaque(thing: Opaque): ...

    for handlers, message in (
        ([opaque], "cannot use the annotations"),
        ([tools, handler("echo")(lambda: 0)], "two handlers"),
        ([handler("rlm.run")(lambda: 0)], "built-in"),
        (["missing.py"], "cannot load"),
        ([len], "has no handler"),
    ):
        with pytest.raises(ConfigError, match=message):
            Session(handlers)
