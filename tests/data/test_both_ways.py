"""Data between real agents and their callers."""

import datetime as dt
import decimal
import hashlib
import json
import os
import pickle
import shutil
import sqlite3
import stat
import uuid
from pathlib import Path
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import pytest

from blobs import assert_same
from hostbridge import HostError, ModelError, Session
from hostbridge.processes import pipes
from hostbridge.reports.answers import as_text
from hostbridge.testing import Code, ScriptedModel
from hostbridge.util import paths
from model_server import Say
from support import capabilities, cli, failure, obedient, value

pytestmark = pytest.mark.usefixtures("guest")
both_runtimes = pytest.mark.parametrize("runtime", ["kernel", "sandbox"])
RICH = {
    1: {(1, "a"), frozenset([2])},
    "when": [dt.datetime(2026, 10, 25, 2, 30, fold=1, tzinfo=ZoneInfo("Europe/Paris")), dt.timedelta(-1, 5)],
    None: [decimal.Decimal("1.10"), float("nan"), float("-inf"), b"\xff"],
    "like a marker": {"$data": b"data-" + b"0" * 64, "description": ""},
}
WRITE = "from pathlib import Path\nPath('out.txt').write_text('made')\n"
TRY = "try:\n    {}\nexcept (HostError, TypeError) as error:\n    finish(str(error))"


@both_runtimes
@pytest.mark.slow
async def test_values_go_down_two_agents_and_come_back_exact(shared_tree, runtime):
    task = "finish(await rlm.ask('finish(context)', context=context))"
    assert_same(await shared_tree.ask(task, context=RICH, runtime=runtime), RICH)
    lookalike = RICH["like a marker"]
    assert await shared_tree.ask("finish(context)", context=lookalike, runtime=runtime) == lookalike


@pytest.mark.slow
async def test_every_way_to_ask_from_a_cell_carries_keys_that_are_not_text(shared_tree):
    calls = ["rlm.ask('finish(context)', context=sent)", "(await rlm.run('finish(context)', context=sent)).result()"]
    for call in calls:
        assert await value(shared_tree, f"sent = {{1: {{2}}}}\nawait {call}") == {1: {2}}
    assert await value(shared_tree, "await rlm.map('finish(context)', [{1: 2}, 3])") == [{1: 2}, 3]
    assert await value(shared_tree, "%%ask sent\nfinish(context)") == {1: {2}}


@pytest.mark.slow
async def test_a_run_that_may_ask_gets_such_answers_but_not_its_starters_context(open_session):
    session = await open_session(model=obedient(), kernel=False, sandbox={"grants": ["rlm.ask"]})
    assert (await session.sandbox.run("await rlm.ask('finish(context)', context={1}) == {1}")).result is True
    handle = f"text-{hashlib.sha256(b'private').hexdigest()}"
    task = f"finish(await host.sandbox.run(code='await host.context.read(handle=\"{handle}\", offset=0)'))"
    assert (await session.ask(task, context="private", runtime="sandbox"))["error"]["code"] == "not_found"


@pytest.mark.parametrize("through_pipes", [True, False])
@pytest.mark.slow
async def test_a_large_frame_goes_both_ways_and_is_stored_once(open_session, monkeypatch, through_pipes):
    if not through_pipes:
        monkeypatch.setattr(pipes, "other_end", lambda *_: None)
    session = await open_session(model=obedient(), kernel=False, agents={"memory_mb": 900})
    frame = pd.DataFrame({"n": np.arange(1_200_000), "s": pd.array(["é", None] * 600_000, "string[pyarrow]")})
    pd.testing.assert_frame_equal(await session.ask("finish(context.assign(n=1))", context=frame), frame.assign(n=1))
    assert ((await capabilities(session)).count("context.read") == 1) is through_pipes
    assert await session.ask("finish(await rlm.ask('finish(len(context))', context=context))", context=frame) == len(
        frame
    )
    assert len(list(paths.home().glob("sessions/*/contexts/*"))) == 2


@pytest.mark.slow
async def test_the_host_takes_up_nothing_but_a_pipe(shared_tree):
    task = f"""{WRITE}import os
os.mkfifo('named')
found = [os.open('out.txt', os.O_RDONLY), os.open('named', os.O_RDWR), 9999, os.pipe()[0]]
finish([bool(await host.context.pipe_in(descriptor=one, size=1, shared=False)) for one in found])"""
    assert await shared_tree.ask(task, runtime="kernel") == [False, False, False, True]


async def test_the_guest_is_refused_an_array_by_name_and_place_before_any_call(open_session):
    session = await open_session(model=obedient(), kernel=False)
    with pytest.raises(HostError, match=r"context\['a'\]\[1\] is a numpy array, and the sandbox runtime has no numpy"):
        await session.ask("finish()", context={"a": [1, np.eye(2)]}, runtime="sandbox")
    assert session.usage.calls == 0


@both_runtimes
@pytest.mark.slow
async def test_a_file_is_copied_to_its_agents_folder_and_then_to_a_private_place(shared_tree, runtime):
    session = shared_tree
    task = "import os\ncopy = await rlm.ask(context)\nfinish({'file': [copy], 'own': copy.is_relative_to(os.getcwd())})"
    inner = f"{WRITE}finish(Path('out.txt'))"
    await value(session, f"child = await rlm.run({task!r}, context={inner!r}, runtime={runtime!r})")
    assert await value(session, "got = await child.result(); got['own'], got == await child.result()") == (True, True)
    copy = Path(await value(session, "str(got['file'][0])"))
    assert copy.is_relative_to(paths.home() / "sessions" / session.id / "files")
    assert (copy.read_text(), stat.S_IMODE(copy.stat().st_mode)) == ("made", 0o600)
    copy.write_text("edit")
    assert await value(session, "(await child.result())['file'][0].read_text()") == "made"
    assert copy.read_text() == "edit"


@pytest.mark.slow
async def test_a_figure_arrives_as_a_png(shared_tree):
    task = "from matplotlib.figure import Figure\nfinish([Figure((1, 1)).subplots()])"
    (figure,) = await shared_tree.ask(task, runtime="kernel")
    assert (figure.name, figure.read_bytes()[:4]) == ("figure.png", b"\x89PNG")


@pytest.mark.parametrize(
    ("path", "problem"), [(".", "the folder"), ("link", "a link"), ("pipe", "special file"), ("gone", "No such file")]
)
@pytest.mark.slow
async def test_only_a_regular_file_goes_up(shared_tree, path, problem):
    task = f"{WRITE}import os\nos.symlink('out.txt', 'link'); os.mkfifo('pipe')\n" + TRY.format(
        f"finish([Path({path!r})])"
    )
    message = await shared_tree.ask(task, runtime="kernel")
    assert message.startswith("the answer[0] is ")
    assert problem in message


@pytest.mark.parametrize(
    ("attempt", "refusal"),
    [
        ("await host.agent.finish(value={'$data': context.encode()})", "not the caller's"),
        ("await host.context.read(handle=context, offset=0)", "not the caller's"),
        ("await host.context.pipe_out(descriptor=0, handle=context, offset=0)", "not the caller's"),
        ("await rlm.ask('finish(context)', context_handle=context)", "no context with that handle"),
        ("await host.context.place(handle=context, draft='', description='')", "the person's own cells"),
    ],
)
@pytest.mark.slow
async def test_an_agent_that_knows_the_handle_of_anothers_blob_cannot_get_it(shared_tree, attempt, refusal):
    await shared_tree.ask("finish(1)", context={"another's"}, runtime="sandbox")
    handle = shared_tree.roots[-1].spec.context.handle
    assert refusal in await shared_tree.ask(TRY.format(attempt), context=handle, runtime="sandbox")


@pytest.mark.slow
async def test_under_a_schema_the_answer_is_json(shared_tree):
    options = {"output_schema": {}, "runtime": "sandbox"}
    assert await shared_tree.ask("finish({1: (2,)})", **options) == {"1": [2]}
    assert "is of type set" in await shared_tree.ask(TRY.format("finish({1})"), **options)


@pytest.mark.slow
async def test_after_a_resume_an_agent_and_a_person_still_get_such_answers():
    script = [
        Code("await rlm.ask('Child.', name='kid')\nfinish({1: 2})"),
        Code("finish(await (await rlm.list_subagents())[0].result())"),
    ]
    child = Code("finish({'from the child'})")

    def reply(prompt):
        return child if prompt.messages[0].text.startswith("Child.") else script[len(prompt.messages) > 1]

    async with Session(model=ScriptedModel(reply), kernel=False, agents={"runtime": "sandbox"}) as first:
        await first.ask("Go.")
    async with Session(model=ScriptedModel(reply), kernel=False, resume=first.id) as second:
        assert await second.resume() == {1: 2}
        assert await second.resume("Again.") == {"from the child"}


@pytest.mark.slow
async def test_a_map_that_is_run_again_gets_the_files_that_an_earlier_session_paid_for(tmp_path):
    def reply(prompt):
        if "second" in prompt.messages[0].text and not sessions[:-1]:
            raise ModelError("not now")
        return Code(f"{WRITE}finish(Path('out.txt'))")

    sessions, code = [], "got = await rlm.map('Go.', [{'first', 'a', 'b'}, {'second'}], runtime='sandbox')"
    async with Session(model=ScriptedModel(reply), cwd=tmp_path) as session:
        sessions.append(session)
        await failure(session, code)
    async with Session(model=ScriptedModel(reply), cwd=tmp_path) as session:
        sessions.append(session)
        await value(session, code)
        shutil.rmtree(paths.home() / "sessions" / sessions[0].id)
        assert (await value(session, "[file.read_text() for file in got]"), session.usage.calls) == (["made"] * 2, 1)


@pytest.mark.slow
async def test_a_pickled_context_of_the_first_release_loads_on_resume():
    model = ScriptedModel([Code("finish(1)"), Code("finish(context.a.sum())")])
    async with Session(model=model, kernel=False) as first:
        await first.ask("Go.", context="replaced below")
    data = pickle.dumps(pd.DataFrame({"a": [1, 2]}), protocol=5)
    handle = f"dataframe-{hashlib.sha256(data).hexdigest()}"
    (paths.home() / "sessions" / first.id / "contexts" / handle).write_bytes(data)
    reference = json.dumps({"handle": handle, "kind": "dataframe", "size": len(data), "description": "a frame"})
    with sqlite3.connect(paths.home() / "store.sqlite") as store:
        sql = "UPDATE agents SET task = json_set(task, '$.context', json(?)) WHERE id = ?"
        store.execute(sql, (reference, first.roots[0].id))
    store.close()
    async with Session(model=model, kernel=False, resume=first.id) as second:
        assert await second.resume("Sum it.") == 3


@pytest.mark.parametrize(
    ("answer", "text"),
    [
        (pd.DataFrame({"a": [1, 2], "b": ["x,y", None]}), 'a,b\n1,"x,y"\n2,'),
        (pd.Series([0.5], pd.Index(["x"], name="key"), name="mean"), "key,mean\nx,0.5"),
        (dt.date(2026, 1, 2), "2026-01-02"),
        (decimal.Decimal("1.10"), "1.10"),
        (uuid.UUID(int=1), "00000000-0000-0000-0000-000000000001"),
        ({(1, 2): {3, 1}, 4: float("nan")}, '{"[1, 2]": [1, 3], "4": "NaN"}'),
        ({1: "a", "1": b"b"}, '[[1, "a"], ["1", {"$base64": "Yg=="}]]'),
        ([np.eye(1), np.array([1], "M8[ns]")], '[[[1.0]], ["1970-01-01T00:00:00.000000001"]]'),
        ([pd.DataFrame({0: pd.array([1, None])})], '[{"columns": [0], "index": [0, 1], "data": [[1], [null]]}]'),
    ],
)
def test_an_answer_is_printed_as_csv_bare_text_or_strict_json(answer, text):
    assert as_text(answer) == text


@pytest.mark.slow
async def test_the_command_takes_a_folder_and_its_reports_spell_the_answer_out(server, tmp_path):
    (folder := tmp_path / "notes").mkdir()
    (folder / "a.txt").write_text("2026-01-02")
    (folder / ".env").touch()
    code = f"{WRITE}import datetime\nfinish({{datetime.date.fromisoformat(context['a.txt']): Path('out.txt')}})"
    server.script, env = [Say(code=code)], {"HOSTBRIDGE_HOME": str(tmp_path / "home")}
    _, out, err = await cli(
        "ask", "Go.", "--context", folder, "--model=openai-chat:scripted", "--runtime=sandbox", env=env
    )
    assert "1 hidden (.env)" in err
    assert os.path.getsize(json.loads(out)["2026-01-02"]) == len("made")
    assert "datetime.date(2026, 1, 2): <the file out.txt>" in (await cli("sessions", "show", "last", env=env))[1]
    record = json.loads((await cli("sessions", "show", "last", "--json", env=env))[1])
    assert record["agents"][-1]["answer"] == json.loads(out)
    await cli("sessions", "export", "last", "--html", "-o", tmp_path / "page.html", env=env)
    assert json.loads(out)["2026-01-02"] in (tmp_path / "page.html").read_text()
