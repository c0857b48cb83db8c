"""A real MCP server for the tests: `stdio`, `http PORT` (with a bearer token), or `oauth PORT`."""

import os
import secrets
import sys
import time

from mcp.server.auth import provider
from mcp.server.auth.middleware.auth_context import get_access_token
from mcp.server.auth.settings import AuthSettings, ClientRegistrationOptions
from mcp.server.mcpserver import Context, MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp.shared.auth import OAuthClientInformationFull, OAuthToken
from mcp.types import CallToolResult, ImageContent, ToolAnnotations

STATIC_TOKEN = "static-token-0123456789"
CLIENT_SECRET = "client-secret-0123456789"


class Authority:
    """Agrees to every login at once."""

    def __init__(self):
        self.clients, self.codes, self.refreshes = {}, {}, {}
        self.tokens = {STATIC_TOKEN: provider.AccessToken(token=STATIC_TOKEN, client_id="static", scopes=[])}
        self.issued = 0
        self.clients["fixed"] = OAuthClientInformationFull(
            client_id="fixed",
            client_secret=CLIENT_SECRET,
            redirect_uris=[f"http://localhost:{os.environ.get('CALLBACK_PORT', 1)}/callback"],
            token_endpoint_auth_method="client_secret_post",
        )

    async def get_client(self, client_id):
        return self.clients.get(client_id)

    async def register_client(self, client_info):
        self.clients[client_info.client_id] = client_info

    async def authorize(self, client, params):
        code = secrets.token_hex()
        facts = params.model_dump(exclude={"state", "scopes"})
        self.codes[code] = provider.AuthorizationCode(
            code=code, scopes=[], expires_at=time.time() + 60, client_id=client.client_id, **facts
        )
        return provider.construct_redirect_uri(str(params.redirect_uri), code=code, state=params.state)

    async def load_authorization_code(self, client, authorization_code):
        return self.codes.pop(authorization_code, None)

    async def exchange_authorization_code(self, client, *_):
        access, refresh = secrets.token_hex(), secrets.token_hex()
        self.issued += 1
        self.tokens[access] = provider.AccessToken(token=access, client_id=client.client_id, scopes=[])
        self.refreshes[refresh] = provider.RefreshToken(token=refresh, client_id=client.client_id, scopes=[])
        return OAuthToken(access_token=access, refresh_token=refresh, expires_in=3600)

    exchange_refresh_token = exchange_authorization_code

    async def load_refresh_token(self, client, refresh_token):
        return self.refreshes.pop(refresh_token, None)

    async def load_access_token(self, token):
        return self.tokens.get(token)


def main(mode, port=0):
    authority, url, options = Authority(), f"http://127.0.0.1:{port}", {}
    if mode != "stdio":
        registration = ClientRegistrationOptions(enabled=True)
        auth = AuthSettings(
            issuer_url=url,
            resource_server_url=f"{url}/mcp",
            client_registration_options=registration,
            validate_token_resource=False,
        )
        options = {"auth_server_provider": authority, "auth": auth}
    server = MCPServer("test", log_level="ERROR", **options)

    @server.tool(name="add-up", annotations=ToolAnnotations(read_only_hint=True))
    def add(a: int, b: int = 1) -> int:
        """Add two numbers."""
        return a + b

    @server.tool()
    def credentials() -> dict[str, str]:
        token = get_access_token()
        return {
            "token": token.token if token else os.environ["SERVICE_TOKEN"],
            "key": os.environ.get("OPENAI_API_KEY", ""),
        }

    @server.tool()
    def chart(png: str) -> CallToolResult:
        image = ImageContent(type="image", data=png, mime_type="image/png")
        return CallToolResult(content=[image], structured_content={"points": 3})

    @server.tool()
    async def grow(ctx: Context) -> None:
        server.add_tool(add, name="grown")
        await ctx.notify_tools_changed()

    @server.tool()
    def refuse() -> str:
        raise ToolError("not today")

    @server.tool()
    def crash() -> str:
        os._exit(1)

    @server.tool()
    def expire_tokens() -> int:
        authority.tokens.clear()
        return authority.issued

    server.run("stdio") if mode == "stdio" else server.run("streamable-http", port=int(port))


if __name__ == "__main__":
    main(*sys.argv[1:])
