"""A handler as a plain function: called by its name, with no `await`."""

from collections.abc import Callable
from typing import Any

from .. import answers, contexts
from .blocking import blocking, outcome
from .requests import Client


def as_function(client: Client, name: str, facts: dict[str, Any]) -> Callable[..., Any]:
    request = blocking(client)

    def tool(*args: Any, **kwargs: Any) -> Any:
        if not facts["takes_data"]:
            return client.host_request_sync(facts["type"], kwargs, args=args, convert=answers.plain_value)
        call = outcome(contexts.sendable(request, {"args": args, "kwargs": kwargs}, f"the call of {name}"))
        return outcome(contexts.received(request, client.host_request_sync(facts["type"], {"call": call})))

    tool.__name__ = tool.__qualname__ = name
    tool.__doc__ = f"{facts['signature']}\n\n{facts['description']}".strip()
    return tool
