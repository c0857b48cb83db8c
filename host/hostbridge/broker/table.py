"""The one table of a session's handlers."""

from collections.abc import Iterable, Mapping

from ..config import ConfigError
from .handler import Handler
from .plan import Plan


class Table:
    """It changes on a reload and as MCP servers come and go. A Plan that was narrowed from it earlier does not."""

    def __init__(self, own: Mapping[str, Handler]) -> None:
        self.own = own
        self.built_in: Mapping[str, Handler] = {}
        self._tools: Mapping[str, Handler] = {}
        self.plan = Plan(own)
        # By the start of a type: what an agent that has such handlers is told, and why the person finds none.
        self.guidance: Mapping[str, str] = {}
        self.absences: Mapping[str, str] = {}
        self.failures: dict[str, str] = {}  # where each handler last raised for a caller who is not told that
        self.lent_writers: set[str] = set()  # through which an agent or a Run may have changed the person's files
        self.hint = ""  # for the person: why a handler that they expect may be missing

    def note_lent(self, entry: Handler) -> None:
        """An agent or a Run has it. Of the built-in handlers, only those of MCP can write where the caller says."""
        if entry.writes and (entry.name not in self.built_in or entry.name.startswith("mcp.")):
            self.lent_writers.add(entry.name)

    def update(
        self,
        *,
        own: Mapping[str, Handler] | None = None,
        built_in: Mapping[str, Handler] | None = None,
        tools: Iterable[Handler] | None = None,
    ) -> None:
        """`tools` are handlers that come and go. If this raises, nothing has changed."""
        own, built_in = self.own if own is None else own, built_in or self.built_in
        for name in own.keys() & built_in.keys():
            raise ConfigError(f'"{name}" is a built-in type; give your handler another name')
        if own is not self.own:
            self.failures.clear()
        self.own, self.built_in = own, built_in
        if tools is not None:
            self._tools = {entry.name: entry for entry in tools}
        self.plan = Plan({**self._tools, **own, **built_in})
