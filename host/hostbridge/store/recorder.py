"""Everything that one live session writes to the store. It is also the journal of the session's brokers."""

import fcntl
import json
import os
import time
from collections.abc import Awaitable
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

from hostbridge_protocol import packets, values
from hostbridge_protocol.errors import HostError
from hostbridge_protocol.runs import Receipt

from ..broker.broker import Broker
from ..models.base import Message, Reply, Usage
from ..records.cells import Cell
from ..util import paths
from .database import Database

if TYPE_CHECKING:
    from ..agents.agent import Agent

_RECEIPT = "INSERT INTO receipts VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)"


def session_folder(session_id: str) -> Path:
    return paths.home() / "sessions" / session_id


def lock_session(session_id: str) -> IO[bytes] | None:
    """Held by the host that drives the session's agents, until it ends in whatever way. None if another has it."""
    file = (paths.private_folder("sessions", session_id) / "lock").open("ab")
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        file.close()
        return None
    return file


class Recorder:
    def __init__(self, database: Database, settings: dict[str, Any], session_id: str | None = None) -> None:
        self.database = database
        self.session_id = session_id or f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(4).hex()}"
        self.folder = session_folder(self.session_id)
        self._lock: IO[bytes] | None = None
        # Kept back until there is something to record, so that an idle kernel leaves no trace.
        self._opening: list[tuple[Any, ...]] | None = [
            (
                "INSERT INTO sessions (id, created, settings) VALUES (?, ?, ?) "
                "ON CONFLICT (id) DO UPDATE SET settings = excluded.settings",
                self.session_id,
                time.time(),
                json.dumps(settings),
            )
        ]

    def claim(self) -> None:
        """Become the one host of this session."""
        try:
            self._lock = self._lock or lock_session(self.session_id)
        except OSError as error:
            raise HostError(f"cannot write below HOSTBRIDGE_HOME: {error.strerror}", "store_failed") from None
        if self._lock is None:
            raise HostError(f"the session {self.session_id} is running in another host", "session_busy")

    def close(self) -> None:
        self.database.close()
        if self._lock:
            self._lock.close()

    def dispatching(self, broker: Broker, receipt: Receipt, writes: bool) -> Awaitable[None] | None:
        if not writes:
            return None
        # What a crash from here on would leave true.
        self.settled(broker, Receipt(**{**vars(receipt), "outcome": "ambiguous", "dispatched": True}))
        return self.database.committed()

    def settled(self, broker: Broker, receipt: Receipt) -> None:
        self._write(_RECEIPT, self.session_id, broker.agent_id, broker.run_id, time.time(), *vars(receipt).values())

    def agent(self, agent: "Agent") -> None:
        task = agent.task and agent.task.model_dump_json()
        error = agent.error and json.dumps({"code": agent.error.code, "message": str(agent.error)})
        row = (
            "INSERT INTO agents VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, NULL, ?) ON CONFLICT (id) DO UPDATE SET "
            "status = excluded.status, deleted = excluded.deleted, ended = excluded.ended, error = excluded.error",
            *(agent.id, self.session_id, agent.parent and agent.parent.id, agent.name, task),
            *(agent.status, agent.deleted, agent.started, agent.ended, error),
        )
        if task is None and self._opening:
            self._opening.append(row)
        else:
            self._write(*row)

    def answer(self, agent_id: str, answer: Any) -> None:
        packet = packets.encode(0, 0, *values.pack({"answer": answer}))
        self._write("UPDATE agents SET answer = ? WHERE id = ?", packet, agent_id)

    def message(self, agent_id: str, message: Message) -> None:
        self._write("INSERT INTO messages VALUES (?, ?, ?)", agent_id, time.time(), json.dumps(message.to_dict()))

    def cell_started(self, agent_id: str, number: int, call_id: str | None, code: str) -> None:
        sql = "INSERT INTO cells VALUES (?, ?, ?, ?, 'running', ?, NULL, '[]')"
        self._write(sql, agent_id, number, call_id, code, time.time())

    def cell_ended(self, agent_id: str, number: int, cell: Cell) -> None:
        sql = "UPDATE cells SET status = ?, ended = ?, outputs = ? WHERE agent_id = ? AND number = ?"
        self._write(sql, cell.status, time.time(), json.dumps(cell.outputs), agent_id, number)

    def model_call_started(self, call_id: str, agent_id: str, model: str, key: str, reserved: Usage) -> None:
        sql = "INSERT INTO model_calls VALUES (?, ?, ?, ?, ?, ?, NULL, ?, NULL)"
        self._write(sql, call_id, self.session_id, agent_id, model, key, time.time(), json.dumps(vars(reserved)))

    def model_call_ended(self, call_id: str, usage: Usage, reply: Reply | None) -> None:
        sql = "UPDATE model_calls SET ended = ?, usage = ?, reply = ? WHERE id = ?"
        self._write(sql, time.time(), json.dumps(vars(usage)), reply and json.dumps(reply.to_dict()), call_id)

    def seconds(self, spent: float) -> None:
        self._write("UPDATE sessions SET seconds = ? WHERE id = ?", spent, self.session_id)

    def state(self, agent_id: str, key: str, value: str | None) -> None:
        if value is None:
            self._write("DELETE FROM state WHERE agent_id = ? AND key = ?", agent_id, key)
        else:
            self._write("INSERT OR REPLACE INTO state VALUES (?, ?, ?)", agent_id, key, value)

    def _write(self, sql: str, *parameters: Any) -> None:
        if self._opening:
            for row in self._opening:
                self.database.write(*row)
            self._opening = None
        self.database.write(sql, *parameters)
