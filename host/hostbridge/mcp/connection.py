"""One MCP server, as the host's client sees it. Its credentials never leave this package's objects."""

import asyncio
import shutil
from collections.abc import Callable, Coroutine
from typing import Any

from mcp import MCPError, types

from hostbridge_protocol.errors import HostError, describe
from hostbridge_protocol.text import plain

from ..config.mcp import McpServerConfig
from ..util.secrets import redact
from .entry import filled
from .link import CONNECT_S, REFUSED, Link
from .login import Login, LoginNeededError

_FIRST_START_S = 120  # npx and uvx download the server


class Connection:
    def __init__(self, name: str, config: McpServerConfig, on_change: Callable[[], None]) -> None:
        self.name = name
        self.config = config
        self.tools: dict[str, types.Tool] = {}
        self.instructions = ""
        self.problem: str | None = None
        self._has_token = any(header.lower() == "authorization" for header in config.headers)
        self.login = Login() if config.url and (config.oauth or not self._has_token) else None
        self._on_change = on_change
        self._secrets: set[str] = set()
        self._url = config.url
        self._link: Link | None = None
        self._holders: dict[Link, asyncio.Task[None]] = {}

    @property
    def connected(self) -> bool:
        return bool(self._link and self._link.ready.done() and not self._link.is_over)

    @property
    def was_tried(self) -> bool:
        return self._link is not None

    @property
    def last_words(self) -> str:
        """What a server that failed has written to stderr, to put after its problem. For the person only."""
        said = self._link.said.decode(errors="replace").strip() if self._link and self.problem else ""
        return said and f"\nIt wrote:\n{redact(self.scrub(plain(said)))}"

    async def link(self) -> Link:
        """Connects if need be, so a server that has died is started again for the next call."""
        if (link := self._link) is None or link.is_over:
            self._link = link = Link(self._take_tools)
            self._holders[link] = asyncio.create_task(self._hold(link))
        await asyncio.shield(link.ready)
        return link

    async def call(
        self, tool: str, arguments: dict[str, Any], on_progress: Callable[..., Coroutine[Any, Any, None]]
    ) -> types.CallToolResult:
        """The result is not yet scrubbed."""
        may_repeat = True
        while True:
            link = await self.link()
            try:
                with link.calling():
                    result = await link.ready.result().call_tool(tool, arguments, progress_callback=on_progress)
            except Exception as error:
                is_lost = isinstance(error, MCPError) and error.code == types.CONNECTION_CLOSED
                if link.has_expired(error):
                    link.retire()
                    if may_repeat:  # the server has turned the request away unread
                        may_repeat = False
                        continue
                elif is_lost or isinstance(error, LoginNeededError):
                    link.retire()
                raise HostError(self._explain(error, link), "handler_error", "ambiguous") from None
            await link.up_to_date()
            return result

    def scrub(self, value: Any) -> Any:
        """A server may echo the credentials that it was given."""
        if isinstance(value, str):
            return redact(value, [*self._secrets, *(self.login.secrets if self.login else ())], keys=False)
        if isinstance(value, dict):
            return {self.scrub(key): self.scrub(item) for key, item in value.items()}
        return list(map(self.scrub, value)) if isinstance(value, list) else value

    def fill_in(self) -> McpServerConfig:
        """The entry with the variables as they are now."""
        config, secrets = filled(self.config)
        self._secrets |= secrets
        self._url = config.url
        if self.login:
            self.login.aim_at(str(config.url), config.oauth)
        return config

    async def close(self) -> None:
        holders = list(self._holders.values())
        for link, holder in self._holders.items():
            link.retire(at_once=True)
            if not link.ready.done():
                holder.get_loop().call_soon(holder.cancel)  # after its first step, so that it cleans up
        await asyncio.gather(*holders, return_exceptions=True)

    def _take_tools(self, tools: dict[str, types.Tool]) -> None:
        wanted = (tools.keys() if self.config.tools is None else {*self.config.tools}) - {*self.config.disabled_tools}
        self.tools, self.problem = {name: tool for name, tool in tools.items() if name in wanted}, None
        self._on_change()

    async def _hold(self, link: Link) -> None:
        def take_instructions(ready: asyncio.Future[Any]) -> None:
            if not ready.exception():
                self.instructions = self.scrub(ready.result().instructions or "").strip()
            self._on_change()

        link.ready.add_done_callback(take_instructions)
        login = self.login
        try:
            config = self.fill_in()
            logs_in = login and (config.oauth or login.under_way or login.has_tokens)
            patience_s = None if login and login.under_way else _FIRST_START_S if config.command else CONNECT_S
            await link.hold(config, login.auth() if login and logs_in else None, patience_s)
        except Exception as error:
            if link is self._link:
                self.problem = self._explain(error, link)
        finally:
            link.is_retired = True
            del self._holders[link]
            if not link.ready.done():
                link.ready.set_exception(HostError(self.problem or f"{self.name} was disconnected", "not_available"))

    def _explain(self, error: BaseException, link: Link) -> str:
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        server, log_in = f"the MCP server {self.name}", f'await host.mcp.begin_login(server="{self.name}")'
        is_new_login = self.login and self.login.under_way
        if isinstance(error, LoginNeededError):
            return f"{server} needs a login: {log_in}"
        if link.status in REFUSED and not is_new_login:
            if self.login and not self.config.headers:
                return f"{server} needs a login (HTTP {link.status}): {log_in}, or give it a token in `headers`"
            return f"{server} refused its credentials (HTTP {link.status}); check the token in its `headers`"
        if isinstance(error, TimeoutError):
            cause = "it did not answer in time"
        elif isinstance(error, FileNotFoundError) and error.filename and not shutil.which(error.filename):
            cause = f"there is no program, file or folder {error.filename}; install it, or give its full path"
        elif isinstance(error, MCPError) and error.code == types.CONNECTION_CLOSED:
            cause = "its process has ended" if self.config.command else "it cannot be reached, or has hung up"
        else:
            cause = str(error) if isinstance(error, HostError) else describe(error)
            cause = f"HTTP {link.status} from its URL ({cause.partition(' for url')[0]})" if link.status else cause
        return redact(self.scrub(f"{server} failed: {cause.replace(self._url or chr(0), 'its URL')}"))
