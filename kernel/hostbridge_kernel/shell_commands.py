"""`!command`, `%%bash` and `%%sh` in an agent's kernel.

IPython's `!` needs a pseudo-terminal, which confinement denies, and its `%%bash` waits for every background job
that holds the script's output.
"""

import codecs
import contextlib
import os
import selectors
import shutil
import subprocess
import sys
import threading
from collections.abc import Callable
from functools import partial
from typing import IO, Any

_POLL_S = 0.02
_CHUNK = 1 << 20  # more than a pipe holds


def install(shell: Any) -> None:
    def system(command: str) -> None:
        shell.user_ns["_exit_code"] = _run("bash" if shutil.which("bash") else "sh", shell.var_expand(command, depth=1))

    def script(program: str, line: str, cell: str) -> Any:
        if line.strip():  # with options such as --bg or --out
            return shell.run_cell_magic("script", f"{program} {line}", cell)
        if status := _run(program, cell):
            raise subprocess.CalledProcessError(status, program)
        return None

    shell.system = system
    # Without these two, which would replace ours when IPython comes to load its own.
    shell.config.ScriptMagics.script_magics = ["perl", "ruby", "python", "python2", "python3", "pypy"]
    for program in ("bash", "sh"):
        shell.register_magic_function(partial(script, program), "cell", program)


def _run(program: str, source: str) -> int:
    pipe = subprocess.PIPE
    process = subprocess.Popen([program, "-c", source], stdin=subprocess.DEVNULL, stdout=pipe, stderr=pipe)
    assert process.stdout and process.stderr
    with selectors.DefaultSelector() as selector:
        for output, stream in ((process.stdout, sys.stdout), (process.stderr, sys.stderr)):
            selector.register(output, selectors.EVENT_READ, _relay(stream))
        try:
            ended = False
            while selector.get_map() and not ended:
                ended = process.poll() is not None  # then one more read takes all that it wrote
                for key, _ in selector.select(0 if ended else _POLL_S):
                    key.data(data := os.read(key.fd, _CHUNK))
                    if not data:
                        selector.unregister(key.fileobj)
            return process.wait()
        finally:
            for output in (process.stdout, process.stderr):
                threading.Thread(target=_discard, args=(output,), daemon=True).start()


def _relay(stream: IO[str]) -> Callable[[bytes], object]:
    decode = codecs.getincrementaldecoder("utf-8")("replace").decode
    return lambda data: stream.write(decode(data, not data))


def _discard(output: IO[bytes]) -> None:
    """A background job would block on a full pipe, and die of a closed one."""
    with output, contextlib.suppress(OSError):
        while os.read(output.fileno(), _CHUNK):
            pass
