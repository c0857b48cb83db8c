"""Runs a command beside a real Ray cluster of two nodes: `python ray_cluster.py COMMAND...`.

Everything happens in new user, network and PID namespaces, so nothing can leave the machine and nothing
outlives the command. HOSTBRIDGE_TEST_RAY holds the address, and HOSTBRIDGE_TEST_RAYLET the second node's pid.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

ADDRESS = "127.0.0.2:6399"
UNSHARE = ["unshare", "--user", "--map-root-user", "--net", "--pid", "--fork", "--mount-proc", "--kill-child"]


def is_possible():
    tools = shutil.which("unshare") and shutil.which("ip")
    return bool(tools) and subprocess.run([*UNSHARE, "true"], capture_output=True).returncode == 0


def raylets():
    return {process.pid for process in psutil.process_iter(["name"]) if process.info["name"] == "raylet"}


def inside(folder, command):
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    os.environ.update(
        RAY_USAGE_STATS_ENABLED="0", RAY_AUTH_MODE="disabled", RAY_TMPDIR=folder, HOSTBRIDGE_TEST_RAY=ADDRESS
    )
    os.environ.update(HOSTBRIDGE_TEST_NODES=folder)
    start = [str(Path(sys.executable).with_name("ray")), "start", "--num-cpus=1", "--object-store-memory=500000000"]
    start += ["--node-ip-address=127.0.0.2", "--disable-usage-stats"]
    for number, role in enumerate((["--head", "--port=6399", "--include-dashboard=false"], [f"--address={ADDRESS}"])):
        # Each node has a cache of its own, as another machine would.
        own = {
            "HOSTBRIDGE_CACHE": f"{folder}/cache{number}",
            "HOSTBRIDGE_HOME": f"{folder}/home{number}",
            "TMPDIR": folder,
        }
        before = raylets()
        subprocess.run([*start, *role], env=os.environ | own, check=True, stdout=subprocess.DEVNULL)
    (second,) = raylets() - before
    child = subprocess.Popen(command, env=os.environ | {"HOSTBRIDGE_TEST_RAYLET": str(second)})
    while (ended := os.wait())[0] != child.pid:  # as process 1, this one reaps for all
        pass
    return os.waitstatus_to_exitcode(ended[1])


if __name__ == "__main__":
    if os.getpid() == 1:
        sys.exit(inside(sys.argv[1], sys.argv[2:]))
    with tempfile.TemporaryDirectory(prefix="r", dir="/tmp") as folder:
        sys.exit(subprocess.run([*UNSHARE, sys.executable, __file__, folder, *sys.argv[1:]]).returncode)
