"""The API that cells see. The kernel and the guest each run this same code over their own transport."""

import sys
from typing import Any, NoReturn

from .. import contexts
from ..errors import HostError
from .requests import Client, Transport
from .rlm import Rlm
from .skills import SkillFinder
from .stubs import Stub


class Finished(BaseException):
    """Ends the cell in which an agent gave its answer."""


class CellApi:
    """Builds the names that need no import, and makes `import rlm` give the same objects."""

    def __init__(self, transport: Transport) -> None:
        self.client = Client(transport)
        self.skills = SkillFinder(self.client)
        rlm = Rlm(self.client)
        self.names: dict[str, Any] = {
            "host_request": self.client.host_request,
            "host_request_sync": self.client.host_request_sync,
            "host": Stub(self.client),
            "rlm": rlm,
            "finish": self.finish,
            "HostError": HostError,
        }
        vars(rlm).update(self.names)
        sys.modules["rlm"] = rlm

    def finish(self, value: Any = None) -> NoReturn:
        """In an agent's cell: give `value` as the answer, and end the cell."""
        if hasattr(value, "model_dump"):
            value = value.model_dump(mode="json")
        elif type(value).__module__ == "numpy":
            value = value.tolist()
        self.client.host_request_sync("agent.finish", {"value": value})
        raise Finished

    def fetch_context(self, handle: str) -> Any:
        """Fetch this agent's context, in pieces so that no message has to hold all of it."""
        data = bytearray()
        while True:
            piece = self.client.host_request_sync("context.read", {"handle": handle, "offset": len(data)})
            data += piece["data"]
            if len(data) >= piece["size"]:
                return contexts.decode(piece["kind"], data)
