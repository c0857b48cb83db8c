"""Confinement on Linux. Landlock bounds files and signals; seccomp takes away what Landlock cannot."""

import contextlib
import ctypes
import errno
import functools
import os
import resource
import socket
import stat
import struct
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from . import namespaces, system
from .namespaces import check
from .system import libc

# These numbers are the same on every architecture.
_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_OLDEST_ABI = 3  # Linux 6.2; before it, Landlock lets any file be truncated
_SCOPES_ABI = 6
_UNIX_PATHS_ABI = 9

_EXECUTE, _WRITE_FILE, _READ_FILE, _READ_DIR = 1, 2, 4, 8
_MAKE_SOCKET, _TRUNCATE, _RESOLVE_UNIX = 1 << 9, 1 << 14, 1 << 16
_MAKE_DEVICES = 1 << 6 | 1 << 11
_READ = _EXECUTE | _READ_FILE | _READ_DIR
_ALL = (1 << 15) - 1
_ON_FILES = _EXECUTE | _WRITE_FILE | _READ_FILE | _TRUNCATE
_ABSTRACT_SOCKETS_AND_SIGNALS = 3

_ALLOW, _ERRNO = 0x7FFF0000, 0x00050000
_NOT_EQUAL, _EQUAL, _AT_LEAST, _MASKED_EQUAL = 1, 4, 5, 7
_ALWAYS_DENIED = """
    setsid setpgid unshare setns mount_setattr ptrace process_vm_readv process_vm_writev pidfd_getfd bpf
    perf_event_open userfaultfd io_uring_setup io_uring_enter io_uring_register keyctl add_key request_key
    shmget shmat shmctl msgget msgsnd msgrcv msgctl semget semop semtimedop semctl mq_open mq_unlink syslog
    ioprio_set migrate_pages move_pages memfd_create memfd_secret
"""
_MODES_AND_OWNERS = "chmod fchmod fchmodat fchmodat2 chown fchown lchown fchownat"
_ATTRIBUTES = "setxattr lsetxattr fsetxattr setxattrat removexattr lremovexattr fremovexattr removexattrat file_setattr"
_METADATA_EVENTS = frozenset({"os.chmod", "os.chown", "os.utime"})
_NEWER_THAN_LIBSECCOMP = {"fchmodat2": 452, "setxattrat": 463, "removexattrat": 466, "file_setattr": 469}
_SIGNALS = "tkill rt_sigqueueinfo rt_tgsigqueueinfo pidfd_send_signal"


def landlock_abi() -> int:
    return max(0, int(libc.syscall(_CREATE_RULESET, None, ctypes.c_size_t(0), 1)))


@functools.cache
def _libseccomp() -> ctypes.CDLL:
    library = ctypes.CDLL("libseccomp.so.2")
    library.seccomp_init.restype = ctypes.c_void_p
    return library


def why_not() -> str | None:
    if landlock_abi() < _OLDEST_ABI:
        return "confinement needs Linux 6.2 or later with Landlock switched on"
    try:
        _libseccomp()
    except OSError:
        return "confinement needs libseccomp; install your system's libseccomp2 package"
    return None


@functools.cache
def has_namespaces() -> bool:
    """Tried in a process of its own: Ubuntu lets one enter a user namespace, where it is then nobody for good."""
    trial = [sys.executable, "-I", "-S", namespaces.__file__]
    return subprocess.run(trial, stdin=subprocess.DEVNULL, capture_output=True).returncode == 0


def shortcomings(network: bool) -> list[str]:
    abi = landlock_abi()
    lacks = {
        "chmod": not has_namespaces(),
        "multiprocessing": not has_namespaces(),
        "unix_sockets": abi < _UNIX_PATHS_ABI and not network,
        "signals": abi < _SCOPES_ABI,
    }
    return [key for key, lacking in lacks.items() if lacking]


def confine(
    read: Sequence[str],
    list_only: Sequence[str],
    write: Sequence[str],
    sockets: Path | None,
    network: bool,
    memory: int,
) -> None:
    abi = landlock_abi()
    _libseccomp()
    read_only_mounts = _enter_namespaces([*write, *([str(sockets)] if sockets else [])])
    rules = dict.fromkeys(list_only, _READ_DIR) | dict.fromkeys([*read, "/proc/self"], _READ)
    rules |= dict.fromkeys([*write, *["/dev/shm"] * read_only_mounts], _ALL & ~_MAKE_DEVICES)
    rules |= dict.fromkeys(["/dev/null", "/dev/zero"], _READ_FILE | _WRITE_FILE | _TRUNCATE)
    if sockets:
        # It can bind its sockets there but not replace them, so the host never connects to anything else.
        rules[str(sockets)] = _READ | _MAKE_SOCKET
    system.lower_limit(resource.RLIMIT_DATA, memory)
    system.lower_limit(resource.RLIMIT_CORE, 0)
    check(libc.prctl(38, 1, 0, 0, 0))  # PR_SET_NO_NEW_PRIVS
    _landlock(abi, rules)
    check(libc.capset(struct.pack("Ii", 0x20080522, 0), bytes(24)))  # root keeps none of its powers
    _seccomp(abi, network, read_only_mounts)
    if not read_only_mounts:
        _report_futile_changes(write)
    system.die_with_parent()  # a change of credentials clears this


def _enter_namespaces(writable: list[str]) -> bool:
    if not has_namespaces():
        return False
    try:
        namespaces.enter(writable)
    except OSError as error:
        if error.errno != errno.ENOSPC:  # the system's quota of namespaces is used up, and nothing has changed
            raise
        return False
    return True


def _report_futile_changes(writable: Sequence[str]) -> None:
    """The filter ignores a change of mode, owner or times anywhere. Python code still gets the errors that are due."""
    folders = tuple(os.path.join(os.path.realpath(folder), "") for folder in writable)

    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        if event in _METADATA_EVENTS and not isinstance(arguments[0], int) and arguments[-1] in (None, -1):
            path = os.fsdecode(arguments[0])
            os.lstat(path)
            place = os.path.dirname(path) if os.path.islink(path) else path
            if not os.path.join(os.path.realpath(place), "").startswith(folders):
                raise PermissionError(errno.EPERM, os.strerror(errno.EPERM), path)

    sys.addaudithook(audit)


def _landlock(abi: int, rules: dict[str, int]) -> None:
    handled = _ALL | (_RESOLVE_UNIX if abi >= _UNIX_PATHS_ABI else 0)
    attributes = struct.pack("3Q", handled, 0, _ABSTRACT_SOCKETS_AND_SIGNALS if abi >= _SCOPES_ABI else 0)
    ruleset = check(libc.syscall(_CREATE_RULESET, attributes, ctypes.c_size_t(len(attributes)), 0))
    for path, access in rules.items():
        with contextlib.suppress(FileNotFoundError, NotADirectoryError, PermissionError):
            fd = os.open(path, os.O_PATH)
            allowed = access if stat.S_ISDIR(os.fstat(fd).st_mode) else access & _ON_FILES
            if allowed:
                check(libc.syscall(_ADD_RULE, ruleset, 1, struct.pack("=Qi", allowed, fd), 0))
            os.close(fd)
    check(libc.syscall(_RESTRICT_SELF, ruleset, 0))
    os.close(ruleset)


def _seccomp(abi: int, network: bool, read_only_mounts: bool) -> None:
    library = _libseccomp()
    context = ctypes.c_void_p(library.seccomp_init(_ALLOW))

    def deny(names: str, *conditions: tuple[int, int, int, int], code: int = errno.EPERM) -> None:
        tests = b"".join(struct.pack("=IIQQ", *condition) for condition in conditions)
        for name in names.split():
            number = _NEWER_THAN_LIBSECCOMP.get(name) or library.seccomp_syscall_resolve_name(name.encode())
            # A negative number is a call that this architecture does not have.
            if number >= 0 and library.seccomp_rule_add_array(context, _ERRNO | code, number, len(conditions), tests):
                raise OSError(f"cannot add the seccomp rule for {name}")

    def equals(argument: int, value: int, mask: int = 0xFFFFFFFF) -> tuple[int, int, int, int]:
        return argument, _MASKED_EQUAL, mask, value

    deny(_ALWAYS_DENIED)
    deny("prlimit64", (0, _NOT_EQUAL, 0, 0))
    deny("setpriority", (1, _NOT_EQUAL, 0, 0))
    deny("setpriority", equals(0, os.PRIO_USER))
    families = {socket.AF_UNIX, *([socket.AF_INET, socket.AF_INET6, socket.AF_NETLINK] if network else [])}
    deny("socket", (0, _AT_LEAST, socket.AF_NETLINK + 1, 0))
    for family in set(range(socket.AF_NETLINK + 1)) - families:
        # libzmq lists the interfaces over netlink, and aborts if that fails in any other way than this.
        deny(
            "socket",
            (0, _EQUAL, family, 0),
            code=errno.EOPNOTSUPP if family == socket.AF_NETLINK else errno.EPERM,
        )
    if not read_only_mounts:
        # Nothing here can tell the scratch folder from the rest. Copying and unpacking set modes and times in
        # passing, so those calls succeed and do nothing, as on a file system that keeps neither.
        deny(_MODES_AND_OWNERS, code=0)
        path, times = 1, 2
        deny("utimensat", (path, _EQUAL, 0, 0), code=0)
        deny("utimensat", (path, _NOT_EQUAL, 0, 0), (times, _NOT_EQUAL, 0, 0), code=0)
        # `Path.touch` takes the success of this form to mean that the file exists.
        deny("utimensat", (path, _NOT_EQUAL, 0, 0), (times, _EQUAL, 0, 0))
        deny("utime utimes futimesat")
        deny(_ATTRIBUTES, code=errno.EOPNOTSUPP)
    if abi < _UNIX_PATHS_ABI:
        # Landlock cannot tell one Unix socket from another here, so the process may connect to none.
        for kind in (socket.SOCK_DGRAM, socket.SOCK_RAW):
            deny("socket socketpair", equals(0, socket.AF_UNIX), equals(1, kind, 0xF))
        deny("" if network else "connect")
    if abi < _SCOPES_ABI:
        deny(_SIGNALS)
        deny("kill tgkill", (0, _NOT_EQUAL, os.getpid(), 0))
    if library.seccomp_load(context):
        raise OSError("cannot load the seccomp filter")
    library.seccomp_release(context)
