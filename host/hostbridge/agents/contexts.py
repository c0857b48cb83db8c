"""Contexts, kept once per session however many children get them. A handle is the content's hash."""

import contextlib
import hashlib
from functools import partial
from pathlib import Path

from hostbridge_protocol.contexts import Encoded
from hostbridge_protocol.errors import HostError
from hostbridge_protocol.text import one_line

from ..processes.files import staged
from ..threads import in_thread
from .agent import ContextRef

PIECE_BYTES = 4 << 20
_SMALL_BYTES = 1 << 18


class Contexts:
    def __init__(self, folder: Path) -> None:
        self._folder = folder / "contexts"
        self._known: dict[str, ContextRef] = {}

    async def put(self, encoded: Encoded) -> ContextRef:
        try:
            small = len(encoded.data) < _SMALL_BYTES
            handle = self._write(encoded) if small else await in_thread(partial(self._write, encoded))
        except OSError as error:
            raise HostError(f"cannot store the context: {error.strerror}", "store_failed") from None
        description = one_line(encoded.description, 1000)
        reference = ContextRef(handle=handle, kind=encoded.kind, size=len(encoded.data), description=description)
        return self._known.setdefault(handle, reference)

    def find(self, handle: str) -> ContextRef:
        if handle not in self._known:
            raise HostError("this session has no context with that handle", "invalid_arguments")
        return self._known[handle]

    def read(self, reference: ContextRef, offset: int) -> bytes:
        try:
            with (self._folder / reference.handle).open("rb") as file:
                if file.seek(0, 2) != reference.size:
                    raise OSError(0, "it is incomplete")
                file.seek(min(offset, reference.size))
                return file.read(min(PIECE_BYTES, reference.size))
        except OSError as error:
            raise HostError(f"cannot read the stored context: {error.strerror}", "store_failed") from None

    def _write(self, encoded: Encoded) -> str:
        handle = f"{encoded.kind}-{hashlib.sha256(encoded.data).hexdigest()}"
        if not (self._folder / handle).exists():
            self._folder.mkdir(exist_ok=True)
            with staged(self._folder, sync=False) as (file, publish), contextlib.suppress(FileExistsError):
                file.write(encoded.data)
                publish(handle)
        return handle
