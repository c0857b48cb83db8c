"""`hostbridge doctor`: tries each part for real, and names the fix for what fails."""

import asyncio
import os
import sys
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path
from typing import Any

import click
from jupyter_client.kernelspec import KernelSpecManager, NoSuchKernel

from hostbridge_protocol.errors import HostError
from hostbridge_protocol.text import plain

from ..app.host import Host
from ..broker.caller import Caller
from ..config import Config, ConfigError, RuntimeName, sources
from ..models.calls import Account
from ..processes import confinement
from ..records.cells import Cell
from ..records.events import Events
from ..records.messages import Message, Prompt
from ..runtimes.runner import CellRunner
from ..sandbox.run.service import Requester
from ..util import disks, paths
from ..util.progress import show_step
from .common import config_options

_TRIAL = """
import tempfile
with tempfile.TemporaryFile() as file:
    print(file.write(bytes(42)))
"""


class _Note(Exception):
    """Worth knowing, but nothing is broken."""


@click.command()
@click.option("--call-model", is_flag=True, help="Also make one short, paid call to each model.")
@config_options
def doctor(call_model: bool, config: Path | None, settings: dict[str, Any]) -> None:
    """Check the configuration, kernelspec, store, guest, schemas, agents' runtime, confinement and model."""
    sys.exit(0 if asyncio.run(_examine(config, settings, call_model)) else 1)


async def _examine(file: Path | None, settings: dict[str, Any], call_model: bool) -> bool:
    broken: Exception | None = None
    try:
        loaded = sources.load(file, [settings])
        host = Host(loaded)
    except ConfigError as error:
        broken, loaded = error, sources.Loaded(Config(), [])
        host = Host(loaded)

    async def configuration() -> str:
        if problems := [str(broken)] if broken else host.problems():
            raise ConfigError("; ".join(problems))
        return ", ".join(map(str, loaded.files)) or f"the defaults (there is no {paths.user_config()})"

    async with host:
        checks: dict[str, Callable[[], Awaitable[str]]] = {
            "configuration": configuration,
            "kernelspec": _kernelspec,
            "store": lambda: _store(host),
            "guest": lambda: _guest(host),
            "schemas": lambda: _schemas(host),
            "agents": lambda: _agents(host, loaded.config.agents.max_live),
            "confinement": lambda: _confinement(host),
            "model": lambda: _model(host, call_model),
        }
        return all([await _report(name, check) for name, check in checks.items()])


async def _report(name: str, check: Callable[[], Awaitable[str]]) -> bool:
    try:
        verdict, colour, text = "ok", "green", await check()
    except _Note as note:
        verdict, colour, text = "note", "yellow", str(note)
    except (HostError, ValueError, OSError) as error:
        verdict, colour, text = "FAIL", "red", str(error)
    click.echo(f"{click.style(f'{verdict:5}', fg=colour)}{name:15}{plain(text)}")
    return verdict != "FAIL"


async def _kernelspec() -> str:
    try:
        spec = KernelSpecManager().get_kernel_spec("hostbridge")
    except NoSuchKernel:
        raise ValueError("Jupyter does not find the kernel; run `hostbridge install`") from None
    if os.path.isabs(python := spec.argv[0]) and not os.path.exists(python):
        raise ValueError(f"{spec.resource_dir} names {python}, which is gone; run `hostbridge install`")
    return f"{spec.resource_dir} (for a Jupyter in another environment, run `hostbridge install`)"


async def _store(host: Host) -> str:
    await host.store.read(lambda history: history.sessions(1))
    if not os.access(host.store.path, os.W_OK):
        raise ValueError(f"{paths.home()} is not writable; point HOSTBRIDGE_HOME elsewhere")
    size = disks.size_text(disks.size_of(paths.home()))
    return f"{host.store.path}, {size} with its contexts and capsules; `hostbridge sessions prune` frees space"


async def _guest(host: Host) -> str:
    limits = host.config.sandbox.model_copy(update={"workspace": None, "observation": "off"})
    request = {"code": "import sys; sys.version.split()[0]"}
    response = await host.sandboxes.run(request, Requester(host.broker, limits, on_step=show_step))
    if response.error:
        raise ValueError(response.error.message)
    size = disks.size_text(disks.size_of(paths.cache()))
    return f"CPython {response.result} runs on wasmtime, from {paths.cache()} ({size})"


async def _schemas(host: Host) -> str:
    schema = {"type": "integer"}
    if problem := await host.schemas.check_value(schema, 42):
        raise ValueError(f"a right answer was refused: {problem}")
    if not await host.schemas.check_value(schema, "text"):
        raise ValueError("a wrong answer was accepted; please report this")
    return "a right answer passes, and a wrong one does not"


async def _run_cell(host: Host, name: RuntimeName, code: str) -> Cell:
    broker = host.broker.delegate(Caller("agent"), events=Events())  # with no grant, and off the record
    runner = CellRunner(partial(host.runtimes.new, name), broker)
    try:
        return await runner.execute(code)
    finally:
        await runner.close()


async def _agents(host: Host, wanted_live: int) -> str:
    name = host.admission.runtimes.default()
    if name == "kernel" and (reason := confinement.why_not()):
        raise ValueError(f'{reason}; set agents.runtime = "sandbox"')
    cell = await _run_cell(host, name, _TRIAL)
    if cell.transcript().strip() != "42":
        raise ValueError(f"a cell failed in the {name} runtime: {cell.transcript()}")
    works = f"the {name} runtime starts, and runs a cell"
    if (live := host.config.agents.max_live) < wanted_live:
        raise _Note(f"{works}. Only {live} of each depth run at once, and the others wait; raise `ulimit -n`")
    return works


async def _confinement(host: Host) -> str:
    if reason := confinement.why_not():
        raise _Note(f"{reason}. Only the sandbox runtime is available, which has no numpy or pandas")
    cell = await _run_cell(host, "kernel", f"open({str(host.store.path)!r})")
    if cell.error is None:
        raise ValueError('a confined kernel could open the store; set agents.runtime = "sandbox" and report this')
    if cell.error.type != "PermissionError":
        raise ValueError(f"a confined kernel failed: {cell.transcript()}")
    closed = "an agent's kernel cannot open the store"
    if lacking := confinement.shortcomings(host.config.agents.network):
        raise _Note(f"{closed}. On this machine it lacks {', '.join(lacking)}; see docs/security.md")
    return closed


async def _model(host: Host, call: bool) -> str:
    if not host.catalog.names:
        try:
            host.catalog.choose(None)
        except HostError as error:
            raise _Note(str(error)) from None
    catalog, failures = host.catalog, []
    # A local model takes gigabytes to load, so only the default one is tried.
    names = [name for name in catalog.names if name == catalog.default or not catalog.is_local(name)]
    for name in names:
        try:
            await catalog.open(name, priced=host.config.budget.usd is not None)
            if call:
                await host.models.complete(name, Account(host.tree.person.id), Prompt("", [Message("user", "Say OK.")]))
        except HostError as error:
            failures.append(str(error))
    if failures:
        raise ValueError("; ".join(failures))
    if catalog.default is None:
        raise _Note(f"`model` is not set, so each call must name one of {', '.join(catalog.names)}")
    if len(names) > 1:
        return f"{', '.join(names)} {'answer' if call else 'are set up; --call-model tries them'}"
    return f"{names[0]} {'answers' if call else 'is set up; --call-model tries it'}"
