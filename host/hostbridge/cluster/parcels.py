"""Folders as bytes, for the way to a node and back."""

import io
from pathlib import Path

from ..config import WorkspaceConfig
from ..sandbox.capsule import Capsule
from ..sandbox.workspace import Workspace


def pack(folder: Path, limits: WorkspaceConfig) -> bytes:
    workspace, parcel = Workspace(limits, folder), io.BytesIO()
    workspace.pack(parcel, workspace.take_stock())
    return parcel.getvalue()


def unpack(parcel: bytes, folder: Path) -> None:
    Capsule(io.BytesIO(parcel)).extract(folder)
