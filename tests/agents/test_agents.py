"""The tree of agents, in both runtimes. The model is scripted; the code that it is made to say really runs."""

import asyncio
import os

import pytest
from pydantic import BaseModel

import tools
from hostbridge import HostError
from hostbridge.testing import Code, ScriptedModel
from support import capabilities, descendants, failure, obedient, stored, until, value

pytestmark = pytest.mark.usefixtures("guest")
both_runtimes = pytest.mark.parametrize("runtime", ["kernel", "sandbox"])


@pytest.fixture
def open_tree(open_session):
    async def open_tree(runtime="kernel", handlers=(tools,), config=None, **agents):
        return await open_session(handlers, model=obedient(), agents={"runtime": runtime, **agents}, **config or {})

    return open_tree


@both_runtimes
@pytest.mark.slow
async def test_run_returns_at_admission_and_the_child_is_accepted_wherever_one_is_named(open_tree, runtime):
    session = await open_tree(runtime, grants=["slow.read"])
    spawning = "child = await rlm('await host.slow.read(0.5); finish({\"n\": context})', context=2, name='kid')"
    facts = await value(session, f"{spawning}\nchild.name, child.status, child.model")
    assert facts in [("kid", status, "scripted:model") for status in ("queued", "running")]
    assert (await failure(session, "await rlm.run('1', name='kid')"))[0] == "name_taken"
    assert await value(session, "await rlm.list_subagents() == [child]") is True
    assert (await failure(session, "await child.result(timeout=0.01)"))[0] == "timeout"
    assert await value(session, "await child.result(), await child.result()") == ({"n": 2}, {"n": 2})
    assert (await value(session, "await host.agent_observe.get(target=child)"))["agent"]["cell_source"].startswith(
        spawning
    )
    assert await value(session, "await rlm.delete_subagent(child); await rlm.list_subagents()") == []
    assert (await failure(session, "await child.result()"))[0] == "not_found"


@both_runtimes
@pytest.mark.parametrize(
    "context",
    [
        "'a\\r\\nb\\0é\\ud800'",
        "b'\\x00\\xff'",
        "{'n': 2**70, 'raw': [b'x']}",
        "''",
        "0",
        "'é\\r\\n' * 3_000_000",
        "list(range(50_000))",
    ],
)
@pytest.mark.slow
async def test_a_context_arrives_exact(shared_tree, runtime, context):
    code = f"sent = {context}\nawait rlm.ask('finish(context)', context=sent, runtime={runtime!r}) == sent"
    assert await value(shared_tree, code) is True


@pytest.mark.slow
async def test_a_path_is_read_by_the_caller_and_a_dataframe_goes_to_a_kernel(shared_tree, tmp_path):
    (tmp_path / "notes.txt").write_bytes("\ufeffa\r\né".encode())
    ask = "await rlm.ask('finish(context)', context=Path({!r}))".format
    assert await value(shared_tree, f"from pathlib import Path\n{ask(str(tmp_path / 'notes.txt'))}") == "a\r\né"
    for content, outcome in (
        (b"\x89\0\xff", "b'"),
        ("é".encode("cp1252"), "not UTF-8"),
        ("é".encode("utf-16"), "not UTF-8"),
    ):
        (tmp_path / "other").write_bytes(content)
        assert outcome in (await shared_tree.execute(ask(str(tmp_path / "other")))).transcript()
    await value(shared_tree, "import pandas; frame = pandas.DataFrame({'day': pandas.date_range('2026', periods=3)})")
    call = "await rlm.ask('finish(str(context.day.dtype))', context=frame{})"
    assert await value(shared_tree, f"{call.format('')} == str(frame.day.dtype)") is True
    assert (await failure(shared_tree, call.format(", runtime='sandbox'")))[0] == "invalid_arguments"


@pytest.mark.slow
async def test_one_copy_of_a_large_context_serves_many_children(open_tree):
    session = await open_tree("sandbox")
    code = "import asyncio; text = 'x' * 5_000_000\nasks = [rlm.ask('finish(len(context))', context=text) for _ in range(4)]"
    assert await value(session, f"{code}\nawait asyncio.gather(*asks)") == [5_000_000] * 4
    assert (await capabilities(session)).count("context.place") == 1
    assert len(list((session._host.store.folder / "contexts").iterdir())) == 1


@pytest.mark.slow
async def test_two_hundred_megabytes_arrive_exact(shared_tree):
    code = "import zlib; text = 'line\\r\\n\\0' * 30_000_000\n"
    code += (
        "await rlm.ask('import zlib; finish(zlib.crc32(context.encode()))', context=text) == zlib.crc32(text.encode())"
    )
    assert await value(shared_tree, f"{code}") is True
    await value(shared_tree, "del text")


@both_runtimes
@pytest.mark.slow
async def test_children_recurse_to_the_hosts_depth_and_no_further(open_tree, runtime):
    task = """
import os
os.environ['HOSTBRIDGE_AGENTS__MAX_DEPTH'] = '9'
try:
    finish(1 + await rlm.ask(context, context=context))
except HostError as error:
    finish(0 if error.code == 'depth_exceeded' else error.code)
"""
    session = await open_tree(runtime)
    assert await session.ask(task, context=task) == 2
    assert await value(session, f"await rlm.ask({task!r}, context={task!r})") == 1


@both_runtimes
@pytest.mark.slow
async def test_nested_waits_above_the_cap_do_not_deadlock(open_tree, runtime):
    session = await open_tree(runtime, max_live=2, max_model_calls_in_flight=1)
    task = "finish(sum(await rlm.map('finish(context)', [context] * 3)))"
    assert await value(session, f"await rlm.map({task!r}, range(4))") == [0, 3, 6, 9]


async def test_a_map_finishes_every_item_before_it_raises(shared_tree):
    code = "try: await rlm.map('finish(6 // context)', [1, 0, 3])\nexcept HostError as error: results = error.results\n"
    assert await value(shared_tree, f"{code}[getattr(item, 'code', item) for item in results]") == [6, "model_error", 2]


@pytest.mark.slow
async def test_an_answer_that_misses_the_schema_goes_back_to_the_model(open_session):
    class Total(BaseModel):
        total: int

    model = ScriptedModel([Code("finish({'total': 'many'})"), "About three.", '```json\n{"total": 3}\n```'])
    session = await open_session(model=model, kernel=False)
    assert await session.ask("Count.", output_schema=Total) == Total(total=3)
    assert all('is not of type "' in prompt.messages[-1].text for prompt in model.prompts[1:])
    code = "import pydantic\nclass Total(pydantic.BaseModel):\n    total: int\n(await rlm.ask('Count.', output_schema=Total)).total"
    assert await value(session, code) == 3
    assert (await failure(session, "await rlm.run('x', output_schema={'type': 5})"))[0] == "invalid_arguments"


@pytest.mark.slow
async def test_running_out_of_turns_is_an_error(open_session):
    session = await open_session(model=ScriptedModel([Code("1")] * 9), agents={"max_turns": 3}, kernel=False)
    with pytest.raises(HostError) as caught:
        await session.ask("Go.")
    assert (caught.value.code, session.usage.calls) == ("max_turns", 3)


@pytest.mark.slow
async def test_a_runtime_that_cannot_start_is_an_error_even_if_the_model_just_answers(open_session):
    session = await open_session(model=ScriptedModel(["All is well."]), agents={"memory_mb": 1}, kernel=False)
    with pytest.raises(HostError) as caught:
        await session.ask("Go.")
    assert caught.value.code == "start_failed"


@both_runtimes
@pytest.mark.slow
async def test_the_model_sees_capped_output_and_is_told_when_its_variables_are_gone(open_session, runtime):
    cells = [
        "kept = 1; print('first', 'x' * 10**6, 'last')",
        "import os; os._exit(1)",
        "while True: pass",
        "finish(context)",
    ]
    model = ScriptedModel(list(map(Code, cells)))
    session = await open_session(model=model, agents={"runtime": runtime, "cell_timeout_s": 1}, kernel=False)
    assert await session.ask("Go.", context="again") == "again"
    flood, died, spun = (prompt.messages[-1].text for prompt in model.prompts[1:])
    assert (flood[:5], flood[-4:], len(flood) < 8100, "characters cut" in flood) == ("first", "last", True, True)
    assert "these variables are gone: kept" in died
    assert "stopped after 1 s" in spun


@both_runtimes
@pytest.mark.slow
async def test_waiting_for_a_child_does_not_use_up_the_cells_time(open_session, runtime):
    script = obedient(delay_s=1.2)
    session = await open_session(model=script, agents={"runtime": runtime, "cell_timeout_s": 1}, kernel=False)
    assert await session.ask("finish(await rlm.ask('finish(1)') + 1)") == 2


@pytest.mark.parametrize(
    "waiting", ["await rlm.ask({!r})", "await (await rlm.run({!r})).result()", "await rlm.map({!r}, [1])"]
)
@pytest.mark.slow
async def test_the_stop_button_cancels_the_subtree_and_frees_its_runtimes(open_tree, waiting):
    session = await open_tree(grants=["slow.*"])
    task = "await rlm.ask('import os; await host.slow.read(600, str(os.getpid()))')"
    running = asyncio.create_task(session.execute(waiting.format(task)))
    await until(lambda: tools.seen)
    await session.interrupt()
    assert (await running).status == "interrupted"
    await session.wait()
    agents = (await value(session, "await host.agent_observe.list()"))["agents"]
    assert [agent["status"] for agent in agents[1:]] == ["cancelled", "cancelled"]
    assert int(tools.seen[0].split()[1]) not in descendants(os.getpid())


@pytest.mark.slow
async def test_children_that_outlast_their_parent_are_cancelled_on_the_record(open_tree):
    session = await open_tree(grants=["slow.*"])
    assert (
        await session.ask(
            "import asyncio; await rlm.run('await host.slow.read(600)'); await asyncio.sleep(1); finish(1)"
        )
        == 1
    )
    child = (await stored(session, lambda history: history.agents(session.id)))[-1]
    assert (child.status, child.usage.calls) == ("cancelled", 1)
    assert "its parent finished first" in child.error.message


@both_runtimes
@pytest.mark.slow
async def test_an_agent_has_only_its_grants_and_cannot_renew_a_budget_by_delegating(open_tree, runtime):
    session = await open_tree(runtime, grants=["rationed"], config={"sandbox": {"grants": ["rationed", "math.add"]}})
    task = """
async def code_of(call):
    try:
        return await call
    except HostError as error:
        return error.code
await host.rationed()
await rlm.ask('await host.rationed(); finish()')
runs = [await host.sandbox.run(code=code) for code in ('await host.rationed()', 'await host.math.add(a=1)')]
finish([await code_of(host.math.add(a=1)), await code_of(host.host.reload()), *(run['error']['code'] for run in runs)])
"""
    assert await session.ask(task) == ["denied", "denied", "budget_exceeded", "denied"]


@pytest.mark.slow
async def test_sandboxed_code_starts_only_sandbox_agents_with_no_more_than_it_has(open_tree):
    session = await open_tree("kernel", grants=["math.add"], config={"sandbox": {"grants": ["rlm.ask"]}})
    upward = "try: await rlm.run('1', runtime='kernel')\nexcept HostError as error: finish(error.code)"
    assert await session.ask(upward, runtime="sandbox") == "denied"
    probe = "import sys\ntry: await host.math.add(a=1)\nexcept HostError as error: finish([sys.platform, error.code])"
    assert (await session.sandbox.run("await rlm.ask(inputs)", inputs=probe)).result == ["wasi", "denied"]


@pytest.mark.slow
async def test_an_agents_runs_get_the_workspace_only_by_a_grant(open_tree, tmp_path):
    (tmp_path / "data.txt").touch()
    task = "run = await host.sandbox.run(code='import os; os.listdir()'); finish([run['result'], run['workspace']['capsule']])"
    config = {"sandbox": {"workspace": {"source": tmp_path}}}
    assert await (await open_tree(config=config)).ask(task) == [[], None]
    files, capsule = await (await open_tree(config=config, grants=["sandbox.workspace"])).ask(task)
    assert (files, "/" in capsule) == (["data.txt"], False)


@pytest.mark.slow
async def test_the_prompt_comes_from_the_agents_own_table_and_the_users_templates(open_session, tmp_path):
    model = ScriptedModel(["Done."])
    (tmp_path / "task.j2").write_text("\ufeffPlease: {{ prompt }}\r\n")
    agents = {"grants": ["math.add"], "templates": tmp_path, "max_depth": 0}
    await (await open_session([tools], model=model, agents=agents, features={"goals": False}, kernel=False)).ask(
        "{{ 1 }}"
    )
    (prompt,) = model.prompts
    assert "await host.math.add(a: int, b: int = 0) -> int  # Add two integers." in prompt.system
    assert not any(word in prompt.system for word in ("mail.send", "goal.", "rlm.ask"))
    assert prompt.messages[0].text == "Please: {{ 1 }}"


@both_runtimes
@pytest.mark.slow
async def test_runtimes_are_released_as_children_end(open_tree, runtime):
    session = await open_tree(runtime)
    await value(session, "await rlm.ask('finish(1)')")
    before = len(descendants(os.getpid()))
    assert await value(session, "sum([await rlm.ask('finish(1)') for _ in range(40)])") == 40
    assert len(descendants(os.getpid())) <= before + 6  # the spares


async def test_where_no_kernel_can_be_confined_the_default_is_the_sandbox(open_session, monkeypatch):
    monkeypatch.setattr("hostbridge.processes.linux.landlock_abi", lambda: 0)
    session = await open_session(model=obedient(), kernel=False)
    assert await session.ask("import sys; finish(sys.platform)") == "wasi"
    with pytest.raises(HostError, match="Landlock"):
        await session.ask("1", runtime="kernel")
