"""`mcp.*`: the configured servers, and each of their tools as the type `mcp.SERVER.TOOL`."""

import asyncio
import contextlib
import re
from collections.abc import Mapping
from functools import partial
from typing import Any

from mcp import types

from hostbridge_protocol import pictures, values
from hostbridge_protocol.errors import HostError

from ..agents.agent import Agent
from ..agents.family import Family
from ..broker.context import Context
from ..broker.handler import Handler, handler
from ..broker.signatures import OpenSignature
from ..broker.table import Table
from ..config import McpServerConfig
from ..mcp.connection import Connection
from ..processes.schemas import SchemaChecker

_START_S = 8


class ToolSignature(OpenSignature):
    """Names are checked here; the rest of the server's schema is applied in the schema worker."""

    def arguments(self, payload: dict[str, Any], packed: values.Packed, context: Context) -> dict[str, Any]:
        known = self.input_schema.get("properties")
        if known is not None and not self.input_schema.get("additionalProperties"):
            for name in payload.keys() - known.keys():
                raise HostError(f'unknown field "{name}"', "invalid_arguments")
        if packed[1]:
            raise HostError("an MCP tool takes JSON only, and no bytes", "invalid_arguments")
        return super().arguments(payload, packed, context)


class McpServers(Family):
    def __init__(
        self, agents: Mapping[str, Agent], servers: Mapping[str, McpServerConfig], table: Table, schemas: SchemaChecker
    ) -> None:
        super().__init__(agents)
        self._table = table
        self._schemas = schemas
        self._servers = {name: Connection(name, config, self._offer_tools) for name, config in servers.items()}
        self._logins: dict[str, asyncio.Task[None]] = {}

    def handlers(self) -> list[Handler]:
        has_oauth = any(server.login for server in self._servers.values())
        return [entry for entry in super().handlers() if has_oauth or entry.name != "mcp.begin_login"]

    def problems(self) -> list[str]:
        return [server.problem for server in self._servers.values() if server.problem]

    async def start(self) -> None:
        """A slow server joins the table when it is up, and a broken one is reported."""
        connecting = asyncio.gather(*(server.client() for server in self._servers.values()), return_exceptions=True)
        await asyncio.wait([connecting], timeout=_START_S)

    async def close(self) -> None:
        for login in self._logins.values():
            login.cancel()
        await asyncio.gather(
            *self._logins.values(),
            *(server.close() for server in self._servers.values()),
            return_exceptions=True,
        )

    @handler("mcp.config", effect="pure")
    async def config(self, server: str) -> dict[str, Any]:
        """How a server is reached and whether it is up. Never its command, URL, headers or tokens."""
        found = self._server(server)
        return {
            "server": server,
            "transport": "stdio" if found.config.command else "http",
            "oauth": found.config.oauth,
            "logged_in": found.login.has_tokens if found.login else None,
            "connected": found.connected,
            "problem": found.problem,
        }

    @handler("mcp.refresh", effect="external_read")
    async def refresh(self, server: str) -> dict[str, Any]:
        """Connect again, with a refreshed token if it uses OAuth, and read its tools anew."""
        found = self._server(server)
        if found.login and found.login.under_way:
            if not found.login.redirected:
                raise HostError(f"the login to {server} is waiting for you in the browser", "not_available")
            await asyncio.wait([self._logins[server]])
        elif found.login:
            found.login.refresh_at_next_use()
        await found.close()
        await found.client()
        return await self.config(server)

    @handler("mcp.begin_login", audience="person")
    async def begin_login(self, server: str) -> dict[str, str]:
        """Start an OAuth login, and reply with the URL to open. The tools appear once you have agreed there."""
        found = self._server(server)
        if found.login is None:
            raise HostError(f"the MCP server {server} does not use OAuth; set oauth = true", "invalid_arguments")
        if earlier := self._logins.get(server):
            earlier.cancel()
            await asyncio.gather(earlier, return_exceptions=True)
        address: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        self._logins[server] = login = asyncio.create_task(_log_in(found, address))
        either: list[asyncio.Future[Any]] = [address, login]
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        if not address.done():
            raise HostError(found.problem or f"the MCP server {server} did not ask for a login")
        return {"server": server, "url": address.result()}

    @handler("mcp.list_tools", effect="external_read")
    async def list_tools(self, server: str, ctx: Context) -> dict[str, list[dict[str, Any]]]:
        """The tools of a server that the caller may use."""
        found = self._server(server)
        await found.client()
        entries = {name: ctx.handlers.get(_type_of(server, name)) for name in found.tools}
        return {"tools": [{"name": name, "type": one.name, **one.describe()} for name, one in entries.items() if one]}

    @handler("mcp.call_tool", timeout_s=None)
    async def call_tool(self, server: str, tool: str, ctx: Context, arguments: dict[str, Any] | None = None) -> Any:
        """Call a tool by name. This is a call of `mcp.SERVER.TOOL`, and needs the grant for that."""
        await self._server(server).client()
        return await ctx.request(_type_of(server, tool), arguments)

    def _offer_tools(self) -> None:
        servers = self._servers.values()
        self._table.update(tools=[self._tool(server, tool) for server in servers for tool in server.tools.values()])

    def _server(self, name: str) -> Connection:
        if name not in self._servers:
            raise HostError(f"there is no MCP server {name!r}; there are {sorted(self._servers)}", "not_found")
        return self._servers[name]

    def _tool(self, server: Connection, tool: types.Tool) -> Handler:
        output = tool.output_schema or {}
        if output.get("properties", {}).keys() == {"result"}:
            output = output["properties"]["result"]
        return Handler(
            _type_of(server.name, tool.name),
            partial(self._call, server, tool),
            ToolSignature(server.scrub(tool.input_schema), server.scrub(output)),
            server.scrub(tool.description or ""),
            "external_read" if tool.annotations and tool.annotations.read_only_hint else "external_write",
            server.config.approval,
            server.config.timeout_s,
        )

    async def _call(self, server: Connection, tool: types.Tool, payload: dict[str, Any], ctx: Context) -> Any:
        if problem := await self._schemas.check_value(tool.input_schema, payload):
            raise HostError(problem, "invalid_arguments")

        async def on_progress(progress: float, total: float | None, message: str | None) -> None:
            ctx.emit(progress=progress, total=total, message=server.scrub(message or f"{progress:g} of {total}"))

        def on_image(data: bytes) -> None:
            """The caller's runtime decodes it, scales it and displays it."""
            ctx.emit(pictures.EVENT, data=data)

        return await server.call(tool.name, payload, on_progress, on_image if ctx.caller.role == "agent" else None)


async def _log_in(server: Connection, address: asyncio.Future[str]) -> None:
    assert server.login is not None
    await server.close()
    try:
        with contextlib.suppress(HostError, TimeoutError):  # the connection keeps the reason
            async with server.login.listening(address):
                await server.client()
    finally:
        if not server.connected:
            await server.close()


def _type_of(server: str, tool: str) -> str:
    """With underscores for what an attribute cannot hold, so that `host.mcp.SERVER.TOOL` can be written."""
    return ".".join(["mcp", *(re.sub(r"\W", "_", part) for part in (server, tool))])
