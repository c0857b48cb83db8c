"""Makes the images that a guest with packages starts from: its memory, once it has imported them.

Each attempt is a process, `python -m hostbridge.sandbox.wasm.preimport FOLDER IMAGE MODULE ...`, since an import may
never end. It prints a line of JSON for each module. With no IMAGE it is a trial, which also watches what they do.
"""

import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NoReturn

from hostbridge_protocol import packets, values
from hostbridge_protocol.text import clip, plain

from . import artifact
from .engine import THREAD_STACK_BYTES
from .immortal import make_immortal
from .machine import Instance, Machine

_SLOW_S, _LONGEST_S = 5, 120
_MEMORY_BYTES = 2 << 30
_CALL = '__import__("hostbridge_guest.packaged.imports", fromlist=["load"]).{}'


def make_images(folder: Path, modules: Sequence[str], report: Callable[[str], None]) -> None:
    """A module that cannot be in an image is left out, with a reason. A Run can still import it."""
    modules = list(modules)
    while modules:
        for image in ("", *artifact.IMAGES.values()):
            outcomes = _attempt(folder, image, modules)
            if problem := outcomes[-1].get("problem"):
                name = modules.pop(len(outcomes) - 1)
                report(f"sandbox.packages: {name} is left for each Run to import, since its import {problem}")
                break
        else:
            for name, outcome in zip(modules, outcomes, strict=True):
                if printed := outcome["printed"]:
                    report(f"sandbox.packages: importing {name} printed {printed!r}, which no Run will see")
                if outcome["seconds"] > _SLOW_S:
                    report(f"sandbox.packages: importing {name} took {outcome['seconds']:.0f} s, which no Run will pay")
            return
    for image in artifact.IMAGES.values():
        (folder / image).unlink(missing_ok=True)


def _attempt(folder: Path, image: str, modules: list[str]) -> list[dict[str, Any]]:
    """An outcome for each module, up to the first that has a problem."""
    with tempfile.TemporaryDirectory(dir=folder.parent) as work:
        command = [sys.executable, "-P", "-m", __name__, str(folder), image, *modules]
        process = subprocess.run(command, capture_output=True, text=True, env={**os.environ, "TMPDIR": work})
    outcomes = [json.loads(line) for line in process.stdout.splitlines()]
    if process.returncode == 0:
        return outcomes
    if len(outcomes) == len(modules):
        raise RuntimeError(f"cannot make the image of sandbox.packages:\n{process.stderr}")
    late = process.returncode == -signal.SIGALRM
    return [*outcomes, {"problem": f"takes more than {_LONGEST_S} s" if late else "crashes the guest"}]


class _Importer:
    def __init__(self, folder: Path, image: str) -> None:
        self._image = folder / image if image else None
        mounts = ["/tmp"] if image == artifact.IMAGES[False] else ["/tmp", "/workspace"]
        self._folders = {name: tempfile.mkdtemp() for name in mounts}
        # The guest writes to this process's own output.
        self._outcomes, sys.stderr = os.fdopen(os.dup(1), "w"), os.fdopen(os.dup(2), "w")
        self._printed = Path(tempfile.gettempdir(), "printed")
        with self._printed.open("ab") as file:
            for fd in (1, 2):
                os.dup2(file.fileno(), fd)
        machine = Machine(folder)
        machine.send, machine.receive = lambda packet: self._give_up("calls the host"), _sleep
        self._guest = Instance(machine, _MEMORY_BYTES, self._folders)
        self._guest.warm(mounts[-1])
        self._usual = _descriptors()

    def load(self, name: str) -> None:
        began = time.monotonic()
        signal.alarm(_LONGEST_S)
        if error := self._call(f"load({name!r}, {self._image is None})"):
            known = error["type"] == "NotRepeatableError"
            message = clip(" ".join(plain(error["message"]).split()), 500)
            self._give_up(message if known else f"fails with {error['type']}: {message}")
        signal.alarm(0)
        # An image holds memory only.
        if _descriptors() - self._usual or any(map(os.listdir, self._folders.values())):
            self._give_up("makes a file, or leaves one open")
        printed = clip(self._printed.read_text(errors="replace").strip(), 200)
        os.truncate(self._printed, 0)
        print(json.dumps({"printed": printed, "seconds": time.monotonic() - began}), file=self._outcomes, flush=True)

    def save(self) -> None:
        if self._image:
            if error := self._call("finish('/tmp/census')"):
                raise RuntimeError(f"{error['type']}: {error['message']}")
            if _descriptors() - self._usual:
                raise RuntimeError("the first use of a package left a file open")
            contents = bytearray(self._guest.to_image())
            make_immortal(contents, Path(self._folders["/tmp"], "census").read_bytes())
            self._image.write_bytes(contents)

    def _call(self, call: str) -> Any:
        request = values.pack({"mode": "setup", "code": _CALL.format(call)})
        returned = self._guest.execute(packets.encode(packets.EXECUTE, packets.KEEP, *request))
        return values.unpack(packets.decode(returned).text).get("error")

    def _give_up(self, problem: str) -> NoReturn:
        print(json.dumps({"problem": problem}), file=self._outcomes, flush=True)
        os._exit(0)


def _sleep(seconds: float) -> bytes:
    time.sleep(seconds if seconds >= 0 else _LONGEST_S)
    return b""


def _descriptors() -> set[str]:
    """Of files and folders. wasmtime has others, which it opens when it first needs them."""
    paths = (f"/proc/self/fd/{fd}" for fd in os.listdir("/proc/self/fd"))
    return {path for path in paths if os.path.isfile(path) or os.path.isdir(path)}


def _main(folder: str, image: str, *modules: str) -> None:
    importer = _Importer(Path(folder), image)
    for name in modules:
        importer.load(name)
    importer.save()


if __name__ == "__main__":
    threading.stack_size(THREAD_STACK_BYTES)
    with ThreadPoolExecutor(1) as thread:
        thread.submit(_main, *sys.argv[1:]).result()
