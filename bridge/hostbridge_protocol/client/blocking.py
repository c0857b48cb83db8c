"""Code that awaits only requests, for callers that cannot await."""

from collections.abc import Awaitable
from typing import Any, TypeVar, cast

from ..contexts import Request
from .requests import Client

T = TypeVar("T")


def blocking(client: Client) -> Request:
    """A request that blocks where it would wait, so that `outcome` can run what awaits it."""

    async def request(type: str, payload: dict[str, Any]) -> Any:
        return client.host_request_sync(type, payload)

    return request


def outcome(work: Awaitable[T]) -> T:
    try:
        work.__await__().send(None)
    except StopIteration as stop:
        return cast(T, stop.value)
    raise AssertionError("it waited")
