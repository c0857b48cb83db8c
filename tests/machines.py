"""Runs a command as on another kind of Linux machine: `python tests/machines.py MACHINE COMMAND ...`.

The kernel itself refuses what that machine would, to the command and all that it starts. Nothing outside is changed.
`test_machines.py` proves each condition from the inside.
"""

import ctypes
import errno
import os
import select
import shutil
import stat
import struct
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

VARIABLE = "HOSTBRIDGE_TEST_MACHINE"
NOBODY = 65534
CREATE_RULESET, ADD_RULE, RESTRICT_SELF = 444, 445, 446
NEW_USER, NEW_MOUNTS = 0x10000000, 0x00020000
ALLOW, ASK, FAIL = 0x7FFF0000, 0x7FC00000, 0x00050000
ROOT = Path(__file__).resolve().parents[1]

libc = ctypes.CDLL(None, use_errno=True)


def check(result):
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def install_filter(*rules):
    """A rule is an action, a system call's name, and maybe an argument's index with a flag that it must have."""
    library = ctypes.CDLL("libseccomp.so.2")
    library.seccomp_init.restype = ctypes.c_void_p
    context = ctypes.c_void_p(library.seccomp_init(ALLOW))
    for action, name, *flags in rules:
        tests = b"".join(struct.pack("=IIQQ", index, 7, flag, flag) for index, flag in flags)  # 7: masked equality
        number = library.seccomp_syscall_resolve_name(name.encode())
        check(library.seccomp_rule_add_array(context, action, number, len(flags), tests))
    check(library.seccomp_load(context))
    return library.seccomp_notify_fd(context)


def docker(work):
    """Its default profile allows no namespace and no mount."""
    refused = [(FAIL | errno.EPERM, name) for name in ("unshare", "setns", "mount")]
    install_filter(*refused, (FAIL | errno.EPERM, "clone", (0, NEW_USER)), (FAIL | errno.ENOSYS, "clone3"))


def ubuntu(work):
    """24.04: Landlock has ABI 4, and a process may enter a user namespace but not write its id maps."""
    write_and_move = 1 << 1 | 1 << 13
    ruleset = check(libc.syscall(CREATE_RULESET, struct.pack("Q", write_and_move), ctypes.c_size_t(8), 0))
    for folder in Path("/").iterdir():
        if folder.is_dir() and folder.name != "proc":
            rule = struct.pack("=Qi", write_and_move, os.open(folder, os.O_PATH))
            check(libc.syscall(ADD_RULE, ruleset, 1, rule, 0))
    listener = install_filter((ASK, "landlock_create_ruleset", (2, 1)))  # the flag that asks for the version
    check(libc.syscall(RESTRICT_SELF, ruleset, 0))
    threading.Thread(target=answer_always, args=(listener, 4), daemon=True).start()


def answer_always(listener, value):
    receive, send = ctypes.c_ulong(0xC0502100), ctypes.c_ulong(0xC0182101)  # SECCOMP_IOCTL_NOTIF_*
    while select.select([listener], [], []):
        request = ctypes.create_string_buffer(80)
        if libc.ioctl(listener, receive, request) == 0:
            libc.ioctl(listener, send, request.raw[:8] + struct.pack("qiI", value, 0, 0))


def no_landlock(work):
    install_filter((FAIL | errno.ENOSYS, "landlock_create_ruleset"))


def not_root(work):
    """Nobody, with a home and a copy of the guest, in a private view where Python and the project can be reached."""
    if os.geteuid():
        return
    cache = Path(os.environ.get("HOSTBRIDGE_CACHE") or ROOT / ".pytest_cache/d/guest")
    if cache.exists():
        shutil.copytree(cache, work / "cache")
    for path in (work, *work.rglob("*")):
        os.chown(path, NOBODY, NOBODY)
    check(libc.unshare(NEW_MOUNTS))
    mount("none", "/", flags=0x4000 | 0x40000)  # private, recursively, so that no mount below is seen outside
    needed = sorted({ROOT, *(Path(prefix).resolve() for prefix in (sys.prefix, sys.base_prefix))})
    for folder, fd in [(folder, os.open(folder, os.O_PATH)) for folder in needed]:
        for closed in (parent for parent in reversed(folder.parents) if parent.exists()):
            if not closed.stat().st_mode & stat.S_IXOTH:
                mount("tmpfs", closed, "tmpfs")
        if not folder.exists():
            folder.mkdir(parents=True)
            mount(f"/proc/self/fd/{fd}", folder, flags=0x1000 | 0x4000)  # bind, recursively
    os.environ.update(HOME=str(work), USER="nobody", LOGNAME="nobody", HOSTBRIDGE_CACHE=str(work / "cache"))
    os.environ["PYTEST_ADDOPTS"] = f"-o cache_dir={work}/pytest --basetemp={work}/tmp"
    os.setgroups([])
    os.setgid(NOBODY)
    os.setuid(NOBODY)


def mount(source, target, kind="", flags=0):
    check(libc.mount(os.fsencode(source), os.fsencode(target), kind.encode(), ctypes.c_ulong(flags), None))


MACHINES = {"docker": docker, "ubuntu-24.04": ubuntu, "no-landlock": no_landlock, "not-root": not_root}

if __name__ == "__main__":
    machine, *command = sys.argv[1:]
    with tempfile.TemporaryDirectory(dir="/tmp") as work:
        MACHINES[machine](Path(work))
        sys.exit(subprocess.run(command, env={**os.environ, VARIABLE: machine}).returncode)
