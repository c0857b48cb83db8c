"""`rlm`: sub-agents and plain model calls."""

import asyncio
import types
from collections.abc import Awaitable, Callable, Iterable, Mapping
from functools import partial
from typing import Any

from .. import answers, contexts, envelopes, values
from ..attachments import encoded
from ..contexts import UNKNOWN, Request, upload
from ..errors import HostError, raising
from ..text import without_surrogates
from .child import Child, checked
from .options import as_kwargs, with_schema
from .requests import Client

_INLINE_BYTES = 1 << 16
_REMEMBER_S = 30

SendBack = Callable[[int, Any, str], Awaitable[Any]]  # an item's position, its answer, and what is wrong with that


class Rlm(types.ModuleType):
    """Sub-agents and model calls. `rlm(...)` is short for `rlm.run(...)`."""

    HostError = HostError
    Child = Child

    def __init__(self, client: Client) -> None:
        super().__init__("rlm", type(self).__doc__)
        self._client = client
        self._last_upload: tuple[str | bytes, asyncio.Task[str]] | None = None
        self.host_request = client.host_request
        self.host_request_sync = client.host_request_sync

    async def run(self, prompt: str, *, context: Any = None, output_schema: Any = None, **options: Any) -> Any:
        """Start a sub-agent and return its Child as soon as the host has admitted it.

        `context` (text, bytes, JSON, a Path or a DataFrame) becomes a variable in the child's runtime.
        `output_schema` is a JSON Schema or a pydantic model. Options: name, model, runtime, thinking, image,
        instructions, tools (functions), sub_model, temperature, max_turns, max_depth, and budget (a dict with calls,
        tokens or usd).
        """
        payload = {"prompt": _text(prompt), "kwargs": await as_kwargs(self._client, options, output_schema)}
        facts = await self._request_with(context, "rlm.run", payload)
        return Child(self._client, facts, output_schema)

    __call__ = run

    async def agent(self, *, context: Any = None, output_schema: Any = None, **options: Any) -> Any:
        """Make a Child that waits for messages: `await agent.send(prompt, variables={"df": df})`.

        It keeps its history and its variables from one message to the next. The options are `run`'s.
        """
        kwargs = await as_kwargs(self._client, options, output_schema)
        facts = await self._request_with(context, "rlm.agent", {"kwargs": kwargs})
        return Child(self._client, facts, output_schema)

    async def ask(self, prompt: str, *, context: Any = None, output_schema: Any = None, **options: Any) -> Any:
        """Start a sub-agent as `run` does, and wait for its answer. Cancelling the wait cancels it."""
        kwargs = await as_kwargs(self._client, options, output_schema)
        return await ask(partial(self._request_with, context), prompt, kwargs, output_schema)

    async def map(
        self,
        prompt: str,
        contexts: Iterable[Any],
        *,
        output_schema: Any = None,
        return_exceptions: bool = False,
        fresh: bool = False,
        **options: Any,
    ) -> list[Any]:
        """Ask one sub-agent per context, all at once, and return the answers in order.

        Every item runs to its end. If any failed, one HostError follows whose `.results` holds each
        value or error; with `return_exceptions=True` that list is returned.
        If you run a map again that was stopped or partly failed, only its missing items are paid for, unless `fresh`.
        """
        _refuse_unless_items(contexts, "contexts must be a list with one item per child")
        self._last_upload = None
        kwargs = await as_kwargs(self._client, options, output_schema)
        items = [await self._context(context) for context in contexts]
        payload = {"prompt": _text(prompt), "items": items, "kwargs": kwargs}
        replies = await self.host_request("rlm.map", payload | _batch_options(fresh, output_schema))

        def send_back(at: int, answer: Any, problem: str) -> Awaitable[Any]:
            return self.host_request("rlm.mend", {"target": replies[at]["rlm_child_id"] or "", "problem": problem})

        return answers.batch(await self._results(replies, output_schema, send_back), return_exceptions)

    async def llm(
        self,
        prompt: str | Iterable[str],
        *,
        output_schema: Any = None,
        attachments: Any = None,
        return_exceptions: bool = False,
        fresh: bool = False,
        **options: Any,
    ) -> Any:
        """One plain model call, with no runtime. A list of prompts gives a list, and fails and goes on as `map` does.

        With `output_schema` (a JSON Schema or a pydantic model) the answer is a value that fits it. `attachments`
        are images for every prompt: paths, bytes or figures. Options: model, system, thinking, temperature, max_tokens.
        """
        if not isinstance(prompt, str):
            _refuse_unless_items(prompt, "prompt must be a str or a list of them")
        prompts = list(map(_text, [prompt] if isinstance(prompt, str) else prompt))
        options = with_schema(options, output_schema) | (
            {} if attachments is None else {"attachments": encoded(attachments)}
        )
        replies = await self.host_request(
            "rlm.llm", {"prompts": prompts, **options} | _batch_options(fresh, output_schema)
        )

        async def send_back(at: int, answer: Any, problem: str) -> Any:
            again = {"prompts": [prompts[at]], "rejected": {"answer": answer, "problem": problem}}
            return raising(envelopes.outcome((await self.host_request("rlm.llm", again | options))[0]))

        results = await self._results(replies, output_schema, send_back)
        if not isinstance(prompt, str):
            return answers.batch(results, return_exceptions)
        return results[0] if return_exceptions else raising(results[0])

    async def evaluate(
        self,
        cases: Any,
        variants: Mapping[str, Mapping[str, Any]] | None = None,
        score: Callable[..., Any] | None = None,
        repeats: int = 1,
        *,
        fresh: bool = False,
        **options: Any,
    ) -> Any:
        """Give every case to every variant `repeats` times, all at once, and return the Report.

        A case is a dict with `prompt`, and perhaps `context` and `expected`. A variant is a dict of `run`'s options,
        over those given here. `score(answer, case)` gives a number or a bool, and higher is better; the default is
        equality with `expected`. Run again after a Stop, it pays only for what is missing, unless `fresh`.
        """
        if "experiment.run" not in (await self.host_request("host.describe"))["types"]:
            raise HostError("only a person's own cell can run an experiment; use rlm.map", "denied")
        from ..experiments.design import Design
        from .experiment import Experiment

        self._last_upload = None
        design = Design(cases, variants, score, repeats, options)
        return await Experiment(self._client, design, self._child_of).run(self._context, fresh)

    async def resume(self, target: Any, **options: Any) -> Any:
        """Let a child (a Child, an id or a name) that failed or was cancelled go on, and return its Child.

        The options are `Child.send`'s, such as a new `budget`.
        """
        kwargs = await as_kwargs(self._client, options)
        facts = await self.host_request("rlm.resume", {"target": target} | ({"kwargs": kwargs} if kwargs else {}))
        return target if isinstance(target, Child) else Child(self._client, facts)

    async def find_models(self, query: str = "", limit: int | None = None) -> Any:
        """The models that `model=` accepts in this session, narrowed to names that contain `query`."""
        return (await self.host_request("rlm.find_models", {"query": query, "limit": limit}))["models"]

    async def list_subagents(self) -> list[Any]:
        """This agent's children, oldest first."""
        reply = await self.host_request("rlm.list_subagents")
        return [Child(self._client, facts) for facts in reply["subagents"]]

    async def delete_subagent(self, target: Any) -> Any:
        """Cancel a child (a Child, an id or a name) with all below it, and free its name."""
        reply = await self.host_request("rlm.delete_subagent", {"target": target})
        return Child(self._client, reply["subagent"])

    async def _child_of(self, facts: dict[str, Any], output_schema: Any) -> Any:
        return Child(self._client, facts, output_schema)

    async def _results(self, replies: list[Any], output_schema: Any, send_back: SendBack) -> list[Any]:
        """Each item's value or error. What a pydantic model refuses goes back to be mended."""
        results = [envelopes.outcome(reply) for reply in replies]
        if not answers.is_model(output_schema):
            for at, result in enumerate(results):
                try:
                    results[at] = await contexts.received(self.host_request, result)
                except HostError as error:
                    results[at] = error
            return results
        mended: dict[int, Any] = {}
        rejected: list[int] = []

        async def check(at: int) -> None:
            async def again(problem: str) -> Any:
                mended[at] = await send_back(at, mended.get(at, results[at]), problem)
                return mended[at]

            try:
                results[at] = await answers.mended(results[at], output_schema, again)
            except HostError as error:
                results[at] = error
                rejected.append(at)

        await asyncio.gather(*(check(at) for at, reply in enumerate(replies) if reply["status"] == "ok"))
        if replies and "batch" in replies[0]:
            await self.host_request(
                "rlm.settle", {"batch": replies[0]["batch"], "rejected": rejected, "mended": mended}
            )
        return results

    async def _request_with(self, context: Any, name: str, payload: dict[str, Any]) -> Any:
        """The host drops an upload whose child it has refused, so one that was to be shared may be needed again."""

        async def attempt() -> Any:
            kwargs = {"kwargs": {**payload["kwargs"], **await self._context(context)}} if "kwargs" in payload else {}
            return await self.host_request(name, payload | kwargs)

        try:
            return await attempt()
        except HostError as error:
            if str(error) != UNKNOWN:
                raise
        self._last_upload = None
        return await attempt()

    async def _context(self, context: Any) -> dict[str, Any]:
        """Small plain values go with the request; the rest is uploaded and named by a handle."""
        if context is None:
            return {}
        context = contexts.with_files_read(context)
        if isinstance(context, str | bytes):
            if len(context) <= _INLINE_BYTES:
                return {"context": context}
            return {"context_handle": await self._upload_once(context)}
        if (text := values.exact_json(context)) and len(text) <= _INLINE_BYTES:
            return {"context": context}
        return {"context_handle": await upload(self.host_request, context)}

    async def _upload_once(self, context: str | bytes) -> str:
        """Children started in a row over one large text share its upload."""
        last = self._last_upload
        usable = last and last[0] is context and last[1].get_loop() is asyncio.get_running_loop()
        if last is None or not usable or (last[1].done() and (last[1].cancelled() or last[1].exception())):
            self._last_upload = last = (context, asyncio.create_task(upload(self.host_request, context)))
            last[1].add_done_callback(lambda sent: sent.get_loop().call_later(_REMEMBER_S, self._forget, sent))
        return await asyncio.shield(last[1])

    def _forget(self, sent: object) -> None:
        """So that a deleted variable frees its memory. The host still keeps one copy if it comes again."""
        if self._last_upload and self._last_upload[1] is sent:
            self._last_upload = None


async def ask(request: Request, prompt: str, kwargs: dict[str, Any], output_schema: Any) -> Any:
    if not answers.is_model(output_schema):
        return await contexts.received(request, await request("rlm.ask", {"prompt": _text(prompt), "kwargs": kwargs}))
    reply = await request("rlm.ask", {"prompt": _text(prompt), "kwargs": kwargs, "with_id": True})
    return await checked(request, reply["rlm_child_id"], reply["answer"], output_schema)


def _refuse_unless_items(items: object, rule: str) -> None:
    """Each of these can be iterated over, but gives characters, keys or columns: a paid call for each."""
    kind = type(items).__name__
    if hasattr(type(items), "columns"):
        hint = 'pass a column as table["name"].tolist(), its rows as table.to_dict("records"), or [table]'
        raise TypeError(f"{rule}, not a {kind}; {hint}")
    if kind.endswith("GroupBy"):
        raise TypeError(f"{rule}, not a {kind}; pass [group for _, group in grouped]")
    if isinstance(items, Mapping):
        raise TypeError(f"{rule}, not a {kind}; pass list(mapping.values()) for one each")
    if isinstance(items, str | bytes | bytearray):
        raise TypeError(f"{rule}, not a {kind}")


def _batch_options(fresh: bool, output_schema: Any) -> dict[str, bool]:
    return {name: True for name, wanted in (("fresh", fresh), ("checked", answers.is_model(output_schema))) if wanted}


def _text(prompt: Any) -> Any:
    return without_surrogates(prompt) if isinstance(prompt, str) else prompt
