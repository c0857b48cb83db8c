"""Facts about the disk that a path is on."""

import contextlib
import os
from pathlib import Path

_REMOTE = ("nfs", "cifs", "smb", "afp", "afs", "ceph", "lustre", "gpfs", "beegfs", "9p", "virtiofs", "webdav", "fuse.")
_LOCAL_FUSE = ("fuse.fuse-overlayfs", "fuse.gocryptfs", "fuse.encfs")


def is_remote(path: Path) -> bool:
    """Whether another machine may have the same file open."""
    import psutil

    path = path.resolve()
    mounts = [mount for mount in psutil.disk_partitions(all=True) if path.is_relative_to(mount.mountpoint)]
    # Of two mounts at one place, the later hides the earlier.
    kind = max(reversed(mounts), key=lambda mount: len(mount.mountpoint)).fstype if mounts else ""
    return kind.startswith(_REMOTE) and kind not in _LOCAL_FUSE


def size_of(folder: Path) -> int:
    """The bytes of all files below it."""
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with contextlib.suppress(OSError):
                total += os.lstat(os.path.join(parent, name)).st_size
    return total


def size_text(size: int) -> str:
    return f"{size / 1e6:,.1f} MB"
