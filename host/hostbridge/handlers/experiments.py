"""`experiment.*`: the host's side of `rlm.evaluate`. Each trial is a child of the person's."""

import contextlib
import json
import os
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Annotated, Any

from pydantic import ConfigDict, Field

from hostbridge_protocol.contexts import marker
from hostbridge_protocol.errors import HostError

from ..agents.admission import Admission, ChildOptions, ContextOptions
from ..agents.agent import DEAD_ENDS, Agent, Fields
from ..agents.family import Family
from ..agents.keeping import Keeper
from ..agents.prompting import Prompts
from ..agents.tree import MAX_WAITING, Tree
from ..broker.context import Context
from ..broker.handler import handler
from ..records.agents import AgentSpec
from ..records.events import AgentChanged, Events, PromptFailed
from ..records.rows import cause_of
from ..store import trials
from ..store.batches import Batch, Interleaved
from ..store.history import History
from ..store.store import Store
from ..store.trials import Trial
from ..util.files import file_name
from ..util.secrets import redact
from .agents import Agents
from .batches import KeptWork
from .children import Text, see_through

_NO_CONDITIONS = {"max_live", "max_model_calls_in_flight", "imports", "templates"}  # of `[agents]`; no trial can tell
_CELLS_SHOWN = 20
_MOST_SHOWN_CHARS = 3_000_000  # of the transcripts in one report, which a notebook saves

Place = tuple[int, int, str]  # repeat, case, variant


class Case(ContextOptions):
    name: str
    prompt: Text | None = None
    output_schema: dict[str, Any] | bool | None = None
    files: dict[str, str] = {}  # noqa: RUF012


class Variant(Fields):
    model_config = ConfigDict(extra="forbid", defer_build=True)

    prompt: Text | None = None
    kwargs: ChildOptions


class Effort(Fields):
    """`store/trials.py` reads it."""

    seconds: float = 0
    inherited: dict[str, Any] = {}  # the usage of those whose place it took  # noqa: RUF012
    resumed: bool = False
    own: bool = False  # its failure is a result, which a second try would hide


class Scored(Fields):
    """`reports/record.py` reads it."""

    score: float
    fell_short: bool  # of the best score
    expected: str | None = None  # as a report shows it
    notes: str | None = None  # JSON, unless it had to be cut
    error: str | None = None  # why it counts as failed, though it answered


class Experiments(Family):
    def __init__(
        self,
        tree: Tree,
        admission: Admission,
        store: Store,
        events: Events,
        keeper: Keeper,
        prompts: Prompts,
        kept: KeptWork,
        maps: Agents,
        record: Callable[[str, History], dict[str, Any]],
    ) -> None:
        super().__init__(tree.agents)
        self._tree = tree
        self._admission = admission
        self._store = store
        self._events = events
        self._keeper = keeper
        self._prompts = prompts
        self._kept = kept
        self._maps = maps
        self._record = record
        self._unforgotten: dict[str, tuple[Interleaved, int]] = {}  # that this host has run, with their sizes
        self._is_timing = False
        self._excused: set[str] = set()
        self._at_work: dict[str, float] = {}  # since when

    @handler("experiment.run", timeout_s=None, audience="person")
    async def run(
        self,
        cases: Annotated[list[Case], Field(min_length=1)],
        variants: Annotated[dict[str, Variant], Field(min_length=1)],
        ctx: Context,
        repeats: Annotated[int, Field(gt=0)] = 1,
        fresh: bool = False,
        shares_budget: bool = False,
    ) -> dict[str, Any]:
        """Give each case to each variant, and reply with every trial's outcome and cost. `rlm.evaluate` calls this."""
        if len(cases) * len(variants) * repeats > MAX_WAITING:
            raise HostError(f"an experiment may have {MAX_WAITING:,} trials; split it", "too_large")
        # Variants take turns, so that a spent budget or a slow hour is the same for all.
        places = [(repeat, case, name) for repeat in range(repeats) for case in range(len(cases)) for name in variants]
        handles = [handle for case in cases for handle in (case.context_handle, *case.files.values())]
        with self._admission.contexts.offered(handles) as offer, contextlib.ExitStack() as exits:
            specs = {name: await self._specs(name, one, cases, offer, ctx) for name, one in variants.items()}
            conditions = [
                self._admission.config.agents.model_dump(mode="json", exclude=_NO_CONDITIONS),
                self._prompts.hashes,
            ]
            requests, parts = list[Any](), list[Batch]()
            for name, one in variants.items():
                budget = None if shares_budget else one.kwargs.model_dump(include={"budget"})
                request = [repeats, budget, conditions, self._sameness(specs[name])]
                parts.append(await self._kept.open(ctx, ["experiment", requests.count(request), request], fresh))
                exits.callback(self._kept.batches.end, parts[-1].id, complete=False)  # until it is scored
                requests.append(request)
            batch = Interleaved(parts)
            if not self._is_timing:
                self._is_timing = True
                self._events.listen(AgentChanged, self._time)
                self._events.listen(PromptFailed, lambda event: self._excuse(event.payer_id, event.error.code))
            self._unforgotten[batch.id] = batch, len(places)

            before = await self._find(list(batch.agents.values()))
            earlier = {at: before[one] for at, one in batch.agents.items() if one in before}
            ended = {at: one.id for at, one in earlier.items() if at in batch.answers or one.has_failed_by_itself}
            if ended:
                kept = f"{len(ended):,} of {len(places):,} trials are kept from an earlier run, and not paid for again"
                ctx.emit("step", message=f"{kept}. Pass fresh=True to start anew.")
            purse = os.urandom(6).hex() if shares_budget else None
            left = ((at, specs[name][case]) for at, (_, case, name) in enumerate(places) if at not in ended)
            missing = {at: _with_purse(spec, purse, earlier.get(at)) for at, spec in left}
            names = [_name(place, cases, repeats) for place in places]
            children = await self._maps.children_of(batch, self.caller(ctx), missing, self._free(names, ctx))
            self._inherit(children, earlier)
            await see_through(self._events, list(children.values()), ctx, len(ended), fresh=fresh)

            ids = [ended.get(at) or children[at].id for at in range(len(places))]
            outcomes = await self._outcomes(ids, ctx)
            return {
                "batch": batch.id,
                "kept": len(ended),
                "trials": [
                    outcome | {"variant": name, "case": case, "repeat": repeat}
                    for outcome, (repeat, case, name) in zip(outcomes, places, strict=True)
                ],
                "verdicts": _verdicts(batch, len(places)),
            }

    @handler("experiment.keep", effect="pure", audience="person")
    async def keep(self, batch: str, trial: Annotated[int, Field(ge=0)], verdict: dict[str, Any]) -> None:
        """Keep a trial's score, for a run that has to go on."""
        found, size = self._batch(batch)
        found.answered(size + trial, verdict)
        await self._store.committed()

    @handler("experiment.scored", effect="pure", audience="person")
    async def scored(self, scores: dict[str, Scored]) -> None:
        """Put the scores of this session's trials on the record."""
        for agent_id, scored in scores.items():
            if (agent := self.agents.get(agent_id)) and agent.is_a_trial:
                agent.save(scored)

    @handler("experiment.forget", effect="pure", audience="person")
    async def forget(self, batch: str) -> None:
        """An experiment is complete, so that the same one again is sampled afresh."""
        self._batch(batch)[0].forget()
        del self._unforgotten[batch]

    @handler("experiment.trial", effect="pure", audience="person")
    async def trial(self, target: str, ctx: Context) -> dict[str, Any]:
        """One trial's outcome and cost."""
        return (await self._outcomes([(await self._one(target)).id], ctx))[0]

    @handler("experiment.transcripts", effect="pure", audience="person")
    async def transcripts(self, targets: list[str]) -> dict[str, Any]:
        """The last cells of each trial, for as many as a display holds."""

        def read(history: History) -> dict[str, Any]:
            views, room = dict[str, Any](), _MOST_SHOWN_CHARS
            for trial in trials.find(targets, history).values():
                view = trials.view(trial, _CELLS_SHOWN, history)
                if (size := len(json.dumps(view))) <= room or not views:
                    views[trial.id], room = view, room - size
            return views

        return await self._store.read(read)

    @handler("experiment.record", effect="pure", audience="person")
    async def record(self, target: str) -> dict[str, Any]:
        """As `rlm.record`, for a trial of any session."""
        return await self._store.read(partial(self._record, (await self._one(target)).id))

    @handler("experiment.files", effect="pure", timeout_s=None, audience="person")
    async def files(self, target: str, ctx: Context) -> Any:
        """As `rlm.files`, for a trial of an earlier session."""
        trial = await self._one(target)
        return self._lent(await self._keeper.files(self.caller(ctx), (trial.session_id, trial.id)), ctx)

    async def _specs(
        self, name: str, variant: Variant, cases: Sequence[Case], offer: Callable[[str], None], ctx: Context
    ) -> list[AgentSpec]:
        """One for each case."""
        admission, person, specs, checked = self._admission, self.caller(ctx), [], set[str]()
        try:
            common = await admission.admit(variant.prompt or "", variant.kwargs, person, ctx)
        except HostError as error:
            raise HostError(f"the variant {name!r}: {error}", error.code) from None
        for case in cases:
            if case.output_schema is not None and (text := json.dumps(case.output_schema)) not in checked:
                await admission.check_schema(case.output_schema)
                checked.add(text)
            files = {file_name(one): admission.contexts.find(handle) for one, handle in case.files.items()}
            listed = [self._prompts.notice("input_files", names=list(files))] if files else []
            own = {
                "prompt": "\n\n".join([case.prompt or common.prompt, *listed]),
                "output_schema": common.output_schema if case.output_schema is None else case.output_schema,
                "files": files or None,
                "trial": True,
            }
            specs.append(await admission.with_context(common.model_copy(update=own), case, offer, person))
        return specs

    def _sameness(self, specs: list[AgentSpec]) -> list[Any]:
        own = [(one.prompt, one.output_schema, {k: v.handle for k, v in (one.files or {}).items()}) for one in specs]
        common = specs[0].model_copy(update={"context": None, "files": None})
        return [
            part.hex() if isinstance(part, bytes) else part for part in self._maps.sameness(common, specs, None)
        ] + own

    def _free(self, names: list[str], ctx: Context) -> list[str]:
        """Two experiments at once may have the same names."""
        named, prefix = self.caller(ctx).named, ""
        while any((taken := named.get(prefix + name)) and taken.listening for name in names):
            prefix += "+"
        return [prefix + name for name in names]

    def _inherit(self, children: Mapping[int, Agent], earlier: Mapping[int, Trial]) -> None:
        for at, child in children.items():
            if before := earlier.get(at):
                effort = child.load(Effort)
                if before.id != child.id:
                    effort = Effort(seconds=effort.seconds + before.seconds, inherited=before.usage.to_dict())
                effort.resumed = bool(before.usage.output_tokens)
                child.save(effort)

    def _time(self, event: AgentChanged) -> None:
        """Its wait for a slot is no part of a trial's time."""
        row = event.agent
        if row.error and not (row.spec and row.spec.trial):
            self._excuse(row.id, row.error.code)
        if row.spec and row.spec.trial:
            if row.status == "running":
                self._at_work.setdefault(row.id, time.monotonic())
            elif (since := self._at_work.pop(row.id, None)) is not None:
                effort = self.agents[row.id].load(Effort)
                effort.seconds += time.monotonic() - since
                effort.own = self.agents[row.id].has_failed_by_itself and row.id not in self._excused
                self._excused.discard(row.id)
                self.agents[row.id].save(effort)

    def _excuse(self, agent_id: str, code: str) -> None:
        """A trial for whose plain call, tool or child the provider has failed cannot be said to fail by itself."""
        if code == "model_error" and (agent := self.agents.get(agent_id)):
            self._excused.update(one.id for one in agent.upwards() if one.id in self._at_work)

    async def _outcomes(self, ids: list[str], ctx: Context) -> list[dict[str, Any]]:
        def read(history: History) -> list[tuple[Trial, Any, bool]]:
            found = trials.find(ids, history)
            return [
                (found[one], history.answer(one), self._keeper.has_files(found[one].session_id, one)) for one in ids
            ]

        return [self._outcome(*one, ctx) for one in await self._store.read(read)]

    def _outcome(self, trial: Trial, answer: Any, has_files: bool, ctx: Context) -> dict[str, Any]:
        usage = trial.usage
        error = trial.error and redact(cause_of(trial.error.message, trial.name))
        return {
            "rlm_child_id": trial.id,
            "name": trial.name,
            "model": trial.model,
            "status": trial.status,
            "session": trial.session_id,
            "session_dir": str(self._store.folder.with_name(trial.session_id)),
            "is_earlier": trial.id not in self.agents,
            "answer": None if error else self._lent(answer, ctx),
            "has_files": has_files,
            "error": error,
            "code": trial.error and trial.error.code,
            "can_go_on": bool(error) and not trial.has_failed_by_itself,
            "usage": usage.to_dict(),
            "usd": usage.usd + usage.unconfirmed_usd,
            "tokens": usage.tokens,
            "seconds": trial.seconds,
            "resumed": trial.was_resumed,
        }

    def _lent(self, reply: Any, ctx: Context) -> Any:
        if found := marker(reply):
            self._admission.contexts.lend(self.caller(ctx).id, found.handle, as_reply=True)
        return reply

    def _batch(self, batch: str) -> tuple[Interleaved, int]:
        if batch not in self._unforgotten:
            raise HostError("there is no such experiment", "not_found")
        return self._unforgotten[batch]

    async def _find(self, ids: list[str]) -> dict[str, Trial]:
        for ending in (self.agents[one] for one in ids if one in self.agents and not self.agents[one].listening):
            await ending.wait()  # a Stop may still be ending it
        return await self._store.read(partial(trials.find, ids))

    async def _one(self, target: str) -> Trial:
        if not (found := await self._find([target])):
            raise HostError(f"the store has no agent {target!r}; its session may have been deleted", "not_found")
        return found[target]


def _name(place: Place, cases: Sequence[Case], repeats: int) -> str:
    repeat, case, variant = place
    return f"{variant[:60]}/{cases[case].name}" + f"/{repeat}" * (repeats > 1)


def _with_purse(spec: AgentSpec, shared: str | None, earlier: Trial | None) -> AgentSpec:
    """A trial that goes on has what is left of its own budget. A call that was cut off is not held against it."""
    if spec.budget is None:
        return spec
    changes: dict[str, Any] = {"id": shared or os.urandom(6).hex(), "of_a_map": bool(shared) or None}
    if earlier and not shared and not (earlier.error and earlier.error.code in DEAD_ENDS):
        used = earlier.usage
        calls = used.calls - bool(used.unconfirmed_tokens)
        for key, spent in ("calls", calls), ("tokens", used.input_tokens + used.output_tokens), ("usd", used.usd):
            if (limit := getattr(spec.budget, key)) is not None:
                changes[key] = max(0, limit - spent)
    return spec.model_copy(update={"budget": spec.budget.model_copy(update=changes)})


def _verdicts(batch: Batch, size: int) -> dict[str, Any]:
    """They are items of the batch too, after the trials."""
    return {str(at - size): verdict for at, verdict in batch.answers.items() if at >= size}
