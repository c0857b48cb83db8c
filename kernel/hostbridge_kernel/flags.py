"""The options of an agent, as `%%ask` and `%%chat` take them."""

from typing import Any

from IPython.core.error import UsageError

from hostbridge_protocol.client.tools import by_name

FLAGS: dict[str, dict[str, Any]] = {
    "--tools": {"action": "append", "metavar": "F,G", "help": "functions that it may call, or a list of them"},
    "--instructions": {"metavar": "TEXT", "help": "added to its system prompt: quoted text, or a variable"},
    "--sub-model": {"metavar": "M", "help": "for its plain calls and its sub-agents"},
    "--temperature": {"type": float},
    "--max-turns": {"type": int},
    "--budget": {"action": "append", "metavar": "usd=0.5", "help": "calls, tokens or usd, for it and all below it"},
}


def options(parsed: Any, namespace: dict[str, Any]) -> dict[str, Any]:
    """Those that were given."""
    found = {
        "tools": parsed.tools and tools(items(parsed.tools), namespace),
        "instructions": parsed.instructions and _text(parsed.instructions, namespace),
        "sub_model": parsed.sub_model,
        "temperature": parsed.temperature,
        "max_turns": parsed.max_turns,
        "budget": parsed.budget and dict(map(_limit, items(parsed.budget))),
    }
    return {name: value for name, value in found.items() if value is not None}


def items(words: list[str]) -> list[str]:
    return [item.strip() for word in words for item in word.strip("\"'").split(",") if item.strip()]


def tools(names: list[str], namespace: dict[str, Any]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name in names:
        if name not in namespace:
            raise UsageError(f"there is no function named {name!r}; define it in an earlier cell")
        value = namespace[name]
        found |= by_name(value if isinstance(value, list | tuple | dict) else {name: value})
    return found


def _text(word: str, namespace: dict[str, Any]) -> str:
    if isinstance(value := namespace.get(word), str):
        return value
    return word[1:-1] if len(word) > 1 and word[0] == word[-1] in "\"'" else word  # IPython leaves the quotes on


def _limit(item: str) -> tuple[str, float]:
    name, _, amount = item.partition("=")
    try:
        return name, {"calls": int, "tokens": int, "usd": float}[name](amount)
    except (KeyError, ValueError):
        raise UsageError(f"--budget takes calls=N, tokens=N or usd=N, and not {item!r}") from None
