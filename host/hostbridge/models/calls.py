"""A model call from end to end: replay, a place in its endpoint's queue, a reservation, the record, and retries."""

import asyncio
import collections
import contextlib
import os
import random
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from hostbridge_protocol.errors import describe
from hostbridge_protocol.text import one_line

from ..config import Config, NamedModel
from ..records.events import Commit, Events, ModelCallEnded, ModelCallStarted, Stalled, Wait
from ..records.messages import Prompt, Reply
from ..records.rows import Endpoint, Failure, Recorded
from ..records.usage import Usage
from ..util.secrets import redact
from . import allowance, prefixes, progress
from .base import ImagesRefused, Model, ModelError, OnText
from .caps import Caps
from .catalog import Catalog
from .charges import Charges
from .cleaning import clean_prompt, clean_reply, encodable
from .drafts import Drafter
from .governor import Busy, Governor, Ticket
from .ledger import Ledger, Reservation
from .purses import Purse
from .replays import Recall, Replays

_UNCAPPED_TOKENS = 4096  # reserved where no budget needs a cap
_LOST_TOKENS = 256  # taken to have been written of a reply that a crash has cut off
_FIRST_BACKOFF_S = 0.25
_LONGEST_BACKOFF_S = 60
_TRIES_AT_THE_FRONT = 3
_FREE = Usage()
_STOPPED = Failure("cancelled", "the call was stopped before its reply")
_CAPPED = Failure("output_truncated", "the reply met the cap that the budget had set, and is asked for again")


class Account(NamedTuple):
    """Whom a call is for."""

    agent_id: str
    wait: Wait | None = None
    revived: float | None = None  # when the agent was set to go on after it had been stopped
    purses: Sequence[Purse] = ()  # the budgets that it counts against, beside the session's


@dataclass
class _Call:
    name: str
    model: Model
    prompt: Prompt
    key: str
    account: Account
    on_text: OnText | None
    governor: Governor
    charges: Charges
    window: int | None = None  # looked up only under a budget
    on_begun: Callable[[], None] = lambda: None
    cut_at: int = 0  # the cap that its last reply has met


class _Again(Exception):
    """The cap or the images that we chose were wrong, and the next attempt has others."""


class ModelCalls:
    def __init__(
        self, config: Config, catalog: Catalog, ledger: Ledger, events: Events, commit: Commit, recall: Recall
    ) -> None:
        self._config = config.models
        self.most_in_flight = config.agents.max_model_calls_in_flight
        self._catalog = catalog
        self._ledger = ledger
        self._events = events
        self._commit = commit
        self._replays = Replays(recall, config.models.replay_cache)
        self._prefixes = prefixes.Prefixes()
        self._slots = asyncio.Semaphore(self.most_in_flight)
        self._model_slots: dict[str, asyncio.Semaphore] = {}
        self._governors: dict[str, Governor] = {}
        self._caps: dict[str, Caps] = collections.defaultdict(Caps)

    def configure(self, config: Config) -> None:
        """Calls that are waiting keep their place in the queues that they have joined."""
        self._replays.everywhere = config.models.replay_cache
        self._model_slots.clear()
        self._caps.clear()
        if self.most_in_flight != (most := config.agents.max_model_calls_in_flight):
            self.most_in_flight, self._slots, self._governors = most, asyncio.Semaphore(most), {}

    async def complete(self, name: str, account: Account, prompt: Prompt, on_text: OnText | None = None) -> Reply:
        """A caller with no `on_text` holds no conversation, and so is never given an interim reply."""
        settings = self._catalog.settings(name)
        prompt = clean_prompt(_with_defaults(prompt, settings))
        key = self._replays.key(name, prompt)
        try:
            if recorded := await self._replays.find(key, account.agent_id, account.revived):
                return self._replay(name, account, prompt, recorded, on_text is not None)
            if prompt.needs_images and not self._catalog.takes_images(name):
                setting = "" if settings.images else " (its setting `images` is false)"
                raise ImagesRefused(f"{name} takes only text{setting}.", "no vision")
            priced = any(purse.budget.usd is not None for purse in (self._ledger, *account.purses))
            model = await self._catalog.open(name, priced=priced)
            charges = Charges(name, model, self._catalog, self._prefixes)
            call = _Call(name, model, prompt, key, account, on_text, self._governor(name, model), charges)
            if self._caps_output(call):
                call.window = await self._catalog.context_tokens(name)
            most = settings.max_in_flight
            slot = self._model_slots.setdefault(name, asyncio.Semaphore(most)) if most else contextlib.nullcontext()
            async with self._ledger.working(), slot:
                if not self._shares_a_prefix(call):
                    return await self._persist(call)
                async with self._prefixes.in_turn(name, call.prompt) as call.on_begun:
                    return await self._persist(call)
        except BaseException:
            self._replays.give_back(key)
            raise

    def _shares_a_prefix(self, call: _Call) -> bool:
        """A long system prompt that comes again, one call at a time, is worth caching too."""
        prompt = call.prompt
        if not getattr(call.model, "caches", False) or prompt.shared_size() < prefixes.SHORTEST:
            return False
        if prompt.cache is None and self._prefixes.is_known(call.name, prompt):
            call.prompt = replace(prompt, cache="prefix")
        self._prefixes.note(call.name, prompt)
        return call.prompt.cache is not None

    async def _persist(self, call: _Call) -> Reply:
        governor, config = call.governor, self._config
        # An agent's first call starts it. All others are of work that has begun, and holds a runtime or a person.
        urgent = call.on_text is None or len(call.prompt.messages) > 1
        place, failures, refusals, paused_s = governor.place(urgent), 0, 0, 0.0
        while True:
            ticket = await governor.admit(place)
            try:
                async with self._slots:
                    return await self._attempt(call, ticket)
            except _Again:
                continue
            except ModelError as error:
                failure = error
                if busy := error.busy or ("outage" if error.unreachable and governor.has_answered else None):
                    paused_s += governor.refused(ticket, busy, min(error.retry_after or 0, config.patience_s))
            finally:
                governor.release(ticket)
            if busy:
                self._check_patience(call, failure, busy, paused_s)
                if (refusals := refusals + 1) % _TRIES_AT_THE_FRONT == 0 and governor.failing_s > 1:
                    place = governor.place(urgent)  # it may be this request that the endpoint will not take
                continue
            if failure.retry_after is None or (failures := failures + 1) > config.retries:
                tries = f" (after {failures} attempts; see models.retries)" if failures > 1 else ""
                raise _told(f"{failure}{tries}", failure)
            backoff_s = _FIRST_BACKOFF_S * 2 ** (failures - 1) * random.uniform(1, 1.5)
            await self._back_off(call, failure, min(_LONGEST_BACKOFF_S, max(backoff_s, failure.retry_after)))

    def _check_patience(self, call: _Call, failure: ModelError, busy: Busy, paused_s: float) -> None:
        limit = self._config.patience_s
        all_over = call.governor.failing_s + (failure.retry_after or 0) > limit
        if all_over or paused_s > limit:
            why = (
                f"This {busy} lasts longer than the {limit:g} s that a call waits (models.patience_s); try again later."
            )
            error = _told(f"{failure} {why}", failure)
            if all_over:
                call.governor.give_up(error)
            raise error

    async def _back_off(self, call: _Call, failure: ModelError, seconds: float) -> None:
        self._events.publish(Stalled(call.key, f"to try again after: {one_line(redact(str(failure)), 200)}", seconds))
        try:
            await asyncio.sleep(seconds)
        finally:
            self._events.publish(Stalled(call.key, None, 0))

    async def _attempt(self, call: _Call, ticket: Ticket) -> Reply:
        vision, caps, charges = self._catalog.vision(call.name), self._caps[call.name], call.charges
        prompt = vision.shown(call.prompt)
        size, images = prompt.size(), prompt.images
        bound = (prompt.most_input_tokens or size) + getattr(call.model, "extra_image_tokens", 0) * len(images)
        reservation = await self._reserve(call, bound)
        capped = self._caps_output(call)
        own_cap = capped and prompt.max_tokens is None
        if capped:
            prompt = replace(prompt, max_tokens=reservation.max_tokens)
        reported: Reply | None = None

        def unconfirmed(output_tokens: int) -> Usage:
            return charges.unconfirmed(prompt, reported or charges.likely_inputs(prompt, size, bound), output_tokens)

        def on_taken(headers: Mapping[str, str]) -> None:
            call.governor.taken(ticket, allowance.read(headers, min(bound, progress.tokens_in(size))))

        def on_counted(counts: Reply) -> None:
            nonlocal reported
            reported = counts
            self._prefixes.counted(call.name, prompt, size, counts)

        drafter = Drafter()

        def on_text(text: str) -> None:
            call.on_begun()
            seen.wrote(text)
            if call.on_text:
                call.on_text(encodable(drafter.feed(text)))

        # A stream shows how far a reply had got when it was stopped, and when the cache begins to hold its prompt.
        streamed = bool(call.on_text or capped or prompt.cache)
        call_id, spent, reply, sent = _new_call_id(), _FREE, None, False
        failure: Failure | None = _STOPPED
        try:
            facts = call_id, call.account.agent_id, call.name, call.key, unconfirmed(_LOST_TOKENS), prompt
            self._events.publish(ModelCallStarted(*facts, call.on_text is not None, self._endpoint(call.name)))
            await self._commit()
            call.governor.sent(ticket)
            progress.current.set(seen := progress.Progress(streamed, on_taken, on_counted))
            sent = True
            async with asyncio.timeout(self._config.timeout_s):
                given = await call.model.complete(prompt, on_text if streamed else None)
            call.governor.taken(ticket)
            vision.taken(images)
            self._prefixes.counted(call.name, prompt, size, given)
            given = clean_reply(given, prompt)
            if (counted := charges.counted(given)) is None:
                counted = unconfirmed(max(seen.output_tokens(), progress.tokens_in(given.message.size())))
            spent, sent = counted, False
            caps.saw(given.output_tokens or 0)
            met_the_cap = given.message.truncated and (given.output_tokens or 0) >= 0.9 * reservation.max_tokens
            if met_the_cap and own_cap and self._could_go_on(call, reservation, bound):
                call.cut_at, failure = reservation.max_tokens, _CAPPED
                raise _Again
            if given.message.interim and not given.message.truncated and call.on_text is None:
                raise ModelError(f"{call.name} only remarked on its work, with no answer", retry_after=0, counts=given)
            reply, failure = given, None
        except ModelError as error:
            failure = Failure(error.code, redact(encodable(str(error))))
            counted = charges.counted(error.counts)
            spent, sent = counted or _FREE, error.billed and not counted
            if own_cap and error.cap_too_large and caps.too_large(reservation.max_tokens):
                raise _Again from None
            if isinstance(error, ImagesRefused) and vision.refused(prompt, error):
                raise _Again from None
            raise
        except TimeoutError:
            late = f"{call.name} did not finish within {self._config.timeout_s:g} s (models.timeout_s)"
            failure = Failure("timeout", late)
            raise ModelError(late, "timeout", retry_after=0) from None
        except Exception as error:
            if not isinstance(error, _Again):
                failure = Failure("model_error", redact(encodable(describe(error))))
            raise
        finally:
            spent = unconfirmed(seen.output_tokens()) if sent else spent
            self._ledger.settle(reservation, spent)
            self._end(call_id, call.account, spent, reply, failure)
        if met_the_cap and reservation.cut_by and call.on_text is None:  # an agent's next step meets the budget itself
            wanted = call.prompt.max_tokens or caps.bounds(prompt, call.window, bound)[0]
            raise reservation.cut_by.cut_short(bound, reservation.max_tokens, wanted, charges.worst_usd)
        return reply

    async def _reserve(self, call: _Call, input_tokens: int) -> Reservation:
        prompt, caps = call.prompt, self._caps[call.name]
        least = most = prompt.max_tokens or _UNCAPPED_TOKENS
        if self._caps_output(call) and prompt.max_tokens is None:
            least, most = caps.bounds(prompt, call.window, input_tokens)
        cost, fewest = call.charges.worst_usd, caps.fewest(prompt, call.cut_at)
        demand, purses = call.governor.demand, call.account.purses
        return await self._ledger.reserve(input_tokens, least, cost, most, demand, fewest, purses)

    def _caps_output(self, call: _Call) -> bool:
        return self._ledger.caps_output or any(purse.caps_output for purse in call.account.purses)

    def _could_go_on(self, call: _Call, reservation: Reservation, input_tokens: int) -> bool:
        """Whether it was only our own cap that cut the reply, and the budget may allow a larger one."""
        least = self._caps[call.name].bounds(call.prompt, call.window, input_tokens)[0]
        return not reservation.cut_by and least > reservation.max_tokens

    def _replay(self, name: str, account: Account, prompt: Prompt, recorded: Recorded, in_conversation: bool) -> Reply:
        call_id, nominal = _new_call_id(), Usage(replayed_calls=1, replayed_usd=recorded.usd)
        reply = clean_reply(recorded.reply, prompt)
        facts = call_id, account.agent_id, name, "", nominal, prompt
        self._events.publish(ModelCallStarted(*facts, in_conversation, self._endpoint(name)))
        self._ledger.add(nominal)
        self._end(call_id, account, nominal, reply)
        return reply

    def _endpoint(self, name: str) -> Endpoint | None:
        settings = self._catalog.settings(name)
        return None if settings.model == name else Endpoint(settings.model, settings.base_url)

    def _end(
        self, call_id: str, account: Account, spent: Usage, reply: Reply | None, failure: Failure | None = None
    ) -> None:
        self._events.publish(
            ModelCallEnded(call_id, account.agent_id, spent, reply, self._ledger.seconds, account.wait, failure)
        )

    def _governor(self, name: str, model: Model) -> Governor:
        remote = getattr(model, "endpoint", None)

        def on_wait(busy: Busy | None, seconds: float) -> None:
            what = {"rate limit": f"for the rate limit of {name}", "outage": f"for {name} to be back", None: None}[busy]
            self._events.publish(Stalled(remote or name, what, seconds))

        if (remote or name) not in self._governors:
            self._governors[remote or name] = Governor(self.most_in_flight, on_wait, cautious=remote is not None)
        return self._governors[remote or name]


def _new_call_id() -> str:
    """In the order of time, so that a commit changes a few pages of the store's indexes, not one for each call."""
    return f"{time.time_ns() >> 20:011x}{os.urandom(7).hex()[1:]}"


def _with_defaults(prompt: Prompt, settings: NamedModel) -> Prompt:
    if settings.temperature is None and settings.thinking is None and settings.max_output_tokens is None:
        return prompt
    return replace(
        prompt,
        temperature=settings.temperature if prompt.temperature is None else prompt.temperature,
        thinking=settings.thinking if prompt.thinking is None else prompt.thinking,
        max_tokens=prompt.max_tokens or settings.max_output_tokens,
    )


def _told(message: str, error: ModelError) -> ModelError:
    return ModelError(redact(encodable(message)), error.code)
