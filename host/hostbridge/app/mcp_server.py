"""`hostbridge mcp`: an interpreter and the sandbox, as tools for any MCP client."""

import base64
import json
import sys
from typing import Annotated, Any

from mcp.server.mcpserver import MCPServer
from mcp.types import CallToolResult, ImageContent, TextContent
from pydantic import Field

from hostbridge_protocol import values
from hostbridge_protocol.errors import HostError
from hostbridge_protocol.text import without_surrogates
from hostbridge_protocol.views.markup import usage_text

from ..agents.screen import pictures
from ..broker.plan import granted
from ..reports.journal import Journal
from ..util.secrets import redact
from ..util.tasks import Tasks
from .interpreting import Interpreting
from .sandbox import Sandbox

Seconds = Annotated[float, Field(gt=0, lt=1e9, description="After this many seconds the cell is interrupted.")]


async def serve(interpreting: Interpreting, journal: Journal | None) -> None:
    server, host = MCPServer("hostbridge", log_level="WARNING"), interpreting.host
    broker = interpreting.agent.broker
    sandbox = Sandbox.of(host.sandboxes, broker)
    grants = [name for name in broker.plan.handlers if granted(name, sandbox.config.grants) and name != "host.describe"]

    @server.tool(description=await interpreting.describe())
    async def python(code: str, timeout: Seconds | None = None) -> CallToolResult:
        spent = host.ledger.usage
        try:
            async with interpreting.using() as agent:
                try:
                    cell = await agent.run(code, {}, timeout)
                finally:
                    sys.stdout.flush()  # a handler's prints go to stderr only for as long as the server runs
                    if journal and agent.stopped:
                        journal.add(code, agent.stopped)
                if journal:
                    journal.add(code, cell)
        except HostError as error:
            return CallToolResult(content=[_text(redact(str(error)))], is_error=True)
        notes = [f"[Model calls so far: {usage_text(host.ledger.usage.to_dict())}]"] * (host.ledger.usage != spent)
        notes += [f"[{journal.problem}]"] if journal and journal.problem else []
        images = [
            ImageContent(type="image", data=base64.b64encode(image.data).decode(), mime_type=image.media_type)
            for image in pictures(cell)
        ]
        return CallToolResult(content=[_text("\n".join([cell.report, *notes])), *images], is_error=cell.status != "ok")

    @server.tool(description="Give the `python` tool a new runtime, without its variables and the files that it made.")
    async def reset() -> str:
        async with interpreting.using() as agent:
            await agent.reset()
            if journal:
                journal.reset()
        return "The variables and files are gone."

    @server.tool(
        description="Run Python once in a fresh sandbox with the standard library and no network, apart from the "
        "`python` tool's variables. The value is the global `result`, else the last expression. `inputs` is a "
        "variable, and top-level await works."
        + (' requirements=["native_extension"] gives it the installed packages.' if sandbox.config.native else "")
        + (f" `await host_request(type, payload)` can call: {', '.join(grants)}." if grants else "")
    )
    async def run_python(
        code: str,
        inputs: dict[str, Any] | None = None,
        output_schema: dict[str, Any] | None = None,
        requirements: list[str] | None = None,
    ) -> CallToolResult:
        response = await sandbox.run(code, inputs=inputs, output_schema=output_schema, requirements=requirements)
        sys.stdout.flush()
        text = values.printable(response.to_dict(), 2)
        return CallToolResult(
            content=[_text(text)], structured_content=json.loads(text), is_error=response.status != "ok"
        )

    async def warm_up() -> None:
        async with interpreting.using() as agent:
            await agent.ready()  # if it cannot, the first cell says why

    (tasks := Tasks()).spawn(warm_up())
    try:
        await server.run_stdio_async()
    finally:
        await tasks.close()


def _text(text: str) -> TextContent:
    return TextContent(type="text", text=without_surrogates(text))
