"""Source that is still arriving: complete statements run at once, and nothing may write until it has ended."""

import asyncio
from collections.abc import AsyncIterable
from typing import Any

from hostbridge_protocol import values
from hostbridge_protocol.envelopes import CellRef, Envelope
from hostbridge_protocol.errors import HostError, describe

from ...broker.broker import Broker
from ...broker.handler import Handler
from ..backend import Guest, OnOutput

IDLE_S = 600


async def execute_arriving(
    guest: Guest,
    first: values.Packed,
    source: AsyncIterable[str],
    ending: dict[str, Any],
    room: int,
    broker: Broker,
    on_output: OnOutput,
) -> Envelope:
    """`broker.refusal` stays set unless the source came to its end."""
    assert broker.cell is not None
    broker.refusal = _refuse_writes
    pieces, texts = aiter(source), [broker.cell.source]
    report = await guest.execute(first, broker, on_output, last=False)
    while report.keys() == {"result"}:
        try:
            with broker.clock.paused():  # the writer's time is not the guest's
                text = await asyncio.wait_for(anext(pieces, None), IDLE_S)
        except Exception as error:
            raise HostError(f"the source ended unfinished: {describe(error)}", "cancelled") from error
        if text is None:
            broker.refusal, broker.cell = None, CellRef(broker.cell.id, "".join(texts))
            return await guest.execute(values.pack({"code": "", **ending}), broker, on_output, last=True)
        if not isinstance(text, str):
            raise HostError(f"source must arrive as str, not {type(text).__name__}", "protocol_error")
        if (room := room - len(text)) < 0:
            raise HostError("the source is larger than sandbox.max_request_mb", "too_large")
        texts.append(text)
        report = await guest.execute(values.pack({"mode": "part", "code": text}), broker, on_output, last=False)
    return report


def _refuse_writes(entry: Handler) -> HostError | None:
    if entry.writes:
        return HostError(f'"{entry.name}" writes, which is denied until the source is complete', "denied")
    return None
