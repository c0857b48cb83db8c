"""`hostbridge sessions` and `hostbridge notes`: what the store holds."""

import contextlib
import os
import re
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

from hostbridge_protocol import values
from hostbridge_protocol.errors import HostError
from hostbridge_protocol.text import one_line
from hostbridge_protocol.views.markup import usage_text

from ..reports import record
from ..reports.outline import outline
from ..store import removal
from ..store.database import Database
from ..store.history import History
from ..store.notes import Notes
from ..util import disks, paths
from .common import PATH, brief_errors, config_options, echo, tool_option

_UNITS = {"s": 1, "h": 3600, "d": 86_400, "w": 604_800}  # no `m`, which may be meant as minutes or as months
_json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
_cells_option = click.option("--cells", is_flag=True, help="Also your own cells, as far as they were recorded.")
_unredacted_option = click.option("--unredacted", is_flag=True, help="Keep what looks like a key or a password.")


@contextlib.contextmanager
def _store() -> Iterator[Database]:
    with brief_errors(), contextlib.closing(Database()) as database:
        yield database


@click.group()
def sessions() -> None:
    """List, show, view, export, resume and delete sessions. An ID may be a unique start or end of one, or `last`."""


@sessions.command("list")
@click.option("--limit", type=click.IntRange(min=1), default=50, show_default=True)
@_json_option
def list_sessions(limit: int, as_json: bool) -> None:
    """The newest sessions first."""
    with _store() as database:
        found = History(database).sessions(limit)
    if as_json:
        echo(values.printable(record.summaries(found), indent=2))
        return
    for one in found:
        echo(f"{one.id}  {one.status:11}  {usage_text(one.usage.to_dict()):36}  {one_line(one.prompt, 60)}")


@sessions.command()
@click.argument("session_id", metavar="ID")
@_json_option
@_unredacted_option
def show(session_id: str, as_json: bool, unredacted: bool) -> None:
    """A session's tree. The JSON also has every message, cell, receipt and model call."""
    with _store() as database:
        history = History(database)
        session_id = history.find(session_id)
        if as_json:
            sys.stdout.writelines(record.pieces(history, session_id, not unredacted))
        else:
            echo(outline(record.Record(history, session_id, redacted=not unredacted)))


@sessions.command("export")
@click.argument("session_id", metavar="ID")
@click.option(
    "-o",
    "--output",
    type=PATH,
    help="A folder for the notebooks, or the page's file. Default: named by the ID.",
)
@click.option("--html", is_flag=True, help="One page that needs no network, with failures, search and a timeline.")
@_cells_option
@_unredacted_option
def export_session(session_id: str, output: Path | None, html: bool, cells: bool, unredacted: bool) -> None:
    """Write a notebook that runs for each agent, in folders like the tree, and print their paths."""
    from ..reports import export, page

    with _store() as database:
        history = History(database)
        session_id, how = history.find(session_id), {"own_cells": cells, "redacted": not unredacted}
        if html:
            echo(str(page.write(history, session_id, output or Path(f"{session_id}.html"), None, **how)))
            return
        done = export.write(record.Record(history, session_id, None, **how), folder := output or Path(session_id))
    for warning in done.warnings:
        echo(f"Warning: {warning}.", err=True)
    if done.notebooks:
        echo("\n".join(map(str, done.notebooks)))
    else:
        echo(f"No agent worked in this session, so {folder} has no notebook. --cells exports your own.", err=True)


@sessions.command()
@click.argument("session_id", metavar="ID")
@click.option("--agent", metavar="ID", help="Open on this agent. Its name will do.")
@_cells_option
@_unredacted_option
def view(session_id: str, agent: str | None, cells: bool, unredacted: bool) -> None:
    """Open a session's page in the browser, and print its path."""
    import webbrowser

    from ..reports import page

    with _store() as database:
        history = History(database)
        session_id = history.find(session_id)
        agent_id = history.find_agent(session_id, agent) if agent else None
        # The page itself knows the agent too: some systems drop the fragment of a file's address.
        path = page.write(history, session_id, None, agent_id, own_cells=cells, redacted=not unredacted)
    echo(str(path))
    # With no screen, `webbrowser` would start one for the terminal, which runs no script.
    has_browser = sys.platform == "darwin" or any(map(os.environ.get, ("BROWSER", "DISPLAY", "WAYLAND_DISPLAY")))
    address = path.absolute().as_uri() + (f"#{agent_id}" if agent_id else "")
    if not (has_browser and webbrowser.open(address)):
        echo(f"No browser was found here. Open {address} in one, or copy that one file to where there is.", err=True)


@sessions.command()
@click.argument("session_id", metavar="ID")
@click.argument("prompt", required=False)
@tool_option
@config_options
def resume(
    session_id: str, prompt: str | None, tools: tuple[str, ...], config: Path | None, settings: dict[str, Any]
) -> None:
    """Go on from where a session stopped, or with a new PROMPT, and print the answer."""
    from ..app.session import Session
    from .asking import drive, tools_named

    async def go_on(session: Session) -> Any:
        if session.roots or prompt:
            return await session.resume(prompt, **tools_named(tools))
        await session.wait()  # a notebook's children
        return f"The session's agents have ended; see `hostbridge sessions show {session.id}`."

    with brief_errors():
        drive(go_on, tools, resume=session_id, config=config, **settings)


@sessions.command()
@click.argument("names", metavar="ID...", nargs=-1, required=True)
def delete(names: tuple[str, ...]) -> None:
    """Delete sessions for good, with their contexts and their notes."""
    with _store() as database:
        skipped = _delete(database, list(dict.fromkeys(map(History(database).find, names))))
    sys.exit(1 if skipped else 0)


def _seconds(context: click.Context, parameter: click.Parameter, age: str) -> float:
    if not (match := re.fullmatch(r"(\d+(?:\.\d+)?) ?([shdw]?)", age.strip())):
        raise click.BadParameter("write an age such as 30d, 12h or 2w")
    return float(match[1]) * _UNITS[match[2] or "d"]


@sessions.command()
@click.option("--older-than", "age_s", metavar="AGE", required=True, callback=_seconds, help="Such as 30d, 12h or 2w.")
@click.option("--dry-run", is_flag=True, help="Only list them.")
def prune(age_s: float, dry_run: bool) -> None:
    """Delete the sessions in which nothing has happened for that long. One that is open stays."""
    with _store() as database:
        old = removal.unused_since(database, time.time() - age_s)
        if dry_run:
            echo("\n".join(old) or "No session is that old.")
        else:
            _delete(database, old)


def _delete(database: Database, session_ids: list[str]) -> int:
    """Returns the number of those that are live, and so were left."""
    before, skipped = disks.size_of(paths.home()), 0
    for session_id in session_ids:
        try:
            removal.delete(database, session_id)
        except HostError as error:
            if error.code != "session_busy":
                raise
            skipped += 1
            echo(f"Not deleted: {error}", err=True)
    if deleted := len(session_ids) - skipped:
        database.shrink()
    freed = disks.size_text(max(0, before - disks.size_of(paths.home())))
    echo(f"Deleted {deleted:,} session{'s' * (deleted != 1)}, and freed {freed}.")
    return skipped


@click.group()
def notes() -> None:
    """List and roll back the notes that `refine.run` has made."""


@notes.command("list")
@_json_option
def list_notes(as_json: bool) -> None:
    """Every version, oldest first."""
    with _store() as database:
        versions = Notes(database).versions()
    if as_json:
        echo(values.printable([note._asdict() for note in versions], indent=2))
        return
    for note in versions:
        when = time.strftime("%Y-%m-%d %H:%M", time.localtime(note.created))
        echo(f"Version {note.version} · {note.scope} · {when}{' · rolled back' * note.rolled_back}")
        echo(f"{note.text}\n")


@notes.command()
@click.argument("version", type=click.IntRange(min=1))
def rollback(version: int) -> None:
    """Withdraw VERSION, and the later ones of its scope."""
    with _store() as database:
        Notes(database).roll_back(version)
