"""`hostbridge mcp`."""

import asyncio
import contextlib
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from ..config import sources
from .common import PATH, brief_errors, config_options, put


@click.command()
@click.option("--read", multiple=True, type=PATH, help="Let cells read this path.")
@click.option("--write", multiple=True, type=PATH, help="Let cells write below this folder.")
@click.option("--file", "files", multiple=True, type=PATH, help="Copy this file or folder into the working folder.")
@click.option("--runtime", type=click.Choice(["kernel", "sandbox"]))
@click.option("--model", help="For `rlm` in cells, which also needs budget.usd or budget.tokens.")
@click.option("--notebook", type=PATH, help="Keep the cells in this notebook.")
@config_options
def mcp(
    files: Sequence[Path],
    model: str | None,
    notebook: Path | None,
    config: Path | None,
    settings: dict[str, Any],
    **agents: Any,
) -> None:
    """Serve an interpreter and the sandbox to an MCP client on standard input and output."""
    from ..app import shared_kernels
    from ..app.interpreting import Interpreting
    from ..app.mcp_server import serve
    from ..reports.journal import Journal

    put(settings, "model", model)
    for key, value in agents.items():
        put(settings, f"agents.{key}", value)

    async def run() -> None:
        async with contextlib.AsyncExitStack() as exits:
            exits.push_async_callback(shared_kernels.close)
            with contextlib.redirect_stdout(sys.stderr):  # a handler's file may print
                loaded = sources.load(config, [settings])
                interpreting = Interpreting(loaded, [], None, loaded.config.sandbox.grants)
                await interpreting.open(files, needs_a_kernel=bool(agents["read"] or agents["write"]))
            exits.push_async_callback(interpreting.close)
            journal = Journal(notebook, interpreting.sources, loaded.files) if notebook else None
            if model and not interpreting.may_spend:
                raise click.UsageError("--model needs a budget, such as --set budget.usd=2")
            await serve(interpreting, journal)

    with brief_errors():
        asyncio.run(run())
