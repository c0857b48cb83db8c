"""`%%chat` and `%chat`."""

import asyncio
import re

import pytest
from jupyter_client.manager import start_new_async_kernel

import tools
from hostbridge import Session
from model_server import Say
from support import chatty, cli, told, until, value

pytestmark = [pytest.mark.usefixtures("guest"), pytest.mark.slow]
UNASKED = {"chat": {"approve": False}}


async def chat(session, options, message):
    """The answer."""
    cell = await session.execute(f"%%chat -o answer {options}\n{message}", timeout=120)
    assert cell.status == "ok", cell.transcript()
    return await value(session, "[answer]")


async def test_the_model_gets_only_the_named_variables_and_each_name_is_its_own_conversation(open_session):
    session = await open_session(model=chatty())
    await value(session, "shared, private = [1], 2")
    assert await chat(session, "shared", "shared.append(2); finish('private' in globals())") == [False]
    assert await chat(session, "--name other", "finish('shared' in globals())") == [False]
    assert await chat(session, "", "both = len(shared); finish(both)") == [2]
    assert (await session.execute("%chat get both")).stdout == "both: int\n"
    assert await value(session, "both, shared") == (2, [1])
    assert await chat(session, "--new", "finish('shared' in globals())") == [False]


@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("%%chat plot it\nplease", "there is no variable named 'plot'"),
        ("%chat plot it", "A message goes below a line with `%%chat`"),
        ("%chat keep", "this kernel has no conversation named 'chat'"),
        ("%chat resume nothing", "no stored conversation has the id 'nothing'"),
        ("%%chat -o 1x\nHello.", "-o needs a variable's name"),
        ("%%chat --model absent\nHello.", "absent"),
    ],
)
async def test_a_mistake_is_named_and_costs_nothing(shared_tree, code, words):
    calls = shared_tree.usage.calls
    cell = await shared_tree.execute(code)
    assert (cell.status, shared_tree.usage.calls) == ("error", calls)
    assert words in cell.transcript()


async def test_a_table_that_is_the_answer_is_shown_with_no_markup_or_formula_of_the_agents(open_session):
    session = await open_session(model=chatty())
    cell = await session.execute("%%chat\nimport pandas; finish(pandas.DataFrame({'a': ['<img src=x> $y$']}))")
    html = cell.outputs[-1]["data"]["text/html"]
    assert "&lt;img src=x&gt; $y$" in html
    assert "mathjax_ignore" in html


async def test_cells_shows_the_model_what_was_run_since_its_last_turn_without_secrets(open_session, monkeypatch):
    monkeypatch.setenv("SOME_API_KEY", secret := "sk-0123456789abcdefghij")
    session = await open_session(model=(model := chatty()))
    await session.execute("print('before')")
    await chat(session, "", "Say: One.")
    assert "before" not in told(model)
    await session.execute(f"print(6 * 7, {secret!r})")
    await session.execute("import asyncio; await asyncio.sleep(0); 1 / 0")
    await session.execute("import PIL.Image; PIL.Image.new('RGB', (9, 9))")
    await chat(session, "--cells", "Say: Two.")
    message = model.prompts[-1].messages[-1]
    assert [text for text in ("print(6 * 7", "\n42 ", "ZeroDivisionError") if text not in message.text] == []
    assert [text for text in ("before", secret) if text in message.text] == []
    assert len(message.images) == 1


async def test_the_next_day_brings_back_history_and_variables_even_if_the_old_session_is_then_deleted(
    open_session, tmp_path
):
    async with Session(model=chatty(), cwd=tmp_path) as first:
        await value(first, "data = list(range(500))")
        await chat(first, "data", f"total = sum(data); print('{'long ' * 200}')")
    elsewhere = await open_session(model=chatty())
    assert "no stored conversation was held in" in (await elsewhere.execute("%chat resume")).transcript()
    later = await open_session(model=(model := chatty()), cwd=tmp_path)
    assert 'Resumed the conversation "total = sum(data)' in (await later.execute("%chat resume")).stdout
    assert (await cli("sessions", "delete", first.id))[0] == 0
    assert await chat(later, "", "finish([total, len(data)])") == [[124750, 500]]
    assert model.prompts[-1].messages[2].text == "long " * 199 + "long"
    assert len((await later.execute("%chat list")).stdout.splitlines()) == 1
    assert later.usage.calls == 1


async def test_a_resume_with_no_model_names_the_line_that_sets_the_one_it_had(open_session, server, tmp_path):
    server.script = lambda asked: Say(code="kept = 41; finish()")
    async with Session(model="openai-chat:scripted", cwd=tmp_path) as first:
        await value(first, "%%chat\nKeep it.")
    later = await open_session(cwd=tmp_path)
    line = re.search("`(%model.*?)`", (await later.execute("%chat resume")).error.message)[1]
    assert line == "%model openai-chat:scripted"
    assert await value(later, f"{line}\n%chat resume\n%chat get kept\nkept") == 41
    assert later.usage.calls == 0


async def test_a_first_message_points_to_the_conversation_that_it_may_be_meant_for(open_session):
    async with Session(model=chatty()) as first:
        await chat(first, "", "Say: Yesterday.")
    cell = await (later := await open_session(model=chatty())).execute("%%chat\nSay: Today.")
    command = re.search(r'`(.*)` goes on with "Say: Yesterday."', cell.stdout)[1]
    assert "Say: Yesterday." in (await later.execute(command)).stdout


async def test_a_file_that_the_agent_saves_is_named_and_can_be_fetched(open_session, tmp_path):
    (tmp_path / "out.csv").write_text("mine")
    session = await open_session(model=chatty(), cwd=tmp_path)
    cell = await session.execute("%%chat\nopen('out.csv', 'w').write('its')")
    await session.execute(re.search("`(%chat get.*)`", cell.stdout)[1])
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == {"out.csv": "mine", "out-2.csv": "its"}


async def test_sessions_resume_goes_on_with_a_notebooks_conversation(server):
    server.script = lambda asked: Say(code=asked.last.rpartition("\n")[2])
    async with Session(model="openai-chat:scripted") as session:
        await chat(session, "", "kept = 41; finish()")
    assert (await cli("sessions", "resume", session.id, "finish(kept + 1)"))[:2] == (0, "42\n")


async def test_here_works_among_the_persons_variables_with_an_agents_authority(open_session):
    session = await open_session([tools], model=(model := chatty()), agents={"grants": ["math.*"]}, **UNASKED)
    await value(session, "mine = [1]")
    await chat(session, "", "own = 5; finish()")
    assert await chat(session, "--here mine", "mine.append(await host.math.add(a=2)); print('a'); mine") == [
        "It showed: a\n[1, 2]"
    ]
    assert "`mine` is of type list, of length 1." in told(model)
    for call in ("host.budget.set(usd=9)", "host.mail.send(to='x')"):
        assert "is not granted to this caller" in (await chat(session, "--here", f"await {call}"))[0]
    assert await chat(session, "--here", "finish('own' in globals())") == [False]
    assert await chat(session, "", "finish([own, 'mine' in globals()])") == [[5, False]]
    assert await value(session, "mine, (await host.budget.set(usd=9))['budget']['usd']") == ([1, 2], 9)


async def test_a_stop_in_a_cell_here_ends_the_turn(open_session):
    session = await open_session(model=(model := chatty()), **UNASKED)
    running = asyncio.create_task(session.execute("%%chat --here\nimport time; began = True; time.sleep(600)"))
    await until(lambda: any(agent.step == "cell 1" for agent in session._host.tree.agents.values()))
    await asyncio.sleep(0.3)
    await session.interrupt()
    assert (await running).status == "interrupted"
    assert await chat(session, "--here", "finish(began)") == [True]
    assert len(model.prompts) == 2


async def test_here_runs_nothing_where_nobody_can_be_asked(open_session):
    session = await open_session(model=chatty())
    assert "see chat.approve" in (await session.execute("%%chat --here\nran = True")).transcript()
    assert await value(session, "'ran' in globals()") is False


async def test_here_shows_each_cell_whole_and_runs_it_only_after_a_yes(server, tmp_path, monkeypatch):
    hidden = "first = 1 # \x1b]0;\nhidden = 1 # \x07"
    server.script = [Say(code=hidden), Say(code="second = 2"), "Done."]
    monkeypatch.setenv("HOSTBRIDGE_MODEL", "openai-chat:scripted")
    manager, client = await start_new_async_kernel(kernel_name="hostbridge", cwd=tmp_path)
    prompts, answers = [], iter(["use another name", "y"])

    def on_input(message):
        prompts.append(message["content"]["prompt"])
        client.input(next(answers))

    try:
        options = {"timeout": 60, "stdin_hook": on_input, "allow_stdin": True, "output_hook": lambda message: None}
        await client.execute_interactive("%%chat --here\nGo.", **options)
        expressions = {"made": "[name for name in ('first', 'hidden', 'second') if name in globals()]"}
        reply = await client.execute_interactive("%chat keep", user_expressions=expressions, **options)
    finally:
        client.stop_channels()
        await manager.shutdown_kernel(now=True)
    assert prompts[0].startswith("first = 1 # \\x1b]0;\nhidden = 1 # \\x07\n")
    assert server.requests[1].last == "The person did not let this cell run. They said: use another name"
    assert reply["content"]["user_expressions"]["made"]["data"]["text/plain"] == "['second']"
    assert reply["content"]["payload"] == [{"source": "set_next_input", "text": "second = 2", "replace": False}]
