"""A handler's arguments and result, checked against its annotations in pydantic's strict JSON mode."""

import inspect
import json
import keyword
from collections.abc import Callable
from functools import cached_property
from typing import Annotated, Any, NamedTuple, NotRequired, Protocol, cast, get_type_hints

import pydantic_core
from pydantic import ConfigDict, Field, TypeAdapter, ValidationError
from pydantic.fields import FieldInfo
from typing_extensions import TypedDict

from hostbridge_protocol import envelopes, values
from hostbridge_protocol.errors import HostError
from hostbridge_protocol.schemas import explain as explain

from .context import Context

_BYTES = "\0bytes\0"
# Types whose Python values are wire values already. Under these, a set or an object is refused, not converted.
_PLAIN = {
    "any",
    "none",
    "bool",
    "int",
    "float",
    "str",
    "bytes",
    "list",
    "tuple",
    "dict",
    "literal",
    "union",
    "nullable",
}


class Signature(Protocol):
    @property
    def input_schema(self) -> dict[str, Any]: ...

    @property
    def output_schema(self) -> dict[str, Any]: ...

    def arguments(self, payload: dict[str, Any], packed: values.Packed, context: Context) -> dict[str, Any]:
        """The function's keyword arguments. `packed` is the payload, encoded."""

    def reply(self, result: Any) -> values.Packed: ...


class OpenSignature:
    """For a handler that checks its own payload: it is called as `function(payload=..., ctx=...)`."""

    def __init__(self, takes: Any, gives: Any) -> None:
        """Each is a JSON Schema, or a type to describe as one."""
        self._takes, self._gives = takes, gives

    @cached_property
    def input_schema(self) -> dict[str, Any]:
        return self._takes if isinstance(self._takes, dict) else TypeAdapter(self._takes).json_schema()

    @cached_property
    def output_schema(self) -> dict[str, Any]:
        return self._gives if isinstance(self._gives, dict) else TypeAdapter(self._gives).json_schema()

    def arguments(self, payload: dict[str, Any], packed: values.Packed, context: Context) -> dict[str, Any]:
        return {"payload": payload, "ctx": context}

    def reply(self, result: Any) -> values.Packed:
        return _pack_result(result, None)


class _Compiled(NamedTuple):
    arguments: TypeAdapter[dict[str, Any]]
    result: TypeAdapter[Any]
    context_name: str | None
    renamed: dict[str, str]  # wire name to parameter name
    takes_any: bool
    converts: bool


class TypedSignature:
    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    @cached_property
    def _compiled(self) -> _Compiled:
        hints = get_type_hints(self._function, include_extras=True)
        fields: dict[str, Any] = {}
        renamed, context_name, takes_any = {}, None, False
        for name, parameter in inspect.signature(self._function).parameters.items():
            hint = hints.get(name, Context if name == "ctx" else Any)
            if parameter.kind in (parameter.POSITIONAL_ONLY, parameter.VAR_POSITIONAL):
                raise TypeError(f"`{name}` cannot be passed by name, and a payload has only names")
            if parameter.kind is parameter.VAR_KEYWORD:
                takes_any = True
            elif hint in (Context, Context | None):
                context_name = name
            elif name != "self":
                if keyword.iskeyword(name[:-1]) and name.endswith("_"):
                    renamed[name[:-1]] = name
                    name = name[:-1]
                fields[name] = _field(hint, parameter.default)
        shape = cast(Any, TypedDict)("Arguments", fields)
        shape.__pydantic_config__ = ConfigDict(extra="allow" if takes_any else "forbid")
        result = TypeAdapter(hints.get("return", Any))
        result.rebuild()  # a model may have put off building its schema
        return _Compiled(TypeAdapter(shape), result, context_name, renamed, takes_any, _converts(result.core_schema))

    @cached_property
    def input_schema(self) -> dict[str, Any]:
        return self._compiled.arguments.json_schema()

    @cached_property
    def output_schema(self) -> dict[str, Any]:
        return self._compiled.result.json_schema(mode="serialization")

    def arguments(self, payload: dict[str, Any], packed: values.Packed, context: Context) -> dict[str, Any]:
        compiled = self._compiled
        validator = compiled.arguments.validator
        options: dict[str, Any] = {"extra": None if compiled.takes_any else "forbid"}
        try:
            arguments: dict[str, Any] = _validate(validator, payload, packed, options)
        except ValidationError as error:
            raise HostError(explain(error.errors()), "invalid_arguments") from None
        for wire_name, name in compiled.renamed.items():
            arguments[name] = arguments.pop(wire_name)
        if compiled.context_name:
            arguments[compiled.context_name] = context
        return arguments

    def reply(self, result: Any) -> values.Packed:
        compiled = self._compiled
        try:
            result = compiled.result.validator.validate_python(result, strict=True)
            if not compiled.converts:
                return _pack_result(result, None)
            # Not pydantic's JSON mode, which would turn bytes into text and NaN into null.
            return _pack_result(compiled.result.dump_python(result, by_alias=True), _convert)
        except ValidationError as error:
            raise HostError(f"the handler's result is wrong: {explain(error.errors())}", "invalid_result") from None


def _field(hint: Any, default: Any) -> Any:
    if default is inspect.Parameter.empty:
        return hint
    field = default if isinstance(default, FieldInfo) else Field(default=default)
    return Annotated[hint, field] if field.is_required() else NotRequired[Annotated[hint, field]]


def _validate(validator: Any, payload: dict[str, Any], packed: values.Packed, options: dict[str, Any]) -> Any:
    if not packed[1]:
        try:
            return validator.validate_json(packed[0], strict=True, **options)
        except ValidationError as error:
            # pydantic's parser refuses a lone surrogate, which is how Python spells an undecodable file name.
            if error.errors()[0]["type"] != "json_invalid" or "recursion" in error.errors()[0]["msg"]:
                raise
            return validator.validate_python(payload, strict=True, **options)
    # JSON cannot hold bytes, and strict Python mode refuses what JSON must spell otherwise (a date as
    # text, a tuple as a list). So the bytes are judged in the one mode and the rest in the other.
    try:
        return validator.validate_python(payload, strict=True, **options)
    except ValidationError as error:
        errors = [item for item in error.errors() if isinstance(item["input"], bytes)]
    try:
        validator.validate_json(json.dumps(payload, default=lambda _: _BYTES), strict=True, **options)
    except ValidationError as error:
        errors += [item for item in error.errors() if item["input"] not in (_BYTES, _BYTES.encode())]
    if errors:
        raise HostError(explain(errors), "invalid_arguments")
    return validator.validate_python(payload, strict=False, **options)


def _converts(schema: Any) -> bool:
    if isinstance(schema, dict):
        return schema.get("type", "any") not in _PLAIN or any(map(_converts, schema.values()))
    return isinstance(schema, list | tuple) and any(map(_converts, schema))


def _convert(value: Any) -> Any:
    return list(value) if isinstance(value, set | frozenset) else pydantic_core.to_jsonable_python(value)


def _pack_result(result: Any, convert: values.Convert | None) -> values.Packed:
    try:
        packed = values.pack(envelopes.success(result), convert)
    except (values.UnsendableError, pydantic_core.PydanticSerializationError) as error:
        raise HostError(f"the handler's {error}", "invalid_result") from None
    if values.size(packed) > values.MAX_MESSAGE_BYTES:
        raise HostError(f"the handler's result is past {values.MAX_MESSAGE_BYTES:,} bytes", "too_large")
    return packed
