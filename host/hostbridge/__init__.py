"""The host: it holds credentials, transcripts and budgets, and answers what cells ask of it."""

import importlib
from typing import TYPE_CHECKING, Any

from hostbridge_protocol.platforms import require_posix

if TYPE_CHECKING:
    from hostbridge_protocol.errors import HostError as HostError
    from hostbridge_protocol.runs import Receipt as Receipt
    from hostbridge_protocol.runs import RunResponse as RunResponse

    from .approval import ApprovalRequest as ApprovalRequest
    from .cells import Cell as Cell
    from .config import ConfigError as ConfigError
    from .context import Context as Context
    from .sandbox.api import Sandbox as Sandbox
    from .sandbox.capsule import Capsule as Capsule
    from .session import Session as Session
    from .table import handler as handler

require_posix()

# Loaded on first use: workers and the CLI import this package too, and need few of these.
_HOMES = {
    "ApprovalRequest": ".approval",
    "Capsule": ".sandbox.capsule",
    "Cell": ".cells",
    "ConfigError": ".config",
    "Context": ".context",
    "HostError": "hostbridge_protocol.errors",
    "Receipt": "hostbridge_protocol.runs",
    "RunResponse": "hostbridge_protocol.runs",
    "Sandbox": ".sandbox.api",
    "Session": ".session",
    "handler": ".table",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'hostbridge' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name], __name__), name)


def __dir__() -> list[str]:
    return __all__
