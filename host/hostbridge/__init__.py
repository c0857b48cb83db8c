"""The host: it holds credentials, transcripts and budgets, and answers what cells ask of it."""

import importlib
from typing import TYPE_CHECKING, Any

from hostbridge_protocol.platforms import require_posix

if TYPE_CHECKING:
    from hostbridge_protocol.errors import HostError as HostError
    from hostbridge_protocol.experiments.report import Report as Report
    from hostbridge_protocol.runs import Receipt as Receipt
    from hostbridge_protocol.runs import RunResponse as RunResponse

    from .agents.family import Family as Family
    from .app.interpreter import AsyncInterpreter as AsyncInterpreter
    from .app.interpreter import Interpreter as Interpreter
    from .app.sandbox import Sandbox as Sandbox
    from .app.session import Session as Session
    from .broker.approval import ApprovalRequest as ApprovalRequest
    from .broker.context import Context as Context
    from .broker.handler import handler as handler
    from .broker.port import Port as Port
    from .config import ConfigError as ConfigError
    from .experiments.long_context import long_context_cases as long_context_cases
    from .models.base import Model as Model
    from .models.base import ModelError as ModelError
    from .records.cells import Cell as Cell
    from .records.messages import Message as Message
    from .records.messages import Prompt as Prompt
    from .records.messages import Reply as Reply
    from .records.messages import ToolCall as ToolCall
    from .records.usage import Usage as Usage
    from .runtimes.runtime import Runtime as Runtime
    from .sandbox.backend import Backend as Backend
    from .sandbox.backend import Guest as Guest
    from .sandbox.workspace.capsule import Capsule as Capsule

require_posix()

# Loaded on first use: workers and the CLI import this package too, and need few of these.
_HOMES = {
    "ApprovalRequest": ".broker.approval",
    "AsyncInterpreter": ".app.interpreter",
    "Capsule": ".sandbox.workspace.capsule",
    "Cell": ".records.cells",
    "ConfigError": ".config",
    "Context": ".broker.context",
    "HostError": "hostbridge_protocol.errors",
    "Interpreter": ".app.interpreter",
    "Receipt": "hostbridge_protocol.runs",
    "Report": "hostbridge_protocol.experiments.report",
    "RunResponse": "hostbridge_protocol.runs",
    "Sandbox": ".app.sandbox",
    "Session": ".app.session",
    "handler": ".broker.handler",
    "long_context_cases": ".experiments.long_context",
    # For extensions.
    "Backend": ".sandbox.backend",
    "Family": ".agents.family",
    "Guest": ".sandbox.backend",
    "Message": ".records.messages",
    "Model": ".models.base",
    "ModelError": ".models.base",
    "Port": ".broker.port",
    "Prompt": ".records.messages",
    "Reply": ".records.messages",
    "Runtime": ".runtimes.runtime",
    "ToolCall": ".records.messages",
    "Usage": ".records.usage",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'hostbridge' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name], __name__), name)


def __dir__() -> list[str]:
    return __all__
