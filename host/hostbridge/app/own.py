"""What a person adds to a host: handlers, skills and MCP servers. All can be loaded again while it runs."""

import contextlib
import hashlib
import inspect
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from hostbridge_protocol.errors import HostError

from ..agents.agent import Agent
from ..agents.family import Family
from ..broker import loading, watching
from ..broker.handler import Handler, collect
from ..broker.table import Table
from ..config import Config, ConfigError, mcp
from ..processes.schemas import SchemaChecker
from ..skills.catalog import Skills

if TYPE_CHECKING:
    from ..handlers.mcp import McpServers


class Own(Family):
    """As a family it stands for that of the MCP servers, whose SDK is imported only once there is one."""

    def __init__(self, config: Config, given: Iterable[object], skills: Skills, schemas: SchemaChecker) -> None:
        """`config` is the one in force, which changes in place. `given` are the handlers that a program has passed."""
        super().__init__({})
        self._named, self._given = list(config.handlers), list(given)
        self._config = config
        self._skills = skills
        self._schemas = schemas
        self._mcp: McpServers | None = None
        self.watch = watching.Watch()
        self.table = Table({})
        self._collect(self._named, again=False)
        self._read(config)

    def among(self, agents: Mapping[str, Agent]) -> "Own":
        self.agents = agents
        return self

    def handlers(self) -> list[Handler]:
        return self._servers_family().handlers() if self._servers else []

    def problems(self) -> list[str]:
        failures = [f'"{name}" raised for {failure}' for name, failure in self.table.failures.items()]
        return [*self._skills.problems, *self._unread, *(self._mcp.problems() if self._mcp else ()), *failures]

    async def start(self) -> None:
        if self._mcp:
            await self._mcp.start()

    async def close(self) -> None:
        if self._mcp:
            await self._mcp.close()

    async def load(self, config: Config, again: bool = False) -> None:
        """Match `config`. With `again`, handler files are run anew and failed servers are retried.

        If a handler file is broken this raises ConfigError, and nothing has changed.
        """
        if again or config.handlers != self._named:
            self._collect(config.handlers, again)
        self._read(config)
        if self._servers or self._mcp:
            await self._servers_family().follow(self._servers, retry=again)
            others = {name: entry for name, entry in self.table.built_in.items() if not name.startswith("mcp.")}
            self.table.update(built_in=others | collect(self.handlers(), check=False))

    async def reload(self) -> list[str]:
        """Take every edit. Returns what that does not reach."""
        try:
            await self.load(self._config, again=True)
        except ConfigError as error:
            raise HostError(f"nothing was reloaded: {error}", "config_error") from None
        agents = [agent for agent in self.agents.values() if agent.spec and not agent.deleted]
        behind = {one.name: self._skills.newer(one.spec.skills) for one in agents if one.converses and one.spec}
        return [
            *loading.not_taken(self.handler_files()),
            *(
                f"the conversation {name} keeps the skills that it began with, and so lacks the present "
                f"{', '.join(newer)}; `%%chat --new` begins another"
                for name, newer in behind.items()
                if newer
            ),
            *self._at_work("handlers and skills"),
        ]

    def reload_handlers(self) -> list[str]:
        """Take the edits to handler files alone, or raise ConfigError. Returns what that does not reach."""
        files = set(self.handler_files())
        self._collect(self._named, again=True)
        if set(self.handler_files()) != files:
            self._load_skills(self._config)
        return self._at_work("handlers")

    def digest(self) -> bytes:
        """Of the handlers that agents have."""
        digest = hashlib.sha256(repr(grants := self._config.agents.grants).encode())
        for file in sorted(self.handler_files()) if grants else ():
            with contextlib.suppress(OSError):
                digest.update(file.read_bytes())
        return digest.digest()

    def handler_files(self) -> list[Path]:
        functions = (inspect.unwrap(entry.function) for entry in self.table.own.values())
        files = {getattr(getattr(function, "__code__", None), "co_filename", "") for function in functions}
        return [Path(file) for file in {*files, *map(str, [*self._named, *self._given])} if file.endswith(".py")]

    def _collect(self, named: Iterable[str], again: bool) -> None:
        since = watching.mark()
        self.table.update(own=collect([*named, *self._given], reload=again))
        self._named = list(named)
        self.watch.loaded(since, loading.imported())

    def _at_work(self, kept: str) -> list[str]:
        busy = sum(1 for agent in self.agents.values() if agent.spec and agent.life and not agent.deleted)
        return [f"agents that are at work ({busy:,}) keep the {kept} that they began with"] * bool(busy)

    def _read(self, config: Config) -> None:
        servers, self._unread = mcp.read(config.mcp_config)
        self._servers = {name: one for name, one in (servers | config.mcp).items() if not one.disabled}
        env_files = [(one.folder or Path.cwd(), one.env_file) for one in self._servers.values() if one.env_file]
        self.secret_files = [
            *mcp.files_of(config.mcp_config),
            *(folder / Path(str(file).replace("${workspaceFolder}", ".")).expanduser() for folder, file in env_files),
        ]
        self._load_skills(config)

    def _load_skills(self, config: Config) -> None:
        self._skills.load(config.skills, [*self.handler_files(), *self.secret_files])

    def _servers_family(self) -> "McpServers":
        if self._mcp is None:
            from ..handlers.mcp import McpServers

            self._mcp = McpServers(self.agents, self._servers, self.table, self._schemas)
        return self._mcp
