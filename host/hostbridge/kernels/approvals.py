"""Approvals under a stock frontend: the question rides on a request of the person's kernel."""

import asyncio
import itertools

from hostbridge_protocol import envelopes
from hostbridge_protocol.envelopes import Envelope

from ..broker.approval import ApprovalRequest
from ..broker.broker import Broker

_RETRY_S = 0.25


class KernelApprover:
    """While no cell waits on the host there is nowhere to ask, and the question waits for one that does."""

    broker: Broker

    def __init__(self) -> None:
        self._ids = itertools.count()
        self._answers: dict[str, asyncio.Future[object]] = {}

    async def __call__(self, request: ApprovalRequest) -> bool:
        key = str(next(self._ids))
        question = {"id": key, "type": request.type, "arguments": request.arguments, "caller": request.caller}
        try:
            while True:
                self._answers[key] = answer = asyncio.get_running_loop().create_future()
                if self.broker.announce(envelopes.event("approval", question)) and await answer is not None:
                    return answer.result() is True
                await asyncio.sleep(_RETRY_S)
        except asyncio.CancelledError:
            self.broker.announce(envelopes.event("approval", {"id": key, "withdrawn": True}))
            raise
        finally:
            del self._answers[key]

    def hear(self, data: Envelope) -> None:
        answer = self._answers.get(str(data.get("approval")))
        if answer and not answer.done():
            answer.set_result(data.get("approved"))
