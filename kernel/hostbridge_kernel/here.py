"""`%%chat --here`: an agent's cells, run in the person's own kernel after their yes."""

import json
from typing import Any

from IPython.core.error import UsageError
from jupyter_client.jsonutil import json_default

from hostbridge_protocol.client import Finished
from hostbridge_protocol.client.requests import Client
from hostbridge_protocol.envelopes import Envelope
from hostbridge_protocol.text import spelled_out, without_surrogates
from hostbridge_protocol.views.approvals import is_yes

from .cells import Cells
from .loops import aside
from .outputs import Message, Outputs
from .questions import Questions

_QUESTION = "Run this in your own kernel? [y/N, or say what to do instead] "


class Here:
    def __init__(self, shell: Any, client: Client, cells: Cells, outputs: Outputs, questions: Questions) -> None:
        self._shell = shell
        self._client = client
        self._cells = cells
        self._outputs = outputs
        self._questions = questions

    def serve(self, agent_id: str, event: Envelope) -> None:
        """Inside the person's cell, while it waits for the agent."""
        status, messages = "interrupted", _declined("")
        try:
            answer = self._ask(event["code"]) if event["ask"] else "y"
            if is_yes(answer):
                messages = []
                status, messages = self._run(event["id"], event["code"])
            else:
                remark = "" if answer.strip().lower() in ("", "n", "no") else f" They said: {answer.strip()}"
                status, messages = "error", _declined(remark)
        finally:
            plain = json.loads(json.dumps(messages, default=json_default), parse_constant=lambda name: None)
            report = {"id": event["id"], "target": agent_id, "status": status, "messages": plain}
            self._client.host_request_sync("chat.ran", report)
        if status == "interrupted":
            raise KeyboardInterrupt

    def _ask(self, code: str) -> str:
        if (answer := self._questions.ask(f"{spelled_out(code)}\n\n{_QUESTION}")) is None:
            raise UsageError("--here asks before each cell, and nobody can answer here; see chat.approve")
        return answer

    def _run(self, cell_id: str, code: str) -> tuple[str, list[Message]]:
        outer = self._cells.current()
        assert outer is not None
        with (
            self._outputs.diverted(outer.reference["id"]) as messages,
            self._cells.running(cell_id, code, outer.frontend),
        ):
            result = aside(lambda: self._shell.run_cell(code))
        error = result.error_before_exec or result.error_in_exec
        if error and Finished.within(error):
            return "ok", [message for message in messages if message[0] != "error"]
        return "interrupted" if isinstance(error, KeyboardInterrupt) else "error" if error else "ok", messages


def _declined(remark: str) -> list[Message]:
    text = without_surrogates(f"The person did not let this cell run.{remark}")
    return [("error", {"ename": "Declined", "evalue": text, "traceback": [text]})]
