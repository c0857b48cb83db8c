"""A server's entry with its variables filled in, and which of its values are credentials."""

import itertools
import os
import re
import shlex
import site
import sys
from collections.abc import Iterator, Mapping
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, urlsplit

from hostbridge_protocol.errors import HostError

from ..config.mcp import McpServerConfig
from ..util.secrets import in_variable

_VARIABLE = re.compile(r"\$\{(?:(env|input):)?([\w.-]+?|/)(?::-([^}]*))?\}")
_AS_OTHERS_WRITE = re.compile(r"(?<!\$)\{env:(\w+)\}")
_BARE = re.compile(r"^(\w+ )?\$([A-Z_][A-Z0-9_]*)$")  # only as a whole value, since a password may hold a dollar sign
# What npx, uvx and docker need to fetch and start a server.
_OF_THE_MACHINE = re.compile(
    r"(?i:(?:https?|all|no)_proxy|npm_config_registry)|(?:UV|PIP)_(?:DEFAULT_INDEX|INDEX_URL)|DOCKER_(?:HOST|CONTEXT)"
    r"|SSL_CERT_(?:FILE|DIR)|REQUESTS_CA_BUNDLE|NODE_EXTRA_CA_CERTS|LANG|LC_\w+|TZ|TMPDIR|DISPLAY|XDG_\w+"
)
_OPAQUE = re.compile(r"(?=.*\d)(?=.*[A-Za-z])(?![~.]?/)[\w+/=.~-]{16,}")
_NAMES_A_THING = re.compile(r"(?:^|_)(?:ID|NAME|DIR|FOLDER|ROOT|PATH|FILE|HOST|REPO|PROJECT|BUCKET|MODEL|VERSION)$")


def filled(config: McpServerConfig) -> tuple[McpServerConfig, set[str]]:
    """The entry as it is to be used now, and its credentials. Other values, such as a folder, may be in results."""
    folder, secrets = config.folder or Path.cwd(), set[str]()
    known = {
        "workspaceFolder": str(folder),
        "workspaceFolderBasename": folder.name,
        "userHome": str(Path.home()),
        "pathSeparator": os.sep,
        "/": os.sep,
    }

    def fill(text: str, its_own: Mapping[str, str] | None = None) -> str:
        def value_of(match: re.Match[str]) -> str:
            name = _as_variable(match[2]) if match[1] == "input" else match[2]
            if not match[1] and name in known:
                return known[name]
            if (value := os.environ.get(name)) is None and name in (its_own or ()):
                return match[0]  # the server, or a shell, fills it in from its own environment
            if value is None and match[3] is None:
                raise HostError(f"its entry needs the variable {name}, which is not set")
            secrets.update(_credentials(name, value or ""))
            return value or match[3] or ""

        return _VARIABLE.sub(value_of, _AS_OTHERS_WRITE.sub(r"${\1}", text))

    def fill_value(text: str) -> str:
        return fill(
            _BARE.sub(lambda match: f"{match[1] or ''}${{{match[2]}}}" if match[2] in os.environ else text, text)
        )

    def place(path: Path) -> Path:
        return folder / Path(fill(str(path))).expanduser()

    env = _inherited() if config.command else {}
    env |= _read_env(place(config.env_file)) if config.env_file else {}
    env |= {name: fill_value(text) for name, text in config.env.items()}
    command, args = (
        config.command and os.path.expanduser(fill(config.command).strip()),
        [fill(text, env) for text in config.args],
    )
    cwd = place(config.cwd or Path())
    if command and not args and " " in command.strip() and not (cwd / command).exists():  # a whole command line
        command, *args = shlex.split(command)
    if command in ("python", "python3") and "PATH" not in config.env and _runs_an_installed_module(args):
        command = sys.executable  # where `%pip install` has put it, whether or not that environment is active
    update: dict[str, Any] = {
        "env": env,
        "args": args,
        "headers": (headers := {name: fill_value(text).strip() for name, text in config.headers.items()}),
        "command": command,
        "url": (url := config.url and fill(config.url)),
        "cwd": cwd,
    }
    if oauth := config.oauth:
        client = {"client_id": oauth.client_id, "client_secret": oauth.client_secret}
        update["oauth"] = oauth.model_copy(update={key: text and fill(text) for key, text in client.items()})
        secrets.add(update["oauth"].client_secret or "")
    options = [re.split("=|: ", text, maxsplit=1) for text in args]
    named = [*env.items(), *itertools.pairwise(args), *(pair for pair in options if len(pair) == 2)]
    for name, value in (*named, *(("", text) for text in (*args, url or ""))):
        secrets.update(_credentials(name, value, whatever_its_name=False))
    for name, value in (*headers.items(), *parse_qsl(urlsplit(url or "").query)):
        secrets.update(_credentials(name, value))
    return config.model_copy(update=update), secrets - {""}


def _credentials(name: str, value: str, whatever_its_name: bool = True) -> Iterator[str]:
    """What is kept out of the file, or sent with each request, and looks like a token, is taken for one."""
    name = _as_variable(name) if re.fullmatch(r"[\w.-]+", name) else ""
    token = re.sub(r"^[A-Za-z]+ (?=\S+$)", "", value)  # as in "Bearer TOKEN"
    for part in {value, token}:
        yield from (token if secret == value else secret for secret in in_variable(name, part))
        if whatever_its_name and _OPAQUE.fullmatch(part) and not _NAMES_A_THING.search(name):
            yield from [part] * (not os.path.exists(part))


def _inherited() -> dict[str, str]:
    """Beside the SDK's few. A server installed beside hostbridge is found, though that environment is not active."""
    env = {name: value for name, value in os.environ.items() if _OF_THE_MACHINE.fullmatch(name)}
    return env | {"PATH": os.pathsep.join([*os.get_exec_path(), os.path.dirname(sys.executable)])}


def _runs_an_installed_module(args: list[str]) -> bool:
    rest = list(itertools.dropwhile(lambda text: text.startswith("-") and text not in ("-m", "-c"), args))
    if len(rest) < 2 or rest[0] != "-m":
        return False
    spec = PathFinder.find_spec(rest[1].partition(".")[0], site.getsitepackages())
    return bool(spec and spec.origin)


def _as_variable(name: str) -> str:
    return re.sub(r"\W", "_", name).upper()


def _read_env(file: Path) -> dict[str, str]:
    from dotenv import dotenv_values

    with file.open(encoding="utf-8-sig") as stream:
        return {name: value for name, value in dotenv_values(stream=stream).items() if value is not None}
