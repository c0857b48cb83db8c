"""What an experiment is asked to do, checked before anything is paid for."""

import difflib
from collections.abc import Iterable, Mapping
from typing import Any

from . import datasets
from .scoring import Score, Scorer

Case = Mapping[str, Any]

MOST_TRIALS = 20_000
_READ = ("prompt", "context", "expected", "name", "output_schema", "files")
_OF_EVALUATE = ("variants", "repeats", "score", "fresh")
_OF_A_CASE = ("context", "files", "name")


class Design:
    def __init__(self, cases: Any, variants: Any, score: Score | None, repeats: int, common: Mapping[str, Any]) -> None:
        """`common` are the options that every variant starts from."""
        if datasets.is_dataset(cases):
            cases, evaluators = datasets.read(cases)
            score = score or evaluators
        self.cases = _cases(cases)
        for key in common:
            for meant in difflib.get_close_matches(key, _OF_EVALUATE, 1, 0.8):
                raise TypeError(f"evaluate has no option {key!r}; did you mean {meant!r}?")
        self.variants = {name: {**common, **options} for name, options in _variants(variants).items()}
        self.shares_budget = common.get("budget") is not None
        if self.shares_budget and any("budget" in options for options in _variants(variants).values()):
            raise ValueError("give a budget to the whole experiment, or to each trial in the variants, but not both")
        if type(repeats) is not int or repeats < 1:
            raise ValueError(f"repeats must be a whole number from 1, not {repeats!r}")
        self.repeats = repeats
        if (trials := len(self.cases) * len(self.variants) * repeats) > MOST_TRIALS:
            raise ValueError(f"that makes {trials:,} trials, and an experiment may have {MOST_TRIALS:,}; split it")
        for name, options in self.variants.items():
            self._check_variant(name, options)
        self.scorer = Scorer(score, self.cases)

    def label(self, case: int) -> str:
        name = self.cases[case].get("name")
        return f"case-{case}" if name is None else str(name)

    def output_schema(self, variant: str, case: int) -> Any:
        own = self.cases[case].get("output_schema")
        return self.variants[variant].get("output_schema") if own is None else own

    def _check_variant(self, name: str, options: Mapping[str, Any]) -> None:
        for key in filter(options.__contains__, _OF_A_CASE):
            raise ValueError(f'"{key}" belongs in each case, not in a variant or the common options')
        for at, case in enumerate(self.cases):
            if "prompt" in options and "prompt" in case:
                how = 'to word a variant differently, give it "instructions"'
                raise ValueError(f"case {at} and the variant {name!r} both have a prompt; {how}")
            prompt = case.get("prompt", options.get("prompt"))
            if not isinstance(prompt, str) or not prompt.strip():
                found = f"its prompt is {prompt!r}" if "prompt" in case else f"its keys are {', '.join(map(str, case))}"
                raise ValueError(f'case {at} needs a text as "prompt", or pass prompt=... for all; {found}')


def _cases(cases: Any) -> list[Case]:
    if hasattr(cases, "columns") and hasattr(cases, "to_dict"):
        rows = zip(cases.to_dict("records"), cases.isna().to_numpy().tolist(), strict=True)
        cases = [_filled(row, gaps) for row, gaps in rows]
    if isinstance(cases, str | bytes | Mapping) or not isinstance(cases, Iterable):
        example = '[{"prompt": "What is 6 times 7?", "expected": 42}]'
        raise TypeError(f"cases must be a list of dicts such as {example}, not a {type(cases).__name__}")
    if not (cases := list(cases)):
        raise ValueError("there are no cases")
    checked: set[Any] = set(_READ)
    for at, case in enumerate(cases):
        if not isinstance(case, Mapping):
            raise TypeError(f'case {at} is a {type(case).__name__}; write a dict such as {{"prompt": ...}}')
        for key in case.keys() - checked:
            for meant in difflib.get_close_matches(str(key).strip().lower(), _READ, 1, 0.85):
                if meant not in case:
                    raise ValueError(f"case {at} has the key {key!r} and no {meant!r}; rename it")
        checked |= case.keys()
    return cases


def _filled(row: Case, gaps: list[bool]) -> Case:
    """An empty cell in a column that we read is a key that the case lacks."""
    return {
        key: item for (key, item), is_empty in zip(row.items(), gaps, strict=True) if not (is_empty and key in _READ)
    }


def _variants(variants: Any) -> Mapping[str, Mapping[str, Any]]:
    if variants is None:
        return {"default": {}}
    if not (
        isinstance(variants, Mapping)
        and variants
        and all(isinstance(name, str) and name and isinstance(options, Mapping) for name, options in variants.items())
    ):
        raise TypeError('variants must be names with options, such as {"a": {}, "b": {"instructions": "Check twice."}}')
    return variants
