"""`hostbridge run`."""

import asyncio
import sys
from pathlib import Path
from typing import Any

import click
import nbformat

from hostbridge_protocol.text import plain

from ..app.notebooks import NotebookSession
from ..util.files import write_whole
from .common import FILE, PATH, brief_errors, config_options, echo
from .terminal import TerminalApprover


@click.command()
@click.argument("notebook", type=FILE)
@click.option("-o", "--output", type=PATH, help="Save the executed notebook here.")
@click.option("--timeout", type=float, help="Seconds that each cell may take.")
@config_options
def run(
    notebook: Path, output: Path | None, timeout: float | None, config: Path | None, settings: dict[str, Any]
) -> None:
    """Execute a notebook in its own folder, and print each cell's output. Stops at the first error."""
    with brief_errors():
        document = _read(notebook)
        if output and not output.parent.is_dir():
            raise click.ClickException(f"the folder {output.parent} does not exist")
        # Running a notebook already runs its code as you, so the file that it names needs no other trust.
        own = document.metadata.get("hostbridge", {}).get("config")
        base = own and notebook.parent / own
        session = NotebookSession(
            document,
            approver=TerminalApprover.if_interactive(),
            config=config,
            base_config=base,
            cwd=notebook.parent,
            **settings,
        )
        try:
            succeeded = asyncio.run(_execute(session, timeout))
        finally:
            if output:
                write_whole(output, nbformat.writes(document) + "\n")  # it may be the notebook itself
    sys.exit(0 if succeeded else 1)


def _read(notebook: Path) -> Any:
    try:
        document = nbformat.reads(notebook.read_text("utf-8-sig"), as_version=4)
    except UnicodeDecodeError:
        raise click.ClickException(f"{notebook} is not UTF-8 text; save it as UTF-8") from None
    except (ValueError, AttributeError, nbformat.ValidationError) as error:
        raise click.ClickException(plain(f"{notebook} is not a notebook: {error}")) from None
    return document


async def _execute(session: NotebookSession, timeout: float | None) -> bool:
    wanted = list(session.runnable())
    for _, cell in wanted:  # so that a run that stops early leaves nothing of an earlier one
        cell.outputs, cell.execution_count = [], None
        cell.metadata.pop("execution", None)
    async with session:
        for number, (index, cell) in enumerate(wanted, start=1):
            click.secho(
                f"[{number}/{len(wanted)}] {plain(cell.source.strip().splitlines()[0])[:100]}",
                dim=True,
                err=True,
            )
            ran = await session.execute_cell(index, timeout)
            if text := ran.transcript().rstrip():
                echo(text)
            is_expected = ran.status == "error" and "raises-exception" in cell.metadata.get("tags", ())
            if ran.status != "ok" and not is_expected:
                echo(
                    f"Cell {number} ended with the status {ran.status}. {ran.error.message if ran.error else ''}",
                    err=True,
                )
                return False
    return True
