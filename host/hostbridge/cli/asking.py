"""`hostbridge ask`: the answer on standard output, and everything else on standard error."""

import asyncio
import contextlib
import functools
import json
import shlex
import sys
from collections.abc import Awaitable, Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import click
from rich.console import Console
from rich.live import Live
from rich.text import Text

from hostbridge_protocol import contexts
from hostbridge_protocol.views.markup import count
from hostbridge_protocol.views.tree import tree_text

from ..app.session import Session
from ..broker import loading
from ..models.ledger import ADVICE
from ..records.usage import Usage
from ..reports import answers
from ..reports.live import View
from .common import FILE, PATH, brief_errors, config_options, echo, put, tool_option
from .driving import driven
from .terminal import TerminalApprover

_REDRAW_S = 0.2


@click.command()
@click.argument("prompt")
@click.option(
    "--context",
    "files",
    multiple=True,
    type=PATH,
    help="A file or folder for `context`; several make a dict. - is stdin.",
)
@click.option("--schema", type=FILE, help="A JSON Schema that the answer must fit.")
@click.option("--model", help="Such as anthropic:NAME, openai:NAME, ollama:NAME or local:ID.")
@click.option("--runtime", type=click.Choice(["kernel", "sandbox"]))
@click.option("--read", multiple=True, type=PATH, help="Let agents read this path.")
@click.option("--write", multiple=True, type=PATH, help="Let agents write below this folder.")
@click.option("--network/--no-network", default=None, help="Let agents use the network.")
@click.option("--grant", "grants", multiple=True, help="Let agents call this handler.")
@tool_option
@click.option("--skill", "skills", multiple=True, help="A skill's name or folder, in place of the configured ones.")
@click.option("--instructions", metavar="TEXT", help="Added to its system prompt.")
@click.option("--sub-model", help="For its plain calls and its sub-agents.")
@click.option("--temperature", type=float, help="Of its own replies.")
@click.option("--max-turns", type=click.IntRange(1), help="Its replies before an answer.")
@config_options
def ask(
    prompt: str,
    files: Sequence[Path],
    schema: Path | None,
    model: str | None,
    tools: Sequence[str],
    skills: Sequence[str],
    config: Path | None,
    settings: dict[str, Any],
    **agents: Any,
) -> None:
    """Give a task to an agent, and print its answer."""
    put(settings, "model", model)
    options = {key: agents.pop(key) for key in ("instructions", "sub_model", "temperature", "max_turns")}
    options["skills"] = list(skills) or None
    for key, value in agents.items():
        put(settings, f"agents.{key}", value)
    with brief_errors():
        named = {str(file): _read_context(file) for file in files}
        context = named if len(named) > 1 else next(iter(named.values()), None)
        output_schema = schema and _read_json(schema)
        drive(
            lambda session: session.ask(
                prompt, context=context, output_schema=output_schema, **options, **tools_named(tools)
            ),
            tools,
            config=config,
            **settings,
        )


def tools_named(places: Sequence[str]) -> dict[str, Any]:
    """The option `tools`, if `--tool` was given."""
    found: dict[str, Any] = {}
    load = functools.cache(functools.partial(loading.load, again=False))
    for source, _, names in (place.rpartition(":") for place in places):
        if not source:
            raise click.BadParameter("write FILE.py:FUNCTION or MODULE:FUNCTION", param_hint="--tool")
        for name in map(str.strip, names.split(",")):
            if not callable(function := getattr(load(source), name, None)):
                raise click.BadParameter(f"{source} has no function {name!r}", param_hint="--tool")
            if found.setdefault(name, function) is not function:
                raise click.BadParameter(f"two functions are named {name}; rename one", param_hint="--tool")
    return {"tools": found} if found else {}


def drive(work: Callable[[Session], Awaitable[Any]], tools: Sequence[str], **keywords: Any) -> None:
    """Open a session, show its tree while `work` runs, and print the answer."""
    approver = TerminalApprover.if_interactive()

    async def watched(session: Session) -> Any:
        with _live_tree(session, approver):
            return await work(session)

    def advise(session: Session) -> None:
        for root in session.roots[-1:]:
            if root.error and root.error.code in ("cancelled", "budget_exceeded"):
                command = _resume_command(session.id, keywords.get("config"), tools, str(root.error))
                click.secho(f"What was paid for is kept. To go on: {command}", err=True)
            elif spent := [str(agent.error) for agent in root.subtree() if agent.is_out_of_budget]:
                command = _resume_command(session.id, keywords.get("config"), tools, spent[-1])
                why = f"{count(len(spent), 'sub-agent')} ran out of budget, so the answer may be incomplete"
                click.secho(f'{why}. What was paid for is kept. To go on: {command} "Go on."', err=True)

    echo(answers.as_text(driven(watched, advise, approver=approver, **keywords)))


def _resume_command(session_id: str, config: Path | None, tools: Sequence[str], error: str) -> str:
    """A session keeps its budget, so the command has the higher one that the error suggests."""
    words = ["hostbridge", "sessions", "resume", session_id, *(["--config", str(config)] if config else [])]
    words += [word for tool in tools for word in ("--tool", tool)]
    for setting in ADVICE.findall(error)[:1]:
        words += ["--set", f"budget.{setting}"]
    return shlex.join(words)


def _read_context(file: Path) -> Any:
    return contexts.from_file(sys.stdin.buffer.read(), file) if str(file) == "-" else contexts.with_files_read(file)


def _read_json(file: Path) -> Any:
    try:
        return json.loads(file.read_bytes())
    except ValueError as error:
        raise click.ClickException(f"{file} is not JSON: {error}") from None


@contextlib.contextmanager
def _live_tree(session: Session, approver: TerminalApprover | None) -> Iterator[None]:
    if not sys.stderr.isatty():
        yield
        return
    view, live = (
        View(),
        Live(console=Console(stderr=True), auto_refresh=False, transient=True, redirect_stdout=False),
    )

    def draw() -> Text:
        view.agents = dict.fromkeys(session.roots[-1:], Usage())
        tree = view.snapshot() | {"waiting": session.waiting}
        return Text(tree_text(tree) if view.agents else "", no_wrap=True, overflow="ellipsis")

    async def redraw() -> None:
        while True:
            await asyncio.sleep(_REDRAW_S)
            if live.is_started:
                live.update(draw(), refresh=True)

    @contextlib.contextmanager
    def make_way() -> Iterator[None]:
        live.update("")
        live.stop()
        try:
            yield
        finally:
            if not drawing.done():
                live.start()

    if approver:
        approver.make_way = make_way
    drawing = asyncio.create_task(redraw())
    try:
        with live:
            yield
    finally:
        drawing.cancel()
        live.console.print(draw())
