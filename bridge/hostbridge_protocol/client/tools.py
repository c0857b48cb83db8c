"""A handler as a plain function: called by its name, with no `await`."""

from collections.abc import Callable
from typing import Any

from .. import answers
from ..schemas import signature_text
from .requests import Client


def as_function(client: Client, name: str, entry: dict[str, Any]) -> Callable[..., Any]:
    """`entry` is the handler's in `host.describe`, with its `type`."""

    def tool(*args: Any, **fields: Any) -> Any:
        return client.host_request_sync(entry["type"], fields, args=args, convert=answers.plain_value)

    tool.__name__ = tool.__qualname__ = name
    tool.__doc__ = f"{signature_text(name, entry)}\n\n{entry['description']}".strip()
    return tool
