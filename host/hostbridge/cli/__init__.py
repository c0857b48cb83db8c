"""The `hostbridge` command. Each command imports what it needs when it runs, so that none pays for another."""

import importlib
from pathlib import Path

import click

_COMMANDS = {
    "run": "notebooks",
    "ask": "asking",
    "eval": "experiments",
    "measure": "experiments",
    "sandbox": "sandbox",
    "mcp": "mcp",
    "capsule": "sandbox",
    "sessions": "sessions",
    "notes": "sessions",
    "install": "setup",
    "trust": "setup",
    "doctor": "doctor",
}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        command: click.Command = getattr(importlib.import_module(f"{__name__}.{_COMMANDS[cmd_name]}"), cmd_name)
        return command


@click.group("hostbridge", cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.option("--config", type=click.Path(path_type=Path), help="The configuration file.")
@click.version_option(package_name="hostbridge")
@click.pass_context
def commands(ctx: click.Context, config: Path | None) -> None:
    """A Jupyter kernel with a typed host bridge, a sandbox and recursive sub-agents."""
    ctx.obj = config
