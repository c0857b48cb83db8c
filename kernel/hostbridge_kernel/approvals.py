"""Asks the person for an approval on the stdin channel, which works while a cell waits or blocks."""

import collections
import contextlib
import threading
from typing import Any

import zmq
from ipykernel.ipkernel import IPythonKernel

from hostbridge_protocol.envelopes import Envelope
from hostbridge_protocol.views.approvals import QUESTION, approval_text, is_yes

from .cells import Cells, RunningCell
from .transport import KernelTransport

_POLL_MS = 50


class Approvals:
    def __init__(self, kernel: IPythonKernel, cells: Cells, transport: KernelTransport) -> None:
        self.stdin_lock = threading.RLock()  # the socket takes one question at a time, `input()` included
        self._kernel = kernel
        self._cells = cells
        self._transport = transport
        self._open: set[str] = set()
        self._waiting: collections.deque[tuple[str, Envelope]] = collections.deque()
        self._queue_lock = threading.Lock()

    def hear(self, comm_id: str, event: Envelope) -> None:
        """On the control thread: the host asks, or withdraws its question."""
        if event.get("withdrawn"):
            self._open.discard(event["id"])
            return
        self._open.add(event["id"])
        with self._queue_lock:
            self._waiting.append((comm_id, event))
            if len(self._waiting) == 1:
                threading.Thread(target=self._ask_in_turn, name="approvals", daemon=True).start()

    def _ask_in_turn(self) -> None:
        while True:
            comm_id, event = self._waiting[0]
            approved: bool | None = False
            try:
                approved = self._ask(comm_id, event)
            finally:
                self._open.discard(event["id"])
                self._transport.post("comm_msg", comm_id, {"approval": event["id"], "approved": approved})
            with self._queue_lock:
                self._waiting.popleft()
                if not self._waiting:
                    return

    def _ask(self, comm_id: str, event: Envelope) -> bool | None:
        """None if the question could not be put now; the host then brings it up again."""
        session, stdin = self._kernel.session, self._kernel.stdin_socket
        assert session is not None
        with self.stdin_lock:
            cell = self._cells.latest
            if cell is None or not self._still_asked(cell, comm_id, event):
                return None
            if cell.stdin is None:
                return False
            with contextlib.suppress(zmq.Again):
                while True:
                    stdin.recv_multipart(zmq.NOBLOCK)  # an answer to an earlier question must not answer this one
            ident, parent = cell.stdin
            prompt = f"{approval_text(event['type'], event['arguments'], event['caller'])}\n{QUESTION}"
            asked = session.send(stdin, "input_request", {"prompt": prompt, "password": False}, parent, ident=ident)
            assert asked is not None
            while self._still_asked(cell, comm_id, event):
                if stdin.poll(_POLL_MS) and (answer := self._answer(asked["header"]["msg_id"])) is not None:
                    return answer
        return None

    def _answer(self, question_id: str) -> bool | None:
        assert self._kernel.session is not None
        reply: Any = None
        with contextlib.suppress(ValueError):  # not signed
            _, reply = self._kernel.session.recv(self._kernel.stdin_socket)
        # Not every frontend says which question it answers.
        if reply is None or reply["parent_header"].get("msg_id", question_id) != question_id:
            return None
        return is_yes(str(reply["content"].get("value")))

    def _still_asked(self, cell: RunningCell, comm_id: str, event: Envelope) -> bool:
        return event["id"] in self._open and comm_id in self._transport.pending and not cell.ended
