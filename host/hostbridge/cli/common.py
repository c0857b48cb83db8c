"""What the commands share: the configuration's options, and errors as one line."""

import contextlib
import sys
import tomllib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

import click

from hostbridge_protocol.errors import HostError
from hostbridge_protocol.text import plain

from ..util.secrets import redact

F = TypeVar("F", bound=Callable[..., Any])
FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
PATH = click.Path(path_type=Path)
tool_option = click.option(
    "--tool", "tools", multiple=True, metavar="FILE.py:F,G", help="Functions of a file or module that it may call."
)


def config_options(command: F) -> F:
    def file(ctx: click.Context, _: click.Parameter, value: Path | None) -> Any:
        return value or ctx.obj

    command = click.option("--config", type=PATH, callback=file, help="The configuration file.")(command)
    help_text = "Override a setting, such as budget.usd=2 or sandbox.timeout_s=60."
    return click.option("--set", "settings", multiple=True, metavar="KEY=VALUE", callback=_settings, help=help_text)(
        command
    )


def put(settings: dict[str, Any], key: str, value: Any) -> None:
    """Set a dotted key, unless the option that holds `value` was not given."""
    if value is not None and value != ():
        *sections, last = key.split(".")
        for section in sections:
            settings = settings.setdefault(section, {})
        settings[last] = value


def _settings(ctx: click.Context, parameter: click.Parameter, pairs: Sequence[str]) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for pair in pairs:
        key, equals, text = pair.partition("=")
        if not equals:
            raise click.BadParameter(f"write {pair}=VALUE")
        try:
            put(settings, key.strip(), tomllib.loads(f"value = {text}")["value"])
        except tomllib.TOMLDecodeError:
            put(settings, key.strip(), text)  # a bare word
    return settings


@contextlib.contextmanager
def brief_errors() -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise  # click ends quietly on this one
    except (HostError, ValueError, OSError) as error:
        raise click.ClickException(plain(redact(str(error)))) from None


def echo(text: str, **options: Any) -> None:
    """Print what someone else wrote. A terminal gets it with control characters spelled out; a pipe, exactly."""
    stream = sys.stderr if options.get("err") else sys.stdout
    safe = plain(text) if stream.isatty() else text.encode(errors="backslashreplace").decode()
    click.echo(safe, color=True, **options)
