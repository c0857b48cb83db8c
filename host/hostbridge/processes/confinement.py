"""What model-written code may touch when it runs as a real process. `linux.py` is what enforces it."""

import functools
import os
import resource
import sys
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ..config import MB, ConfigError
from ..util.files import StrPath, free_bytes
from . import confined_site, installation, system

_SYSTEM = """
    /bin /lib /lib32 /lib64 /sbin /usr/bin /usr/lib /usr/lib32 /usr/lib64 /usr/libexec /usr/sbin /usr/share
    /usr/local/bin /usr/local/lib /usr/local/share /nix/store /var/cache/fontconfig
    /etc/alternatives /etc/fonts /etc/ld.so.cache /etc/localtime /etc/mime.types /etc/os-release /etc/timezone
    /etc/debian_version /etc/lsb-release
    /proc/cpuinfo /proc/meminfo /proc/stat /sys/devices/system/cpu /sys/kernel/mm/transparent_hugepage
    /dev/random /dev/urandom
"""
_FOR_THE_NETWORK = """
    /etc/ca-certificates /etc/gai.conf /etc/host.conf /etc/hosts /etc/nsswitch.conf /etc/pki/ca-trust
    /etc/pki/tls/certs /etc/resolv.conf /etc/services /etc/ssl/certs /etc/ssl/openssl.cnf
"""


class Policy(NamedTuple):
    read: list[str]
    write: list[str]
    hidden: list[str]  # not readable even below a `read` entry
    network: bool
    memory_mb: int
    scratch_mb: float  # also bounds any one file that it writes


def why_not() -> str | None:
    """Why this system cannot confine a process, or None if it can."""
    if sys.platform != "linux":
        return "confinement needs Linux"
    from . import linux

    return linux.why_not()


def shortcomings(network: bool) -> list[str]:
    """What a confined kernel cannot do on this machine, though it can on the newest Linux. Only the first call is slow.

    chmod: changes of a file's mode, owner or times succeed, but have no effect.
    multiprocessing: its locks fail, and with them its queues and pools.
    unix_sockets: it cannot connect to a Unix socket, even one of its own.
    signals: it cannot signal its subprocesses, so a timeout cannot end one.
    """
    if why_not():
        return []
    from . import linux

    return linux.shortcomings(network)


def confine(policy: dict[str, Any], scratch: Path, sockets: Path | None = None) -> None:
    """In a fresh single-threaded fork: give up everything but the policy and `scratch`, for good.

    `scratch` is made here, in a folder that belongs to this process alone.
    """
    from . import linux

    rules = Policy(**policy)
    scratch.mkdir(exist_ok=True)
    links = scratch.with_name("packages")
    os.environ.update(installation.environment(links))
    hidden = [*rules.hidden, *installation.activation_scripts()]
    readable = [*_FOR_THE_NETWORK.split() * rules.network, *rules.read]
    files, folders = [str(links)], list[str]()
    for path in {*_always_readable(), *map(os.path.realpath, readable)}:
        for part, is_whole in _without(path, hidden):
            (files if is_whole else folders).append(part)
    writable = [str(scratch), *rules.write]
    # One file can grow faster than any watch looks, so on a small disk it gets only a part of what is free.
    share = max(max(map(free_bytes, writable)) // 3, MB)
    system.lower_limit(resource.RLIMIT_FSIZE, min(int(rules.scratch_mb * MB), share))
    linux.confine(files, folders, writable, sockets, rules.network, rules.memory_mb * MB)
    os.chdir(scratch)
    confined_site.prune_path()
    os.environ["GIT_CONFIG_NOSYSTEM"] = "1"  # git gives up at a file of settings that it may not read
    os.environ.update(environment(str(scratch)))
    tempfile.tempdir = str(scratch)


def environment(home: str) -> dict[str, str]:
    """What a library should find as it loads in a confined process."""
    # On a large machine, a numerical library's buffers for a thread per core would fill the memory cap.
    threads = str(min(os.cpu_count() or 1, 4))
    pool = {"ARROW_DEFAULT_MEMORY_POOL": "system"}  # Arrow's own takes 1 GB of the cap for pandas' first string
    return {"HOME": home, "TMPDIR": home, "OMP_NUM_THREADS": threads, "OPENBLAS_NUM_THREADS": threads, **pool}


def preload() -> None:
    """In a template: do once what every fork would otherwise do."""
    if why_not() is None:
        shortcomings(network=False)
        _always_readable()
        _temp_folders()


@functools.cache
def _always_readable() -> set[str]:
    found = (*(Path(name).resolve() for name in _SYSTEM.split()), *installation.paths())
    return {str(path) for path in found if path.exists()}


@functools.cache
def _temp_folders() -> set[str]:
    return {os.path.realpath(tempfile.gettempdir()), os.path.realpath("/tmp")}


def _within(path: StrPath, folder: StrPath) -> bool:
    return f"{path}/".startswith(f"{str(folder).rstrip('/')}/")  # `is_relative_to` is twenty times slower


def make_policy(
    read: Sequence[Path],
    write: Sequence[Path],
    network: bool,
    memory_mb: int,
    scratch_mb: int,
    secret: Iterable[Path],
    code: Iterable[Path],
) -> Policy:
    """`secret` is what confined code must never read, and `code` what the host runs."""
    hidden = [path.resolve() for path in secret]
    guarded = [*hidden, *(path.resolve() for path in code), *(installation.paths() if write else ())]
    # Below these, a file is harmless; in them, it could replace a module or another runtime's socket.
    searched = [*(Path(path).resolve() for path in sys.path if path), *map(Path, _temp_folders())]
    for grant in (path.resolve() for path in write):
        covered = [path for path in (*guarded, *searched) if _within(path, grant)]
        if covered := covered or [path for path in guarded if _within(grant, path)]:
            raise ConfigError(
                f"agents.write = {grant} would let an agent change {covered[0]}; grant a folder of its own"
            )
    for grant in (*read, *write):
        if not grant.exists():
            raise ConfigError(f"{grant} is granted to agents, but does not exist")
    read_paths, write_paths = ([str(path.resolve()) for path in paths] for paths in (read, write))
    return Policy(read_paths, write_paths, list(map(str, hidden)), network, memory_mb, scratch_mb)


def _without(path: str, hidden: list[str]) -> Iterator[tuple[str, bool]]:
    """Landlock can only allow. So a folder that holds something hidden is allowed entry by entry."""
    if not any(_within(path, other) for other in hidden):
        yield from _parts(path, set(hidden), [*hidden, *_temp_folders()])


def _parts(path: str, hidden: set[str], sensitive: list[str]) -> Iterator[tuple[str, bool]]:
    parent, name = os.path.split(path)
    if path in hidden or (name.startswith("hostbridge-") and parent in _temp_folders()):
        return
    inside = os.path.join(path, "")
    if not (below := [other for other in sensitive if other == path or other.startswith(inside)]):
        yield path, True
    elif os.access(path, os.R_OK):
        yield path, False
        for entry in os.scandir(path):
            if not entry.is_symlink():
                yield from _parts(entry.path, hidden, below)
