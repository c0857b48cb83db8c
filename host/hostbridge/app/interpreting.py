"""A host with one agent that someone else's model drives: what `Interpreter` and `hostbridge mcp` are made of."""

import asyncio
import contextlib
import os
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from hostbridge_protocol.data import folders

from ..agents.external import ExternalAgent
from ..agents.tools import Tool
from ..broker.approval import Approver
from ..broker.plan import granted
from ..config import MB, ConfigError
from ..config.sources import Loaded
from ..processes import confinement
from ..records.agents import AgentSpec
from ..util.files import file_name
from ..util.threads import in_thread
from . import shared_kernels
from .host import Host

StrPath = str | os.PathLike[str]
Files = Iterable[StrPath] | Mapping[str, StrPath | bytes]

_ITS_OWN = ["agent.finish", "agent.wants_json", "context.*", "host.describe", "skills.*"]


class Interpreting:
    def __init__(self, loaded: Loaded, tools: Sequence[Tool], approver: Approver | None, grants: Iterable[str]) -> None:
        config = loaded.config
        # Code that nobody has read may spend only what somebody has said that it may.
        self.may_spend = config.budget.usd is not None or config.budget.tokens is not None
        handlers = [tool.handler(lambda: self.host.contexts) for tool in tools]
        self.host: Host
        self.host = host = Host(
            loaded, handlers, approver, lend_kernels=partial(shared_kernels.lend, config.agents), record=self.may_spend
        )
        self.may_spend &= host.catalog.default is not None
        self._tools = tools
        self._grants = [*grants, *(entry.name for entry in handlers)]
        self._turn = asyncio.Lock()
        self._exits = contextlib.AsyncExitStack()

    async def open(self, files: Files = (), needs_a_kernel: bool = False) -> None:
        """`needs_a_kernel` says that its caller has asked for folders or the network."""
        host = self.host
        try:
            await self._exits.enter_async_context(host)
            self._spec = AgentSpec(
                prompt="An interpreter's cells.",
                model=host.catalog.for_callee(None, None) if self.may_spend else "",
                runtime=host.admission.runtimes.admit(None),
            )
            if needs_a_kernel and self._spec.runtime == "sandbox":
                why = confinement.why_not() or 'the runtime is "sandbox"'
                how = "copy files in with `files` or `--file`, and out with `read`"
                raise ConfigError(f"only a confined kernel can be given folders or the network, and {why}; {how}")
            agent = host.tree.create(self._spec, None, "interpreter")
            self.agent: ExternalAgent = ExternalAgent(
                agent,
                *host.lives.lend(agent, self._names()),
                host.keeper,
                host.contexts,
                host.config.agents,
            )
            self._exits.push_async_callback(self.agent.close)
            self.agent.tools = {tool.name: tool.facts() for tool in self._tools}
            limit_mb = (
                host.config.agents.scratch_mb if self._spec.runtime == "kernel" else host.config.sandbox.files.max_mb
            )
            listed = await in_thread(partial(_listed, files, limit_mb)) if files else {}
            self.sources = {name: source.absolute() for name, source in listed.items() if isinstance(source, Path)}
            for name, source in listed.items():
                data = source if isinstance(source, bytes) else await in_thread(source.read_bytes)
                self.agent.files[name] = (await self.agent.put(name, data)).handle
            if self.may_spend:
                host.catalog.prepare()
        except BaseException:
            await self._exits.aclose()
            raise

    async def close(self) -> None:
        await self._exits.aclose()

    @contextlib.asynccontextmanager
    async def using(self) -> AsyncIterator[ExternalAgent]:
        async with self._turn:
            try:
                yield self.agent
            finally:
                if not self.host.is_recorded:
                    self.host.contexts.keep_only(self.agent.files.values())

    async def describe(self) -> str:
        return await self.host.briefings.of_an_interpreter(
            self._spec, self.agent.broker.plan, self.agent.tools, list(self.agent.files)
        )

    def _names(self) -> list[str]:
        """Its sub-agents can have no more than it has, so with those it needs all that an agent may have."""
        table = self.host.table
        if self.may_spend:
            return [*table.built_in, *self._grants]
        return [
            name for name in table.plan.handlers if granted(name, [*_ITS_OWN, *self._grants]) and name[:4] != "rlm."
        ]


def _listed(files: Files, limit_mb: float) -> dict[str, Path | bytes]:
    """By their names in the working folder."""
    if isinstance(files, str | os.PathLike):
        files = [files]
    pairs: Iterable[tuple[str, Any]]
    pairs = files.items() if isinstance(files, Mapping) else [(Path(os.path.abspath(one)).name, one) for one in files]
    found: dict[str, Path | bytes] = {}
    for name, source in pairs:
        inside: dict[str, Any] = {name: source if isinstance(source, bytes) else Path(source).expanduser()}
        if isinstance(path := inside[name], Path) and path.is_dir():
            inside = {f"{name}/{part}": path / part for part in folders.names(path)}
        elif isinstance(path, Path) and not path.is_file():
            raise ConfigError(f"files names {path.absolute()}, and there is no such file or folder")
        for one, content in inside.items():
            if found.setdefault(file_name(one), content) != content:
                raise ConfigError(f'two of the files are named {one}; pass files={{"a.csv": path, "b.csv": other}}')
    if (
        size := sum(len(one) if isinstance(one, bytes) else one.stat().st_size for one in found.values())
    ) > limit_mb * MB:
        how = 'raise agents.scratch_mb, or let it read them where they are with agents={"read": [folder]}'
        raise ConfigError(f"the files take {size / MB:,.0f} MB, and the working folder may take {limit_mb:,g}; {how}")
    return found
