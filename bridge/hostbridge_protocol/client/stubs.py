"""`host.math.add(a=1, b=2)`: the handler table as attributes, with signatures from its schemas."""

import inspect
import keyword
from collections.abc import Coroutine
from typing import Any

from ..errors import HostError
from ..schemas import parameters, type_text
from .requests import Client

_DESCRIBE_TIMEOUT_S = 10
_RENAMED = frozenset(f"{word}_" for word in keyword.kwlist)


class _Text(str):
    """An annotation that prints without quotes."""

    def __repr__(self) -> str:
        return str(self)


def _in_python(name: str) -> str:
    return f"{name}_" if keyword.iskeyword(name) else name


def _on_the_wire(name: str) -> str:
    """`global_` stands for `global`, which Python does not let you write."""
    return name[:-1] if name[-1:] == "_" and keyword.iskeyword(name[:-1]) else name


class Stub:
    """A call needs only the name. Completion and help ask the host each time, since its table can change."""

    def __init__(self, client: Client, name: str = "") -> None:
        self._client = client
        self._name = name
        self._prefix = f"{name}." if name else ""

    def __getattr__(self, attribute: str) -> "Stub":
        if attribute.startswith("_"):
            raise AttributeError(attribute)
        name = self._prefix + _on_the_wire(attribute)
        vars(self)[attribute] = stub = Stub(self._client, "host.describe" if name == "describe" else name)
        return stub

    def __call__(self, /, *args: Any, **kwargs: Any) -> Coroutine[Any, Any, Any]:
        if not _RENAMED.isdisjoint(kwargs):
            kwargs = {_on_the_wire(key): value for key, value in kwargs.items()}
        return self._client.host_request(self._name, kwargs, args=args)

    def __dir__(self) -> list[str]:
        names = (name for name in self._types() if self._name or not name.startswith("host."))
        below = {name[len(self._prefix) :].partition(".")[0] for name in names if name.startswith(self._prefix)}
        return sorted(_in_python(name) for name in below if name.isidentifier())

    @property
    def __signature__(self) -> inspect.Signature:
        entry = self._types().get(self._name)
        if entry is None:
            return inspect.Signature()
        return inspect.Signature(
            [
                inspect.Parameter(
                    _in_python(field.name),
                    inspect.Parameter.POSITIONAL_OR_KEYWORD,
                    default=inspect.Parameter.empty if field.required else field.default,
                    annotation=_Text(field.type),
                )
                for field in parameters(entry["input_schema"])
                if field.name.isidentifier()
            ],
            return_annotation=_Text(type_text(entry["output_schema"])),
        )

    def getdoc(self) -> str:
        """What IPython's `?` shows."""
        if entry := self._types().get(self._name):
            return f"{entry['description']}\n\nEffect: {entry['effect']}. Await the call."
        return f"The host's handlers: {', '.join(self._prefix + name for name in dir(self)) or 'none here'}."

    __doc__ = property(getdoc)

    def __repr__(self) -> str:
        if self._name in self._types():
            return f"host.{self._name}{self.__signature__}"
        return f"<host{'.' * bool(self._name)}{self._name}: {', '.join(dir(self)) or 'not available'}>"

    def _types(self) -> dict[str, dict[str, Any]]:
        try:
            types: dict[str, Any] = self._client.host_request_sync("host.describe", None, _DESCRIBE_TIMEOUT_S)["types"]
        except HostError:
            return {}  # completion must not fail; the call itself reports what is wrong
        return {name.removeprefix("host."): entry for name, entry in types.items()} | types
