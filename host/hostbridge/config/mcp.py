"""An MCP server's entry, and the files in which other tools keep theirs."""

import json
import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from .mcp_dialects import SECTIONS, in_force, in_our_words, is_entry

_OF_EDITORS = (".vscode", ".cursor", ".codex", ".gemini", ".roo", ".zed")
_STRING = r'("(?:\\.|[^"\\])*")'
_COMMENT, _LAST_COMMA = (
    re.compile(rf"{_STRING}|(?://|```)[^\n]*|/\*.*?\*/", re.DOTALL),
    re.compile(rf"{_STRING}|,(?=\s*[}}\]])"),
)

_STRICT = ConfigDict(extra="forbid", frozen=True, defer_build=True, allow_inf_nan=False, coerce_numbers_to_str=True)

McpSource = str | Path | dict[str, Any]  # another tool's file, its JSON text, or its content


class OAuthConfig(BaseModel):
    model_config = _STRICT

    client_id: str | None = None
    client_secret: str | None = None
    callback_port: Annotated[int, Field(gt=0, lt=65536)] | None = None
    scopes: str | list[str] = []


class McpServerConfig(BaseModel):
    model_config = _STRICT

    type: Literal["stdio", "http", "sse"] | None = None
    command: Annotated[str, Field(min_length=1)] | None = None
    args: list[str] = []
    env: dict[str, str] = {}
    env_file: Path | None = None
    cwd: Path | None = None
    url: str | None = None
    headers: dict[str, str] = {}
    oauth: OAuthConfig | None = None  # without it, a login is still offered when the server asks for one
    tools: list[str] | None = None  # the only ones to offer
    disabled_tools: list[str] = []
    approval: bool = False
    timeout_s: Annotated[float, Field(gt=0, lt=1e9)] = 300
    disabled: bool = False
    folder: Path | None = None  # of the file that has the entry: where its paths start, and ${workspaceFolder}

    @model_validator(mode="before")
    @classmethod
    def _in_our_words(cls, given: Any) -> Any:
        return in_our_words(given) if isinstance(given, Mapping) else given

    @model_validator(mode="after")
    def _one_transport(self) -> Self:
        if (self.command is None) == (self.url is None):
            raise ValueError("give either `command` or `url`")
        if self.type and (self.type == "stdio") != (self.url is None):
            raise ValueError(f'the type "{self.type}" needs a `{"url" if self.command else "command"}`')
        if self.oauth and self.url is None:
            raise ValueError("`oauth` needs a `url`")
        return self


def files_of(sources: McpSource | list[McpSource]) -> list[Path]:
    return [Path(str(one)).expanduser().absolute() for one in as_list(sources) if is_a_file(one)]


def as_list(sources: McpSource | list[McpSource]) -> list[McpSource]:
    return sources if isinstance(sources, list) else [sources]


def is_a_file(source: McpSource) -> bool:
    return isinstance(source, Path) or (isinstance(source, str) and not re.match(r'\s*(?:[{"`]|//|/\*)', source))


def read(sources: McpSource | list[McpSource]) -> tuple[dict[str, McpServerConfig], list[str]]:
    """The servers, and what is wrong with the others. These files are other tools', so no mistake stops the host."""
    servers, problems = {}, []
    for source in as_list(sources):
        file = files_of(source)[0] if is_a_file(source) else None
        origin = file or "mcp_config"
        try:
            entries = _entries(file.read_text("utf-8-sig") if file else source, str(origin).endswith(".toml"))
        except (OSError, ValueError) as error:
            why = "it is not UTF-8 text; save it as UTF-8" if isinstance(error, UnicodeError) else error
            problems.append(f"cannot read the MCP servers in {origin}: {getattr(error, 'strerror', why)}")
            continue
        for name, entry in entries.items():
            try:
                servers[name] = McpServerConfig.model_validate(entry).model_copy(update={"folder": _project(file)})
            except ValidationError as error:  # the values stay out of the message: one may be a token
                why = "; ".join(" ".join([*map(str, item["loc"]), item["msg"]]) for item in error.errors())
                why = why.replace("Extra inputs are not permitted", "is not supported").replace("Value error, ", "")
                problems.append(f"the MCP server {name} in {origin} is left out: {why}")
    return servers, problems


def unwrapped(servers: Any) -> Any:
    """The servers by name, if the whole of another tool's file was given for them."""
    for key in ("mcp", *SECTIONS):
        if isinstance(servers, dict) and isinstance(servers.get(key), dict) and _are_servers(servers[key], key):
            servers = servers[key]
    return servers


def _are_servers(content: dict[str, Any], key: str) -> bool:
    """Or else it is the entry of a server that has the name `key`."""
    return not is_entry(content) and (
        key == "mcpServers" or all(isinstance(one, dict | list) for one in content.values())
    )


def _entries(source: McpSource, is_toml: bool) -> dict[str, Any]:
    content: Any = source
    if isinstance(source, str) and is_toml:
        content = tomllib.loads(source)
    elif isinstance(source, str):  # editors allow comments and last commas, and people paste a part, or a fence too
        text = _COMMENT.sub(lambda match: match[1] or "\n" * match[0].count("\n"), source)
        text = f"{{{text}}}" if text.lstrip().startswith('"') else text
        content = json.loads(_LAST_COMMA.sub(lambda match: match[1] or "", text))
    servers = unwrapped(content := in_force(content, Path.cwd()))
    if not isinstance(servers, dict) or (servers is content and not any(map(is_entry, servers.values()))):
        raise ValueError('it has no "mcpServers" or "servers", each with a name and a "command" or a "url"')
    return servers


def _project(file: Path | None) -> Path | None:
    """None for a file of the user's own, whose servers work in whichever folder is open."""
    if file is None or not (file.name == ".mcp.json" or file.parent.name in _OF_EDITORS):
        return None
    project = file.parent.parent if file.parent.name in _OF_EDITORS else file.parent
    return None if project == Path.home() else project
