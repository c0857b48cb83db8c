"""JSON Schemas as the Python signatures that stubs, prompts and the reference show."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

_TYPES = {"string": "str", "integer": "int", "number": "float", "boolean": "bool", "null": "None"}


class Field(NamedTuple):
    name: str
    type: str
    required: bool
    default: Any


def type_text(schema: Any) -> str:
    if not isinstance(schema, dict):
        return "Any"
    if "$ref" in schema:
        return "dict"
    if choices := schema.get("enum") or ("const" in schema and [schema["const"]]):
        return " | ".join(map(repr, choices))
    if options := schema.get("anyOf") or schema.get("oneOf"):
        return " | ".join(dict.fromkeys(map(type_text, options)))
    kind = schema.get("type")
    if isinstance(kind, list):
        return " | ".join(type_text({**schema, "type": one}) for one in kind)
    if kind == "array":
        return f"list[{type_text(schema['items'])}]" if schema.get("items") else "list"
    if kind == "object":
        return "dict"
    return "bytes" if schema.get("format") == "binary" else _TYPES.get(str(kind), "Any")


def parameters(schema: dict[str, Any]) -> list[Field]:
    """The fields of an input schema, the required ones first."""
    required = schema.get("required", ())
    fields = [
        Field(
            name,
            type_text(field),
            name in required,
            field.get("default") if isinstance(field, dict) else None,
        )
        for name, field in schema.get("properties", {}).items()
    ]
    return sorted(fields, key=lambda field: not field.required)


def signature_text(name: str, entry: dict[str, Any]) -> str:
    """One entry of `host.describe`, such as `math.add(a: int, b: int = 0) -> int`."""
    fields = (
        f"{field.name}: {field.type}" + ("" if field.required else f" = {field.default!r}")
        for field in parameters(entry["input_schema"])
    )
    return f"{name}({', '.join(fields)}) -> {type_text(entry['output_schema'])}"


def explain(errors: Sequence[Mapping[str, Any]]) -> str:
    """pydantic's errors in one line, without the values."""

    def one(error: Mapping[str, Any]) -> str:
        place = ".".join(map(str, error["loc"]))[:200]
        if error["type"] in ("extra_forbidden", "unexpected_keyword_argument"):
            _, is_an_option, option = f".{place}".partition(".kwargs.")  # its writer has not seen the request
            return f'there is no option "{option}"' if is_an_option else f'unknown field "{place}"'
        if error["type"] == "missing":
            return f'missing field "{place}"'
        return f"{place and place + ': '}{error['msg']} (got {type(error['input']).__name__})"

    return "; ".join(dict.fromkeys(map(one, errors[:8])))
