"""Source that is still arriving: complete statements run at once, and nothing may write until it has ended."""

import asyncio
from collections.abc import AsyncIterable
from typing import Any

from hostbridge_protocol import values
from hostbridge_protocol.envelopes import CellRef, Envelope
from hostbridge_protocol.errors import HostError, describe

from ...broker.port import Origin, OriginPort
from ...util.clock import Clock
from ..backend import Guest, OnOutput

IDLE_S = 600


async def execute_arriving(
    guest: Guest,
    first: values.Packed,
    source: AsyncIterable[str],
    ending: dict[str, Any],
    room: int,
    port: OriginPort,
    clock: Clock,
    on_output: OnOutput,
) -> Envelope:
    """The port's origin stays incomplete unless the source came to its end."""
    assert port.origin.cell is not None
    cell = port.origin.cell
    pieces, texts = aiter(source), [cell.source]
    report = await guest.execute(first, port, on_output, last=False)
    while report.keys() == {"result"}:
        try:
            with clock.paused():  # the writer's time is not the guest's
                text = await asyncio.wait_for(anext(pieces, None), IDLE_S)
        except Exception as error:
            raise HostError(f"the source ended unfinished: {describe(error)}", "cancelled") from error
        if text is None:
            port.origin = Origin(CellRef(cell.id, "".join(texts)))
            return await guest.execute(values.pack({"code": "", **ending}), port, on_output, last=True)
        if not isinstance(text, str):
            raise HostError(f"source must arrive as str, not {type(text).__name__}", "protocol_error")
        if (room := room - len(text)) < 0:
            raise HostError("the source is larger than sandbox.max_request_mb", "too_large")
        texts.append(text)
        report = await guest.execute(values.pack({"mode": "part", "code": text}), port, on_output, last=False)
    return report
