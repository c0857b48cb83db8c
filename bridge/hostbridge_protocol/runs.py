"""What a sandboxed Run comes to. Across the bridge these travel as plain dicts with the same fields."""

from dataclasses import dataclass, field
from typing import Any, Literal

from .errors import Code, Effects

RuntimeName = Literal["kernel", "sandbox"]
Status = Literal["ok", "error", "rejected", "unsupported", "timeout", "cancelled", "failed"]


@dataclass
class Receipt:
    """The host's record of one call. `dispatched` false proves that the handler never started."""

    capability: str
    call_id: str
    outcome: Literal["ok", "denied", "error", "ambiguous"] = "ambiguous"
    dispatched: bool = False
    code: str | None = None
    arguments_sha256: str | None = None
    result_sha256: str | None = None


@dataclass
class RunError:
    code: Code
    message: str
    type: str | None = None
    traceback: str | None = None

    def summary(self) -> str:
        return f"{self.type}: {self.message}" if self.type not in (None, "", "HostError") else self.message


@dataclass
class WorkspaceReport:
    disposition: str
    published: bool = False
    capsule: str | None = None
    capsule_sha256: str | None = None
    added: list[str] = field(default_factory=list)
    modified: list[str] = field(default_factory=list)
    deleted: list[str] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)  # links and special files, which no capsule holds


@dataclass
class RunResponse:
    """The outcome of a Run. `result` is its value if `status` is `ok`, and else `error` says what went wrong."""

    run_id: str
    status: Status = "failed"
    started: bool = False
    effects: Effects = "not_started"
    cleanup: Literal["done", "failed"] = "done"
    result: Any = None
    stdout: str = ""
    stderr: str = ""
    truncated: bool = False
    error: RunError | None = None
    receipts: list[Receipt] = field(default_factory=list)
    plan_sha256: str | None = None
    execution_ref: dict[str, Any] | None = None
    workspace: WorkspaceReport | None = None
    metrics: dict[str, float] = field(default_factory=dict)

    def _repr_html_(self) -> str:
        from .views.runs import run_bundle

        return run_bundle(self.to_dict())["text/html"]

    def to_dict(self) -> dict[str, Any]:
        # Not `asdict`, which would copy the result item by item.
        """The same fields as plain data, as a cell gets them."""
        return {
            **vars(self),
            "error": self.error and dict(vars(self.error)),
            "receipts": [dict(vars(receipt)) for receipt in self.receipts],
            "workspace": self.workspace and dict(vars(self.workspace)),
        }

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> "RunResponse":
        """The reverse of `to_dict`."""
        nested = {
            "error": data["error"] and RunError(**data["error"]),
            "receipts": [Receipt(**receipt) for receipt in data["receipts"]],
            "workspace": data["workspace"] and WorkspaceReport(**data["workspace"]),
        }
        return cls(**{**data, **nested})
