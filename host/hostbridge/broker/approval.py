"""Approval of one call by a person. The lease ends approved, rejected, expired or cancelled, and only once."""

import asyncio
import inspect
import logging
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from hostbridge_protocol.errors import HostError

_log = logging.getLogger("hostbridge")


@dataclass(frozen=True)
class ApprovalRequest:
    """What an approver is shown: the request's `type` and `arguments`, and who makes it."""

    type: str
    arguments: dict[str, Any]
    agent_id: str | None = None
    run_id: str | None = None
    cell_source: str | None = None
    caller: str = "Your cell"  #: who asks, in words
    cell_id: str | None = None


Approver = Callable[[ApprovalRequest], Awaitable[bool]]


class NobodyToAsk(Exception):
    """From an approver whose frontend takes no input."""


@dataclass
class Approvals:
    approver: Approver | None = None
    expires_s: float = 600

    async def obtain(self, request: ApprovalRequest) -> None:
        """Return only if the person said yes in time. Cancelling this ends the lease as cancelled."""
        needs = f'"{request.type}" needs approval'
        nobody = f"{needs}, and there is nobody to ask"
        if self.approver is None:
            raise HostError(nobody, "approval_rejected")
        # A task of its own, so that an approver which outlasts the lease can no longer be heard.
        asking = asyncio.ensure_future(_ask(self.approver, request))
        try:
            answered, _ = await asyncio.wait([asking], timeout=self.expires_s)
        finally:
            asking.cancel()
        if not answered:
            raise HostError(f"{needs}, and none came within {self.expires_s:g} s", "approval_expired")
        if not asking.cancelled() and asking.result() is None:
            raise HostError(f"{nobody}: this frontend takes no input", "approval_rejected")
        if asking.cancelled() or not asking.result():
            raise HostError(f"{needs}, and it was rejected", "approval_rejected")


def with_defaults(payload: dict[str, Any], schema: dict[str, Any]) -> dict[str, Any]:
    """What the handler will get: an argument that was left out can matter as much as any other."""
    fields = schema.get("properties", {}).items()
    left_out = ((name, field) for name, field in fields if name not in payload and isinstance(field, dict))
    return payload | {name: field["default"] for name, field in left_out if "default" in field}


async def _ask(approver: Approver, request: ApprovalRequest) -> bool | None:
    try:
        answer: object = approver(request)
        return (await answer if inspect.isawaitable(answer) else answer) is True
    except NobodyToAsk:
        return None
    except Exception:
        _log.exception("the approver failed, which counts as a rejection")
        return False
