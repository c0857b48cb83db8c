"""Tools: plain functions that a runtime calls by name. Their arguments and results travel as an agent's data does."""

import dataclasses
import enum
import inspect
import json
import keyword
import re
from collections.abc import Awaitable, Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any
from uuid import UUID

from pydantic import BaseModel, ConfigDict, PydanticUserError, TypeAdapter, ValidationError
from pydantic_core import to_jsonable_python

from hostbridge_protocol import contexts
from hostbridge_protocol.client import RESERVED_NAMES
from hostbridge_protocol.errors import HostError, describe
from hostbridge_protocol.schemas import signature_text

from ..broker.context import Context
from ..broker.handler import Handler, entry_of
from ..broker.signatures import OpenSignature, explain
from ..config import ConfigError
from ..store.contexts import Contexts

Function = Callable[..., Any]
Tools = Iterable[Function] | Mapping[str, Function]
Call = Callable[[Callable[[], Any], bool], Awaitable[Any]]  # given a function with its arguments, and if it is async

_MODULE = re.compile(r"""('[^']*'|"[^"]*")|\b(?:[A-Za-z_]\w*\.|<locals>\.)+(?=[A-Za-z_])""")


class Tool:
    """One that has `@handler` stays that handler, with its strict JSON, its approval and its limits."""

    def __init__(self, name: str, function: Function, call: Call) -> None:
        self.name = name
        self._function = function
        self._call = call
        self._entry = entry_of(function)
        self._is_async = any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))
        self._signature = inspect.signature(function, eval_str=True)
        self._checks = {key: _check(one) for key, one in self._signature.parameters.items()}

    def facts(self) -> dict[str, Any]:
        """For its runtime and for a prompt."""
        if entry := self._entry:
            facts = {"type": entry.name, "signature": signature_text(self.name, entry.describe())}
            return facts | {"description": entry.description, "takes_data": False}
        function = self._function.func if isinstance(self._function, partial) else self._function
        shapes = (f"{key}: {shape}" for key, check in self._checks.items() if (shape := _shape(check)))
        description = "\n".join(filter(None, [inspect.getdoc(function), *shapes]))
        signature = self.name + _MODULE.sub(lambda found: found[1] or "", str(self._signature))
        return {"type": self.name, "signature": signature, "description": description, "takes_data": True}

    def handler(self, stored: Callable[[], Contexts]) -> Handler:
        async def as_it_is(**arguments: Any) -> Any:
            return await self._call(partial(self._function, **arguments), self._is_async)

        async def serve(payload: dict[str, Any], ctx: Context) -> Any:
            return await self._serve(payload.get("call"), ctx.agent_id or "", stored())

        if self._entry:
            return replace(self._entry, function=as_it_is, is_async=True)
        return Handler(self.name, serve, OpenSignature({"type": "object"}, {}), "A tool.", timeout_s=None)

    async def _serve(self, call: Any, agent_id: str, stored: Contexts) -> Any:
        if (found := contexts.marker(call)) and not stored.holds(agent_id, found.handle):
            raise HostError("the arguments name a value that is not the caller's", "invalid_arguments")
        bound = self._bind(await contexts.received(stored.request, call))
        result = await self._call(partial(self._function, *bound.args, **bound.kwargs), self._is_async)
        try:
            try:
                reply = await contexts.sendable(stored.request, result, "its result")
            except TypeError:
                reply = await contexts.sendable(stored.request, _plain(result), "its result")
        except (TypeError, ValueError, OSError) as error:
            raise HostError(f"{self.name} has run, so do not call it again, but {error}", "invalid_result") from None
        if found := contexts.marker(reply):
            stored.lend(agent_id, found.handle)
        return reply

    def _bind(self, call: Any) -> inspect.BoundArguments:
        try:
            bound = self._signature.bind(*call["args"], **call["kwargs"])
        except (TypeError, KeyError) as error:
            raise HostError(f"{self.facts()['signature']}: {error}", "invalid_arguments") from None
        for key, value in bound.arguments.items():
            # `city: str = None` is how people write it.
            if (check := self._checks[key]) and not (value is None is self._signature.parameters[key].default):
                try:
                    bound.arguments[key] = check.validate_python(value)
                except ValidationError as error:
                    raise HostError(f"{key}: {explain(error.errors())}", "invalid_arguments") from None
        return bound


def named(tools: Tools, call: Call) -> list[Tool]:
    if callable(tools):
        raise ConfigError("tools must be a list of functions; write tools=[function]")
    pairs = tools.items() if isinstance(tools, Mapping) else [(getattr(one, "__name__", ""), one) for one in tools]
    found: dict[str, Tool] = {}
    for name, function in pairs:
        if not callable(function):
            raise ConfigError(f"a tool is a function, and {function!r} is not")
        if not name.isidentifier() or keyword.iskeyword(name) or name in RESERVED_NAMES or name in found:
            raise ConfigError(f'the tool {function!r} cannot be called {name!r}; pass tools={{"a_name": function}}')
        try:
            found[name] = Tool(name, function, call)
        except Exception as error:
            raise ConfigError(f"cannot read the signature of the tool {name}: {describe(error)}") from error
    return list(found.values())


def _check(parameter: inspect.Parameter) -> TypeAdapter[Any] | None:
    if parameter.annotation is parameter.empty or parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
        return None
    try:
        return TypeAdapter(parameter.annotation)
    except PydanticUserError:  # a type that pydantic does not know, such as a DataFrame, is checked by isinstance
        return TypeAdapter(parameter.annotation, config=ConfigDict(arbitrary_types_allowed=True))


def _shape(check: TypeAdapter[Any] | None) -> str:
    """The JSON Schema of a type whose name says too little, such as a model's or an enum's."""
    try:
        schema = check.json_schema() if check else {}
    except PydanticUserError:  # such as a DataFrame
        return ""
    text = json.dumps(schema, separators=(",", ":"))
    return text if re.search(r'"(properties|description|\$defs)"', text) or {"enum", "title"} <= schema.keys() else ""


def _plain(value: Any) -> Any:
    """With dataclasses and enums as their values."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    return to_jsonable_python(value) if isinstance(value, enum.Enum | BaseModel | UUID) else value
