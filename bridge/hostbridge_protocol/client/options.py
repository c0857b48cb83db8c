"""The options of a call that starts agents, as its request carries them."""

from collections.abc import Mapping
from typing import Any

from .. import answers
from ..text import without_surrogates
from .requests import Client
from .skills import portable
from .tools import offered


async def as_kwargs(client: Client, options: Mapping[str, Any], output_schema: Any = None) -> dict[str, Any]:
    """Plain JSON, which may be used for any number of requests. The host checks it."""
    kwargs = with_schema(options, output_schema)
    if isinstance(instructions := kwargs.get("instructions"), str):
        kwargs["instructions"] = without_surrogates(instructions)
    if "skills" in kwargs:
        kwargs["skills"] = portable(kwargs["skills"])
    if kwargs.get("tools") is not None:
        kwargs["tools"] = offered(client.toolbox, kwargs["tools"])
    elif client.toolbox:
        client.toolbox.attend()
    return kwargs


def with_schema(options: Mapping[str, Any], output_schema: Any) -> dict[str, Any]:
    schema = options.get("output_schema") if output_schema is None else output_schema
    return {**options} if schema is None else {**options, "output_schema": answers.json_schema(schema)}
