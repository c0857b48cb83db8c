"""One experiment, from its request to its report. The host runs the agents; the caller's own code scores them."""

import asyncio
import copy
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from .. import answers, contexts, values
from ..errors import HostError, describe
from ..experiments.design import Case, Design
from ..experiments.report import Report, Row
from ..experiments.scoring import Score, Scorer, Verdict
from ..text import one_line, without_surrogates
from ..views.markup import count
from .child import Child
from .options import as_kwargs
from .requests import Client

Facts = dict[str, Any]
MakeChild = Callable[[Facts, Any], Awaitable[Child]]  # from a trial's facts and its output schema

_AT_ONCE = 64
_WORTH_KEEPING_S = 0.05


class Earlier(Child):
    """A trial of an earlier session. It can be looked at, and takes no message."""

    def __init__(self, client: Client, facts: Facts, files: list[Path], answer: Callable[[], Awaitable[Any]]) -> None:
        super().__init__(client, facts)
        self._facts, self._files, self._answer = facts, files, answer

    @property
    def files(self) -> list[Path]:
        return list(self._files)

    async def result(self, timeout: float | None = None) -> Any:
        return await self._answer()

    async def record(self) -> dict[str, Any]:
        return dict(await self._client.host_request("experiment.record", {"target": self}))

    def _look(self, request: str) -> Any:
        if request == "rlm.status":
            return self._facts
        return self._client.host_request_sync("experiment.transcripts", {"targets": [self]})[self.rlm_child_id]


class Experiment:
    def __init__(self, client: Client, design: Design, make_child: MakeChild) -> None:
        self._client = client
        self._request = client.host_request
        self._design = design
        self._make_child = make_child
        self._trials: list[Row] = []  # not yet scored
        self._notes: list[str] = []
        self._stopped = 0  # trials that can go on

    async def run(self, context: Callable[[Any], Awaitable[Facts]], fresh: bool) -> Report:
        """`context` gives a case's context as a request takes it."""
        design = self._design
        payload = {
            "cases": [await self._case(at, case, context) for at, case in enumerate(design.cases)],
            "variants": {name: await self._variant(options) for name, options in design.variants.items()},
            "shares_budget": design.shares_budget,
            "repeats": design.repeats,
            "fresh": fresh,
        }
        reply = await self._request("experiment.run", payload)
        self._trials = await _each(self._trial, reply["trials"])
        self._stopped = sum(trial["can_go_on"] for trial in reply["trials"])
        self._notes = _notes(reply["kept"], self._stopped, reply["trials"])
        report = await self._report(design, reply["batch"], reply["verdicts"])
        answered = {trial["rlm_child_id"] for trial in reply["trials"] if not trial["error"]}
        await self._request("experiment.scored", {"scores": report._for_the_record(answered)})
        if not any(row["error"] for row in report.rows):  # else it is kept, so that a second run pays for no more
            await self._request("experiment.forget", {"batch": reply["batch"]})
        return report

    async def _case(self, at: int, case: Case, context: Callable[[Any], Awaitable[Facts]]) -> Facts:
        try:
            files = {name: await contexts.upload(self._request, data, name) for name, data in _files(case)}
            return await context(case.get("context")) | {
                "name": one_line(self._design.label(at), 60),
                "prompt": case.get("prompt") and without_surrogates(case["prompt"]),
                "output_schema": answers.json_schema(case.get("output_schema")),
                "files": files,
            }
        except (OSError, TypeError, ValueError) as error:
            error.add_note(f"In case {at}.")
            raise

    async def _variant(self, options: Mapping[str, Any]) -> Facts:
        kwargs = await as_kwargs(self._client, {key: value for key, value in options.items() if key != "prompt"})
        return {"kwargs": kwargs, "prompt": options.get("prompt")}

    async def _trial(self, facts: Facts) -> Row:
        schema = self._design.output_schema(facts["variant"], facts["case"])
        answer, error, target = None, facts["error"], {"target": facts["rlm_child_id"]}

        async def send_back(problem: str) -> Any:
            try:
                return await self._request("rlm.mend", target | {"problem": problem})
            finally:
                facts.update(await self._request("experiment.trial", target))

        async def result() -> Any:
            if error:
                raise HostError(error, facts["code"] or "invalid_result")
            return answer

        try:
            if not error:
                answer = await answers.mended(
                    await contexts.received(self._request, facts["answer"]), schema, send_back
                )
        except HostError as misfit:
            error = str(misfit)
        child: Child
        if facts["is_earlier"]:
            files = await self._request("experiment.files", target) if facts["has_files"] else []
            child = Earlier(self._client, facts, await contexts.received(self._request, files), result)
        else:
            child = await self._make_child(facts, schema)
        place = {key: facts[key] for key in ("variant", "case", "repeat")}
        case = {
            "name": self._design.label(facts["case"]),
            "expected": self._design.cases[facts["case"]].get("expected"),
        }
        spent = {key: facts[key] for key in ("usd", "tokens", "seconds", "resumed")}
        outcome = {"answer": answer, "score": None, "error": error}
        return place | case | outcome | spent | {"child": child, "session": facts["session"], "notes": {}}

    async def _report(self, design: Design, batch: str | None, kept: Mapping[str, Any]) -> Report:
        mistakes: list[int] = []

        async def scored(at: int) -> Row:
            row = dict(self._trials[at])
            case = design.cases[row["case"]]
            if row["error"]:
                return row
            if str(at) in kept and kept[str(at)]["of"] == design.scorer.identity(case, row["child"].rlm_child_id):
                return row | Verdict(*kept[str(at)]["verdict"])._asdict()
            began = time.monotonic()
            try:
                verdict = await design.scorer.verdict(row["answer"], case, child=row["child"], seconds=row["seconds"])
            except HostError as error:  # of a judge, as when the budget is spent
                return row | {"error": f"it could not be scored: {error}"}
            except Exception as error:
                mistakes.append(at)
                return row | {"error": f"the score function failed: {describe(error)}"}
            if batch and (design.scorer.is_async or time.monotonic() - began > _WORTH_KEEPING_S):
                await self._keep(batch, at, design.scorer.identity(case, row["child"].rlm_child_id), verdict)
            return row | verdict._asdict()

        async def rescore(score: Score | None) -> Report:
            other = copy.copy(design)
            other.scorer = Scorer(score, design.cases)
            return await self._report(other, None, {})

        rows = await _each(scored, range(len(self._trials)))
        worst = min([0.0, *(row["score"] for row in rows if not row["error"])])
        for row in (row for row in rows if row["error"]):
            row["score"] = worst
        order = {name: at for at, name in enumerate(design.variants)}
        rows.sort(key=lambda row: (order[row["variant"]], row["case"], row["repeat"]))
        unscored = sum(bool(row["error"]) for row in rows) - sum(bool(row["error"]) for row in self._trials)
        how = "mend the score function, then run this again or call `await report.rescore(score)`"
        how = f"The answers are kept: {how if mistakes else 'run this again to score them'}."
        notes = [f"{count(unscored, 'answer')} could not be scored, which counts as failing. {how}"]
        report = Report(design, rows, self._notes + notes * bool(unscored), not (unscored or self._stopped), rescore)
        await report._fetch_transcripts(lambda ids: self._request("experiment.transcripts", {"targets": ids}))
        return report

    async def _keep(self, batch: str, at: int, identity: str, verdict: Verdict) -> None:
        """It may have cost a model call."""
        if values.exact_json(list(verdict)):
            kept = {"of": identity, "verdict": list(verdict)}
            await asyncio.shield(self._request("experiment.keep", {"batch": batch, "trial": at, "verdict": kept}))


async def _each(work: Callable[[Any], Awaitable[Row]], items: Any) -> list[Row]:
    left, done = enumerate(items), dict[int, Row]()

    async def worker() -> None:
        for at, item in left:
            done[at] = await work(item)

    workers = [asyncio.ensure_future(worker()) for _ in range(_AT_ONCE)]
    try:
        await asyncio.gather(*workers)
    finally:
        for one in workers:
            one.cancel()
    return [done[at] for at in range(len(done))]


def _files(case: Case) -> Iterator[tuple[str, bytes]]:
    files = case.get("files") or {}
    if not isinstance(files, Mapping):
        paths = list(map(Path, [files] if isinstance(files, str | Path) else files))
        if len(files := {path.name: path for path in paths}) < len(paths):
            raise ValueError('two files have the same name; write "files": {"a.csv": path, "b.csv": other}')
    for name, source in files.items():
        yield name, source if isinstance(source, bytes) else Path(source).expanduser().read_bytes()


def _notes(kept: int, stopped: int, trials: list[Facts]) -> list[str]:
    notes = []
    if kept:
        free = f"{kept:,} of the {len(trials):,} trials are from an earlier run, and were not paid for again."
        notes.append(f"{free} Their first cost is in the figures. fresh=True (or --fresh) starts anew.")
    if resumed := sum(trial["resumed"] for trial in trials):
        lost = "One that was stopped in a cell lost that cell's variables, which may have changed its result"
        notes.append(f"{count(resumed, 'trial')} went on after a stop; see `resumed` in the rows. {lost}.")
    if tokens := sum(trial["usage"]["unconfirmed_tokens"] for trial in trials):
        usd = sum(trial["usage"]["unconfirmed_usd"] for trial in trials)
        amount = f"{tokens:,} tokens" + f" and ${usd:.4f}" * bool(usd)
        notes.append(f"The costs include an estimate of {amount} for calls that were cut off or gave no counts.")
    if stopped:
        why = "for a cause outside the agent, such as the session's budget or the provider"
        notes.append(f"Incomplete: {count(stopped, 'trial')} failed {why}. Run it again to pay only for those.")
    return notes
