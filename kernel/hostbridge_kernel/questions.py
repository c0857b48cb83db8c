"""Puts questions to the person on the stdin channel: one at a time, each under a cell that they can see."""

import contextlib
import queue
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

import zmq
from ipykernel.ipkernel import IPythonKernel

from hostbridge_protocol.envelopes import Envelope
from hostbridge_protocol.text import one_line, plain
from hostbridge_protocol.views.approvals import QUESTION, approval_text, is_yes

from .cells import Cells
from .frontends import WITHDRAWN, Frontend, Frontends
from .transport import KernelTransport

_POLL_S = 0.05
_BRIEF_CELL_S = 0.5  # a box would only flash up under one that ends sooner
_BOX_APPEARS_S = 0.2  # stdin and IOPub keep no order between them
_BOX_CLOSES_S = 1.0
_ASKED_AGAIN = "A cell that was run earlier is still waiting for this answer.\n"


@dataclass(eq=False)
class _Question:
    prompt: str
    cell_id: object
    reply: Callable[[str | None], None]  # with None if nobody can be asked
    hidden: bool = False
    shown: str = ""  # to be read first; a notebook keeps only its first line
    call: str | None = None  # that it would approve. Only such a question outlasts its cell.


class Questions:
    def __init__(self, kernel: IPythonKernel, cells: Cells, transport: KernelTransport, frontends: Frontends) -> None:
        self.stdin_lock = threading.RLock()  # the socket takes one question at a time, `input()` included
        self._kernel = kernel
        self._cells = cells
        self._transport = transport
        self._frontends = frontends
        self._open: dict[object, _Question] = {}
        self._lock = threading.Lock()
        self._serving = False
        self._in_the_box: object = None  # the key of the question that is being put
        self._notice: tuple[Frontend, str, str] | None = None  # where it is, its display's id, and its text

    @property
    def waiting(self) -> bool:
        return bool(self._open)

    def hear(self, comm_id: str, event: Envelope) -> None:
        """On the control thread: the host asks, or withdraws its question."""
        key, cell_id = event["id"], event.get("cell")

        def approve(answer: str | None) -> None:
            reply = {"approval": key, "approved": is_yes(answer or ""), "asked": answer is not None}
            self._transport.post("comm_msg", comm_id, reply)

        def tell(answer: str | None) -> None:
            self._transport.post("comm_msg", comm_id, {"question": key, "answer": answer})

        if event.get("withdrawn"):
            self._open.pop(key, None)
        elif event["kind"] == "approval":
            prompt = f"{approval_text(event['type'], event['arguments'], event['caller'])}\n{QUESTION}"
            self._add(key, _Question(prompt, cell_id, approve, call=event["type"]))
        else:
            self._add(key, _Question(event["prompt"], cell_id, tell, event["hidden"], event["shown"]))

    def lose_host(self) -> None:
        for key in list(self._open):
            if isinstance(key, str):
                self._open.pop(key, None)

    def ask(self, prompt: str) -> str | None:
        """The kernel's own question, from inside a cell. None if nobody can be asked."""
        answers, cell = queue.SimpleQueue[str | None](), self._cells.current()
        assert cell is not None
        try:
            with cell.displays.asking():
                self._add(answers, _Question(prompt, cell.reference["id"], answers.put))
                return answers.get()
        finally:
            self._open.pop(answers, None)

    def let_the_box_close(self) -> None:
        """A notebook writes a question down when its box closes, which should be above the error that follows."""
        key, until = self._in_the_box, time.monotonic() + _BOX_APPEARS_S + _BOX_CLOSES_S
        with contextlib.suppress(KeyboardInterrupt):
            while key is not None and key is self._in_the_box and key not in self._open and time.monotonic() < until:
                time.sleep(_POLL_S)

    def _add(self, key: object, question: _Question) -> None:
        with self._lock:
            self._open[key] = question
            if not self._serving:
                self._serving = True
                threading.Thread(target=self._serve, name="questions", daemon=True).start()

    def _serve(self) -> None:
        while True:
            for key, question in list(self._open.items()):
                if place := self._place(question):
                    self._in_the_box = key
                    answer = None if place == "nobody" else self._put(key, question, place)
                    self._in_the_box = None
                    if (place == "nobody" or answer is not None) and self._open.pop(key, None) is question:
                        question.reply(answer)
                    break
            else:
                time.sleep(_POLL_S)
            self._give_notice()
            with self._lock:
                if not self._open and self._notice is None:
                    self._serving = False
                    return

    def _place(self, question: _Question) -> Frontend | Literal["nobody"] | None:
        """Where to ask. None if there is no such cell just now."""
        running = list(self._cells.active)
        cells = [cell for cell in running if cell.reference["id"] == question.cell_id]
        if not cells and question.call:
            cells = [cell for cell in running if not cell.silent and time.monotonic() - cell.began > _BRIEF_CELL_S]
            if not cells:
                return None
        return next((self._frontends.in_place_of(cell.frontend) for cell in cells if cell.frontend), "nobody")

    def _put(self, key: object, question: _Question, frontend: Frontend) -> str | None:
        """None if it was withdrawn, or must be put elsewhere."""

        def stands() -> bool:
            return self._open.get(key) is question and self._place(question) is frontend

        session, stdin = self._kernel.session, self._kernel.stdin_socket
        assert session is not None
        with self.stdin_lock:
            if not stands():
                return None
            with contextlib.suppress(zmq.Again):
                while True:
                    stdin.recv_multipart(zmq.NOBLOCK)  # an answer to an earlier question must not answer this one
            with self._introduced(question, frontend) as prompt:
                content = {"prompt": prompt, "password": question.hidden}
                asked = session.send(stdin, "input_request", content, frontend.request, ident=frontend.ident)
                assert asked is not None
                appears = time.monotonic() + _BOX_APPEARS_S
                if (answer := self._wait(asked["msg_id"], frontend, stands)) is None and frontend.notebook_cell:
                    time.sleep(max(0, appears - time.monotonic()))
                    self._frontends.close_box(frontend)
                    closes = time.monotonic() + _BOX_CLOSES_S
                    self._wait(asked["msg_id"], frontend, lambda: time.monotonic() < closes)
        return None if answer == WITHDRAWN else answer

    @contextlib.contextmanager
    def _introduced(self, question: _Question, frontend: Frontend) -> Iterator[str]:
        """Gives the prompt. A notebook saves that, so what may hold a secret is only lent to it, as a display."""
        is_queued = all(cell.frontend is not frontend for cell in list(self._cells.active))
        frontend.stood_in |= is_queued
        prompt = _ASKED_AGAIN * is_queued + question.prompt
        if not (question.shown and frontend.notebook_cell):
            yield f"{question.shown}\n{prompt}" if question.shown else prompt
            return
        display_id = self._frontends.show(frontend, {"text/plain": question.shown})
        yield prompt
        self._frontends.redraw(frontend, display_id, question.shown.partition("\n")[0])

    def _wait(self, question_id: str, frontend: Frontend, patient: Callable[[], bool]) -> str | None:
        session, stdin = self._kernel.session, self._kernel.stdin_socket
        assert session is not None
        while patient():
            ident: Any = None
            reply: Any = None
            if stdin.poll(_POLL_S * 1000):
                with contextlib.suppress(ValueError):  # not signed
                    ident, reply = session.recv(stdin)
            # Not every frontend says which question it answers.
            if ident == frontend.ident and reply["parent_header"].get("msg_id", question_id) == question_id:
                return str(reply["content"].get("value"))
        return None

    def _give_notice(self) -> None:
        """While no cell runs, a box would take the keyboard from whatever the person is typing."""
        calls = [question.call for question in list(self._open.values()) if question.call]
        names = one_line(", ".join(dict.fromkeys(calls)), 200)
        text = plain(f"Waiting for your approval: {names}. Run %approvals to answer.") if calls else ""
        if self._notice:
            frontend, display_id, said = self._notice
            if text != said:
                self._frontends.redraw(frontend, display_id, text)
                self._notice = (frontend, display_id, text) if text else None
        elif text and not self._cells.active and (last := self._cells.latest) and last.frontend and not last.silent:
            self._notice = last.frontend, self._frontends.show(last.frontend, {"text/plain": text}), text
