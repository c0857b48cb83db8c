"""Folders as bytes, for the way to a node and back."""

import io
from pathlib import Path

from ..config import WorkspaceConfig
from ..sandbox.workspace.capsule import Capsule
from ..sandbox.workspace.lease import Workspace


def pack(folder: Path, limits: WorkspaceConfig) -> bytes:
    workspace, archive = Workspace(limits, folder), io.BytesIO()
    workspace.pack(archive, workspace.take_stock())
    return archive.getvalue()


def unpack(archive: bytes, folder: Path) -> None:
    Capsule(io.BytesIO(archive)).extract(folder)
