"""`hostbridge mcp`: the sandbox as a tool for any MCP client."""

import json
from typing import Any

from mcp.server.mcpserver import MCPServer

from hostbridge_protocol import values

from .sandbox import Sandbox


async def serve(sandbox: Sandbox) -> None:
    server = MCPServer("hostbridge", log_level="WARNING")
    grants = ", ".join(name for name in sandbox.config.grants if name != "host.describe")

    @server.tool(
        description="Run Python in a fresh sandbox with the standard library and no network. The value is the "
        "global `result`, else the last expression. `inputs` is a variable, and top-level await works."
        + (f" `await host_request(type, payload)` can call: {grants}." if grants else "")
    )
    async def run_python(
        code: str, inputs: dict[str, Any] | None = None, output_schema: dict[str, Any] | None = None
    ) -> dict[str, Any]:
        response = await sandbox.run(code, inputs=inputs, output_schema=output_schema)
        printable: dict[str, Any] = json.loads(values.printable(response.to_dict()))
        return printable

    await server.run_stdio_async()
