"""Questions for the person under a stock frontend. Their kernel puts each one, and sends the answer."""

import asyncio
import itertools
from collections.abc import Callable
from typing import Any

from hostbridge_protocol import envelopes
from hostbridge_protocol.envelopes import Envelope

from ..broker.approval import ApprovalRequest, NobodyToAsk


class KernelAsker:
    tell: Callable[[Envelope], None]

    def __init__(self) -> None:
        self._ids = itertools.count()
        self._answers: dict[str, asyncio.Future[Envelope]] = {}

    async def approve(self, request: ApprovalRequest) -> bool:
        """While no cell is running there is nowhere to ask, and the question waits for one."""
        fields = {"type": request.type, "arguments": request.arguments, "caller": request.caller}
        answer = await self._put("approval", {**fields, "cell": request.cell_id})
        if answer.get("asked") is False:
            raise NobodyToAsk
        return answer.get("approved") is True

    async def ask(self, cell_id: str | None, prompt: str, shown: str = "", hidden: bool = False) -> str | None:
        """What the person types under that cell. None if it has ended, or its frontend takes no input."""
        fields = {"cell": cell_id, "prompt": prompt, "shown": shown, "hidden": hidden}
        answer = (await self._put("question", fields)).get("answer")
        return answer if isinstance(answer, str) else None

    def hear(self, data: Envelope) -> None:
        answer = self._answers.get(str(data.get("approval", data.get("question"))))
        if answer and not answer.done():
            answer.set_result(data)

    async def _put(self, kind: str, fields: dict[str, Any]) -> Envelope:
        key = str(next(self._ids))
        answer: asyncio.Future[Envelope] = asyncio.get_running_loop().create_future()
        self._answers[key] = answer
        try:
            self.tell(envelopes.event(kind, {"id": key, **fields}))
            return await answer
        except asyncio.CancelledError:
            self.tell(envelopes.event(kind, {"id": key, "withdrawn": True}))
            raise
        finally:
            del self._answers[key]
