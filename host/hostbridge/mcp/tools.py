"""An MCP tool as a handler sees it: its name, its arguments and its result."""

import base64
import collections
import contextlib
import hashlib
import json
import re
from collections.abc import Collection, Iterator
from typing import Any

from mcp import types

from hostbridge_protocol import values
from hostbridge_protocol.errors import HostError

from ..broker.context import Context
from ..broker.signatures import OpenSignature

_NAME_MORE = {"$ref", "allOf", "anyOf", "oneOf", "if", "dependentSchemas", "dependencies", "patternProperties"}


class ToolSignature(OpenSignature):
    """The schema worker applies the server's schema. This catches a misspelled name, which that would let by."""

    def __init__(self, takes: dict[str, Any], gives: dict[str, Any]) -> None:
        is_open = any(takes.get(key, False) is not False for key in ("additionalProperties", "unevaluatedProperties"))
        self._known = None if is_open or _NAME_MORE & takes.keys() else takes.get("properties")
        for part in takes.get("allOf") or ():  # so that stubs and prompts show its fields
            if isinstance(part, dict):
                takes["properties"] = part.get("properties", {}) | takes.get("properties", {})
                takes["required"] = list(dict.fromkeys([*takes.get("required", ()), *part.get("required", ())]))
        if gives.get("properties", {}).keys() == {"result"}:
            gives = gives["properties"]["result"]
        super().__init__(takes, gives if isinstance(gives, dict) else {})

    def arguments(self, payload: dict[str, Any], packed: values.Packed, context: Context) -> dict[str, Any]:
        if self._known is not None:
            for name in payload.keys() - {*self._known, *self.input_schema.get("required", ())}:
                raise HostError(f'unknown field "{name}"', "invalid_arguments")
        if packed[1]:
            raise HostError("an MCP tool takes JSON only, and no bytes", "invalid_arguments")
        return super().arguments(payload, packed, context)


def attributes(names: Collection[str]) -> dict[str, str]:
    """Each name with `_` for what an attribute cannot hold. Of two that would be the same, a changed one is marked."""
    plain = {name: re.sub(r"\W", "_", name) for name in names}
    uses = collections.Counter(plain.values())
    return {
        name: one if uses[one] == 1 or one == name else f"{one}_{hashlib.sha256(name.encode()).hexdigest()[:6]}"
        for name, one in plain.items()
    }


def value_of(result: types.CallToolResult) -> Any:
    if (value := result.structured_content) is not None:
        # The SDKs wrap a result that is no object as {"result": ...}.
        return value["result"] if isinstance(value, dict) and value.keys() == {"result"} else value
    return "\n".join(texts) if len(texts := _texts(result)) == len(result.content) else whole(result)["content"]


def whole(result: types.CallToolResult) -> dict[str, Any]:
    content = [part.model_dump(mode="json", exclude_none=True) for part in result.content]
    return {"content": content, "structured_content": result.structured_content}


def failure_of(result: types.CallToolResult) -> str:
    texts, details = _texts(result), result.structured_content
    for text in texts:
        with contextlib.suppress(ValueError):
            details = None if json.loads(text) == details else details
    return " ".join([*texts, *([] if details is None else [json.dumps(details, ensure_ascii=False)])])


def images(result: types.CallToolResult) -> Iterator[bytes]:
    for part in result.content:
        with contextlib.suppress(ValueError):
            if isinstance(part, types.ImageContent):
                yield base64.b64decode(part.data)
            elif isinstance(resource := getattr(part, "resource", None), types.BlobResourceContents) and (
                resource.mime_type or ""
            ).startswith("image/"):
                yield base64.b64decode(resource.blob)


def _texts(result: types.CallToolResult) -> list[str]:
    return [part.text for part in result.content if isinstance(part, types.TextContent)]
