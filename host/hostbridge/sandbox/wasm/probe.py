"""Finds out whether a package works without its native extensions: `python -I -S probe.py`, with JSON on stdin.

`site` is a folder that holds the package as a guest would have it. The output is the extension that it cannot do
without, if there is one. This runs with nothing on its path but that folder and the standard library.
"""

import importlib
import json
import os
import sys


class _Recorder:
    """A finder that finds nothing, and notes the last extension that was asked for."""

    def __init__(self, extensions: list[str]) -> None:
        self._extensions = extensions
        self._missed = ""

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if name in self._extensions:
            self._missed = name

    def needed_by(self, name: str) -> str:
        self._missed = ""
        try:
            importlib.import_module(name)
        except BaseException:
            return self._missed
        return ""


def main(site: str, extensions: list[str], tops: list[str], parts: list[str]) -> str:
    sys.path.append(site)
    sys.meta_path.insert(0, recorder := _Recorder(extensions))
    needs = [recorder.needed_by(module) for module in tops]
    if needs and all(needs):
        return needs[0]
    # Some, such as Pillow and lxml, import as an empty shell around their submodules.
    needs = [need for module in parts if (need := recorder.needed_by(module))]
    return max(needs, key=needs.count) if len(needs) * 2 > len(parts) else ""


if __name__ == "__main__":
    answer = os.dup(1)
    os.dup2(2, 1)  # a package may print as it is imported
    os.write(answer, main(**json.load(sys.stdin)).encode())
    os._exit(0)
