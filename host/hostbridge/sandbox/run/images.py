"""Prepared images: a guest's memory after its setup, in a file that each Run maps copy-on-write."""

import hashlib
from pathlib import Path

from hostbridge_protocol import values
from hostbridge_protocol.errors import HostError

MAX_IMAGES = 64


class Images:
    """The files live in a folder of the sandbox's template, so they end with the session, however it ends."""

    def __init__(self) -> None:
        self._files: dict[str, Path] = {}

    @staticmethod
    def name(artifact_sha256: str, setup: values.Packed) -> str:
        digest = hashlib.sha256(artifact_sha256.encode())
        for part in (setup[0], *setup[1]):
            digest.update(hashlib.sha256(part).digest())
        return digest.hexdigest()

    def find(self, name: str) -> Path:
        file = self._files.get(name)
        if file is None or not file.exists():
            raise HostError("this session has no such image; call sandbox.prepare again", "invalid_request")
        return file

    def keep(self, name: str, file: Path) -> None:
        """The first image of a name stays, so that a name always means one state."""
        if name in self._files and self._files[name].exists():
            file.unlink()
        elif len(self._files) >= MAX_IMAGES:
            file.unlink()
            raise HostError(f"a session may hold {MAX_IMAGES} images; release one first", "too_large")
        else:
            self._files[name] = file

    def release_all(self) -> None:
        for name in list(self._files):
            self.release(name)

    def release(self, name: str) -> None:
        """Runs that have started on it go on."""
        if file := self._files.pop(name, None):
            file.unlink(missing_ok=True)
