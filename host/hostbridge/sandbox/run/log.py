"""A Run's evidence: its receipts always, and its ordered event log if the configuration asks for one."""

import contextlib
import json
import os
import time
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

from hostbridge_protocol.errors import HostError
from hostbridge_protocol.runs import Receipt

from ...broker.broker import Broker, Journal
from ...util import paths


class RunLog:
    """The journal of a Run's broker. It passes every receipt on to the session's journal, if there is one."""

    def __init__(self, mode: str, attempt: str, outer: Journal | None, on_receipt: Callable[[], None]) -> None:
        self.receipts: list[Receipt] = []
        self.failure: HostError | None = None  # set only when the log is required
        self.path: Path | None = None
        self.complete = True
        self._mode = mode
        self._attempt = attempt
        self._outer = outer
        self._on_receipt = on_receipt
        self._fd: int | None = None
        self._count = 0

    def note(self, event: str, **fields: Any) -> None:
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

    def dispatching(self, broker: Broker, receipt: Receipt, writes: bool) -> Awaitable[None] | None:
        self.note("call_dispatching", capability=receipt.capability, call_id=receipt.call_id)
        self.check()
        return self._outer.dispatching(broker, receipt, writes) if self._outer else None

    def settled(self, broker: Broker, receipt: Receipt) -> None:
        self.receipts.append(receipt)
        self.note("call_settled", **vars(receipt))
        if self._outer:
            self._outer.settled(broker, receipt)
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
