"""`host.describe`: the caller's own table."""

from typing import Any

from ..broker.context import Context
from ..broker.handler import handler


@handler("host.describe", effect="pure")
async def describe(ctx: Context) -> dict[str, Any]:
    """The request types that this caller may use, each with its description, effect and schemas."""
    return {"types": {name: entry.describe() for name, entry in sorted(ctx.handlers.items())}}
