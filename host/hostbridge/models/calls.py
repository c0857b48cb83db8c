"""A model call from end to end: replay, a slot, a reservation, the record, the attempt, and retries."""

import asyncio
import collections
import hashlib
import json
import os
import random
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import NamedTuple

from ..config import Config
from ..records.events import Commit, Events, ModelCallEnded, ModelCallStarted, Wait
from ..records.messages import Prompt, Reply
from ..records.usage import Usage
from ..util.secrets import redact
from .base import Model, ModelError, OnText
from .catalog import Catalog
from .cleaning import clean_prompt, clean_reply, encodable
from .ledger import Ledger

_DEFAULT_OUTPUT_TOKENS = 4096  # sent as the cap only when a token or dollar budget needs one
_FIRST_BACKOFF_S = 0.25
_LONGEST_BACKOFF_S = 60

Recall = Callable[[str], Awaitable[Reply | None]]  # the recorded reply to a request, by its key


class Account(NamedTuple):
    """Whom a call is for."""

    agent_id: str
    wait: Wait | None = None


class ModelCalls:
    def __init__(
        self, config: Config, catalog: Catalog, ledger: Ledger, events: Events, commit: Commit, recall: Recall | None
    ) -> None:
        self._config = config.models
        self._catalog = catalog
        self._ledger = ledger
        self._events = events
        self._commit = commit
        self._recall = recall
        self._slots = asyncio.Semaphore(config.agents.max_model_calls_in_flight)
        self._asked: collections.Counter[bytes] = collections.Counter()

    async def complete(self, name: str, account: Account, prompt: Prompt, on_text: OnText | None = None) -> Reply:
        """A caller with no `on_text` holds no conversation, and so is never given an interim reply."""
        prompt = replace(prompt, temperature=self._config.temperature, max_tokens=self._config.max_output_tokens)
        prompt = clean_prompt(prompt)
        key = self._key(name, prompt)
        if self._recall and (recorded := await self._recall(key)):
            return clean_reply(recorded, prompt)
        model = await self._catalog.open(name)
        attempts = 0
        async with self._ledger.working():
            while True:
                try:
                    async with self._slots:
                        return await self._attempt(model, prompt, key, account, on_text)
                except ModelError as error:
                    attempts += 1
                    if error.retry_after is None or attempts > self._config.retries:
                        tries = f" (after {attempts} attempts)" if attempts > 1 else ""
                        raise ModelError(redact(encodable(f"{error}{tries}")), error.code) from None
                    backoff = _FIRST_BACKOFF_S * 2 ** (attempts - 1) * random.uniform(1, 1.5)
                    await asyncio.sleep(min(_LONGEST_BACKOFF_S, max(backoff, error.retry_after)))

    async def _attempt(self, model: Model, prompt: Prompt, key: str, account: Account, on_text: OnText | None) -> Reply:
        def cost(inputs: int, outputs: int, reply: Reply | None = None) -> float:
            return self._catalog.cost(model, inputs, outputs, reply) or 0.0

        def charge_for(counts: Reply | None) -> Usage:
            if counts is None or counts.input_tokens is None or counts.output_tokens is None:
                return reservation.worst
            tokens = counts.input_tokens, counts.output_tokens
            return Usage(1, *tokens, cost(*tokens, counts), 0, 0, counts.cache_read_tokens, counts.cache_write_tokens)

        input_tokens = prompt.most_input_tokens or prompt.size()
        reservation = await self._ledger.reserve(input_tokens, prompt.max_tokens or _DEFAULT_OUTPUT_TOKENS, cost)
        if self._ledger.caps_output:
            prompt = replace(prompt, max_tokens=reservation.max_tokens)
        call_id, spent, reply = os.urandom(12).hex(), Usage(), None
        try:
            facts = call_id, account.agent_id, model.name, key, reservation.worst, prompt
            self._events.publish(ModelCallStarted(*facts, in_conversation=on_text is not None))
            await self._commit()
            spent = reservation.worst
            async with asyncio.timeout(self._config.timeout_s):
                given = await model.complete(prompt, on_text and (lambda text: on_text(encodable(text))))
            given = clean_reply(given, prompt)
            if given.message.interim and not given.message.truncated and on_text is None:
                raise ModelError(f"{model.name} only remarked on its work, with no answer", retry_after=0, counts=given)
            spent, reply = charge_for(given), given
            return reply
        except ModelError as error:
            spent = charge_for(error.counts) if error.billed else Usage(1)
            raise
        except TimeoutError:
            late = f"{model.name} did not finish within {self._config.timeout_s:g} s (models.timeout_s)"
            raise ModelError(late, "timeout", retry_after=0) from None
        finally:
            self._ledger.settle(reservation, spent)
            ended = ModelCallEnded(call_id, account.agent_id, spent, reply, self._ledger.seconds, account.wait)
            self._events.publish(ended)

    def _key(self, name: str, prompt: Prompt) -> str:
        """The same request asked n times has n keys, so that a replay keeps its samples apart."""
        messages = [[message.role, message.text, message.calls] for message in prompt.messages]
        request = [
            name,
            prompt.system,
            messages,
            prompt.with_tool,
            prompt.thinking,
            prompt.temperature,
            prompt.max_tokens,
        ]
        digest = hashlib.sha256(json.dumps(request).encode()).digest()[:16]
        self._asked[digest] += 1
        return f"{digest.hex()}-{self._asked[digest]}"
