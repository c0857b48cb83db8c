"""Handlers that the tests offer to cells and guests. `seen` records what happened to them."""

import asyncio
import datetime
import time
from typing import Any

from pydantic import BaseModel

from hostbridge import Context, HostError, handler

seen = []


@handler("math.add", effect="pure")
async def add(a: int, b: int = 0) -> int:
    """Add two integers."""
    return a + b


@handler("echo", effect="pure")
async def echo(value: Any) -> Any:
    return value


@handler("whoami", effect="pure")
def whoami(ctx: Context) -> dict:
    return {"source": ctx.cell_source, "agent": ctx.agent_id, "run": ctx.run_id}


async def _sleep(seconds, tag):
    seen.append(f"started {tag}")
    try:
        await asyncio.sleep(seconds)
    except asyncio.CancelledError:
        seen.append(f"cancelled {tag}")
        raise
    seen.append(f"finished {tag}")
    return tag


@handler("slow.read", effect="external_read")
async def slow_read(seconds: float, tag: str = "") -> str:
    return await _sleep(seconds, tag)


@handler("slow.write")
async def slow_write(seconds: float, tag: str = "") -> str:
    return await _sleep(seconds, tag)


@handler("slow.limited", timeout_s=0.2)
def limited() -> None:
    time.sleep(1)


@handler("count", effect="pure")
async def count(to: int, ctx: Context) -> str:
    for number in range(to):
        ctx.emit(number=number)
    return "counted"


@handler("pages", effect="pure")
async def pages(count: int, ctx: Context) -> None:
    for _ in range(count):
        ctx.emit(page=bytes(1 << 20))


@handler("fail.unexpectedly")
def fail_unexpectedly() -> None:
    raise KeyError("boom")


@handler("fail.politely")
async def fail_politely() -> None:
    raise HostError("no such order", "not_found")


@handler("fail.result", effect="pure")
async def wrong_result(kind: str) -> dict[str, Any]:
    return {"list": [], "set": {"x": {1}}, "nan": {"x": [float("nan")]}}[kind]


@handler("mail.send", approval=True)
async def send_mail(to: str) -> str:
    seen.append(f"mailed {to}")
    return "sent"


@handler("rationed", effect="pure", max_calls=2)
async def rationed() -> None:
    seen.append("rationed")


class Upload(BaseModel):
    name: str
    day: datetime.date
    data: bytes


@handler("upload", effect="pure")
async def upload(file: Upload) -> Upload:
    return file
