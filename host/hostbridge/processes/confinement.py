"""What model-written code may touch when it runs as a real process. `linux.py` is what enforces it."""

import functools
import importlib.util
import os
import site
import sys
import sysconfig
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ..config import ConfigError

_SYSTEM = """
    /bin /lib /lib32 /lib64 /sbin /usr/bin /usr/lib /usr/lib32 /usr/lib64 /usr/libexec /usr/sbin /usr/share
    /usr/local/bin /usr/local/lib /usr/local/share /nix/store /var/cache/fontconfig
    /etc/alternatives /etc/fonts /etc/ld.so.cache /etc/localtime /etc/mime.types /etc/os-release /etc/timezone
    /proc/cpuinfo /proc/meminfo /proc/stat /sys/devices/system/cpu /sys/kernel/mm/transparent_hugepage
    /dev/random /dev/urandom
"""
_FOR_THE_NETWORK = """
    /etc/ca-certificates /etc/gai.conf /etc/host.conf /etc/hosts /etc/nsswitch.conf /etc/pki/ca-trust
    /etc/pki/tls/certs /etc/resolv.conf /etc/services /etc/ssl/certs /etc/ssl/openssl.cnf
"""
_OUR_PACKAGES = ("hostbridge", "hostbridge_kernel", "hostbridge_protocol")


class Policy(NamedTuple):
    read: list[str]
    write: list[str]
    hidden: list[str]  # not readable even below a `read` entry
    network: bool
    memory_mb: int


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
    """In a fresh single-threaded fork: give up everything but the policy and `scratch`, for good."""
    from . import linux

    rules = Policy(**policy)
    hidden = [Path(path) for path in rules.hidden]
    readable = [*_FOR_THE_NETWORK.split() * rules.network, *rules.read]
    files: list[str] = []
    folders: list[str] = []
    for path in {*_always_readable(), *(Path(path).resolve() for path in readable)}:
        for part, is_whole in _without(path, hidden):
            (files if is_whole else folders).append(str(part))
    scratch.mkdir(exist_ok=True)
    linux.confine(files, folders, [str(scratch), *rules.write], sockets, rules.network, rules.memory_mb << 20)
    os.chdir(scratch)
    # On a large machine, a numerical library's buffers for a thread per core would fill the memory cap.
    threads = str(min(os.cpu_count() or 1, 4))
    os.environ.update(HOME=str(scratch), TMPDIR=str(scratch), OMP_NUM_THREADS=threads, OPENBLAS_NUM_THREADS=threads)
    tempfile.tempdir = str(scratch)


def preload() -> None:
    """In a template: do once what every fork would otherwise do."""
    if why_not() is None:
        shortcomings(network=False)
        _always_readable()
        _temp_folders()


@functools.cache
def _always_readable() -> set[Path]:
    return {path for path in (*(Path(name).resolve() for name in _SYSTEM.split()), *installation()) if path.exists()}


@functools.cache
def _temp_folders() -> set[Path]:
    return {Path(tempfile.gettempdir()).resolve(), Path("/tmp").resolve()}


def _within(path: Path, folder: Path) -> bool:
    return f"{path}/".startswith(f"{str(folder).rstrip('/')}/")  # `is_relative_to` is twenty times slower


@functools.cache
def installation() -> set[Path]:
    """The Python installation. Not all of `sys.path`, which may name a project folder with its secrets."""
    found = {sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib", "scripts")}
    found.update(site.getsitepackages(), [site.getusersitepackages()] * bool(site.ENABLE_USER_SITE))
    for prefix in (sys.prefix, sys.base_prefix):
        found.update(os.path.join(prefix, name) for name in ("bin", "lib", "lib64", "pyvenv.cfg"))
    for name in _OUR_PACKAGES:
        if spec := importlib.util.find_spec(name):
            found.update(spec.submodule_search_locations or ())
    return {Path(path).resolve() for path in found}


def make_policy(
    read: Sequence[Path],
    write: Sequence[Path],
    network: bool,
    memory_mb: int,
    secret: Iterable[Path],
    code: Iterable[Path],
) -> Policy:
    """`secret` is what confined code must never read, and `code` what the host runs."""
    hidden = [path.resolve() for path in secret]
    guarded = [*hidden, *(path.resolve() for path in code), *installation()]
    # Below these, a file is harmless; in them, it could replace a module or another runtime's socket.
    searched = [*(Path(path).resolve() for path in sys.path if path), *_temp_folders()]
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
    return Policy(read_paths, write_paths, list(map(str, hidden)), network, memory_mb)


def _without(path: Path, hidden: list[Path]) -> Iterator[tuple[Path, bool]]:
    """Landlock can only allow. So a folder that holds something hidden is allowed entry by entry."""
    temps = _temp_folders()
    if any(_within(path, other) for other in hidden) or (path.parent in temps and path.name.startswith("hostbridge-")):
        return
    if not any(_within(other, path) for other in (*hidden, *temps)):
        yield path, True
    elif os.access(path, os.R_OK):
        yield path, False
        for entry in path.iterdir():
            if not entry.is_symlink():
                yield from _without(entry, hidden)
