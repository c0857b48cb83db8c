"""Checks JSON Schemas that a less trusted caller wrote, and values against them, in bounded time."""

import asyncio
from typing import Any

from hostbridge_protocol import packets, values
from hostbridge_protocol.errors import HostError

from . import recipes
from .spares import Spares
from .template import ChildProcess, ForkTemplate

MAX_SCHEMA_BYTES = 1 << 20
_WORKERS = 4
_REMEMBERED = 256


class SchemaChecker:
    def __init__(self) -> None:
        self._template = ForkTemplate(recipes.SCHEMAS)
        self._idle = Spares(_dismiss)
        self._slots = asyncio.Semaphore(_WORKERS)
        self._valid: set[int] = set()

    async def check_schema(self, schema: Any) -> str | None:
        """What is wrong with the schema, if anything."""
        try:
            text, buffers = values.pack({"schema": schema})
        except values.UnsendableError as error:
            return str(error)
        if buffers or not isinstance(schema, dict | bool):
            return "a schema is a JSON object"
        if len(text) > MAX_SCHEMA_BYTES:
            return f"it is larger than {MAX_SCHEMA_BYTES:,} bytes"
        if hash(text) in self._valid:
            return None
        problem = await self._ask(text)
        if problem is None and len(self._valid) < _REMEMBERED:
            self._valid.add(hash(text))
        return problem

    async def check_value(self, schema: Any, value: Any, formats: bool = False) -> str | None:
        """What is wrong with the value, if anything. Bytes count as their `{"$base64": ...}` form.

        With `formats`, a string must also have the `format` that the schema names.
        """
        return await self._ask(values.printable({"schema": schema, "value": value, "formats": formats}).encode())

    async def close(self) -> None:
        await self._template.close()
        self._idle.clear()

    async def _ask(self, job: bytes) -> str | None:
        async with self._slots:
            worker = await self._worker()
            answers: asyncio.Queue[packets.Packet | HostError | None] = asyncio.Queue()
            worker.stream.listen(answers.put_nowait, answers.put_nowait)
            worker.stream.send(packets.encode(packets.EXECUTE, 0, job))
            answer = None
            try:
                answer = await answers.get()
            finally:
                if isinstance(answer, packets.Packet):
                    self._idle.add(worker)
                else:
                    await worker.end()
        if not isinstance(answer, packets.Packet):
            return "checking the schema took too much time or memory; simplify it"
        return "; ".join(values.loads(answer.text)["problems"]) or None

    async def _worker(self) -> ChildProcess:
        while self._idle:
            if not (worker := self._idle.take()).stream.closed:
                return worker
            worker.release()
        return await (await self._template.server()).fork({})


def _dismiss(worker: ChildProcess) -> None:
    worker.send_signal()
    worker.release()
