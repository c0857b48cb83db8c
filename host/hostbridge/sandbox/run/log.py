"""A Run's evidence: its receipts always, and its ordered event log if the configuration asks for one."""

import contextlib
import json
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from hostbridge_protocol.errors import HostError
from hostbridge_protocol.runs import Receipt

from ...records.events import CallDispatching, CallSettled, Events, RunStage
from ...util import paths


class RunLog:
    """Listens to the events of one Run."""

    def __init__(self, events: Events, mode: str, attempt: str, on_receipt: Callable[[], None]) -> None:
        self.receipts: list[Receipt] = []
        self.failure: HostError | None = None  # set only when the log is required
        self.path: Path | None = None
        self.complete = True
        self._mode = mode
        self._attempt = attempt
        self._on_receipt = on_receipt
        self._fd: int | None = None
        self._count = 0
        events.listen(CallSettled, self._settled)
        if mode != "off":
            events.listen(CallDispatching, self._dispatching)
            events.listen(RunStage, lambda event: self._write(event.stage, **event.facts))

    def _write(self, event: str, **fields: Any) -> None:
        if self._mode == "off" or not self.complete:
            return
        line = json.dumps({"seq": self._count, "time": time.time(), "event": event, **fields}).encode() + b"\n"
        self._count += 1
        try:
            if self._fd is None:
                path = paths.private_folder("runs") / f"{self._attempt}.jsonl"
                self._fd, self.path = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), path
            if os.write(self._fd, line) < len(line):
                raise OSError("the disk is full")
        except OSError as error:
            self._lose(error)

    def check(self) -> None:
        if self.failure:
            raise self.failure

    def _dispatching(self, event: CallDispatching) -> None:
        self._write("call_dispatching", capability=event.receipt.capability, call_id=event.receipt.call_id)
        self.check()

    def _settled(self, event: CallSettled) -> None:
        self.receipts.append(event.receipt)
        if self._mode != "off":
            self._write("call_settled", **vars(event.receipt))
        self._on_receipt()

    def close(self) -> None:
        if self._fd is None:
            return
        try:
            if self._mode == "required":
                os.fsync(self._fd)
        except OSError as error:
            self._lose(error)
        finally:
            with contextlib.suppress(OSError):
                os.close(self._fd)
            self._fd = None

    def _lose(self, error: OSError) -> None:
        self.complete = False
        if self._mode == "required":
            reason = error.strerror or error
            self.failure = HostError(f"cannot write the required event log: {reason}", "evidence_failed")
