"""A plain function as a tool, at the end where it runs: its description, its arguments' checks and its result."""

import dataclasses
import enum
import functools
import importlib
import inspect
import json
import re
import traceback
from collections.abc import Awaitable, Callable
from typing import Any
from uuid import UUID

from .. import contexts
from ..digests import digest
from ..errors import HostError, describe
from ..schemas import explain

Invoke = Callable[[Callable[[], Any]], Awaitable[Any]]  # given the function with its arguments

_VALUES_COMPARED = 10_000  # of each variable, since every call that gives the tool reads them
_MODULE = re.compile(r"""('[^']*'|"[^"]*")|\b(?:[A-Za-z_]\w*\.|<locals>\.)+(?=[A-Za-z_])""")


class Function:
    def __init__(self, name: str, function: Callable[..., Any], tell: Callable[[str], None] | None = None) -> None:
        """`tell` gives its author the text of a failure."""
        self._tell = tell
        self.name = name
        self.function = function
        self.is_async = any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))
        self._reported: set[tuple[type, str, int | None]] = set()
        try:
            self.signature = inspect.signature(function, eval_str=True)
            self._checks = {key: _check(one) for key, one in self.signature.parameters.items()}
        except Exception as error:
            raise TypeError(f"cannot read the signature of the tool {name}: {describe(error)}") from error

    @functools.cached_property
    def facts(self) -> dict[str, Any]:
        """For an agent's runtime and for its prompt."""
        function = self.function.func if isinstance(self.function, functools.partial) else self.function
        shapes = (f"{key}: {shape}" for key, check in self._checks.items() if (shape := _shape(check)))
        description = "\n".join(filter(None, [inspect.getdoc(function), *shapes]))
        signature = self.name + _MODULE.sub(lambda found: found[1] or "", str(self.signature))
        return {"type": self.name, "signature": signature, "description": description, "takes_data": True}

    def given(self) -> str:
        """It is being given to an agent. Returns its digest."""
        self._reported.clear()
        return digest(self.function, _VALUES_COMPARED)

    async def serve(self, request: contexts.Request, call: Any, invoke: Invoke) -> Any:
        """`call` and the reply are as `contexts.sendable` makes them."""
        bound = self._bind(await contexts.received(request, call))
        result = await invoke(functools.partial(self.function, *bound.args, **bound.kwargs))
        try:
            try:
                return await contexts.sendable(request, result, "its result")
            except TypeError:
                return await contexts.sendable(request, _plain(result), "its result")
        except (TypeError, ValueError, OSError) as error:
            self.report(TypeError(str(error)))
            raise HostError(f"{self.name} has run, so do not call it again, but {error}", "invalid_result") from None

    def report(self, error: BaseException) -> None:
        """Tell its author, unless a failure like it was reported since the function was last given."""
        own = error.__traceback__
        while own and own.tb_frame.f_globals.get("__name__", "").startswith("hostbridge"):
            own = own.tb_next
        kind = type(error), own.tb_frame.f_code.co_name if own else "", own.tb_lineno if own else None
        if self._tell and kind not in self._reported:
            self._reported.add(kind)
            lines = "".join(traceback.format_exception(type(error), error, own)).rstrip()
            self._tell(f"The tool {self.name} failed, and the agent is told so. Repeats are not shown.\n{lines}")

    def _bind(self, call: Any) -> inspect.BoundArguments:
        try:
            bound = self.signature.bind(*call["args"], **call["kwargs"])
        except (TypeError, KeyError) as error:
            raise HostError(f"{self.facts['signature']}: {error}", "invalid_arguments") from None
        for key, value in bound.arguments.items():
            # `city: str = None` is how people write it.
            if (check := self._checks[key]) and not (value is None is self.signature.parameters[key].default):
                try:
                    bound.arguments[key] = check.validate_python(value)
                except _pydantic().ValidationError as error:
                    raise HostError(f"{key}: {explain(error.errors())}", "invalid_arguments") from None
        return bound


def _pydantic() -> Any:
    return importlib.import_module("pydantic")


def _check(parameter: inspect.Parameter) -> Any:
    if parameter.annotation is parameter.empty or parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
        return None
    pydantic = _pydantic()
    try:
        return pydantic.TypeAdapter(parameter.annotation)
    except pydantic.PydanticUserError:  # a type that pydantic does not know, such as a DataFrame: by isinstance
        return pydantic.TypeAdapter(parameter.annotation, config={"arbitrary_types_allowed": True})


def _shape(check: Any) -> str:
    """The JSON Schema of a type whose name says too little, such as a model's or an enum's."""
    try:
        schema = check.json_schema() if check else {}
    except _pydantic().PydanticUserError:  # such as a DataFrame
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
    if isinstance(value, enum.Enum | _pydantic().BaseModel | UUID):
        return importlib.import_module("pydantic_core").to_jsonable_python(value)
    return value
