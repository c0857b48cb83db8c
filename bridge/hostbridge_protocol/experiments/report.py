"""What an experiment found."""

import collections
import importlib
import json
import os
import statistics
from collections.abc import Awaitable, Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from .. import answers
from ..text import clip, without_surrogates
from ..views import experiment as view
from ..views.markup import Bundle, count
from . import intervals
from .design import Design
from .scoring import Score, is_near

Row = dict[str, Any]

_MOST_SHOWN = 50
_RECORDED_CHARS = 2000


class Report:
    """The result of `evaluate`. As a cell's value it shows a table, a chart and the cases to look at.

    `rows` has a dict for each trial, `summary` one for each variant, and `differences` one for each variant but the
    first, against the first. `disagreements` are the positions of the cases that the variants score differently on,
    the widest gap first. `notes` say what to know before trusting the figures. `is_complete` is false if a trial
    failed for a cause outside its agent, or could not be scored.
    """

    def __init__(
        self,
        design: Design,
        rows: list[Row],
        notes: Sequence[str],
        is_complete: bool,
        rescore: Callable[[Score | None], Awaitable["Report"]],
    ) -> None:
        self.rows = rows
        self.cases = design.cases
        self.is_complete = is_complete
        self._design = design
        self._rescore = rescore
        self._transcripts: dict[str, dict[str, Any]] = {}
        self._scale = intervals.scale_of(row["score"] for row in rows)
        self._best = 1 if self._scale != "any" else max(row["score"] for row in rows)
        self._trials: dict[str, list[list[Row]]] = {name: [[] for _ in self.cases] for name in design.variants}
        for row in rows:
            self._trials[row["variant"]][row["case"]].append(row)
        self._means = {
            name: [statistics.fmean(row["score"] for row in repeats) for repeats in cases]
            for name, cases in self._trials.items()
        }
        first, *others = design.variants
        self.summary = {name: self._summary(name) for name in design.variants}
        self.differences = {name: self.compare(name, first) for name in others}
        gaps = [max(means) - min(means) for means in zip(*self._means.values(), strict=True)]
        self.disagreements = sorted((at for at, gap in enumerate(gaps) if gap > 1e-12), key=lambda at: -gaps[at])
        self.notes = [*notes, *self._near_misses()]

    def compare(self, variant: str, against: str) -> dict[str, Any]:
        """The paired difference of two variants' scores, its interval, and how many cases each has won."""
        for name in (name for name in (variant, against) if name not in self._means):
            raise KeyError(f"there is no variant {name!r}; there are {', '.join(self._means)}")
        gaps = [round(one - other, 12) for one, other in zip(self._means[variant], self._means[against], strict=True)]
        wins, losses = sum(gap > 0 for gap in gaps), sum(gap < 0 for gap in gaps)
        tally = {"wins": wins, "losses": losses, "ties": len(gaps) - wins - losses}
        return {"against": against, **intervals.of_difference(gaps, self._scale)._asdict(), **tally}

    async def rescore(self, score: Score | None = None) -> "Report":
        """A new report of the same answers under another `score`. No agent runs again."""
        return await self._rescore(score)

    def to_pandas(self) -> Any:
        """`rows` as a DataFrame."""
        return importlib.import_module("pandas").DataFrame(self.rows)

    def to_jsonl(self, path: str | os.PathLike[str] | None = None) -> str:
        """`rows` as JSON lines, with each child as its id. Returns the text, and writes it if given a path."""
        lines = (", ".join(f'"{key}": {_json(value)}' for key, value in row.items()) for row in self.rows)
        return _written(path, "".join(f"{{{line}}}\n" for line in lines))

    def to_html(self, path: str | os.PathLike[str] | None = None) -> str:
        """The display as a page of its own. Returns the text, and writes it if given a path."""
        return _written(path, view.page(self._shown()))

    def __repr__(self) -> str:
        return view.text(self._shown())

    def _repr_mimebundle_(self, **_: Any) -> Bundle:
        shown = self._shown()
        return {"text/plain": view.text(shown), "text/html": view.html(shown)}

    def _summary(self, name: str) -> dict[str, Any]:
        rows = [row for repeats in self._trials[name] for row in repeats]
        totals = {key: sum(row[key] for row in rows) for key in ("usd", "tokens", "seconds")}
        counts = {"failed": sum(row["error"] is not None for row in rows), "trials": len(rows)}
        return intervals.of_mean(self._means[name], self._scale)._asdict() | totals | counts

    def _near_misses(self) -> list[str]:
        if not self._design.scorer.is_equality:
            return []
        wrong = ((row["answer"], self.cases[row["case"]]["expected"]) for row in self.rows if not row["score"])
        if not (near := [pair for pair in wrong if is_near(*pair)]):
            return []
        example = "{!r:.40} for {!r:.40}".format(*near[0])
        how = "Give an output_schema, or score these answers anew with `await report.rescore(score)`."
        return [f"{count(len(near), 'wrong answer')} missed only by type, case or spacing, as {example}. {how}"]

    def _to_look_at(self) -> tuple[list[int], list[int]]:
        """The disagreements; and the other cases with a failure, or with less than the best score."""
        doubtful = {row["case"] for row in self.rows if self._fell_short(row)} - set(self.disagreements)
        means = next(iter(self._means.values()))
        return self.disagreements, sorted(doubtful, key=lambda at: (means[at], at))

    def _fell_short(self, row: Row) -> bool:
        return bool(row["error"] or row["score"] < self._best)

    def _for_the_record(self, answered: set[str]) -> dict[str, Row]:
        """By agent. Those that have not `answered` have their error there already."""
        expected = {at: view.brief(case["expected"]) for at, case in enumerate(self.cases) if "expected" in case}

        def facts(row: Row) -> Row:
            error = row["error"] if row["child"].rlm_child_id in answered else None
            texts = {
                "expected": expected.get(row["case"]),
                "notes": row["notes"] and _json(row["notes"]),
                "error": error,
            }
            kept = {key: clip(without_surrogates(text), _RECORDED_CHARS) for key, text in texts.items() if text}
            return {"score": row["score"], "fell_short": self._fell_short(row), **kept}

        return {row["child"].rlm_child_id: facts(row) for row in self.rows}

    def _samples(self, case: int) -> list[Row]:
        """Of each variant, the repeat nearest to its mean there, and of two such the worse."""
        return [
            min(trials[case], key=lambda row: (round(abs(row["score"] - self._means[name][case]), 9), row["score"]))
            for name, trials in self._trials.items()
        ]

    async def _fetch_transcripts(self, fetch: Callable[[list[str]], Awaitable[dict[str, Any]]]) -> None:
        cases = [case for group in self._to_look_at() for case in group[:_MOST_SHOWN]]
        self._transcripts = await fetch([row["child"].rlm_child_id for case in cases for row in self._samples(case)])

    def _shown(self) -> dict[str, Any]:
        causes = collections.Counter((row["variant"], row["error"]) for row in self.rows if row["error"])
        groups = [
            {"count": len(all_), "cases": list(map(self._case, all_[:_MOST_SHOWN]))} for all_ in self._to_look_at()
        ]
        return {
            "cases": len(self.cases),
            "repeats": self._design.repeats,
            "is_a_share": self._scale != "any",
            "is_complete": self.is_complete,
            "summary": self.summary,
            "differences": self.differences,
            "notes": self.notes,
            "failures": [(*key, number) for key, number in causes.most_common()],
            "disagreements": groups[0],
            "others": groups[1],
        }

    def _case(self, at: int) -> dict[str, Any]:
        case = self.cases[at]
        return {
            "name": self._design.label(at),
            "prompt": case.get("prompt", ""),
            **({"expected": case["expected"]} if "expected" in case else {}),
            "means": {name: means[at] for name, means in self._means.items()},
            "trials": [
                row | {"transcript": self._transcripts.get(row["child"].rlm_child_id)} for row in self._samples(at)
            ],
        }


def _json(value: Any) -> str:
    try:
        return json.dumps(value, default=_plain, allow_nan=False)
    except (TypeError, ValueError):  # keys or numbers that JSON does not have
        return json.dumps(repr(value))


def _plain(value: Any) -> Any:
    if hasattr(value, "rlm_child_id"):
        return value.rlm_child_id
    if hasattr(value, "to_json"):
        return json.loads(value.to_json(orient="split", date_format="iso", double_precision=15))
    if isinstance(value, set | frozenset):
        return sorted(value, key=repr)
    if isinstance(value, Mapping):
        return dict(value)
    return str(value) if (plain := answers.plain_value(value)) is value else plain


def _written(path: str | os.PathLike[str] | None, text: str) -> str:
    if path is not None:
        Path(path).touch(0o600)
        Path(path).write_text(text, "utf-8")
    return text
