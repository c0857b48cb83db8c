"""A plain function as a tool, at the end where it runs: its description, its arguments' checks and its result."""

import dataclasses
import dis
import enum
import functools
import hashlib
import importlib
import inspect
import json
import re
import traceback
import types
from collections.abc import Awaitable, Callable, Iterator
from typing import Any
from uuid import UUID

from .. import contexts
from ..errors import HostError, describe
from ..schemas import explain

Invoke = Callable[[Callable[[], Any]], Awaitable[Any]]  # given the function with its arguments

_MODULE = re.compile(r"""('[^']*'|"[^"]*")|\b(?:[A-Za-z_]\w*\.|<locals>\.)+(?=[A-Za-z_])""")


class Function:
    def __init__(self, name: str, function: Callable[..., Any]) -> None:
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
        """It is being given to an agent. Returns a hash of its code, and of the plain values that are bound into it."""
        self._reported.clear()
        return hashlib.sha256(ascii(list(_essence(self.function, set()))).encode()).hexdigest()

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
            raise HostError(f"{self.name} has run, so do not call it again, but {error}", "invalid_result") from None

    def report(self, error: BaseException) -> str | None:
        """A failure for the function's author. None if one like it was reported since the function was last given."""
        own = error.__traceback__
        while own and own.tb_frame.f_globals.get("__name__", "").startswith("hostbridge"):
            own = own.tb_next
        kind = type(error), own.tb_frame.f_code.co_name if own else "", own.tb_lineno if own else None
        if kind in self._reported:
            return None
        self._reported.add(kind)
        lines = traceback.format_exception(type(error), error, own)
        return f"The tool {self.name} failed, and the agent is told so. Repeats are not shown.\n{''.join(lines)}"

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


def _essence(value: Any, seen: set[int]) -> Iterator[Any]:
    """Compiled code stands for the source, which not every function has. What can change by a call is left out."""
    if value is None or isinstance(value, str | bytes | int | float | complex):
        yield value
    elif isinstance(value, frozenset):
        yield sorted(ascii(list(_essence(item, seen))) for item in value)
    elif isinstance(value, tuple):
        yield [list(_essence(item, seen)) for item in value]
    elif isinstance(value, types.CodeType):
        yield value.co_code, value.co_names, value.co_exceptiontable, *_essence(value.co_consts, seen)
    elif callable(value) and id(value) not in seen:
        yield from _essence(_parts(value), seen | {id(value)})


def _parts(function: Any) -> tuple[Any, ...]:
    if isinstance(function, functools.partial):
        return function.func, function.args, *function.keywords.items()
    if isinstance(function, types.MethodType):
        return (function.__func__,)
    if not isinstance(function, types.FunctionType):
        call = type(function).__call__
        return getattr(function, "__wrapped__", None), call if isinstance(call, types.FunctionType) else None
    code, enclosed = function.__code__, []
    rebound = {step.argval for step in dis.get_instructions(code) if step.opname == "STORE_DEREF"}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        if name not in rebound and cell != types.CellType():
            enclosed.append(cell.cell_contents)
    return code, function.__defaults__, *(function.__kwdefaults__ or {}).items(), *enclosed
