"""Behaviour that must not depend on where guests and kernels run.

The first test runs this file again beside a Ray cluster, where the others place everything on its nodes.
"""

import asyncio
import importlib.util
import io
import os
import signal
import sys
from pathlib import Path

import PIL.Image
import pytest

import ray_cluster
import tools
from hostbridge import Capsule, Session
from hostbridge.agents.screen import pictures
from kept import kept_in
from support import capabilities, obedient, spawn, until, value

RAY = os.environ.get("HOSTBRIDGE_TEST_RAY")
on_ray = pytest.mark.skipif(not RAY, reason="runs inside the test's own Ray cluster")
both_runtimes = pytest.mark.parametrize("runtime", ["kernel", "sandbox"])


def new_session(**sandbox):
    limits = {"grants": ["math.*", "slow.*"], "native": True, "timeout_s": 5, **sandbox}
    agents = {"grants": ["slow.*", "count"], "cell_timeout_s": 60, "imports": ["wave"]}
    return Session([tools], model=obedient(), sandbox=limits, agents=agents, cluster={"ray_address": RAY})


@pytest.fixture(scope="module")
async def placed(guest):
    async with new_session() as session:
        yield session


@pytest.mark.timeout(500)
@pytest.mark.skipif(bool(RAY), reason="this is that run")
@pytest.mark.slow
async def test_the_same_tests_pass_on_a_ray_cluster_of_two_nodes(guest):
    if not importlib.util.find_spec("ray") or not ray_cluster.is_possible():
        pytest.skip("needs the ray extra, iproute2 and user namespaces")
    process = await spawn(ray_cluster.__file__, sys.executable, "-m", "pytest", "-q", "-x", __file__)
    out, err = await process.communicate()
    assert process.returncode == 0, (out + err).decode()[-6000:]
    assert b" 1 skipped" in out


@pytest.mark.slow
async def test_without_a_cluster_nothing_imports_ray():
    script = "import sys, hostbridge; hostbridge.Session(); print('ray' in sys.modules)"
    assert (await (await spawn("-c", script)).communicate())[0] == b"False\n"


@pytest.mark.slow
async def test_a_run_has_its_inputs_output_calls_and_receipts(placed):
    code = "print('hi'); [inputs, await host.math.add(a=2**70), await host.slow.write(0, 'w')]"
    response = await placed.sandbox.run(code, inputs=b"\xff", output_schema={"type": "array"})
    assert (response.error, response.result, response.stdout) == (None, [b"\xff", 2**70, "w"], "hi\n")
    assert ([receipt.outcome for receipt in response.receipts], response.effects) == (["ok", "ok"], "settled")
    assert ("ray_node" in response.execution_ref) == bool(RAY)


@pytest.mark.parametrize(
    ("code", "status", "error", "effects"),
    [
        ("1 / 0", "error", "exception", "not_started"),
        ("await host.mail.send(to='x')", "error", "denied", "not_started"),
        ("import os; os.abort()", "failed", "trap", "not_started"),
        ("await host.slow.write(600)", "timeout", "timeout", "ambiguous"),
    ],
)
@pytest.mark.slow
async def test_a_run_ends_in_the_same_ways(placed, code, status, error, effects):
    response = await placed.sandbox.run(f"print('so far')\n{code}")
    assert (response.status, response.error.code, response.effects) == (status, error, effects)
    assert (response.stdout, response.cleanup) == ("so far\n", "done")


@pytest.mark.slow
async def test_images_streaming_and_the_native_backend(placed):
    async def source():
        yield "import sys\n"
        yield "sys.platform"

    image = await placed.sandbox.prepare("data = list(range(1000))")
    assert [(await image.run("data.pop()")).result for _ in range(4)] == [999] * 4
    assert (await placed.sandbox.run(source())).result == "wasi"
    native = await placed.sandbox.run(source(), requirements=["posix"])
    assert (native.result, native.execution_ref["process_group_gone"]) == ("linux", True)


@pytest.mark.slow
async def test_a_workspace_goes_in_and_its_changes_come_out(guest, tmp_path):
    for name in ("keep", "drop"):
        (tmp_path / name).write_text(name)
    async with new_session(workspace={"source": tmp_path}) as session:
        report = (await session.sandbox.run("import os; os.rename('drop', 'moved')")).workspace
    assert (report.added, report.deleted, Capsule(report.capsule).read("moved")) == (["moved"], ["drop"], b"drop")


@both_runtimes
@pytest.mark.slow
async def test_children_recurse_over_a_large_context(placed, runtime):
    task = "events = []; await host_request('count', {'to': 2}, on_event=events.append)\n"
    task += "finish(len(context) + len(events) + await rlm.ask('finish(context)', context=1))"
    code = f"await rlm.map({task!r}, [{runtime!r} * 1_000_000] * 6, runtime={runtime!r})"
    assert await value(placed, code) == [len(runtime) * 1_000_000 + 3] * 6


@both_runtimes
async def test_variables_files_and_images_pass_wherever_a_runtime_is(placed, runtime):
    PIL.Image.new("1", (3, 2)).save(png := io.BytesIO(), format="png")
    async with kept_in(placed, runtime) as kept:
        await kept.give(png=png.getvalue())
        await kept.run("import os\ndata = os.urandom(2 << 20); open('a.png', 'wb').write(png)")
        data = await kept.get("data")
        assert (await kept.restart()).lost == {}
        assert await kept.get("data") == data
        cell = await kept.runner.execute("from IPython.display import Image; Image('a.png')")
        assert pictures(cell) == [("image/png", png.getvalue())]


async def test_a_kernel_is_confined(placed):
    assert await placed.ask("import sys; finish('wave' in sys.modules)", runtime="kernel")  # from agents.imports
    assert await placed.ask(f"try: open({__file__!r})\nexcept PermissionError: finish('denied')") == "denied"


@on_ray
async def test_the_artifact_and_a_context_travel_once_per_node(placed):
    async def reads():
        return (await capabilities(placed)).count("context.read")

    before = await reads()
    assert await value(placed, "await rlm.map('finish(len(context))', ['y' * 6_000_000] * 8)") == [6_000_000] * 8
    assert await reads() - before == 2 * 2  # two pieces, to two nodes
    caches = [list(Path(os.environ["HOSTBRIDGE_TEST_NODES"], f"cache{n}").iterdir()) for n in range(2)]
    assert [len(entries) for entries in caches] == [1, 1]  # a build would have left its lock


@on_ray
async def test_killing_a_node_fails_only_its_own_work_and_leaves_the_ledger_right(guest):
    async with new_session(timeout_s=120) as session:
        runs = [asyncio.create_task(session.sandbox.run("await host.slow.write(15)")) for _ in range(2)]
        await until(lambda: len(tools.seen) == 2)
        task = "await host.slow.read(15); finish(context)"
        asks = [
            asyncio.create_task(session.ask(task, context=n, runtime=("kernel", "sandbox")[n // 2])) for n in range(4)
        ]
        await until(lambda: len(tools.seen) == 6)
        os.kill(int(os.environ["HOSTBRIDGE_TEST_RAYLET"]), signal.SIGKILL)
        answers = await asyncio.gather(*asks, return_exceptions=True)
        assert sorted(getattr(answer, "code", "ok") for answer in answers) == ["ok", "ok", "worker_lost", "worker_lost"]
        ends = sorted((run.status, run.effects, run.error and run.error.code) for run in await asyncio.gather(*runs))
        assert ends == [("failed", "ambiguous", "worker_lost"), ("ok", "settled", None)]
        assert sum(event.startswith("started") for event in tools.seen) == 6
        assert (session.usage.calls, session.usage.unconfirmed_tokens) == (4, 0)
        assert (await session.sandbox.run("1")).status == "ok"
