"""One MCP server, as the host's client sees it. Its credentials never leave this module's objects."""

import asyncio
import base64
import contextlib
import os
import re
import sys
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from typing import Any

import httpx2
from mcp import Client, MCPError, StdioServerParameters, types
from mcp.client.stdio import stdio_client
from mcp.client.streamable_http import streamable_http_client

from hostbridge_protocol.errors import HostError, describe

from ..config import McpServerConfig
from ..util.secrets import redact
from .login import Login, LoginNeededError

_CONNECT_S = 30
_VARIABLE = re.compile(r"\$\{(\w+)\}")
_SECRET_NAME = re.compile("KEY|TOKEN|SECRET|PASS|AUTH|CREDENTIAL|COOKIE", re.IGNORECASE)


class Connection:
    def __init__(self, name: str, config: McpServerConfig, on_tools: Callable[[], None]) -> None:
        self.name = name
        self.config = config
        self.tools: dict[str, types.Tool] = {}
        self.problem: str | None = None
        self.login = Login(config.url) if config.oauth and config.url else None
        self._on_tools = on_tools
        self._secrets: set[str] = set()
        self._client: asyncio.Future[Client] | None = None
        self._holder: asyncio.Task[None] | None = None
        self._hang_up = asyncio.Event()

    @property
    def connected(self) -> bool:
        return bool(self._client and self._client.done() and self._holder and not self._holder.done())

    async def client(self) -> Client:
        """Connects if need be, so a server that has died is started again for the next call."""
        if self._client is None or self._holder is None or self._holder.done():
            self._client, self._hang_up = asyncio.get_running_loop().create_future(), asyncio.Event()
            self._holder = asyncio.create_task(self._hold(self._client, self._hang_up))
        return await asyncio.shield(self._client)

    async def call(
        self,
        tool: str,
        arguments: dict[str, Any],
        on_progress: Callable[..., Coroutine[Any, Any, None]],
        on_image: Callable[[bytes], None] | None = None,
    ) -> Any:
        client = await self.client()
        try:
            result = await client.call_tool(tool, arguments, progress_callback=on_progress)
        except Exception as error:
            if not isinstance(error, MCPError) or error.code == types.CONNECTION_CLOSED:
                await self.close()
            raise HostError(self._explain(error), "handler_error", "ambiguous") from None
        texts = [part.text for part in result.content if isinstance(part, types.TextContent)]
        if on_image:
            for image in _images(result):
                on_image(image)
        if result.is_error:
            raise HostError(self.scrub(f"the tool {tool} failed: {' '.join(texts)}"))
        if (value := result.structured_content) is not None:
            # The SDKs wrap a result that is no object as {"result": ...}.
            return self.scrub(value["result"] if isinstance(value, dict) and value.keys() == {"result"} else value)
        if len(texts) == len(result.content):
            return self.scrub("\n".join(texts))
        return self.scrub([part.model_dump(mode="json", exclude_none=True) for part in result.content])

    def scrub(self, value: Any) -> Any:
        """A server may echo the credentials that it was given."""
        if isinstance(value, str):
            return redact(value, [*self._secrets, *(self.login.secrets if self.login else ())], keys=False)
        if isinstance(value, dict):
            return {self.scrub(key): self.scrub(item) for key, item in value.items()}
        return list(map(self.scrub, value)) if isinstance(value, list) else value

    async def close(self) -> None:
        holder, self._holder = self._holder, None
        if holder:
            self._hang_up.set()
            if self._client and not self._client.done():
                holder.cancel()
            await asyncio.gather(holder, return_exceptions=True)

    async def _hold(self, ready: asyncio.Future[Client], hang_up: asyncio.Event) -> None:
        """The SDK's client must be entered and left by one task."""
        try:
            async with contextlib.AsyncExitStack() as exits:
                async with asyncio.timeout(None if self.login and self.login.under_way else _CONNECT_S):
                    client = await exits.enter_async_context(Client(self._transport()))
                    self.tools = {tool.name: tool async for tool in _all_tools(client)}
                self.problem = None
                self._on_tools()
                ready.set_result(client)
                await hang_up.wait()
        except Exception as error:
            self.problem = self._explain(error)
        finally:
            if not ready.done():
                ready.set_exception(HostError(self.problem or f"{self.name} was disconnected", "not_available"))
                ready.exception()  # nobody may be waiting

    @contextlib.asynccontextmanager
    async def _transport(self) -> AsyncIterator[Any]:
        config = self.config
        if config.command:
            env = self._expanded(config.env, _SECRET_NAME)
            server = StdioServerParameters(command=config.command, args=config.args, env=env, cwd=config.cwd)
            async with stdio_client(server, errlog=sys.__stderr__ or sys.stderr) as streams:
                yield streams
            return
        assert config.url is not None
        url = httpx2.URL(config.url)
        self._secrets.update(filter(None, [url.password, url.query.decode()]))
        headers = self._expanded(config.headers, re.compile("^(?!accept|content-type|user-agent)", re.IGNORECASE))
        timeout = httpx2.Timeout(_CONNECT_S, read=config.timeout_s)
        async with (
            httpx2.AsyncClient(
                headers=headers, auth=self.login.auth() if self.login else None, timeout=timeout
            ) as http,
            streamable_http_client(config.url, http_client=http) as streams,
        ):
            yield streams

    def _expanded(self, settings: dict[str, str], secret_name: re.Pattern[str]) -> dict[str, str]:
        """`${NAME}` is the host's variable."""
        expanded = {}
        for key, text in settings.items():
            try:
                expanded[key] = value = _VARIABLE.sub(lambda match: os.environ[match[1]], text)
            except KeyError as error:
                raise HostError(f"{key} needs the variable {error.args[0]}, which is not set") from None
            if secret_name.search(key) or value != text:
                self._secrets.update([value, *value.split()[-1:]])
        return expanded

    def _explain(self, error: BaseException) -> str:
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        if isinstance(error, LoginNeededError) or (self.login and not self.login.has_tokens):
            return f'the MCP server {self.name} needs a login: await host.mcp.begin_login(server="{self.name}")'
        text = describe(error).replace(self.config.url or "\0", "its URL")
        return redact(self.scrub(f"the MCP server {self.name} failed: {text}"))


def _images(result: types.CallToolResult) -> Iterator[bytes]:
    for part in result.content:
        with contextlib.suppress(ValueError):
            if isinstance(part, types.ImageContent):
                yield base64.b64decode(part.data)
            elif isinstance(resource := getattr(part, "resource", None), types.BlobResourceContents) and (
                resource.mime_type or ""
            ).startswith("image/"):
                yield base64.b64decode(resource.blob)


async def _all_tools(client: Client) -> AsyncIterator[types.Tool]:
    cursor = None
    while True:
        page = await client.list_tools(cursor=cursor)
        for tool in page.tools:
            yield tool
        if not (cursor := page.next_cursor):
            return
