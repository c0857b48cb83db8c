"""Costly parts of the guest that do not depend on our own modules in it, kept from one build for the next."""

import contextlib
import hashlib
from pathlib import Path

from . import artifact

_DIGEST_BYTES = hashlib.sha256().digest_size


class Part:
    def __init__(self, cache: Path, kind: str, made_from: bytes) -> None:
        name = hashlib.sha256(artifact.tools().encode() + made_from).hexdigest()[:24]
        self._file = cache / f"{kind}-{name}.part"

    def read(self) -> bytes | None:
        """None if it is missing, damaged or still being written."""
        with contextlib.suppress(OSError):
            whole = self._file.read_bytes()
            if hashlib.sha256(data := whole[_DIGEST_BYTES:]).digest() == whole[:_DIGEST_BYTES]:
                return data
        return None

    def keep(self, data: bytes) -> None:
        self._file.write_bytes(hashlib.sha256(data).digest() + data)
