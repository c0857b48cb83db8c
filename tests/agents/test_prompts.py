"""What an agent is told."""

import pandas
import pytest

from hostbridge import HostError
from hostbridge.testing import Code, ScriptedModel

pytestmark = pytest.mark.usefixtures("guest")


@pytest.fixture
def first_prompt(open_session):
    async def first_prompt(context=None, models=None, **agents):
        model = ScriptedModel([Code("finish(1)")])
        await (await open_session(model=model, kernel=False, agents=agents, models=models or {})).ask(
            "Go.", context=context
        )
        (prompt,) = model.prompts
        (task,) = prompt.messages
        return prompt.system, task.text

    return first_prompt


@pytest.mark.parametrize("form", ["full", "short"])
@pytest.mark.slow
async def test_a_context_is_spoken_of_only_if_there_is_one(first_prompt, form):
    assert "`context`" not in "".join(await first_prompt(prompt=form))
    assert "`context`" in (await first_prompt("data", prompt=form))[0]


@pytest.mark.slow
async def test_the_prompt_states_the_configured_limits(first_prompt):
    limits = {"max_turns": 17, "max_output_chars": 4321, "cell_timeout_s": 77, "scratch_mb": 55}
    system, _ = await first_prompt(models={"context_tokens": 50_000}, **limits)
    for words in ("17 replies", "4,321 characters", "77 s", "55 MB", "100,000 characters"):
        assert words in system


@pytest.mark.slow
async def test_the_model_is_told_what_its_runtime_lacks(first_prompt, monkeypatch):
    monkeypatch.setattr("hostbridge.processes.confinement.shortcomings", lambda network: ["multiprocessing"])
    kernel, guest = [(await first_prompt(runtime=runtime))[0] for runtime in ("kernel", "sandbox")]
    assert "multiprocessing and process pools do not work" in kernel
    assert "Unix socket" not in kernel
    assert "There is no numpy, pandas" in guest


@pytest.mark.parametrize(
    ("context", "shown"),
    [
        ("line\n" * 1500 + "end", "line\nend"),
        ({"a": [1, b"x"]}, "{'a': [1, b'x']}"),
        (pandas.DataFrame({"share": [1 / 3]}), "0,0.3333333333333333"),
    ],
)
@pytest.mark.slow
async def test_a_small_context_is_shown_whole(first_prompt, context, shown):
    _, task = await first_prompt(context)
    assert "This is all of it" in task
    assert shown in task


async def test_a_large_text_is_given_by_its_size_and_start(first_prompt):
    _, task = await first_prompt("".join(f"row {n}\r\n" for n in range(5000)))
    assert "48,890 characters in 5,000 lines, which end in \\r\\n. It begins:\n<context>\nrow 0\nrow 1\n" in task
    assert len(task) < 400


@pytest.mark.slow
async def test_a_large_dict_is_given_by_its_keys_and_total_size(first_prompt):
    files = {f"source/module_{n}.py": "x" * 1000 for n in range(164)}
    _, task = await first_prompt(files)
    assert [name for name in files if name not in task] == []
    assert "164 items, about 168," in task


@pytest.mark.slow
async def test_a_dict_of_few_keys_shows_the_start_of_each_value(first_prompt):
    _, task = await first_prompt({"file": "a.py", "source": "import os\n" * 2000})
    assert "'file': 'a.py'\n'source': a str of 20,000 characters: 'import os" in task


@pytest.mark.slow
async def test_a_small_window_gets_the_short_prompt_with_an_example_only_where_it_fits(first_prompt):
    small = {"context_tokens": 4096}
    system, table = await first_prompt("a,b\n" + "1,2\n" * 500, small)
    _, prose = await first_prompt("Well, yes.\nWell, no.\n" * 500, small)
    assert len(system) < 400
    assert "csv.DictReader" in table
    assert "csv" not in prose


@pytest.mark.slow
async def test_the_model_is_warned_before_its_last_turn_and_not_earlier(open_session):
    model = ScriptedModel([Code("1")] * 3)
    with pytest.raises(HostError):
        await (await open_session(model=model, agents={"max_turns": 3}, kernel=False)).ask("Go.")
    assert ["is your last" in prompt.messages[-1].text for prompt in model.prompts] == [False, False, True]


async def test_a_notice_that_the_users_template_leaves_out_keeps_its_wording(open_session, tmp_path):
    (tmp_path / "notices.j2").write_text('{% if notice == "output" %}Got {{ output }}{% endif %}')
    model = ScriptedModel([Code("1"), "", "Done."])
    await (await open_session(model=model, agents={"templates": tmp_path}, kernel=False)).ask("Go.")
    told = [prompt.messages[-1].text for prompt in model.prompts[1:]]
    assert told == ["Got 1", "Your reply was empty. Run code, or give the answer."]
