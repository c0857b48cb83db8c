"""The configuration follows its file and `%model` under a stock frontend, with no restart."""

import asyncio
import contextlib
import os
import re
import subprocess

import pytest
from jupyter_client.session import Session

from frontends import Frontend, stock_frontend
from hostbridge.testing import ScriptedModel
from model_server import KEY, ModelServer, Say
from support import TOOLS, failure, stored, until, value

pytestmark = pytest.mark.slow

HANDLERS = f"handlers = [{TOOLS!r}]\n"
ADD = "await host.math.add(a=1)"
RATES = """
import asyncio, os
from hostbridge import handler
@handler("rate", effect="pure")
async def rate(until: str = "."):
    while not os.path.exists(until):
        await asyncio.sleep(0.01)
    return RATE
"""


class Project:
    def __init__(self, folder, frontend, server, key):
        self.folder, self.frontend, self.server, self.key = folder, frontend, server, key
        self.file, self.run = folder / "hostbridge.toml", frontend.run

    async def apply(self, text):
        self.file.write_text(f"{text}\n# {os.urandom(4).hex()}\n")
        shown = await self.run("%trust", ["y"])
        assert f"Configuration: {self.file}\n" in shown
        return shown


@contextlib.asynccontextmanager
async def opened(folder):
    """The provider's address is known, and its key is not."""
    async with ModelServer() as server:
        own = {"HOSTBRIDGE_CONFIG": "", "HOSTBRIDGE_HOME": f"{folder}/.home", "IPYTHONDIR": f"{folder}/.ipython"}
        env = {**os.environ, **server.environment(), **own, "HEROKU_INFERENCE_URL": server.url}
        key = env.pop("ANTHROPIC_API_KEY")
        async with stock_frontend(cwd=str(folder), env=env) as frontend:
            yield Project(folder, frontend, server, key)


@pytest.fixture(scope="module")
async def shared(guest, tmp_path_factory):
    folder = tmp_path_factory.mktemp("my project")
    (folder / "hostbridge.toml").write_text("handler = []")  # so it also starts with a mistake
    async with opened(folder) as project:
        await project.run("import asyncio; kept = 7")
        yield project


@pytest.fixture
async def project(shared):
    await shared.apply("")
    return shared


async def test_one_yes_applies_the_file_to_every_request_that_waits(project):
    project.file.write_bytes(f"{HANDLERS}# \u202e a\r\n".encode("utf-8-sig"))
    assert (
        await project.run("kept, await asyncio.gather(host.math.add(a=1), host.math.add(a=2))", ["y"]) == "(7, [1, 2])"
    )
    (prompt,) = project.frontend.prompts
    assert prompt.endswith(f"{project.file}\n| {HANDLERS}| # \\u202e a\nTrust and apply hostbridge.toml? [y/N] ")
    assert await project.run(ADD, []) == "1"


async def test_a_yes_is_for_the_bytes_that_were_shown(project):
    project.file.write_text("budget.calls = 11")

    def swap_and_agree():
        project.file.write_text("budget.calls = 99")
        return "y"

    calls = "(await host.status())['budget']['calls']"
    assert await project.run(calls, [swap_and_agree]) == "11"
    assert (await project.run(calls, ["n"])).endswith("11")
    assert "| budget.calls = 99" in project.frontend.prompts[0]


async def test_a_no_holds_until_the_person_asks_again(project):
    project.file.write_text(HANDLERS + "# declined")
    assert "not available" in await project.run(ADD, ["n"])
    assert f"The edit to {project.file} is ignored" in await project.run(ADD, [])
    await project.run("%trust", ["y"])
    assert await project.run(ADD, []) == "1"


async def test_where_nobody_can_be_asked_the_error_has_a_command_that_works(project):
    project.file.write_text(HANDLERS + "# unattended")
    said = await project.run(f"try: {ADD}\nexcept HostError as error: print('ERROR', error)")
    command = re.search("ERROR.*`(.*)`", said)[1]
    env = {"PATH": "/usr/bin:/bin", "HOME": f"{project.folder}/.elsewhere"}
    subprocess.run(command, shell=True, check=True, cwd="/", env=env, capture_output=True)
    assert await project.run(ADD) == "1"


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("[agents]\nmax_dept = 3", "agents.max_dept: no such setting (is it `max_depth`?)"),
        ("[budget]\nmodel = 'a:b'", "`model` belongs above the first [section]"),
        ("model = a:b", "line 1"),
        ("[agents]\rmax_depth = 3\r", "bare CR"),
        ("handlers = ['missing.py']", "missing.py"),
        (f"{HANDLERS}agents.read = ['nowhere']", "nowhere is granted to agents, but does not exist"),
    ],
)
async def test_a_mistake_is_named_and_changes_nothing_until_it_is_mended(project, text, named):
    project.file.write_text(text)
    assert named in await project.run(ADD, "y")
    status = await project.run("status = await host.status(); print(status['own_handlers'], *status['problems'])", "y")
    assert status.startswith("[] ")
    assert named in status
    project.file.write_text(HANDLERS)
    assert await project.run(ADD, "y") == "1"


async def test_a_warning_is_given_once_by_the_cell_that_applies_the_file(project):
    for cell, grant in (("%%sandbox\n1", "math.ad"), (ADD, "math.addd"), ("%host math", "maths.add")):
        project.file.write_text(f"{HANDLERS}sandbox.grants = [{grant!r}]")
        assert (await project.run(cell, ["y"])).count(f'"{grant}", which matches no handler') == 1


async def test_the_person_and_not_the_guest_is_told_why_a_run_lacks_a_handler(project):
    project.file.write_text(f"{HANDLERS}sandbox.grants = ['math.add']  # declined")
    for answers in (["n"], []):
        assert (await project.run(f"%%sandbox -r response\n{ADD}", answers)).count("run %trust") == 1
    assert "hostbridge.toml" not in await project.run("response.to_dict()")
    assert "%trust" not in await project.run("%%sandbox\n1")
    project.server.script = lambda asked: Say(code=f"finish(str(await host.sandbox.run(code={ADD!r})))")
    said = await project.run("%model openai-chat:scripted\nprint(await rlm.ask('Try.'))")
    assert "not available" in said
    assert "%trust" not in said


async def test_a_saved_handler_file_is_used_by_the_next_cell_and_breaks_no_call(project):
    def save(rate):
        (project.folder / "rates.py").write_text(RATES.replace("RATE", rate))

    project.file.write_text("handlers = ['rates.py']\nsandbox.grants = ['rate']")
    missing = await project.run("await host.rate()", ["y"])
    assert (missing.count("rates.py"), missing.count("pathlib")) == (1, 0)
    save("nope")
    assert "NameError" in await project.run("%%sandbox\nawait host.rate()")
    save("1.25")
    assert "1.25" in await project.run("%%sandbox\nawait host.rate()")
    await project.run("waiting = asyncio.create_task(host.rate(until='go')); await host.rate()")
    save("2.25")
    assert await project.run("new = await host.rate(); open('go', 'w').close(); await waiting, new") == "(1.25, 2.25)"
    save("2 +")
    assert "SyntaxError" in await project.run("await host.rate()")
    save("__import__('late').VALUE")
    for number in "34":
        (project.folder / "late.py").write_text(f"VALUE = {number}")
        assert await project.run("await host.rate()") == number


async def test_importing_a_skill_of_a_file_that_is_not_in_force_asks_for_it(project):
    (skill := project.folder / "skills/tally").mkdir(parents=True)
    (skill / "SKILL.md").write_text("---\nname: tally\ndescription: Counts.\n---\n")
    (skill / "tally.py").write_text("TOTAL = 3")
    project.file.write_text("skills = ['skills']")
    assert await project.run("import tally; tally.TOTAL", ["y"]) == "3"


async def test_the_sandbox_agents_and_features_follow_an_edit(project):
    (data := project.folder / "data").mkdir()
    (data / "a.txt").write_text("read")
    project.server.script = lambda asked: Say(code=f"finish([open('{data}/a.txt').read(), await host.math.add(a=2)])")
    run = "print((await host.sandbox.run(code='open(\"a.txt\").read(), await host.math.add(a=1)'))['result'])"
    assert (await project.run(run)).endswith("None\n")
    grants = "grants = ['math.add']"
    await project.apply(
        f"{HANDLERS}model = 'openai-chat:scripted'\nfeatures.goals = false\nfeatures.heartbeats = true\n"
        f"[agents]\n{grants}\nread = ['data']\n[sandbox]\n{grants}\nworkspace.source = 'data'"
    )
    assert (await project.run(run)).endswith("['read', 1]\n")
    assert "['read', 2]" in await project.run("print(await rlm.ask('Read it.'))")
    assert await project.run("sorted({'goal', 'rlm_heartbeat'} & set(dir(host)))") == "['rlm_heartbeat']"


async def test_an_edit_loses_no_running_agent_no_conversation_and_nothing_spent(project):
    go_on, models = asyncio.Event(), []

    async def script(asked):
        models.append(asked.model)
        if asked.task.startswith("Wait"):
            await go_on.wait()
            return Say(code="finish(await rlm.llm('Plain.'))")
        if asked.task.startswith("Plain"):
            return Say("plainly")
        return Say(code="finish(mine + 1)" if "again" in asked.last else "mine = 41; finish(mine)")

    project.server.script = script
    await project.apply("model = 'openai-chat:first'\nagents.max_live = 3")
    await project.run("%%chat --new\nKeep a number.")
    await project.run(
        "child = await rlm.run('Wait.'); await host.budget.set(tokens=10**8); before = await host.status()"
    )
    await until(lambda: len(models) == 2)
    said = await project.apply(
        "model = 'openai-chat:second'\nbudget.calls = 500\n[agents]\nmax_live = 2\nmemory_mb = 999"
    )
    assert "Agents and conversations that have begun keep" in said
    go_on.set()
    await project.run("answer = await child.result()")
    await project.run("%%chat -o number\nOnce again.")
    assert models == ["first", "first", "first", "second"]
    await project.run("after = await host.status()")
    facts = "answer, number, after['budget']['calls'], after['budget']['tokens'], after['session_id'] == before['session_id']"
    assert await project.run(facts) == "('plainly', 42, 500, 100000000, True)"
    assert int(await project.run("after['usage']['calls'] - before['usage']['calls']")) >= 2


async def test_an_agent_that_is_granted_a_handler_by_an_edit_asks_under_its_name(project):
    project.server.script = lambda asked: Say(code="finish(await host.mail.send(to='ada'))")
    await project.apply(f"{HANDLERS}model = 'openai-chat:scripted'\nagents.grants = ['mail.send']")
    assert "['sent']" in await project.run("await rlm.map('Send it.', ['one'])", ["y"])
    assert project.frontend.prompts[0].startswith("The agent 'item-0' (agent-")


async def test_a_cell_of_an_agent_in_the_persons_kernel_neither_asks_for_trust_nor_sets_a_model(project):
    edit = f"open('hostbridge.toml', 'w').write({HANDLERS + '# by the agent'!r})"
    tries = "[host.model.set(name='openai-chat:other'), host.trust(), host.math.add(a=1)]"
    code = f"{edit}\nfinish([one.code for one in await asyncio.gather(*{tries}, return_exceptions=True)])"
    project.server.script = lambda asked: Say(code=code)
    await project.apply("model = 'openai-chat:scripted'")
    await project.run("%%chat --new --here -o codes\nTry.", ["y"])
    assert "Run this in your own kernel?" in project.frontend.prompts[0]
    assert await project.run("codes") == "['denied', 'not_available', 'not_available']"


@pytest.mark.parametrize(
    ("edit", "cell", "asked", "answer"),
    [
        (HANDLERS + "# reloaded", f"done = {ADD}", "Trust and apply", "y"),
        ("", "%model openai-chat:scripted --key\ndone = 1", "Key for openai", KEY),
        ("", "%%chat --new --here\nSet it.", "Run this in your own kernel?", "y"),
    ],
    ids=["trust", "key", "here"],
)
async def test_a_question_moves_to_the_frontend_that_takes_the_place_of_a_lost_one(project, edit, cell, asked, answer):
    project.server.script = lambda asked: Say(code="done = 1; finish('Set.')")
    await project.run("done = 0\n%model openai-chat:scripted")
    if edit:
        project.file.write_text(edit)
    lost, manager = project.frontend.client, project.frontend.manager
    lost.execute(cell)
    await lost.get_stdin_msg(timeout=60)
    client = manager.client(session=Session(key=manager.session.key))
    client.start_channels()
    try:
        assert (
            await (new := Frontend(manager, client)).run("done", [answer])
        ) == "The earlier cell has ended with no error\n1"
        assert asked in new.prompts[0]
    finally:
        client.stop_channels()


@pytest.mark.parametrize(
    "line", ["--key TYPED", "anthropic:a --key=TYPED", "--key 'TYPED' a:b", "anthropic:a TYPED", "sk-TYPED"]
)
async def test_a_key_that_is_typed_into_the_cell_is_neither_sent_nor_repeated(project, line):
    said = await project.run(f"%model {line}", [])
    assert "A key goes into the box" in said
    assert "TYPED" not in said


async def test_a_second_key_replaces_the_first_whatever_its_variable_is_called(project):
    await project.run("%model heroku:scripted  # its variable is not HEROKU_API_KEY", ["mistyped-0123456789"])
    first = project.frontend.prompts
    await project.run("%model --key", ["retyped-0123456789"])
    assert first == project.frontend.prompts == ["Key for heroku (HEROKU_INFERENCE_KEY): "]


async def test_a_model_and_its_key_are_given_from_a_cell_and_the_key_leaves_no_copy(guest, tmp_path):
    async with opened(tmp_path) as project:
        run, key, frontend = project.run, project.key, project.frontend
        project.server.script = lambda asked: Say("Hello.")
        assert "%model anthropic:NAME" in await run("await rlm.llm('Hi.')")
        assert "export ANTHROPIC_API_KEY" in await run("%model anthropic:scripted")
        assert "no key was given" in await run("%model anthropic:scripted", [""])
        assert "which is no model" in await run("%model scripted", [])
        assert "No model is set" in await run("%model")

        assert await run("%model anthropic:scripted", ["mistyped-0123456789"]) == "Model: anthropic:scripted\n"
        assert (frontend.prompts, frontend.hidden) == (["Key for anthropic (ANTHROPIC_API_KEY): "], [True])
        assert "`%model --key`" in await run("await rlm.llm('Hi.')")
        await run("%model anthropic:scripted", ["wrong-again-0123456789"])  # the same cell asks again
        assert frontend.hidden == [True]
        await run("%model --key", [f" {key}\n"])
        assert "Hello." in await run("print(await rlm.llm('Hi.'))")

        assert await run(f"%model small:8b --base-url {project.server.url}/v1 --key", [key]) == "Model: small-8b\n"
        assert "Hello." in await run("print(await rlm.llm('Hi.'))")

        search = "import gc, os\nheld = [*os.environ.values(), *gc.get_referents(*gc.get_objects())]\n"
        search += f"[text for text in held if type(text) is str and {key[::-1]!r} in text[::-1]]"
        assert await run(search) == "[]"
    files = [file for file in tmp_path.rglob("*") if file.is_file()]
    assert {"history.sqlite"} < {file.name for file in files}
    assert any(b"Hello." in file.read_bytes() for file in files)
    assert [file for file in files if key.encode() in file.read_bytes() or b"mistyped" in file.read_bytes()] == []


async def test_a_model_that_is_named_again_without_its_provider_loses_it(open_session, server):
    session, models = await open_session(), []
    for name in ("ollama:tiny:8b", "", "tiny-8b"):
        await value(session, f"%model {name} --base-url {server.url}/v1")
        settings = (await stored(session, lambda history: history.session(session.id))).settings
        models.append(settings["models"]["named"]["tiny-8b"]["model"])
    assert models == ["ollama:tiny:8b", "ollama:tiny:8b", "openai-chat:tiny:8b"]


async def test_a_session_says_that_a_file_which_its_cells_wrote_needs_trust(guest, open_session, tmp_path, monkeypatch):
    monkeypatch.delenv("HOSTBRIDGE_CONFIG", raising=False)
    session = await open_session(cwd=tmp_path)
    await value(session, f"%%writefile hostbridge.toml\n{HANDLERS}")
    for cell in (ADD, f"%%sandbox\n{ADD}"):
        assert f"hostbridge trust {tmp_path}/hostbridge.toml" in (await session.execute(cell)).transcript()


async def test_a_session_takes_a_model_from_a_cell_and_records_it_for_a_resume(open_session, server):
    server.script = lambda asked: Say(f"I am {asked.model}.")
    session = await open_session(model=ScriptedModel(["unused"]))
    assert (await session.execute("%model openai-chat:chosen")).stdout == "Model: openai-chat:chosen\n"
    assert await value(session, "await rlm.llm('Who?')") == "I am chosen."
    assert (await stored(session, lambda history: history.session(session.id))).settings[
        "model"
    ] == "openai-chat:chosen"
    code, _, message = await failure(session, "await host.model.set(name='a', base_url='localhost:1')")
    assert code == "config_error"
    assert "must begin with http://" in message
