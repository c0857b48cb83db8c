"""`host.math.add(a=1, b=2)`: the handler table as attributes, with signatures from its schemas."""

import inspect
import keyword
from collections.abc import Coroutine
from typing import Any

from ..errors import HostError
from ..schemas import parameters, type_text
from .requests import Client

_DESCRIBE_TIMEOUT_S = 10


class _Text(str):
    """An annotation that prints without quotes."""

    def __repr__(self) -> str:
        return str(self)


def _identifier(name: str) -> str:
    """A field or type segment as Python lets you write it: `global` is `global_`, `a-b` is `a_b`."""
    name = "".join(char if char.isalnum() else "_" for char in name)
    return f"{name}_" if keyword.iskeyword(name) else name if name.isidentifier() else f"_{name}"


class Catalog:
    """The host's table, fetched when a stub first needs more than a name."""

    def __init__(self, client: Client) -> None:
        self.client = client
        self._types: dict[str, dict[str, Any]] | None = None

    def types(self) -> dict[str, dict[str, Any]]:
        if self._types is None:
            try:
                reply = self.client.host_request_sync("host.describe", None, _DESCRIBE_TIMEOUT_S)
            except HostError:
                return {}  # completion must not fail; the call itself reports what is wrong
            self._types = reply["types"]
        return self._types

    def forget(self) -> None:
        self._types = None


class Stub:
    def __init__(self, catalog: Catalog, name: str = "") -> None:
        self._catalog = catalog
        self._name = name
        self._prefix = f"{name}." if name else ""

    def __getattr__(self, attribute: str) -> "Stub":
        if attribute.startswith("_"):
            raise AttributeError(attribute)
        segment = attribute
        if "_" in attribute:
            segment = next((real for real in self._segments() if _identifier(real) == attribute), attribute)
        return Stub(self._catalog, self._prefix + segment)

    def __dir__(self) -> list[str]:
        return sorted(map(_identifier, self._segments()))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Coroutine[Any, Any, Any]:
        name = "host.describe" if self._name == "describe" else self._name
        if (args or any("_" in key for key in kwargs)) and (entry := self._catalog.types().get(name)):
            fields = [field.name for field in parameters(entry["input_schema"])]
            real = {_identifier(field): field for field in fields}
            kwargs = {key if key in fields else real.get(key, key): value for key, value in kwargs.items()}
            if len(args) > len(fields) or kwargs.keys() & fields[: len(args)]:
                raise TypeError(f"too many positional arguments for {self!r}")
            kwargs.update(zip(fields, args, strict=False))
        return self._catalog.client.host_request(name, kwargs)

    @property
    def __signature__(self) -> inspect.Signature:
        entry = self._catalog.types().get(self._name)
        if entry is None:
            return inspect.Signature()
        return inspect.Signature(
            [
                inspect.Parameter(
                    _identifier(field.name),
                    inspect.Parameter.POSITIONAL_OR_KEYWORD,
                    default=inspect.Parameter.empty if field.required else field.default,
                    annotation=_Text(field.type),
                )
                for field in parameters(entry["input_schema"])
            ],
            return_annotation=_Text(type_text(entry["output_schema"])),
        )

    @property
    def __doc__(self) -> str:  # type: ignore[override]
        if entry := self._catalog.types().get(self._name):
            return f"{entry['description']}\n\nEffect: {entry['effect']}. Await the call."
        return f"The host's handlers: {', '.join(self._prefix + name for name in dir(self)) or 'none here'}."

    def getdoc(self) -> str:
        """What IPython's `?` shows."""
        return self.__doc__

    def __repr__(self) -> str:
        if self._name in self._catalog.types():
            return f"host.{self._name}{self.__signature__}"
        return f"<host{'.' * bool(self._name)}{self._name}: {', '.join(dir(self)) or 'not available'}>"

    def _segments(self) -> set[str]:
        names = ("describe" if name == "host.describe" else name for name in self._catalog.types())
        return {name[len(self._prefix) :].partition(".")[0] for name in names if name.startswith(self._prefix)}
