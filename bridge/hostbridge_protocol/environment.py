"""Which environment variables stay in the host when it starts a kernel for a person."""

from collections.abc import Collection, Mapping

_SUFFIXES = ("_API_KEY", "_AUTH_TOKEN")
_PREFIXES = ("HOSTBRIDGE_MCP", "AWS_BEARER_TOKEN_")
# Not a cloud's general credentials, such as AWS_SECRET_ACCESS_KEY: a person's cells read their data with those.
_NAMES = (
    "ANTHROPIC_CUSTOM_HEADERS",
    "ANTHROPIC_ENVIRONMENT_KEY",
    "ANTHROPIC_IDENTITY_TOKEN",
    "ANTHROPIC_WEBHOOK_SIGNING_KEY",
    "ANTHROPIC_WORK_SECRET",
    "AZURE_OPENAI_AD_TOKEN",
    "CLOUDFLARE_API_TOKEN",
    "COPILOT_GITHUB_TOKEN",
    "GITHUB_COPILOT_API_TOKEN",
    "HEROKU_INFERENCE_KEY",
    "HF_TOKEN",
    "OPENAI_ADMIN_KEY",
    "OPENAI_CUSTOM_HEADERS",
    "OPENAI_WEBHOOK_SECRET",
    "SNOWFLAKE_TOKEN",
    "VERCEL_OIDC_TOKEN",
)


def without_keys(environ: Mapping[str, str], also: Collection[str] = ()) -> dict[str, str]:
    """`environ` less the provider keys and `also`, except those that HOSTBRIDGE_KEEP_ENV lists."""
    keep = environ.get("HOSTBRIDGE_KEEP_ENV", "").replace(",", " ").split()
    return {name: value for name, value in environ.items() if name in keep or not (is_key(name) or name in also)}


def is_key(name: str) -> bool:
    name = name.upper()
    return name in _NAMES or name.endswith(_SUFFIXES) or name.startswith(_PREFIXES)
