"""Under `machines.py`: the condition really holds, and the product is as capable there as the docs say."""

import os
import subprocess
import sys

import pytest

import machines
from hostbridge.processes import confinement
from support import cli

MACHINE = os.environ.get(machines.VARIABLE)
pytestmark = pytest.mark.skipif(MACHINE is None, reason="runs under tests/machines.py")

ENTER_A_NAMESPACE = f"""
import ctypes, os
uid = os.geteuid()
if ctypes.CDLL(None).unshare({machines.NEW_USER}):
    raise SystemExit(print("no namespace"))
try:
    os.write(os.open("/proc/self/uid_map", os.O_WRONLY), b"%d %d 1" % (uid, uid))
except PermissionError:
    print("no map")
"""


def only_on(*names):
    return pytest.mark.skipif(MACHINE not in names, reason=f"for {', '.join(names)}")


def obstacle():
    return subprocess.check_output([sys.executable, "-c", ENTER_A_NAMESPACE], text=True).strip()


def landlock_version():
    return machines.libc.syscall(machines.CREATE_RULESET, None, None, 1)


@only_on("docker")
def test_no_user_namespace_can_be_entered():
    assert obstacle() == "no namespace"
    assert confinement.shortcomings(network=False)[:2] == ["chmod", "multiprocessing"]


@only_on("ubuntu-24.04")
def test_a_user_namespace_gets_no_id_map_and_landlock_has_abi_4():
    assert obstacle() == "no map"
    assert landlock_version() == 4
    assert confinement.shortcomings(network=False) == ["chmod", "multiprocessing", "unix_sockets", "signals"]


@only_on("no-landlock")
def test_there_is_no_landlock():
    assert landlock_version() == -1
    assert "Landlock" in confinement.why_not()


@only_on("not-root")
def test_the_user_has_none_of_roots_powers():
    assert 0 not in os.getresuid()
    with pytest.raises(PermissionError):
        os.setuid(0)


@pytest.mark.slow
async def test_doctor_passes_with_the_best_runtime_that_there_is(guest):
    code, out, _ = await cli("doctor")
    assert code == 0, out
    assert f"the {'sandbox' if MACHINE == 'no-landlock' else 'kernel'} runtime starts" in out
