"""`%approvals`: what only the person decides."""

import time
from typing import Any

from IPython.core.magic import Magics, line_magic, magics_class

from hostbridge_protocol.client.requests import Client

from .questions import Questions

_POLL_S = 0.05


@magics_class
class SettingsMagics(Magics):
    def __init__(self, shell: Any, client: Client, questions: Questions) -> None:
        super().__init__(shell)
        self._request = client.host_request_sync
        self._questions = questions

    @line_magic
    def approvals(self, line: str) -> None:
        """Be asked about each call that a background task or an agent has left waiting for your approval."""
        while self._questions.waiting:
            time.sleep(_POLL_S)
        print("No call is waiting for your approval.")
