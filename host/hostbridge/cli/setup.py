"""`hostbridge install` and `hostbridge trust`."""

import json
import shutil
import sys
import tempfile
from importlib import metadata
from pathlib import Path

import click

from ..config import mcp, sources
from .common import FILE, PATH, brief_errors, echo


@click.command()
@click.option("--prefix", type=PATH, help="Register it in that environment only, not for all your Jupyters.")
@click.option("--name", default="hostbridge", show_default=True)
def install(prefix: Path | None, name: str) -> None:
    """Register this environment's kernel with a Jupyter that is installed elsewhere."""
    from jupyter_client.kernelspec import KernelSpecManager

    shipped = next(file for file in metadata.files("hostbridge") or () if file.name == "kernel.json")
    with brief_errors(), tempfile.TemporaryDirectory() as draft:
        folder = Path(shutil.copytree(Path(shipped.locate()).parent, Path(draft, name)))
        spec = json.loads((folder / "kernel.json").read_text())
        spec["argv"][0] = sys.executable
        spec["display_name"] = f"Python ({name})"
        (folder / "kernel.json").write_text(json.dumps(spec, indent=2))
        place = KernelSpecManager().install_kernel_spec(
            str(folder), name, user=not prefix, prefix=str(prefix) if prefix else None
        )
    echo(f"Installed the kernel {name} in {place}")


@click.command()
@click.argument("file", type=FILE, default=sources.LOCAL_FILE)
def trust(file: Path) -> None:
    """Accept a folder's hostbridge.toml as it is now. It can name code to run, so read it first."""
    with brief_errors():
        config = sources.trust(file)
    echo(f"Trusted {file.absolute()} until it changes.")
    servers = (mcp.read(config.mcp_config)[0] | config.mcp).values()
    commands = [
        " ".join([server.command, *server.args]) for server in servers if server.command and not server.disabled
    ]
    for code in (*config.handlers, *commands):
        echo(f"  It runs: {code}")
