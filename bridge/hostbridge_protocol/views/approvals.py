"""The question that a person is asked before a call runs."""

from typing import Any

from ..text import plain

QUESTION = "Approve? [y/N] "


def approval_text(name: str, arguments: dict[str, Any], caller: str) -> str:
    """Every argument in full, as a repr: no value can fake a line of the prompt or hide behind a cut."""
    lines = [f"  {key if key.isidentifier() else repr(key)} = {value!r}" for key, value in arguments.items()]
    return plain("\n".join([f"{caller} asks to call {name}", *lines]))


def is_yes(answer: str) -> bool:
    return answer.strip().lower() in ("y", "yes")
