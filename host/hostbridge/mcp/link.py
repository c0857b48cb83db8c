"""One session with an MCP server, from the start of its transport to the end."""

import asyncio
import contextlib
import logging
import os
import re
import sys
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any, TextIO

import httpx2
from mcp import Client, MCPError, StdioServerParameters, types
from mcp.client.sse import sse_client
from mcp.client.stdio import stdio_client
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.exceptions import SessionNotFoundError

from ..config.mcp import McpServerConfig

CONNECT_S = 30
REFUSED = (401, 403)
_LAST_WORDS = 2000
_NOT_STREAMABLE = (400, 404, 405)  # the specification's signs of a server that has only the older transport

# Our errors give the cause. Where no logging is set up, the SDK would also print its tracebacks.
logging.getLogger("mcp.client").addHandler(logging.NullHandler())


class Link:
    """`hold` owns it: the SDK's client must be entered and left by one task."""

    def __init__(self, on_tools: Callable[[dict[str, types.Tool]], None]) -> None:
        self.ready: asyncio.Future[Client] = asyncio.get_running_loop().create_future()
        self.status: int | None = None  # of the last request, if the server turned that down
        self.said = b""  # the end of its stderr
        self.is_retired = False
        self._has_no_session = False
        self._on_tools = on_tools
        self._calls = 0
        self._hang_up = asyncio.Event()
        self._listing: asyncio.Task[None] | None = None
        self._tools_changed = False

    async def hold(self, config: McpServerConfig, auth: httpx2.Auth | None, patience_s: float | None) -> None:
        async with contextlib.AsyncExitStack() as exits:
            async with asyncio.timeout(patience_s):
                client = await self._connect(exits, config, auth)
                exits.push_async_callback(self._stop_listing)
                if (offered := client.server_capabilities.tools) and offered.list_changed:
                    # From 2026-07-28 changes must be asked for. Either way they arrive in `_hear`.
                    with contextlib.suppress(MCPError, RuntimeError):
                        changes = await exits.enter_async_context(client.listen(tools_list_changed=True))
                        exits.callback(asyncio.create_task(self._follow(changes)).cancel)
                self._on_tools(await _tools(client))
            self.ready.set_result(client)
            if self._tools_changed:
                self._list_again()
            await self._hang_up.wait()

    @contextlib.contextmanager
    def calling(self) -> Iterator[None]:
        self._calls += 1
        try:
            yield
        finally:
            self._calls -= 1
            if self.is_retired:
                self.retire()

    def retire(self, at_once: bool = False) -> None:
        """Hang up when the calls in flight have learned their own outcomes."""
        self.is_retired = True
        if at_once or not self._calls:
            self._hang_up.set()

    @property
    def is_over(self) -> bool:
        """Also if the server has gone between two calls. The SDK tells that only by failing the next one."""
        if self.ready.done() and not self.is_retired and getattr(self.ready.result().session._dispatcher, "_closed"):  # noqa: B009
            self.retire()
        return self.is_retired

    def has_expired(self, error: Exception) -> bool:
        """The specification has a server answer 404 for a session that it no longer has. Many answer 400."""
        is_refusal = isinstance(error, MCPError) and re.search("(?i)session|returned an error response", str(error))
        return isinstance(error, SessionNotFoundError) or bool(self._has_no_session and is_refusal)

    async def up_to_date(self) -> None:
        """So that a tool which a call has just added can be called next."""
        if self._listing and not self._listing.done():
            await asyncio.wait([self._listing], timeout=CONNECT_S)

    async def _connect(
        self, exits: contextlib.AsyncExitStack, config: McpServerConfig, auth: httpx2.Auth | None
    ) -> Client:
        async def entered(transport: Any, mode: str) -> Client:
            client = Client(transport, mode=mode, cache=None, message_handler=self._hear)
            return await exits.enter_async_context(client)

        if config.command:
            try:
                client = await entered(self._stdio(config), "auto")
            except* MCPError:  # servers on early SDKs die of the request that asks for their version
                self.said = b""
                client = await entered(self._stdio(config), "legacy")
            return client
        if config.type != "sse":
            try:
                return await entered(self._streamable(config, auth), "auto")
            except Exception:
                if self.status not in _NOT_STREAMABLE:
                    raise
        first = self.status
        try:
            return await entered(self._sse(config, auth), "legacy")
        except Exception:
            self.status = self.status if self.status in REFUSED else first or self.status
            raise

    @contextlib.asynccontextmanager
    async def _stdio(self, config: McpServerConfig) -> AsyncIterator[Any]:
        assert config.command is not None
        server = StdioServerParameters(command=config.command, args=config.args, env=config.env, cwd=config.cwd)
        with self._stderr() as errors:
            async with stdio_client(server, errlog=errors) as streams:
                yield streams

    @contextlib.asynccontextmanager
    async def _streamable(self, config: McpServerConfig, auth: httpx2.Auth | None) -> AsyncIterator[Any]:
        async with (
            self._http(config, auth, self._note_status) as http,
            streamable_http_client(str(config.url), http_client=http) as streams,
        ):
            yield streams

    def _sse(self, config: McpServerConfig, auth: httpx2.Auth | None) -> Any:
        async def note(response: httpx2.Response) -> None:
            self.status = response.status_code if response.is_error else None
            if response.is_error and response.request.method == "POST" and not (auth and self.status == 401):
                self.retire(at_once=True)  # the SDK stops sending, and would let its calls wait

        def client(headers: Any = None, timeout: Any = None, auth: Any = auth) -> httpx2.AsyncClient:
            return self._http(config, auth, note)

        return sse_client(str(config.url), auth=auth, httpx_client_factory=client)

    def _http(self, config: McpServerConfig, auth: httpx2.Auth | None, note: Any) -> httpx2.AsyncClient:
        timeout = httpx2.Timeout(CONNECT_S, read=None)  # a stream may be silent for hours; each call has its clock
        return httpx2.AsyncClient(headers=config.headers, auth=auth, timeout=timeout, event_hooks={"response": [note]})

    async def _note_status(self, response: httpx2.Response) -> None:
        """The SDK's errors leave it out."""
        if response.request.method == "POST":
            self.status = response.status_code if response.is_error else None
            if self.status == 400 and "mcp-session-id" in response.request.headers:
                self._has_no_session |= b"session" in (await response.aread()).lower()

    @contextlib.contextmanager
    def _stderr(self) -> Iterator[TextIO]:
        loop, (reader, writer) = asyncio.get_running_loop(), os.pipe()
        os.set_blocking(reader, False)

        def hear() -> None:
            with contextlib.suppress(OSError, ValueError):
                self.said = (self.said + (data := os.read(reader, 1 << 16)))[-_LAST_WORDS:]
                print(data.decode(errors="replace"), end="", file=sys.__stderr__)

        loop.add_reader(reader, hear)
        try:
            with open(writer, "w") as errors:
                yield errors
        finally:
            hear()
            loop.remove_reader(reader)
            os.close(reader)

    async def _hear(self, message: object) -> None:
        if isinstance(message, types.ToolListChangedNotification):
            self._list_again()

    async def _follow(self, changes: Any) -> None:
        with contextlib.suppress(Exception):
            async for _ in changes:
                pass

    def _list_again(self) -> None:
        self._tools_changed = True
        if self.ready.done() and not self.is_retired and (self._listing is None or self._listing.done()):
            self._listing = asyncio.create_task(self._list())

    async def _list(self) -> None:
        with contextlib.suppress(Exception):  # the next call finds out what is wrong
            while self._tools_changed:
                self._tools_changed = False
                self._on_tools(await _tools(self.ready.result()))

    async def _stop_listing(self) -> None:
        self.is_retired = True
        if self._listing:
            self._listing.cancel()
            await asyncio.wait([self._listing])


async def _tools(client: Client) -> dict[str, types.Tool]:
    tools: dict[str, types.Tool] = {}
    cursor = None
    while True:
        try:
            page = await client.list_tools(cursor=cursor)
        except MCPError as error:
            if error.code == types.METHOD_NOT_FOUND and not client.server_capabilities.tools:
                return tools
            raise
        tools |= {tool.name: tool for tool in page.tools}
        if not (cursor := page.next_cursor):
            return tools
