"""How other tools spell an MCP server's entry, and the same entry in our words. Nothing is validated here."""

import contextlib
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

SECTIONS = ("mcpServers", "mcp_servers", "servers", "context_servers")

_SPELLINGS = {
    "transport": "type",
    "transportType": "type",
    "serverUrl": "url",
    "httpUrl": "url",
    "environment": "env",
    "envFile": "env_file",
    "http_headers": "headers",
    "tool_timeout_sec": "timeout_s",
    "includeTools": "tools",
    "enabled_tools": "tools",
    "excludeTools": "disabled_tools",
    "disabledTools": "disabled_tools",
    "auth": "oauth",
    "clientId": "client_id",
    "CLIENT_ID": "client_id",
    "clientSecret": "client_secret",
    "CLIENT_SECRET": "client_secret",
    "callbackPort": "callback_port",
    "scope": "scopes",
}
# These are for the other tool's own screens and start-up. Any other key may withhold something, and so is refused.
_IGNORED = {
    *("alwaysAllow", "autoApprove", "description", "dev", "gallery", "name", "required", "source", "trust", "version"),
    *("startup_timeout_ms", "startup_timeout_sec", "watchPaths"),
}
_TYPES = {"local": "stdio", "streamablehttp": "http", "remote": "http"}
_OF_A_LOGIN = ("client_id", "client_secret", "callback_port", "scopes")
_LONGEST_IN_SECONDS = 3600  # some tools give `timeout` in seconds, and others in milliseconds


def is_entry(value: object) -> bool:
    return isinstance(value, dict) and any(
        isinstance(_respelled(value).get(key), str | list) for key in ("command", "url")
    )


def in_force(settings: Any, folder: Path) -> Any:
    """Claude Code's file also has servers for single projects. It and Gemini's switch servers off apart from them."""
    projects = _part(settings, "projects", dict)
    if not _part(settings, "mcpServers", dict) and not any(_part(one, "mcpServers", dict) for one in projects.values()):
        return settings
    project = next((projects[str(one)] for one in (folder, *folder.parents) if str(one) in projects), None)
    servers = _part(settings, "mcpServers", dict) | _part(project, "mcpServers", dict)
    off = _part(project, "disabledMcpServers", list) + _part(settings.get("mcp"), "excluded", list)
    allowed = _part(settings.get("mcp"), "allowed", list) or servers
    return {"mcpServers": {name: entry for name, entry in servers.items() if name in allowed and name not in off}}


def _part(whole: Any, key: str, kind: type) -> Any:
    return whole[key] if isinstance(whole, dict) and isinstance(whole.get(key), kind) else kind()


def in_our_words(given: Mapping[str, Any]) -> dict[str, Any]:
    entry = {key: value for key, value in _respelled(given).items() if key not in _IGNORED}
    if isinstance(command := entry.get("command"), list) or entry.get("type") == "remote":
        entry.pop("timeout", None)  # OpenCode's form, where that is the time to list the tools
    if isinstance(command, list) and command and "args" not in entry:
        entry["command"], *entry["args"] = command
    if isinstance(kind := entry.get("type"), str):
        entry["type"] = _TYPES.get(kind := re.sub("[-_ ]", "", kind.lower()), kind)
    if isinstance(entry.get("enabled"), bool) and not entry.pop("enabled"):
        entry["disabled"] = True
    if entry.get("tools") == ["*"]:
        del entry["tools"]
    if (timeout := entry.pop("timeout", None)) is not None:
        with contextlib.suppress(TypeError, ValueError):
            timeout = float(timeout) / (1000 if float(timeout) > _LONGEST_IN_SECONDS else 1)
        entry.setdefault("timeout_s", timeout)
    if isinstance(env := entry.get("env"), Mapping):
        entry["env"] = {key: json.dumps(one) if type(one) is bool else one for key, one in _given(env).items()}
    _take_variables(entry)
    _take_login(entry)
    return entry


def _take_variables(entry: dict[str, Any]) -> None:
    """Codex names a variable where others write ${NAME}."""

    def add(key: str, more: dict[str, str]) -> None:
        if isinstance(own := entry.get(key, {}), Mapping):
            entry[key] = {**more, **own}

    if isinstance(entry.get("env_vars"), list):
        add("env", {str(name): f"${{{name}:-}}" for name in entry.pop("env_vars")})
    if isinstance(entry.get("env_http_headers"), Mapping):
        add("headers", {header: f"${{{name}}}" for header, name in entry.pop("env_http_headers").items()})
    if name := entry.pop("bearer_token_env_var", None):
        add("headers", {"Authorization": f"Bearer ${{{name}}}"})


def _take_login(entry: dict[str, Any]) -> None:
    login = {key: entry.pop(key) for key in _OF_A_LOGIN if key in entry}
    if isinstance(oauth := entry.get("oauth", bool(login)), Mapping):
        entry["oauth"] = (login := _respelled(oauth) | login) if oauth.get("enabled", True) else None
        login.pop("enabled", None)
    elif isinstance(oauth, bool | str):  # text, if it comes from a HOSTBRIDGE_* variable
        entry["oauth"] = {"true": login, "1": login, "false": None, "0": None}.get(str(oauth).lower(), oauth)


def _respelled(entry: Mapping[str, Any]) -> dict[str, Any]:
    return {_SPELLINGS.get(key, key): value for key, value in _given(entry).items()}


def _given(entry: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in entry.items() if value is not None}
