"""A sub-agent, as its caller holds it."""

import asyncio
import contextlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from .. import answers, contexts
from ..contexts import Request
from ..errors import HostError
from ..text import without_surrogates
from .blocking import blocking, outcome
from .options import as_kwargs
from .requests import Client

_LOOK_S = 10


class Usage(dict[str, Any]):
    """`usage["usd"]`, or `usage.usd` as in `Session.usage`."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"usage has no {name!r}; it has {', '.join(self)}")
        return self[name]


class Child:
    """A sub-agent. Pass it wherever a child is named; `await child.result()` gives its answer."""

    def __init__(self, client: Client, facts: dict[str, Any], output_schema: Any = None) -> None:
        self._client = client
        self._output_schema = self._answers_with = output_schema
        self.rlm_child_id: str = facts["rlm_child_id"]
        self.name: str = facts["name"]
        self.session_dir: str = facts["session_dir"]
        self.model: str = facts["model"]

    @property
    def status(self) -> str:
        """`queued`, `running`, `completed`, `failed` or `cancelled`; `idle` before a first message."""
        return str(self._look("rlm.status")["status"])

    @property
    def usage(self) -> Usage:
        """So far, with that of all below it."""
        return Usage(self._look("rlm.status")["usage"])

    @property
    def files(self) -> list[Path]:
        """Copies of what it had left in its working folder when it last stopped."""
        request = blocking(self._client)
        return list(outcome(contexts.received(request, outcome(request("rlm.files", {"target": self})))))

    async def result(self, timeout: float | None = None) -> Any:
        """Wait for the answer. A timeout leaves the child working; the stop button cancels it."""
        if self._client.toolbox:
            self._client.toolbox.attend()
        try:
            answer = await self._client.host_request("rlm.result", {"target": self}, timeout)
        except asyncio.CancelledError:
            if self._client.transport.interrupted():
                await asyncio.shield(self.cancel())
            raise
        return await checked(self._client.host_request, self.rlm_child_id, answer, self._answers_with)

    async def send(
        self, prompt: str, *, variables: Mapping[str, Any] | None = None, output_schema: Any = None, **options: Any
    ) -> Any:
        """Send the next message, and return its answer. The child gets a copy of each of `variables`, by its name.

        Cancelling this, or the stop button, ends only this turn. These options hold from now on, in place of its
        earlier ones: instructions, tools, temperature, sub_model, max_turns and budget.
        """
        request = self._client.host_request
        self._answers_with = schema = self._output_schema if output_schema is None else output_schema
        payload = {"target": self, "prompt": without_surrogates(prompt) if isinstance(prompt, str) else prompt}
        if output_schema is not None:
            payload["output_schema"] = answers.json_schema(output_schema)
        if kwargs := await as_kwargs(self._client, options):
            payload["kwargs"] = kwargs
        answer = await request("rlm.send", payload | {"variables": await uploaded(request, variables or {})})
        return await checked(request, self.rlm_child_id, answer, schema)

    async def get(self, name: str) -> Any:
        """A copy of one of its variables."""
        request = self._client.host_request
        return await contexts.received(request, await request("rlm.get", {"target": self, "name": name}))

    async def record(self) -> dict[str, Any]:
        """Its `messages`, `cells`, `model_calls` and `children` as plain data, each child with the same."""
        return dict(await self._client.host_request("rlm.record", {"target": self}))

    async def cancel(self) -> None:
        """Stop the child and everything below it."""
        await self._client.host_request("rlm.cancel", {"target": self})

    async def close(self) -> None:
        """Stop it, save its variables and end its runtime. Another message would bring them back."""
        await self._client.host_request("rlm.close", {"target": self})

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    def _look(self, request: str) -> Any:
        return self._client.host_request_sync(request, {"target": self}, _LOOK_S)

    def _repr_mimebundle_(self, **_: Any) -> dict[str, str] | None:
        from ..views.agents import agent_bundle

        try:
            return agent_bundle(self._look("rlm.inspect"))
        except HostError:
            return None

    def __host_value__(self) -> str:
        return self.rlm_child_id

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Child) and other.rlm_child_id == self.rlm_child_id

    def __hash__(self) -> int:
        return hash(self.rlm_child_id)

    def __repr__(self) -> str:
        status = "unknown"
        with contextlib.suppress(HostError):
            status = self.status
        return f"Child(name={self.name!r}, model={self.model!r}, status={status!r})"


async def uploaded(request: Request, variables: Mapping[str, Any]) -> dict[str, str]:
    if not isinstance(variables, Mapping):
        raise TypeError(f'variables must be a dict such as {{"df": df}}, not a {type(variables).__name__}')
    return {name: await contexts.upload(request, value, name) for name, value in variables.items()}


async def checked(request: Request, child: str, answer: Any, output_schema: Any) -> Any:
    """The value of an answer. What a pydantic model refuses goes back to be mended."""
    return await answers.mended(
        await contexts.received(request, answer),
        output_schema,
        lambda problem: request("rlm.mend", {"target": child, "problem": problem}),
    )
