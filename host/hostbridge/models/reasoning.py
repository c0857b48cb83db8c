"""Takes out the reasoning that a model wrote into its text, where its server left it there."""

import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

_NAMES = ("think", "thinking", "thought", "reasoning", "seed:think", "mm:think")
_CLOSING_OF = {f"<{name}>": f"</{name}>" for name in _NAMES} | {
    "[THINK]": "[/THINK]",
    "◁think▷": "◁/think▷",
    "<|begin_of_thought|>": "<|end_of_thought|>",
    "<|START_THINKING|>": "<|END_THINKING|>",
    "<|channel>thought": "<channel|>",
}
_OPENING, _CLOSING = ("|".join(map(re.escape, tags)) for tags in (_CLOSING_OF, _CLOSING_OF.values()))
# People also ask for these as the form of an answer, and documents hold them.
_ORDINARY = re.compile(r"</?(thinking|thought|reasoning)>")
_MOST_THOUGHTS = 100  # with more, the model is stuck repeating itself
_ANY_TAG = re.compile(f"{_OPENING}|{_CLOSING}")
# A tag inside code or quotes is only mentioned, so those are matched whole and passed over.
_SCAN = re.compile(
    "|".join(
        [
            r"^[ \t]*(?P<fence>`{3,}|~{3,})[^`\n]*\n(?:(?![ \t]*(?P=fence)).*\n)*+[ \t]*(?P=fence)[ \t\r]*$",
            r"(?<!`)(?P<ticks>``?)[^`\n]+(?P=ticks)(?!`)",
            r'(?<![\w\\])[bfr]{0,2}"(?:[^"\\\n]|\\.)*+"(?!\w)',
            r"(?<![\w\\])[bfr]{0,2}'(?:[^'\\\n]|\\.)*+'(?!\w)",
            f"(?P<opening>{_OPENING})",
            f"(?P<closing>{_CLOSING})",
        ]
    ),
    re.MULTILINE,
)

_CHANNELS = "analysis|commentary|final"
_HARMONY_START = re.compile(r"\s*<\|(?:start\|>assistant|channel\|>)")
_HARMONY_TURN = re.compile(r"<\|end\|>\s*(?:<\|start\|>assistant)?<\|channel\|>")
_HARMONY_END = re.compile(r"<\|(?:end|return|call)\|>")
# What is left of harmony when a server decodes it without its special tokens.
_BARE_START = re.compile(rf"analysis(?:(?:We|The|User|Need) |.*?assistant(?:{_CHANNELS}))|assistantfinal", re.DOTALL)
_BARE_HEAD = re.compile(rf"(?:^|assistant)((?:{_CHANNELS})(?: to=[\w.]+ ?(?:json|code)?)?)")


class Said(NamedTuple):
    text: str
    interim: bool = False
    call: tuple[str, str] | None = None  # the name and arguments of a tool call that the server did not take as one


def without_reasoning(text: str, was_asked_for: Callable[[str], bool]) -> Said:
    """`was_asked_for` tells whether the prompt names a tag."""
    said = Said(text)
    for _ in range(_MOST_THOUGHTS):
        text = said.text
        said = _harmony(text) or said._replace(text=_without_first_thought(text, was_asked_for))
        if said.text == text:
            return said
    return Said("")


def _harmony(text: str) -> Said | None:
    """gpt-oss writes messages on channels: `analysis` is reasoning, and only `final` is the answer."""
    if _BARE_START.match(text):
        text = _BARE_HEAD.sub(r"<|end|><|channel|>\1<|message|>", text)
    elif not _HARMONY_START.match(text):
        turn = _HARMONY_TURN.search(text)
        if not turn or any(quoted.start() < turn.start() < quoted.end() for quoted in _SCAN.finditer(text)):
            return None
        text = text[turn.start() :]
    remark = ""
    for message in _HARMONY_END.split(text):
        head, _, body = message.partition("<|message|>")
        if recipient := re.search(r"to=(?:functions\.)?(\w+?)(?:json|code)?\b", head):
            return Said(remark, True, (recipient[1], body))  # whatever follows a call is made up
        if "final" in head:
            return Said(body)
        if "commentary" in head:
            remark = body
    return Said(remark, True)


def _without_first_thought(text: str, was_asked_for: Callable[[str], bool]) -> str:
    mentioned = False  # a tag was opened in the middle of a line
    for tag in _tags(text):
        ordinary = _ORDINARY.fullmatch(tag[0])
        if ordinary and was_asked_for(f"<{ordinary[1]}>"):
            continue
        before, after = text[: tag.start()], text[tag.end() :]
        if tag["opening"]:
            # In the middle of a reply, <thought> and <reasoning> are more often a document's own elements.
            on_its_line = before.endswith("\n") and not (ordinary and ordinary[1] != "thinking")
            if on_its_line or not before.strip():
                return _joined(before, _after(_CLOSING_OF[tag[0]], after))
        elif not mentioned and not _is_in_a_sentence(before, after):
            return _joined("", after)  # the chat template wrote the opening tag
        mentioned = bool(tag["opening"])
    return text


def _tags(text: str) -> Iterator[re.Match[str]]:
    scanned = _SCAN.finditer(text) if _ANY_TAG.search(text) else ()
    return (found for found in scanned if found["opening"] or found["closing"])


def _after(closing: str, thought: str) -> str:
    """Nothing, if the reply ended while the model was thinking. Stray quotes may hide the closing tag."""
    end = next((tag.start() for tag in _tags(thought) if tag[0] == closing), thought.rfind(closing))
    return "" if end < 0 else thought[end + len(closing) :]


def _is_in_a_sentence(before: str, after: str) -> bool:
    return bool(re.search(r"[\w,:] \Z", before[-2:])) and not re.match(r"[ \t\r]*\n\s*\S", after)


def _joined(before: str, after: str) -> str:
    """The answer's first line keeps its indentation."""
    return (before if before.strip() else "") + re.sub(r"\A(?:\s*\n| *)", "", after)
