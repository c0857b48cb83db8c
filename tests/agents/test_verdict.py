"""What a reply is taken for, in the shapes that real models write."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hostbridge.agents.verdict import Answer, AskAgain, Run, Situation, judge
from hostbridge.records.messages import Message

F = "```"
CODE = "finish(len(context))"
ARGUMENTS = json.dumps({"code": CODE})
FENCE_MODE = Situation(fenced=True, has_called=False, seen_context=True, children_at_work=False, refused=None)
TOOL_MODE = FENCE_MODE._replace(fenced=False)
AFTER_A_CALL = TOOL_MODE._replace(has_called=True)
every_mode = pytest.mark.parametrize(
    "situation", [FENCE_MODE, TOOL_MODE, AFTER_A_CALL], ids=["fence", "tool", "called"]
)


def verdict(text, situation=FENCE_MODE):
    return judge(Message("assistant", text), situation)


@pytest.mark.parametrize("situation", [FENCE_MODE, TOOL_MODE], ids=["fence", "tool"])
@pytest.mark.parametrize(
    "reply",
    [
        f"{F}python\n{CODE}\n{F}",
        f"{F}python\r\n{CODE}\r\n{F}\r\n",
        f"{F} Python3 \n{CODE}\n{F}",
        f"{F}{{python}}\n{CODE}\n{F}",
        f'{F}python title="count.py"\n{CODE}\n{F}',
        f"{F}tool_code\n{CODE}\n{F}",
        f"{F}py\n{CODE}\n{F}<end_code>",
        f"~~~python\n{CODE}\n~~~",
        f"`{F}python\n{CODE}\n{F}`",
        f"{F}\n{CODE}\n{F}",
        f"{F}python\n{CODE}{F}",
        f"{F}python {CODE}{F}",
        f"{F}python {CODE}\n{F}",
        f"Like so: {F}python\n{CODE}\n{F} and done.",
        f"I write a {F}python block, as asked.\n{F}python\n{CODE}\n{F}",
        f"1. Count:\n   {F}python\n   {CODE}\n   {F}",
        f"- {F}python\n  {CODE}\n  {F}",
        f"> {F}python\n> {CODE}\n> {F}",
        f"{F}pycon\n>>> {CODE}\n812\n{F}",
        f"Given\n{F}\nx = some data\n{F}\nand\n{F}json\n[1]\n{F}\nrun\n{F}python\n{CODE}\n{F}",
        f"{F}python\n{CODE}\n{F}\nOutput:\n{F}\nprint(812)\n{F}",
        CODE,
        f"`{CODE}`",
    ],
)
def test_code_is_found_in_a_fence_however_it_is_written(reply, situation):
    assert verdict(reply, situation) == Run([CODE])


@pytest.mark.parametrize(
    "code",
    [
        f'text = """\n{F}python\n1\n{F}\n"""\nfinish(text)',
        f"finish(reply.strip('{F}'))",
        f'# it\'s not `this`\nfinish("{F}")  # nor "that',
        "if context:\n    finish(1)",
        "%%bash\necho it's",
    ],
)
def test_a_block_ends_at_its_own_fence_only(code):
    assert verdict(f"{F}python\n{code}\n{F}\nThat's it.") == Run([code])


@every_mode
@pytest.mark.parametrize(
    "reply",
    [
        f'<tool_call>\n{{"name": "python", "arguments": {ARGUMENTS}}}\n</tool_call>',
        f'{{"name": "python", "parameters": {ARGUMENTS}}}',
        f'{F}json\n{{"name": "python", "arguments": {ARGUMENTS}}}\n{F}',
        f'{{"name": "python", "arguments": {json.dumps(ARGUMENTS)}}}',
        f'<invoke name="python">\n<parameter name="code">{CODE}</parameter>\n</invoke>\nIt has 812.',
        f"Counting.\n<function=python>\n<parameter=code>\n{CODE}\n</parameter>\n</function>\n</tool_call>",
        f"<tool_call>python\n<arg_key>code</arg_key>\n<arg_value>{CODE}</arg_value>\n</tool_call>",
        f"[TOOL_CALLS]python[ARGS]{ARGUMENTS}",
        f"<|python_tag|>{CODE}",
        f"<|tool_call_begin|>functions.python:0<|tool_call_argument_begin|>{ARGUMENTS}<|tool_call_end|>",
        f"<\uff5ctool\u2581call\u2581begin\uff5c>function<\uff5ctool\u2581sep\uff5c>python\n{F}json\n{ARGUMENTS}\n{F}",
        f"commentary to=functions.python json{ARGUMENTS}",
        f"Action: python\nAction Input: {ARGUMENTS}",
        f"<code>\n{CODE}\n</code>",
        f"[python(code={CODE!r})]",
        f"{F}tool_code\nprint(default_api.python(code={CODE!r}))\n{F}",
    ],
)
def test_a_call_that_came_as_text_is_run(reply, situation):
    assert verdict(reply, situation) == Run([CODE])


@every_mode
@pytest.mark.parametrize(
    "reply",
    [
        "<function=python>\n<parameter=code>\nfinish(1",
        '<tool_call>{"name": "python", "arguments": {"code": "print(1',
        '{"name": "finish", "arguments": {"value": 3}}',
        "There are three.\n\nfinish(3)",
        "FINAL(3)",
    ],
)
def test_a_failed_attempt_at_code_is_never_the_answer_even_if_repeated(reply, situation):
    assert verdict(reply, situation._replace(refused=reply)) == AskAgain("unreadable_call")


@every_mode
@pytest.mark.parametrize(
    "reply",
    [
        "42",
        "pass",
        "context",
        "x = 5",
        "y = sin(x)",
        "Total: len(context)",
        "Let me count: there are 3 words.",
        "There are 3. Let me know if you need more.",
        "Qwen wraps its calls in `<tool_call>` tags.",
        '{"name": "python", "year": 1991}',
        '{"code": "E42"}',
        f"{F}\n42\n{F}",
        f"Here is the query:\n{F}sql\nSELECT 1\n{F}",
        "def double(n):\n    return n * 2",
    ],
)
def test_an_ordinary_answer_is_taken_at_once(reply, situation):
    assert verdict(reply, situation) == Answer(reply)


@every_mode
@pytest.mark.parametrize(
    "reply",
    [
        "Let me look at the data first.",
        "The file is a CSV. Now I'll parse it with pandas.",
        "Okay, first I need to check context.keys()...",
        "Great, let me count the rows.",
        "I see the header, so I'll count the rows next.",
        "The file has a header. Next step: counting the rows.",
        "Counting the rows now, one moment please...",
        "Here is the code:",
        "I would call finish(3) now.",
        f"{F}bash\nwc -l data.txt\n{F}",
    ],
)
def test_a_doubtful_reply_is_the_answer_only_when_the_model_repeats_it(reply, situation):
    assert isinstance(verdict(reply, situation), AskAgain)
    assert verdict(reply, situation._replace(refused=reply)) == Answer(reply)


def test_no_reply_is_the_answer_before_the_context_is_seen():
    unseen = TOOL_MODE._replace(seen_context=False, refused="812")
    assert verdict("812", unseen) == AskAgain("unseen_context")


def test_a_definition_is_an_answer_where_code_is_run_by_a_tool():
    reply = f"{F}python\nimport math\n\ndef area(r):\n    return math.pi * r**2\n{F}"
    assert verdict(reply, TOOL_MODE) == Answer(reply)


def test_code_that_a_model_quotes_after_calling_the_tool_is_not_run_again():
    reply = f"Sent, with:\n{F}python\nawait host.mail.send(to=context)\n{F}"
    assert verdict(reply, AFTER_A_CALL) == AskAgain("maybe_code")
    assert verdict(reply, AFTER_A_CALL._replace(refused=reply)) == Answer(reply)


def test_a_model_that_cannot_call_the_tool_gets_its_second_fence_run():
    reply = f"{F}python\nprint(2**100)\n{F}"
    assert verdict(reply, TOOL_MODE) == AskAgain("fence_not_run")
    assert verdict(reply, TOOL_MODE._replace(refused="other")) == Run(["print(2**100)"])


@pytest.mark.parametrize("guess", [f"{F}\n812\n{F}", "This prints 812.", "Output: 812"])
def test_blocks_after_made_up_output_are_dropped(guess):
    assert verdict(f"{F}python\nn = f()\n{F}\n{guess}\n{F}python\nn = 812\n{F}") == Run(["n = f()"], more=True)


def test_a_reply_that_was_cut_off_never_runs():
    assert judge(Message("assistant", f"{F}python\n{CODE}\n{F}", truncated=True), FENCE_MODE) == AskAgain("truncated")


def test_a_remark_that_the_provider_marks_as_such_is_no_answer():
    assert judge(Message("assistant", "Almost there", interim=True), TOOL_MODE) == AskAgain("not_an_answer")


@settings(max_examples=300, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from([F, "~~~", "python", "\n", " ", "'", '"""', "\\", CODE, "<tool_call>", "> ", '"code":', "\0", "\udce9"])))  # fmt: skip
@pytest.mark.slow
def test_a_line_that_calls_finish_is_never_part_of_an_answer_outside_a_fence(pieces):
    reply = f"{CODE}\n{''.join(pieces)}"
    assert not isinstance(verdict(reply, TOOL_MODE), Answer)
