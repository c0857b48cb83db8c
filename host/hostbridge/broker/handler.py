"""Handlers: typed functions, each offered under a request type."""

import contextlib
import inspect
import re
import types
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, TypeVar, get_args

from hostbridge_protocol.errors import HostError, describe
from hostbridge_protocol.schemas import parameters

from ..config import ConfigError
from . import loading
from .caller import Audience
from .signatures import Signature, TypedSignature

Effect = Literal["pure", "workspace_read", "workspace_write", "external_read", "external_write"]
F = TypeVar("F", bound=Callable[..., Any])

_NAME = re.compile(r"[\w-]+(\.[\w-]+)*")
_MARK = "__hostbridge_handler__"


@dataclass(frozen=True, slots=True)
class Handler:
    name: str
    function: Callable[..., Any]
    signature: Signature
    description: str
    effect: Effect = "external_write"
    approval: bool = False
    timeout_s: float | None = 300
    max_calls: int | None = None
    is_async: bool = True
    digests: bool = True  # in its receipts
    audience: Audience = "anyone"

    @property
    def writes(self) -> bool:
        return self.effect in ("workspace_write", "external_write")

    def name_arguments(self, args: list[Any], payload: dict[str, Any]) -> None:
        """Add a stub's positional arguments to its payload."""
        fields = [field.name for field in parameters(self.signature.input_schema)][: len(args)]
        if len(fields) < len(args) or payload.keys() & fields:
            raise HostError(f'too many positional arguments for "{self.name}"', "invalid_arguments")
        payload.update(zip(fields, args, strict=True))

    def describe(self) -> dict[str, Any]:
        return {
            "description": self.description,
            "effect": self.effect,
            "approval": self.approval,
            "input_schema": self.signature.input_schema,
            "output_schema": self.signature.output_schema,
        }


def handler(
    name: str,
    *,
    effect: Effect = "external_write",
    approval: bool = False,
    timeout_s: float | None = 300,
    max_calls: int | None = None,
    audience: Audience = "anyone",
) -> Callable[[F], F]:
    """Offer a function to cells as the request type `name`. The function itself stays as it is.

    Its annotations validate arguments and result, and its docstring describes it to people and models.
    `max_calls` is counted per Run, per person's session, and per agent together with all below it.
    No grant gives it to a caller outside its `audience`.
    """
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise TypeError(f'a handler needs a dotted name, as in @handler("math.add"); got {name!r}')
    if effect not in get_args(Effect):
        raise ValueError(f"effect must be one of {', '.join(get_args(Effect))}; got {effect!r}")
    if audience not in get_args(Audience):
        raise ValueError(f"audience must be one of {', '.join(get_args(Audience))}; got {audience!r}")

    def mark(function: F) -> F:
        is_async = inspect.iscoroutinefunction(function)
        description = inspect.getdoc(function) or ""
        signature = TypedSignature(function)
        entry = Handler(
            name, function, signature, description, effect, approval, timeout_s, max_calls, is_async, audience=audience
        )
        setattr(function, _MARK, entry)
        return function

    return mark


def handlers_in(source: object, reload: bool = False) -> Iterator[Handler]:
    """The handlers of a function, a module or an object; a str or Path names a module or a file."""
    if isinstance(source, str | Path):
        source = loading.load(str(source), reload)
    if isinstance(source, Handler):
        yield source
    elif entry := entry_of(source):
        yield entry
    else:
        members = (value for _, value in inspect.getmembers_static(source))
        functions = dict.fromkeys(member for member in members if inspect.isroutine(member) and entry_of(member))
        if not functions:
            raise ConfigError(f'{source!r} has no handler; put @handler("some.name") above a function')
        for function in functions:
            is_module = isinstance(source, types.ModuleType)
            yield from handlers_in(function if is_module else getattr(source, function.__name__))


def collect(sources: Iterable[object], *, check: bool = True, reload: bool = False) -> dict[str, Handler]:
    """With `check`, annotations that pydantic cannot use fail here and not at the first call."""
    table: dict[str, Handler] = {}
    sources = list(sources)
    has_files = any(isinstance(source, str | Path) for source in sources)
    with loading.edits_taken() if has_files else contextlib.nullcontext():
        for entry in (entry for source in sources for entry in handlers_in(source, reload)):
            if (first := table.setdefault(entry.name, entry)).function != entry.function:
                raise ConfigError(f'two handlers are named "{entry.name}"{place_of(first)}{place_of(entry)}')
            try:
                if check:
                    entry.describe()
            except Exception as error:
                what = f'the annotations of "{entry.name}"{place_of(entry)}'
                raise ConfigError(f"cannot use {what}: {describe(error)}") from error
    return table


def place_of(entry: Handler) -> str:
    code = getattr(inspect.unwrap(entry.function), "__code__", None)
    return f" ({code.co_filename}, line {code.co_firstlineno})" if code else ""


def entry_of(function: Any) -> Handler | None:
    entry = getattr(function, _MARK, None)
    if not isinstance(entry, Handler):
        return None
    # A bound method, or a decorator above @handler, is what must be called.
    return replace(entry, function=function, is_async=entry.is_async or inspect.iscoroutinefunction(function))
