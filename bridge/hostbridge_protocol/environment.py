"""Which environment variables stay in the host when it starts a kernel for a person."""

from collections.abc import Mapping

_SUFFIXES = ("_API_KEY", "_AUTH_TOKEN")
_PREFIXES = ("HOSTBRIDGE_MCP", "AWS_BEARER_TOKEN_")
_NAMES = (
    "HF_TOKEN",
    "HEROKU_INFERENCE_KEY",
    "OPENAI_ADMIN_KEY",
    "AZURE_OPENAI_AD_TOKEN",
    "VERCEL_OIDC_TOKEN",
)


def without_keys(environ: Mapping[str, str]) -> dict[str, str]:
    """`environ` less the provider keys, except those that HOSTBRIDGE_KEEP_ENV lists."""
    keep = environ.get("HOSTBRIDGE_KEEP_ENV", "").replace(",", " ").split()
    return {name: value for name, value in environ.items() if name in keep or not is_key(name)}


def is_key(name: str) -> bool:
    name = name.upper()
    return name in _NAMES or name.endswith(_SUFFIXES) or name.startswith(_PREFIXES)
