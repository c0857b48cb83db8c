"""What a model has been told and has said, and what follows from that. It outlasts a stretch of work."""

from collections.abc import Callable

from ..records.messages import Message, ToolCall
from ..records.rows import CellRow
from .verdict import Sight


class Transcript:
    def __init__(self, record: Callable[[Message], None] = lambda message: None) -> None:
        self.messages: list[Message] = []  # since the last summary; the store has them all
        self.system: tuple[str, bool] | None = None  # the prompt that they follow, and whether it offered the tool
        self.told_last: str | None = None  # the prompt as it would have been when the model was last told of changes
        self.to_tell: list[str] = []  # before the next model call, once every tool call is answered
        self.counted = (0, 0)  # the provider's last count of tokens, and the prompt's size at that point
        self.sight = Sight()
        self.sources: dict[int, str] = {}  # of the cells whose variables the runtime holds, by number
        self.cell_count = 0
        self._record = record

    @property
    def answered(self) -> bool:
        return bool(self.messages) and self.messages[-1].final and not self.unanswered()

    def add(self, message: Message) -> None:
        self.messages.append(message)
        self._record(message)

    def unanswered(self) -> list[ToolCall]:
        answered: set[str | None] = set()
        for message in reversed(self.messages):
            if message.role == "assistant":
                return [call for call in message.calls if call.id not in answered]
            answered.add(message.call_id)
        return []

    def unread(self) -> list[Message]:
        """The messages at the end that the model has not yet replied to."""
        start = max((at + 1 for at, message in enumerate(self.messages) if message.role != "user"), default=0)
        return self.messages[start:]

    def leave_unrun(self, notice: str) -> None:
        for call in self.unanswered():
            self.add(Message("tool", notice, call_id=call.id, fenced=self.messages[-1].fenced))

    def restore(self, messages: list[Message], cells: list[CellRow], cut: str, not_run: str) -> None:
        """From the record. `cut` answers a cell that never ended, and `not_run` those that were to follow it."""
        start = max((at for at, message in enumerate(messages) if message.role == "summary"), default=0)
        self.messages, self.cell_count = messages[start:], len(cells)
        for cell in cells:
            self.sources[cell.number] = cell.code
            self.sight.note(cell.code, cell.outputs)
        # A cell is recorded before it starts, and answered with a message after it ends.
        if (calls := self.unanswered()) and len(cells) > sum(message.ran for message in messages):
            self.add(Message("tool", cut, call_id=calls[0].id, fenced=self.messages[-1].fenced, ran=True))
            self.leave_unrun(not_run)
