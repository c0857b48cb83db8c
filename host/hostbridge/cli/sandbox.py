"""`hostbridge sandbox` and `capsule`."""

import asyncio
import contextlib
import importlib.util
import os
import signal
import sys
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

import click

from hostbridge_protocol import values
from hostbridge_protocol.errors import HostError
from hostbridge_protocol.runs import RunError, RunResponse

from ..app.sandbox import Sandbox
from ..broker.approval import Approver
from ..broker.handler import collect
from ..broker.plan import granted
from ..config import ConfigError, SandboxConfig, sources
from ..sandbox.run import admission
from .common import FILE, PATH, brief_errors, config_options, echo, put
from .terminal import TerminalApprover

_EXIT = {"ok": 0, "error": 0, "timeout": 1, "cancelled": 1, "failed": 1, "rejected": 2, "unsupported": 3}


@click.command()
@click.argument("file", required=False, default="-")
@click.option("--workspace", type=PATH, help="A folder or capsule to copy to /workspace.")
@config_options
def sandbox(file: str, workspace: Path | None, config: Path | None, settings: dict[str, Any]) -> None:
    """Run a JSON request or a .py file (or standard input) in the sandbox, and print one JSON response.

    Exits with 0 for ok or error; 1 for timeout, cancelled or failed; 2 for rejected; 3 for unsupported.
    """
    put(settings, "sandbox.workspace.source", workspace)
    try:
        with contextlib.redirect_stdout(sys.stderr):  # a handler's prints must not break the JSON
            loaded = sources.load(config, [settings])
            response = asyncio.run(_run(_read_request(file, loaded.config.sandbox), loaded))
    except (ConfigError, HostError) as error:
        problem = RunError(error.code if isinstance(error, HostError) else "config_error", str(error))
        response = RunResponse(f"run-{os.urandom(12).hex()}", "rejected", error=problem)
    print(values.printable(response.to_dict(), indent=2 if sys.stdout.isatty() else None))
    sys.exit(_EXIT[response.status])


@click.command()
@click.argument("file", type=FILE)
@click.option("--extract", "folder", type=PATH, help="Write the files into this folder.")
@click.option("--changed", is_flag=True, help="Extract only the added and modified files.")
def capsule(file: Path, folder: Path | None, changed: bool) -> None:
    """Verify a capsule and list its changes, or get its files out."""
    from ..sandbox.workspace.capsule import Capsule

    with brief_errors():
        opened = Capsule(file)
        opened.extract(folder, changed_only=changed) if folder else opened.verify()
    for kind, names in opened.changes:
        for name in names:
            echo(f"{kind:9}{name}")


def _read_request(file: str, config: SandboxConfig) -> bytes | dict[str, Any]:
    try:
        with click.open_file(file, "rb") as stream:
            data: bytes = stream.read(admission.max_request_bytes(config) + 1)
        if len(data) > admission.max_request_bytes(config):
            raise admission.too_large(config)
        return {"code": importlib.util.decode_source(data)} if file.lower().endswith(".py") else data
    except OSError as error:
        raise HostError(f"cannot read {file}: {error.strerror}", "invalid_request") from None
    except (SyntaxError, UnicodeDecodeError):
        raise HostError(f"{file} is not UTF-8 text; save it as UTF-8", "invalid_request") from None


async def _run(request: bytes | dict[str, Any], loaded: sources.Loaded) -> RunResponse:
    async with _open(loaded, TerminalApprover.if_interactive()) as opened:
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, opened.cancel)
        return await opened.submit(request)


@contextlib.asynccontextmanager
async def _open(loaded: sources.Loaded, approver: Approver | None) -> AsyncIterator[Sandbox]:
    """A whole host is started only if a grant reaches beyond the user's own handlers."""
    config = loaded.config
    table = collect(config.handlers if config.sandbox.grants else ())
    own = all(any(granted(name, [grant]) for name in table) and grant[0] != "*" for grant in config.sandbox.grants)
    if own and not config.cluster.ray_address:
        expires_s = config.approval.expires_s
        async with Sandbox(table.values(), approver, approval_expires_s=expires_s, **dict(config.sandbox)) as opened:
            yield opened
    else:
        from ..app.host import Host

        without_files = loaded._replace(config=config.model_copy(update={"handlers": []}))
        async with Host(without_files, table.values(), approver) as host:
            yield Sandbox.of(host.sandboxes, host.broker)
