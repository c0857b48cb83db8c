"""Tools: plain functions as handlers, which a runtime calls by their names and without `await`."""

import inspect
import keyword
from collections.abc import Awaitable, Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from hostbridge_protocol.client import RESERVED_NAMES
from hostbridge_protocol.errors import describe

from ..config import ConfigError
from .handler import Handler, entry_of
from .signatures import TypedSignature

Function = Callable[..., Any]
Tools = Iterable[Function] | Mapping[str, Function]
Call = Callable[[Callable[[], Any], bool], Awaitable[Any]]  # given a tool with its arguments, and if it is async


def as_handlers(tools: Tools, call: Call) -> dict[str, Handler]:
    """By the name that code calls each by. One that has `@handler` keeps its type, its approval and its limits."""
    if callable(tools):
        raise ConfigError("tools must be a list of functions; write tools=[function]")
    named = tools.items() if isinstance(tools, Mapping) else [(getattr(one, "__name__", ""), one) for one in tools]
    handlers: dict[str, Handler] = {}
    for name, function in named:
        if not callable(function):
            raise ConfigError(f"a tool is a function, and {function!r} is not")
        if not name.isidentifier() or keyword.iskeyword(name) or name in RESERVED_NAMES or name in handlers:
            raise ConfigError(f'the tool {function!r} cannot be called {name!r}; pass tools={{"a_name": function}}')
        try:
            handlers[name] = _as_handler(name, function, call)
            handlers[name].describe()
        except Exception as error:
            raise ConfigError(f"cannot use the signature of the tool {name}: {describe(error)}") from error
    return handlers


def _as_handler(name: str, function: Function, call: Call) -> Handler:
    is_async = any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))

    async def serve(**arguments: Any) -> Any:
        return await call(partial(function, **arguments), is_async)

    if entry := entry_of(function):
        return replace(entry, function=serve, is_async=True)
    # So that a partial or a callable object is read as a function is.
    signature = inspect.signature(function, eval_str=True)
    hints = {key: one.annotation for key, one in signature.parameters.items()} | {"return": signature.return_annotation}
    vars(serve)["__signature__"] = signature
    serve.__annotations__ = {key: hint for key, hint in hints.items() if hint is not signature.empty}
    description = inspect.getdoc(function.func if isinstance(function, partial) else function) or ""
    return Handler(name, serve, TypedSignature(serve), description, timeout_s=None)
