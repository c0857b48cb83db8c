"""From an answer to a number."""

import hashlib
import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from .. import answers, digests, values
from ..errors import HostError

Score = Callable[..., Any]

_EXTRAS = ("child", "seconds")


class Verdict(NamedTuple):
    score: float
    notes: dict[str, Any]


class Scorer:
    def __init__(self, score: Score | None, cases: Sequence[Mapping[str, Any]]) -> None:
        self.is_equality = score is None
        self._score = score or (lambda answer, case: equal(answer, case["expected"]))
        self.is_async = inspect.iscoroutinefunction(score)
        if score is None:
            for at in (at for at, case in enumerate(cases) if "expected" not in case):
                raise ValueError(f'case {at} has no "expected" to compare with; add it, or pass score=...')
        try:
            signature = inspect.signature(self._score)
            self._extras = [name for name in _EXTRAS if name in list(signature.parameters)[2:]]
            signature.bind(None, None, **dict.fromkeys(self._extras))
        except (TypeError, ValueError) as error:
            raise TypeError(f"score must be a function of (answer, case): {error}") from None
        self._digest = digests.digest(self._score)

    def identity(self, case: Mapping[str, Any], agent_id: str) -> str:
        """All that a verdict depends on. The agent stands for the prompt, the context and the answer."""
        rest = [(key, _text(value)) for key, value in case.items() if key not in ("prompt", "context", "files")]
        return hashlib.sha256(ascii([self._digest, agent_id, rest]).encode()).hexdigest()

    async def verdict(self, answer: Any, case: Mapping[str, Any], **extras: Any) -> Verdict:
        given = self._score(answer, case, **{name: extras[name] for name in self._extras})
        given = await given if inspect.isawaitable(given) else given
        notes = dict(given) if isinstance(given, Mapping) and "score" in given else {"score": given}
        number = answers.plain_number(notes.pop("score"))
        if not hasattr(number, "__float__") or not math.isfinite(number):
            raise HostError(f"it gave {given!r:.200}, and a score is a number or a bool", "invalid_result")
        return Verdict(float(number), notes)


def equal(answer: Any, expected: Any) -> bool:
    """As `==`, but a tuple arrives as a list, a model may stand for its fields, and tables compare as wholes."""
    if hasattr(expected, "equals"):
        return bool(expected.equals(answer))
    if hasattr(answer, "equals"):
        return False
    answer, expected = answers.plain_value(answer), answers.plain_value(expected)
    if isinstance(answer, list | tuple) and isinstance(expected, list | tuple):
        return len(answer) == len(expected) and all(map(equal, answer, expected))
    if isinstance(answer, Mapping) and isinstance(expected, Mapping):
        return answer.keys() == expected.keys() and all(equal(answer[key], expected[key]) for key in expected)
    same = answer == expected
    return bool(same.all() if hasattr(same, "all") else same)


def is_near(answer: Any, expected: Any) -> bool:
    """Whether the two differ only as "42." does from 42, or "Paris" from "paris"."""
    scalars = all(isinstance(one, str | int | float) for one in (answer, expected))
    return scalars and len({str(one).strip(" \n.*`").casefold() for one in (answer, expected)}) == 1


def _text(value: Any) -> str:
    if isinstance(value, set | frozenset):
        return repr(sorted(map(_text, value)))
    return values.exact_json(value) or digests.without_addresses(value)
