"""Tools: as plain functions, called by name with no `await`, where an agent runs; and as the option `tools`."""

import keyword
import opcode
import sys
from collections.abc import Callable, Iterable, Mapping
from types import FrameType
from typing import Any

from .. import answers, contexts
from .blocking import blocking, outcome
from .requests import Client, Toolbox

Tools = Iterable[Callable[..., Any]] | Mapping[str, Callable[..., Any]]

RESERVED_NAMES = ("host_request", "host_request_sync", "host", "rlm", "finish", "HostError", "context")
_MARK = "__hostbridge_tool__"


def as_function(client: Client, name: str, facts: dict[str, Any]) -> Callable[..., Any]:
    request = blocking(client)

    def tool(*args: Any, **kwargs: Any) -> Any:
        result = call_it(args, kwargs)
        # Models write `await` by habit. Its TypeError would come after the effect, which they would then repeat.
        return _ready(result) if _awaits_its_call(sys._getframe(1)) else result

    def call_it(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not facts["takes_data"]:
            return client.host_request_sync(facts["type"], kwargs, args=args, convert=answers.plain_value)
        call = outcome(contexts.sendable(request, {"args": args, "kwargs": kwargs}, f"the call of {name}"))
        return outcome(contexts.received(request, client.host_request_sync(facts["type"], {"call": call})))

    tool.__name__ = tool.__qualname__ = name
    tool.__doc__ = f"{facts['signature']}\n\n{facts['description']}".strip()
    setattr(tool, _MARK, (tool, facts))  # with itself, since `functools.wraps` copies this to a wrapper
    return tool


def _awaits_its_call(frame: FrameType) -> bool:
    code, at = frame.f_code.co_code, frame.f_lasti + 2
    while code[at] == opcode.opmap["CACHE"]:
        at += 2
    return code[at] == opcode.opmap["GET_AWAITABLE"]


async def _ready(value: Any) -> Any:
    return value


def is_name(name: object) -> bool:
    """Whether an agent can have a tool or a variable by that name."""
    return isinstance(name, str) and name.isidentifier() and not keyword.iskeyword(name) and name not in RESERVED_NAMES


def by_name(tools: Tools) -> dict[str, Callable[..., Any]]:
    if callable(tools) or isinstance(tools, str) or not isinstance(tools, Iterable):
        raise TypeError("tools must be a list of functions; write tools=[function]")
    pairs = tools.items() if isinstance(tools, Mapping) else [(getattr(one, "__name__", ""), one) for one in tools]
    found: dict[str, Callable[..., Any]] = {}
    for name, function in pairs:
        if not callable(function):
            raise TypeError(f"a tool is a function, and {function!r:.200} is not")
        if not is_name(name) or name in found:
            raise TypeError(f'the tool {function!r:.200} cannot be called {name!r}; pass tools={{"a_name": function}}')
        found[name] = function
    return found


def offered(toolbox: Toolbox | None, tools: Tools) -> list[dict[str, Any]]:
    """As a request has them. One that this runtime was given is passed on; any other is to run here."""
    found = []
    for name, function in by_name(tools).items():
        itself, facts = getattr(function, "__dict__", {}).get(_MARK, (None, {}))
        if itself is function:
            facts = facts | {"signature": name + facts["signature"].removeprefix(function.__name__)}
        elif toolbox:
            facts = toolbox.add(name, function)
        else:
            why = f"{name} cannot be a tool: sandboxed code can pass on only the tools that it was given"
            raise TypeError(f"{why}. Put the function's source in the task, or its results in `context`")
        found.append(facts | {"name": name})
    return found
