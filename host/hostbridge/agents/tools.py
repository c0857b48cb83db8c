"""Tools: plain functions that a runtime calls by name. Their arguments and results travel as an agent's data does."""

import contextlib
from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import partial
from typing import Any

from hostbridge_protocol import contexts
from hostbridge_protocol.client.functions import Function
from hostbridge_protocol.client.tools import Tools as Tools
from hostbridge_protocol.client.tools import by_name
from hostbridge_protocol.errors import HostError
from hostbridge_protocol.schemas import signature_text

from ..broker.context import Context
from ..broker.handler import Handler, entry_of
from ..broker.signatures import OpenSignature
from ..config import ConfigError
from ..store.contexts import Contexts

Call = Callable[[Callable[[], Any], bool], Awaitable[Any]]  # given a function with its arguments, and if it is async


class Tool:
    """A function of this process. One that has `@handler` stays that, with its strict JSON, approval and limits."""

    def __init__(self, function: Function, call: Call) -> None:
        self.name = function.name
        self._function = function
        self._call = call

    def facts(self) -> dict[str, Any]:
        return facts_of(self._function)

    def handler(self, stored: Callable[[], Contexts], is_timed: bool = True) -> Handler:
        def invoke(bound: Callable[[], Any]) -> Awaitable[Any]:
            return self._call(bound, self._function.is_async)

        async def as_it_is(**arguments: Any) -> Any:
            return await invoke(partial(self._function.function, **arguments))

        async def serve(arguments: Any, agent_id: str) -> Any:
            reply = await self._function.serve(stored().request, checked_value(stored(), arguments, agent_id), invoke)
            return checked_value(stored(), reply, None, agent_id)

        if entry := entry_of(self._function.function):
            return replace(entry, function=as_it_is, is_async=True)
        return data_handler(self.name, serve, is_timed)


def facts_of(function: Function) -> dict[str, Any]:
    """For an agent's runtime and for its prompt."""
    if entry := entry_of(function.function):
        facts = {"type": entry.name, "signature": signature_text(function.name, entry.describe())}
        return facts | {"description": entry.description, "takes_data": False}
    return function.facts


def named(functions: Tools, call: Call) -> list[Tool]:
    try:
        return [Tool(Function(name, function), call) for name, function in by_name(functions).items()]
    except TypeError as error:
        raise ConfigError(str(error)) from error.__cause__


def data_handler(name: str, serve: Callable[[Any, str], Awaitable[Any]], is_timed: bool) -> Handler:
    """`serve` is given the arguments and the calling agent's id. Unless it `is_timed`, the caller's clock stands."""

    async def function(payload: dict[str, Any], ctx: Context) -> Any:
        if "call" not in payload:
            raise HostError(f"call it as a plain function, `{name}(...)`, with no `await`", "invalid_arguments")
        with contextlib.nullcontext() if is_timed else ctx.waiting():
            return await serve(payload["call"], ctx.agent_id or "")

    return Handler(name, function, OpenSignature({"type": "object"}, {}), "A tool.", timeout_s=None)


def checked_value(stored: Contexts, value: Any, sender: str | None, receiver: str | None = None) -> Any:
    """A blob that it names must be its sender's, and is lent to its receiver. None stands for this process."""
    if found := contexts.marker(value):
        if sender and not stored.holds(sender, found.handle):
            raise HostError("the call names a value that is not its sender's", "invalid_arguments")
        if receiver:
            stored.lend(receiver, found.handle)
    return value
