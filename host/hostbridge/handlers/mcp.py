"""`mcp.*`: the configured servers, and each of their tools as the type `mcp.SERVER.TOOL`."""

import asyncio
import contextlib
import contextvars
from collections.abc import Collection, Mapping
from functools import partial
from typing import Any

from mcp import types

from hostbridge_protocol import pictures
from hostbridge_protocol.errors import HostError
from hostbridge_protocol.text import clip

from ..agents.agent import Agent
from ..agents.family import Family
from ..broker.context import Context
from ..broker.handler import Handler, handler
from ..broker.table import Table
from ..config.mcp import McpServerConfig
from ..mcp import tools
from ..mcp.connection import Connection
from ..processes.schemas import SchemaChecker

_START_S = 8
_FIRST_START_S = 30  # npx and uvx may have to download the server
_INSTRUCTION_CHARS = 8000
_STARTING = "the MCP server {name} is still starting; `await host.mcp.list_tools({name!r})` waits for it"

_wants_whole = contextvars.ContextVar("wants_whole", default=False)


class McpServers(Family):
    def __init__(
        self, agents: Mapping[str, Agent], servers: Mapping[str, McpServerConfig], table: Table, schemas: SchemaChecker
    ) -> None:
        super().__init__(agents)
        self._table = table
        self._schemas = schemas
        self._servers = {name: Connection(name, config, self._offer_tools) for name, config in servers.items()}
        self._logins: dict[Connection, asyncio.Task[None]] = {}

    def handlers(self) -> list[Handler]:
        has_oauth = any(server.login for server in self._servers.values())
        offered = super().handlers() if self._servers else []
        return [entry for entry in offered if has_oauth or entry.name != "mcp.begin_login"]

    def problems(self) -> list[str]:
        return [server.problem + server.last_words for server in self._servers.values() if server.problem]

    async def start(self) -> None:
        await self._start(self._servers.values())

    async def follow(self, servers: Mapping[str, McpServerConfig], retry: bool) -> None:
        """Have these servers from now on. One whose entry is the same stays up; with `retry`, a failed one restarts."""
        before = self._servers
        kept = {name: one for name, one in before.items() if servers.get(name) == one.config}
        self._servers = {name: kept.get(name) or Connection(name, servers[name], self._offer_tools) for name in servers}
        await self._close([one for name, one in before.items() if name not in kept])
        await self._start([one for one in self._servers.values() if retry or not one.was_tried])

    async def close(self) -> None:
        await self._close(list(self._servers.values()))

    @handler("mcp.config", effect="pure")
    async def config(self, server: str, ctx: Context) -> dict[str, Any]:
        """How a server is reached and whether it is up. Never its command, URL, headers or tokens."""
        found = self._server(server)
        uses_oauth = bool(found.login and (found.config.oauth or found.login.has_tokens))
        return {
            "server": server,
            "transport": "stdio" if found.config.command else found.config.type or "http",
            "oauth": uses_oauth,
            "logged_in": found.login.has_tokens if found.login and uses_oauth else None,
            "connected": found.connected,
            "problem": found.problem and found.problem + found.last_words * ctx.caller.is_person,
        }

    @handler("mcp.refresh", effect="external_read")
    async def refresh(self, server: str, ctx: Context) -> dict[str, Any]:
        """Connect again, with a refreshed token if it uses OAuth, and read its tools anew."""
        found = self._server(server)
        if found.login and found.login.under_way:
            if not found.login.redirected:
                raise HostError(f"the login to {server} is waiting for you in the browser", "not_available")
            await asyncio.wait([self._logins[found]])
        elif found.login:
            found.login.refresh_at_next_use()
        await found.close()
        await self._connected(server, ctx)
        return await self.config(server, ctx)

    @handler("mcp.begin_login", audience="person")
    async def begin_login(self, server: str) -> dict[str, str]:
        """Start an OAuth login, and reply with the URL to open. The tools appear once you have agreed there."""
        found = self._server(server)
        if found.login is None:
            how = "it has no `url`" if found.config.command else "it has a token in `headers`"
            raise HostError(f"the MCP server {server} does not use OAuth: {how}", "invalid_arguments")
        if earlier := self._logins.get(found):
            earlier.cancel()
            await asyncio.gather(earlier, return_exceptions=True)
        found.fill_in()
        address: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        self._logins[found] = login = asyncio.create_task(_log_in(found, address))
        either: list[asyncio.Future[Any]] = [address, login]
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        if not address.done():
            raise HostError(str(login.exception() or found.problem or f"{server} did not ask for a login"))
        return {"server": server, "url": address.result()}

    @handler("mcp.list_tools", effect="external_read")
    async def list_tools(self, server: str, ctx: Context) -> dict[str, Any]:
        """The `tools` of a server that the caller may use, and its `instructions` if it has any."""
        found = await self._connected(server, ctx)
        entries = {name: ctx.handlers.get(type) for name, type in self._types(found).items()}
        listed = [{"name": name, "type": one.name, **one.describe()} for name, one in entries.items() if one]
        return {"tools": listed} | ({"instructions": found.instructions} if listed and found.instructions else {})

    @handler("mcp.call_tool", timeout_s=None)
    async def call_tool(
        self, server: str, tool: str, ctx: Context, arguments: dict[str, Any] | None = None, whole: bool = False
    ) -> Any:
        """Call a tool by name. This is a call of `mcp.SERVER.TOOL`, and needs the grant for that.

        With `whole` the reply has all that the server sent: `content` and `structured_content`.
        """
        found = await self._connected(server, ctx)
        _wants_whole.set(whole)
        return await ctx.request(self._types(found).get(tool, self._prefix(found) + tool), arguments)

    async def _start(self, servers: Collection[Connection]) -> None:
        """A slow server joins the table when it is up, and a broken one is reported."""
        connecting = asyncio.gather(*(server.link() for server in servers), return_exceptions=True)
        patience_s = _FIRST_START_S if any(server.config.command for server in servers) else _START_S
        await asyncio.wait([connecting], timeout=patience_s)
        self._offer_tools()

    async def _close(self, servers: list[Connection]) -> None:
        logins = [self._logins.pop(server) for server in servers if server in self._logins]
        for login in logins:
            login.cancel()
        await asyncio.gather(*logins, *(server.close() for server in servers), return_exceptions=True)

    async def _connected(self, name: str, ctx: Context) -> Connection:
        server = self._server(name)
        try:
            await server.link()
        except HostError as error:
            raise HostError(f"{error}{server.last_words * ctx.caller.is_person}", error.code) from None
        return server

    def _offer_tools(self) -> None:
        servers = {self._prefix(server): server for server in self._servers.values()}
        self._table.update(
            tools=[
                self._tool(server, server.tools[name], type)
                for server in servers.values()
                for name, type in self._types(server).items()
            ]
        )
        self._table.guidance = {
            prefix: clip(one.instructions, _INSTRUCTION_CHARS) for prefix, one in servers.items() if one.instructions
        }
        self._table.absences = {
            prefix: (one.problem or _STARTING.format(name=one.name)) + one.last_words
            for prefix, one in servers.items()
            if one.problem or not (one.tools or one.connected)
        }

    def _server(self, name: str) -> Connection:
        if name not in self._servers:
            raise HostError(f"there is no MCP server {name!r}; there are {sorted(self._servers)}", "not_found")
        return self._servers[name]

    def _prefix(self, server: Connection) -> str:
        return f"mcp.{tools.attributes({*self._servers, server.name})[server.name]}."

    def _types(self, server: Connection) -> dict[str, str]:
        prefix = self._prefix(server)
        return {name: prefix + attribute for name, attribute in tools.attributes(server.tools).items()}

    def _tool(self, server: Connection, tool: types.Tool, type: str) -> Handler:
        return Handler(
            type,
            partial(self._call, server, tool),
            tools.ToolSignature(server.scrub(tool.input_schema), server.scrub(tool.output_schema or {})),
            server.scrub(tool.description or ""),
            "external_read" if tool.annotations and tool.annotations.read_only_hint else "external_write",
            server.config.approval,
            server.config.timeout_s,
        )

    async def _call(self, server: Connection, tool: types.Tool, payload: dict[str, Any], ctx: Context) -> Any:
        if self._servers.get(server.name) is not server:  # an agent that was at work before still has the handler
            raise HostError(f"the MCP server {server.name} was removed or changed", "not_available")
        if problem := await self._schemas.check_value(tool.input_schema, payload):
            raise HostError(problem, "invalid_arguments")

        async def on_progress(progress: float, total: float | None, message: str | None) -> None:
            ctx.emit(progress=progress, total=total, message=server.scrub(message or f"{progress:g} of {total}"))

        result = await server.call(tool.name, payload, on_progress)
        for image in () if ctx.run_id else tools.images(result):
            ctx.emit(pictures.EVENT, data=image)  # the caller's runtime decodes and displays it
        if result.is_error:
            raise HostError(server.scrub(f"the tool {tool.name} failed: {tools.failure_of(result)}"))
        return server.scrub(tools.whole(result) if _wants_whole.get() else tools.value_of(result))


async def _log_in(server: Connection, address: asyncio.Future[str]) -> None:
    assert server.login is not None
    await server.close()
    try:
        with contextlib.suppress(HostError, TimeoutError):  # the connection keeps the reason
            async with server.login.listening(address):
                await server.link()
    finally:
        if not server.connected:
            await server.close()
