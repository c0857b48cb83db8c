"""Finds the configuration: a file, then HOSTBRIDGE_* variables, then what the caller passes."""

import hashlib
import logging
import os
import re
import shlex
import sys
import tomllib
import unicodedata
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ..util import paths
from . import Config, ConfigError, mcp, validated

LOCAL_FILE = Path("hostbridge.toml")

_log = logging.getLogger("hostbridge")


class Found(NamedTuple):
    """Each file is read once, so that what was checked is what is used."""

    file: Path | None = None
    data: bytes = b""
    untrusted: bytes | None = None  # the content of the folder's own file, if that was passed over


class Search(NamedTuple):
    """Where a caller wants its configuration from. `base` lies under everything else, and its lists are kept beside
    those of the layers above."""

    file: Path | None = None
    overrides: Sequence[Mapping[str, Any]] = ()
    base: Path | None = None
    local: Path = LOCAL_FILE  # the one that needs trust


class Loaded(NamedTuple):
    config: Config
    files: list[Path]
    hint: str = ""  # why an expected setting may be missing
    search: Search = Search()
    found: Found | None = None


def load(
    file: Path | None = None,
    overrides: Sequence[Mapping[str, Any]] = (),
    base: Path | None = None,
    folder: Path | None = None,
) -> Loaded:
    """`folder` is the kernel's. Its file counts as it would under Jupyter, unless the working folder has one."""
    search = Search(file, overrides, base)
    if folder and not LOCAL_FILE.is_file() and (folder / LOCAL_FILE).resolve() != (base and base.resolve()):
        search = search._replace(local=folder / LOCAL_FILE)
    loaded = build(search, find(search))
    if loaded.hint:
        _log.warning("%s", loaded.hint)
    return loaded


def find(search: Search) -> Found:
    file, local, untrusted = search.file, search.local, None
    if file is None and os.environ.get("HOSTBRIDGE_CONFIG"):
        file = Path(os.environ["HOSTBRIDGE_CONFIG"])
    if file is None and local.is_file():
        if _trust_mark(local, data := _read(local)).exists():
            return Found(local, data)
        if search.base is None or not local.samefile(search.base):
            untrusted = data
    if file is None and paths.user_config().is_file():
        file = paths.user_config()
    return Found(file, _read(file) if file else b"", untrusted)


def build(search: Search, found: Found) -> Loaded:
    file, overrides, base = found.file, search.overrides, search.base
    settings = _parse(file, found.data) if file else {}
    settings = before_overrides = _merge(settings, _from_environment())
    for layer in overrides:
        settings = _merge(settings, layer)
    if base:
        settings = _merge(_parse(base, _read(base)), settings, keep_lists=True)
    try:
        config = _validated(settings, "a setting given as a keyword or an option")
    except ConfigError:
        _validated(before_overrides, "a HOSTBRIDGE_* variable")  # each file was valid by itself
        raise
    return Loaded(config, [path.absolute() for path in (file, base) if path], hint(search.local, found), search, found)


def check(file: Path, data: bytes) -> Config:
    """What the file says. Nothing that it names is opened or run."""
    return _validated(_parse(file, data), str(file))


def trust(file: Path, data: bytes | None = None) -> Config:
    """Accept this content at this place. The same text elsewhere would name other files."""
    data = _read(file) if data is None else data
    config = check(file, data)
    paths.private_folder("trusted")
    _trust_mark(file, data).write_text(f"{file.resolve()}\n")
    return config


def _validated(settings: Mapping[str, Any], origin: str) -> Config:
    return validated(Config, settings, origin) if settings else Config.model_construct()


def hint(local: Path, found: Found) -> str:
    if found.untrusted is None:
        return ""
    file = local.absolute()
    what = f"The edit to {file}" if found.file == local else str(file)
    # The yes is kept in the home, which a kernelspec can name where a terminal does not.
    home = ["env", f"HOSTBRIDGE_HOME={paths.home()}"] if os.environ.get("HOSTBRIDGE_HOME") else []
    command = shlex.join([*home, sys.executable, "-P", "-m", "hostbridge", "trust", str(file)])
    return f"{what} is ignored until you read it and run %trust in a notebook, or `{command}`."


def _trust_mark(file: Path, data: bytes) -> Path:
    place = os.fsencode(file.parent.resolve() / file.name)
    return paths.home() / "trusted" / hashlib.sha256(place + b"\0" + data).hexdigest()


def _read(file: Path) -> bytes:
    try:
        return file.read_bytes()
    except OSError as error:
        raise ConfigError(f"cannot read the configuration {file}: {error.strerror}") from None


def _parse(file: Path, data: bytes) -> dict[str, Any]:
    file = file.absolute()
    try:
        settings = tomllib.loads(text := data.decode("utf-8-sig"))
    except UnicodeDecodeError:
        raise ConfigError(f"{file} is not UTF-8 text; save it as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        raise ConfigError(f"{file} is not valid TOML: {error}{_pasted(text, str(error))}") from None
    _validated(settings, str(file))
    _anchor(settings, file.parent)
    return settings


def _pasted(text: str, error: str) -> str:
    """What a copy from a web page brings along. The line itself stays out of the message: it may hold a token."""
    if re.search(r'^[\s{]*"(?:mcpServers|servers)"\s*:', text, re.MULTILINE) and "mcp_config" not in text:
        return "; put JSON from another tool between the quotes of mcp_config = '''...''', above the first [section]"
    if not (place := re.search(r"line (\d+), column (\d+)", error)):
        return ""
    rest = text.split("\n")[int(place[1]) - 1][int(place[2]) - 1 :]
    if rest.startswith("```"):
        return "; remove the lines with ```"
    if "\r" in text.replace("\r\n", ""):
        return "; its lines end in a bare CR, so save it with LF or CRLF"
    return "" if rest[:1].isascii() else f"; there is a {unicodedata.name(rest[0], 'stray character')} there, retype it"


def _anchor(settings: dict[str, Any], folder: Path) -> None:
    """Make the paths of a valid file relative to the file, not to the working folder."""

    def anchor(section: dict[str, Any], *keys: str) -> None:
        for key in section.keys() & set(keys):
            value = section[key]
            section[key] = list(map(absolute, value)) if isinstance(value, list) else absolute(value)

    def absolute(path: str) -> str:
        return str(folder / Path(path).expanduser())

    if "handlers" in settings:
        settings["handlers"] = [absolute(name) if name.endswith(".py") else name for name in settings["handlers"]]
    anchor(settings, "skills")
    anchor(settings.get("agents", {}), "read", "write", "templates")
    anchor(settings.get("sandbox", {}).get("workspace", {}), "source", "publish_to")
    for server in mcp.unwrapped(settings.get("mcp", {})).values():
        server["folder"] = absolute(server.get("folder", "."))
    if "mcp_config" in settings:
        sources = mcp.as_list(settings["mcp_config"])
        settings["mcp_config"] = [absolute(str(one)) if mcp.is_a_file(one) else one for one in sources]


def _from_environment() -> dict[str, Any]:
    prefixes = tuple(f"HOSTBRIDGE_{field.upper()}" for field in Config.model_fields)
    if not any(name.upper().startswith(prefixes) for name in os.environ):
        return {}  # which spares the import
    from pydantic_settings import EnvSettingsSource, SettingsError

    source = EnvSettingsSource(
        Config,  # type: ignore[arg-type]
        env_prefix="HOSTBRIDGE_",
        env_nested_delimiter="__",
        env_ignore_empty=True,
    )
    try:
        return source()
    except SettingsError as error:
        raise ConfigError(f'a HOSTBRIDGE_* variable is not valid ({error}); write a list as ["a", "b"]') from None


def _merge(low: Mapping[str, Any], high: Mapping[str, Any], keep_lists: bool = False) -> dict[str, Any]:
    merged = dict(low)
    for key, value in high.items():
        if isinstance(value, Mapping) and isinstance(merged.get(key), Mapping):
            value = _merge(merged[key], value, keep_lists)
        elif keep_lists and key != "args" and isinstance(value, list) and isinstance(merged.get(key), list):
            value = list(dict.fromkeys([*merged[key], *value]))
        merged[key] = value
    return merged
