"""`rlm` in an exported notebook: what the agent asked is answered from its record, and anything else is asked anew."""

import collections
import hashlib
import sys
from collections.abc import Awaitable, Callable, Iterable, Sequence
from functools import partial
from typing import Any

from hostbridge_protocol import answers, attachments, contexts
from hostbridge_protocol.client.requests import Client
from hostbridge_protocol.client.rlm import Rlm, _refuse_unless_items
from hostbridge_protocol.errors import ForeignCode, HostError, raising
from hostbridge_protocol.text import without_surrogates

Recorded = dict[str, Any]  # `prompt` (a hash), `given` (hashes of its data), `options`, and `answer` or `error`


class RecordedChild:
    """A child of `rlm.run` that has ended long since."""

    def __init__(self, recorded: Recorded, outcome: Any) -> None:
        self.rlm_child_id, self.name, self.status = recorded["id"], recorded["name"], recorded["status"]
        self._outcome = outcome

    async def result(self, timeout: float | None = None) -> Any:
        return raising(self._outcome)

    async def cancel(self) -> None:
        """There is nothing to stop."""

    close = cancel


class Replaying(Rlm):
    """`received` gives the value of a recorded answer."""

    def __init__(self, client: Client, recorded: Iterable[Recorded], received: Callable[[Any], Any]) -> None:
        super().__init__(client)
        self._received = received
        self._recorded: dict[tuple[Any, ...], collections.deque[Recorded]] = collections.defaultdict(collections.deque)
        for one in recorded:
            self._recorded["id" in one, one["prompt"], *one["given"]].append(one)

    async def llm(self, prompt: Any, *, return_exceptions: bool = False, **options: Any) -> Any:
        if not isinstance(prompt, str):
            _refuse_unless_items(prompt, "prompt must be a str or a list of them")
        images = [] if options.get("attachments") is None else attachments.encoded(options["attachments"])
        given = [hashlib.sha256(image).hexdigest() for image in images]
        prompts = [prompt] if isinstance(prompt, str) else list(prompt)
        found = [self._find(False, one, given, {"system": "", **options}) for one in prompts]
        results = await self._results_of(found, prompts, options, super().llm)
        if not isinstance(prompt, str):
            return answers.batch(results, return_exceptions)
        return results[0] if return_exceptions else raising(results[0])

    async def map(self, prompt: str, contexts: Any, *, return_exceptions: bool = False, **options: Any) -> list[Any]:
        _refuse_unless_items(contexts, "contexts must be a list with one item per child")
        items = list(contexts)
        found = [await self._child(prompt, item, options) for item in items]
        results = await self._results_of(found, items, options, partial(super().map, prompt))
        return answers.batch(results, return_exceptions)

    async def ask(self, prompt: str, *, context: Any = None, **options: Any) -> Any:
        if found := await self._child(prompt, context, options):
            return raising(self._outcome(found, options))
        _asking_anew(1, 1)
        return await super().ask(prompt, context=context, **options)

    async def run(self, prompt: str, *, context: Any = None, **options: Any) -> Any:
        if found := await self._child(prompt, context, options):
            return RecordedChild(found, self._outcome(found, options))
        _asking_anew(1, 1)
        return await super().run(prompt, context=context, **options)

    __call__ = run

    async def _child(self, prompt: str, context: Any, options: dict[str, Any]) -> Recorded | None:
        given = [] if context is None else [await contexts.upload(self.host_request, context)]
        return self._find(True, prompt, given, options)

    def _find(self, is_child: bool, prompt: Any, given: list[str], options: dict[str, Any]) -> Recorded | None:
        """The same request again gets the next of its answers, and after the last the first."""
        digest = hashlib.sha256(without_surrogates(str(prompt)).encode()).hexdigest()
        candidates = self._recorded[is_child, digest, *given]
        asked = options | {"output_schema": answers.json_schema(options.get("output_schema"))}
        for _ in range(len(candidates)):
            candidates.rotate(-1)
            if _agree(asked, candidates[-1]["options"]):
                return candidates[-1]
        return None

    async def _results_of(
        self,
        found: Sequence[Recorded | None],
        items: Sequence[Any],
        options: dict[str, Any],
        anew: Callable[..., Awaitable[Any]],
    ) -> list[Any]:
        fresh = iter(())
        if missing := [item for item, recorded in zip(items, found, strict=True) if recorded is None]:
            _asking_anew(len(missing), len(items))
            fresh = iter(await anew(missing, return_exceptions=True, **options))
        return [self._outcome(recorded, options) if recorded else next(fresh) for recorded in found]

    def _outcome(self, recorded: Recorded, options: dict[str, Any]) -> Any:
        if "error" in recorded:
            return HostError(recorded["error"]["message"], ForeignCode(recorded["error"]["code"]))
        try:
            return answers.typed(self._received(recorded["answer"]), options.get("output_schema"))
        except HostError as error:
            return error


def _agree(asked: dict[str, Any], recorded: dict[str, Any]) -> bool:
    """An option that was left to its default agrees with any. A model may be named without its provider."""
    return all(
        asked.get(key) in (None, value) or (key == "model" and asked[key] == value.partition(":")[2])
        for key, value in recorded.items()
    ) and (asked["output_schema"] is None) == (recorded.get("output_schema", asked["output_schema"]) is None)


def _asking_anew(missing: int, total: int) -> None:
    print(f"Not in the record, and asked anew: {missing:,} of {total:,}.", file=sys.stderr)
