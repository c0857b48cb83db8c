"""The API that cells see. The kernel and the guest each run this same code over their own transport."""

import re
import sys
from typing import Any, NoReturn

from .. import answers, contexts
from ..errors import HostError
from .blocking import blocking, outcome
from .requests import Client, Transport
from .rlm import Rlm
from .skills import SkillFinder
from .stubs import Stub
from .tools import RESERVED_NAMES as RESERVED_NAMES

# As in `context = json.loads(context)`, which is meant, and which later cells count on.
_CONVERTS_CONTEXT = re.compile(r"^context *=(?!=).*\bcontext\b", re.MULTILINE)


class Finished(BaseException):
    """Ends the cell in which an agent gave its answer."""

    @classmethod
    def within(cls, error: BaseException) -> bool:
        """A task group wraps it."""
        return isinstance(error, cls) or (isinstance(error, BaseExceptionGroup) and error.subgroup(cls) is not None)


class CellApi:
    """Builds the names that need no import, and makes `import rlm` give the same objects."""

    def __init__(self, transport: Transport) -> None:
        self.client = Client(transport)
        self.request = blocking(self.client)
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
        self.given = self._given = dict(self.names)  # what a cell of an agent's cannot take for its own
        vars(rlm).update(self.names)
        sys.modules["rlm"] = rlm

    def finish(self, value: Any = None) -> NoReturn:
        """In an agent's cell: give `value` as the answer, and end the cell."""
        if not contexts.is_json(value, answers.plain_number) and not self.client.host_request_sync("agent.wants_json"):
            value = outcome(contexts.sendable(self.request, value))
        self.client.host_request_sync("agent.finish", {"value": value}, convert=answers.plain_value)
        raise Finished

    def take_context(self, handle: str | None, namespace: dict[str, Any]) -> None:
        if handle:
            self._given["context"] = outcome(contexts.download(self.request, handle, own_context=True))
        namespace["context"] = self._given.get("context")

    def restore_names(self, namespace: dict[str, Any], cell: str) -> None:
        """After an agent's cell: undo its use of the names that it was given as variables of its own."""
        for name, given in self._given.items():
            if namespace.setdefault(name, given) is given:
                continue
            if name == "context" and _CONVERTS_CONTEXT.search(cell):
                self._given[name] = namespace[name]
                namespace.setdefault("original_context", given)
                note = "`context` is now what this cell made of it. The task's data is in `original_context`"
            else:
                namespace[f"{name}_"], namespace[name] = namespace[name], given
                note = f"`{name}` is reserved, and is again what it was. Your value is now in `{name}_`"
            print(f"Note: {note}.", file=sys.stderr)
