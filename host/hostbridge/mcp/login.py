"""OAuth for one MCP server: the SDK's flow, with tokens in a private file and a loopback redirect."""

import asyncio
import contextlib
import hashlib
import json
from collections.abc import AsyncIterator
from typing import Any
from urllib.parse import parse_qsl, urlsplit

from mcp.client.auth import OAuthClientProvider
from mcp.shared.auth import (
    AuthorizationCodeResult,
    OAuthClientInformationFull,
    OAuthClientMetadata,
    OAuthToken,
)

from ..config.mcp import OAuthConfig
from ..util import paths
from ..util.files import PRIVATE, write_whole

_LOGIN_S = 600
_PAGE = b"HTTP/1.1 200 OK\r\nContent-Type: text/plain\r\nConnection: close\r\n\r\nYou can go back to hostbridge now.\n"


class LoginNeededError(Exception):
    pass


class Login:
    """Also the SDK's token storage."""

    def __init__(self) -> None:
        self.secrets: set[str] = set()
        self.under_way = False
        self.redirected = False
        self._url = self._name = ""
        self._config = OAuthConfig()
        self._redirect_uri = "http://127.0.0.1/callback"
        self._address: asyncio.Future[str] | None = None
        self._answers: asyncio.Queue[dict[str, str]] = asyncio.Queue()
        self._new_client: dict[str, Any] | None = None
        self._force_refresh = False

    def aim_at(self, url: str, config: OAuthConfig | None) -> None:
        self._url, self._config = url, config or OAuthConfig()
        # Named by the URL, so that a token is never sent to another server that has taken the same name.
        owner = " ".join(filter(None, [url, self._config.client_id]))
        self._name = f"{hashlib.sha256(owner.encode()).hexdigest()[:32]}.json"

    @property
    def has_tokens(self) -> bool:
        return "tokens" in self._read()

    def auth(self) -> OAuthClientProvider:
        metadata = OAuthClientMetadata.model_validate(
            {
                "client_name": "hostbridge",
                "redirect_uris": [self._redirect_uri],
                "token_endpoint_auth_method": "none",
            }
        )

        async def select_scopes(offered: list[str]) -> list[str]:
            """This comes after discovery, which says how the server takes a client's secret."""
            client, server = provider.context.client_info, provider.context.oauth_metadata
            ways = (server and server.token_endpoint_auth_methods_supported) or ()
            if client and self._config.client_secret and "client_secret_post" in ways:
                client.token_endpoint_auth_method = "client_secret_post"
                await self.set_client_info(client)
            scopes = self._config.scopes
            return (scopes.split() if isinstance(scopes, str) else scopes) or offered

        provider = OAuthClientProvider(
            self._url, metadata, self, self._redirect, self._wait_for_code, select_scopes=select_scopes
        )
        return provider

    def refresh_at_next_use(self) -> None:
        self._force_refresh = True

    @contextlib.asynccontextmanager
    async def listening(self, address: asyncio.Future[str]) -> AsyncIterator[None]:
        """While this lasts, a connection logs in anew; `address` gets the page that the person must open."""
        port = self._config.callback_port
        async with (
            await asyncio.start_server(self._hear, "127.0.0.1", port or 0) as server,
            asyncio.timeout(_LOGIN_S),
        ):
            # With a fixed port it is the address that other tools have people register.
            place = f"localhost:{port}" if port else f"127.0.0.1:{server.sockets[0].getsockname()[1]}"
            self._redirect_uri = f"http://{place}/callback"
            self._address, self._new_client, self.under_way, self.redirected = address, self._fixed(), True, False
            try:
                yield
            finally:
                self.under_way = False

    async def get_tokens(self) -> OAuthToken | None:
        stored = None if self.under_way else self._read().get("tokens")
        if stored and self._force_refresh and stored.get("refresh_token"):
            # The server turns this down, and the SDK then finds its token endpoint and refreshes.
            stored, self._force_refresh = {**stored, "access_token": "expired"}, False
        return OAuthToken.model_validate(stored) if stored else None

    async def set_tokens(self, tokens: OAuthToken) -> None:
        # A new registration is kept only with its tokens, so an abandoned login leaves the old one whole.
        client = self._new_client if self.under_way else self._read().get("client")
        self._write({"client": client, "tokens": tokens.model_dump(mode="json")})

    async def get_client_info(self) -> OAuthClientInformationFull | None:
        stored = self._new_client if self.under_way else self._read().get("client")
        if not stored and not self.under_way:
            raise LoginNeededError
        if stored and self._config.client_secret:
            stored = stored | {"client_secret": self._config.client_secret}
        return OAuthClientInformationFull.model_validate(stored) if stored else None

    async def set_client_info(self, client_info: OAuthClientInformationFull) -> None:
        self._new_client = client_info.model_dump(mode="json")

    def _fixed(self) -> dict[str, Any] | None:
        """The client that the person has registered, for a server that registers none by itself."""
        if not self._config.client_id:
            return None
        way = "client_secret_basic" if self._config.client_secret else "none"
        client = {"client_id": self._config.client_id, "redirect_uris": [self._redirect_uri]}
        return client | {"token_endpoint_auth_method": way}

    async def _redirect(self, url: str) -> None:
        if not self.under_way or self._address is None or self._address.done():
            raise LoginNeededError
        self._address.set_result(url)

    async def _wait_for_code(self) -> AuthorizationCodeResult:
        answer = await self._answers.get()
        return AuthorizationCodeResult(code=answer.get("code", ""), state=answer.get("state"), iss=answer.get("iss"))

    async def _hear(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(ValueError, IndexError, OSError, EOFError):
            head = await asyncio.wait_for(reader.readuntil(b"\r\n\r\n"), 10)
            answer = dict(parse_qsl(urlsplit(head.split()[1].decode()).query))
            expected = (
                self._address and self._address.done() and dict(parse_qsl(urlsplit(self._address.result()).query))
            )
            if expected and answer.get("state") == expected.get("state") and not self.redirected:
                self.redirected = True
                self._answers.put_nowait(answer)
            writer.write(_PAGE)

    def _read(self) -> dict[str, Any]:
        try:
            stored: dict[str, Any] = json.loads((paths.home() / "logins" / self._name).read_bytes())
        except (OSError, ValueError):
            return {}
        for part in filter(None, stored.values()):
            self.secrets.update(filter(None, map(part.get, ("access_token", "refresh_token", "client_secret"))))
        return stored

    def _write(self, stored: dict[str, Any]) -> None:
        write_whole(paths.private_folder("logins") / self._name, json.dumps(stored), PRIVATE)
        self._read()
