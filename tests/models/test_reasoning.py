"""Reasoning in a reply's text, in the shapes that models and their servers give it."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hostbridge.models.cleaning import clean_reply
from hostbridge.records.messages import Message, Prompt, Reply
from hostbridge.testing import ScriptedModel
from support import value

DRAFT, CODE = "```python\nfinish(-1)\n```", "```python\nfinish(42)\n```"
ANALYSIS = "<|channel|>analysis<|message|>Six sevens.<|end|><|start|>assistant"


def cleaned(text, asked="Go.", with_tool=False):
    prompt = Prompt("", [Message("user", asked)], with_tool)
    return clean_reply(Reply(Message("assistant", text)), prompt).message


@pytest.mark.parametrize(
    "text",
    [
        "<think>Six sevens.</think>42",
        "\n<think>\nSix sevens.\n</think>\n\n42",
        "<think></think>\n42",
        "Six sevens.\n</think>\n\n42",
        "Six sevens.</think>42",
        "Six sevens. </think> 42",
        "it is six sevens </think>\n42",
        "It's the user's \"six sevens\".</think>42",
        '<think>They said "six.</think>42',
        "<think>I must not write `</think>` early.</think>42",
        "<think>One.</think>\n<think>Two.</think>\n42",
        "One.\n</think>\nTwo.\n</think>\n42",
        "A draft:\n```python\nx = 6 *\n</think>\n42",
        "<thinking>Six sevens.</thinking>\n42",
        "<thought>Six sevens.</thought>42",
        "<reasoning>Six sevens.</reasoning>42",
        "<seed:think>Six sevens.</seed:think>42",
        "Six sevens.</mm:think>42",
        "[THINK]Six sevens.[/THINK]42",
        "◁think▷Six sevens.◁/think▷42",
        "<|begin_of_thought|>Six sevens.<|end_of_thought|>42",
        "<|START_THINKING|>Six sevens.<|END_THINKING|>42",
        "<|channel>thought\nSix sevens.<channel|>42",
        f"{ANALYSIS}<|channel|>final<|message|>42<|return|>",
        f"{ANALYSIS}<|channel|>commentary<|message|>One moment.<|end|><|channel|>final<|message|>42",
        "<|start|>assistant<|channel|>final <|constrain|>json<|message|>42",
        "Six sevens.<|end|><|start|>assistant<|channel|>final<|message|>42",
        "analysisSix sevens.assistantfinal42",
    ],
)
def test_only_the_answer_is_left(text):
    assert cleaned(text) == Message("assistant", "42")


@pytest.mark.parametrize(
    "text",
    [
        f"Perhaps\n{DRAFT}\nNo.\n</think>\n{CODE}",
        f"Perhaps\n{DRAFT}</think>{CODE}",
        f"Perhaps\n```python\nfinish(\n</think>\n{CODE}",
        f"{CODE}\n<think>\nOr rather\n{DRAFT}",
    ],
)
def test_a_draft_in_the_reasoning_is_dropped(text):
    assert cleaned(text).text.strip() == CODE


@pytest.mark.parametrize(
    "text", [f"<think>Perhaps\n{DRAFT}", "[THINK]Six", ANALYSIS, "<|channel|>analysis<|message|>Six", "analysisWe need"]
)
def test_reasoning_that_never_ends_leaves_nothing(text):
    assert cleaned(text).text == ""


@pytest.mark.parametrize(
    "text",
    [
        "Strip `</think>` and what is before it.",
        "Use ``<think>`draft`</think>`` as the example.",
        "Reasoning ends with </think> in these models.",
        "The closing tag is </think>",
        "It looks like <think>a draft</think>, and is hidden.",
        'answer = reply.split("</think>")[-1]',
        "re.sub(r'.*</think>', '', reply)",
        '{"sample": "A thought.\\n</think>\\n\\nAn answer."}',
        '```python\nsample = """\n<think>\nA thought.\n</think>\n"""\n```',
        "````markdown\n```\n</think>\n```\n````",
        "~~~\n<think>\n~~~\nThat opens it.",
        "<verdict>\n<reasoning>It is late.</reasoning>\n</verdict>",
        "```\n<|channel|>analysis<|message|>A thought.<|end|><|channel|>final<|message|>An answer.\n```",
        "analysisResult holds the totals.",
        "    indented, with no tag\n",
    ],
)
def test_a_tag_that_is_only_mentioned_stays(text):
    assert cleaned(text) == Message("assistant", text)


def test_a_model_stuck_on_a_tag_has_said_nothing():
    assert cleaned("</think>\n" * 100_000 + "and").text == ""


def test_an_element_that_the_prompt_asks_for_is_part_of_the_answer():
    answer = "<reasoning>Six sevens.</reasoning><answer>42</answer>"
    assert cleaned(f"<think>Hm.</think>{answer}", "Reply in <reasoning> and <answer>, not <think>.").text == answer


def test_harmony_commentary_alone_is_interim():
    message = cleaned(f"{ANALYSIS}<|channel|>commentary<|message|>One moment.<|end|>")
    assert message == Message("assistant", "One moment.", interim=True)


@pytest.mark.parametrize(
    "text",
    [
        f'{ANALYSIS}<|channel|>commentary to=functions.python <|constrain|>json<|message|>{{"code": "1"}}<|call|>',
        f'{ANALYSIS} to=functions.python<|channel|>commentary<|message|>{{"code": "1"}}<|call|><|channel|>final<|message|>2',
        'analysisRun it.assistantcommentary to=functions.python json{"code": "1"}',
    ],
)
def test_a_harmony_call_left_in_the_text_is_a_call(text):
    message = cleaned(text, with_tool=True)
    assert (message.text, [(call.name, json.loads(call.arguments)) for call in message.calls]) == (
        "",
        [("python", {"code": "1"})],
    )


PIECES = ["<think>", "</think>", "[THINK]", "[/THINK]", "`", "```", '"', "\n", " ", "a", ".", "\udce9", ANALYSIS]


@given(st.lists(st.sampled_from([*PIECES, "<|channel|>final<|message|>"])).map("".join))
@pytest.mark.slow
def test_a_recorded_reply_is_not_cleaned_any_further_on_replay(text):
    once = cleaned(text).text
    assert cleaned(once).text == once


@pytest.mark.slow
async def test_a_model_given_as_an_object_is_cleaned_too(open_session):
    model = ScriptedModel(lambda prompt: f"Perhaps\n{DRAFT}\n</think>\n{CODE if prompt.system else 'plain'}")
    session = await open_session(model=model, agents={"action": "fence"})
    assert await value(session, "await rlm.ask('Go.'), await rlm.llm('Go.')") == (42, "plain")
