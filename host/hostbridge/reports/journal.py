"""An interpreter's cells as a notebook that runs, written as they end."""

import contextlib
import json
import os
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import nbformat
from nbformat import v4

from ..config import ConfigError
from ..records.cells import Cell
from ..store.blobs import each_text
from ..util.files import PRIVATE, write_whole
from ..util.secrets import redact_known
from .runnable import KERNELSPEC, harmless, runnable

_HEADING = "An agent wrote these cells in a confined interpreter. Here they run unconfined, so read them first."
_NEW_RUNTIME = """%reset -f
import os, shutil, tempfile

# A new working folder, with copies of the files.
os.chdir(tempfile.mkdtemp())
for name, source in {sources!r}.items():
    os.makedirs(os.path.dirname(name) or ".", exist_ok=True)
    shutil.copyfile(source, name)"""


class Journal:
    """It adds to the file as that is on disk, so an earlier day's work and a person's edits stay."""

    def __init__(self, file: Path, sources: Mapping[str, Path], config_files: Sequence[Path]) -> None:
        self._beginning = _NEW_RUNTIME.format(sources={name: str(path) for name, path in sources.items()})
        command = shlex.join(["hostbridge", "run", file.name, *(f"--config={one}" for one in config_files[:1])])
        self._heading = f"{_HEADING}\n\n    {command}"
        self.problem: str | None = None  # why the file lacks the last cells
        self._file = file
        self._stamps: tuple[int, int] | None = None  # of the file as it was last read or written
        self._cells: list[str] = []  # as JSON, so that a long notebook is not encoded again for each cell
        self._rest: dict[str, Any] = {}
        self._unwritten: list[Any] = []
        self._read()
        self._must_reset = True
        if not os.access(file.absolute().parent, os.W_OK):
            raise ConfigError(f"cannot write the notebook {file}: its folder is missing or read-only")

    def reset(self) -> None:
        self._must_reset = True

    def add(self, code: str, cell: Cell) -> None:
        if self._must_reset:
            self._unwritten.append(v4.new_code_cell(self._beginning))
        outputs = nbformat.from_dict(each_text(list(map(harmless, cell.outputs)), redact_known))
        source, metadata = runnable(code, cell)
        self._unwritten.append(v4.new_code_cell(redact_known(source), outputs=outputs, metadata=metadata))
        self._must_reset = cell.lost_state
        try:
            if self._stamps is None or self._stamps != self._stat():
                self._read()
            cells = [*self._cells, *(json.dumps(one, indent=1) for one in self._unwritten)]
            text = '{"cells": [\n' + ",\n".join(cells) + "\n]," + json.dumps(self._rest, indent=1)[1:] + "\n"
            write_whole(self._file, text, None if self._file.exists() else PRIVATE)
        except (OSError, ConfigError) as error:
            self.problem = f"The notebook is not up to date: {error}"
        else:
            self.problem, self._unwritten, self._cells, self._stamps = None, [], cells, self._stat()

    def _stat(self) -> tuple[int, int] | None:
        with contextlib.suppress(FileNotFoundError):
            return (status := self._file.stat()).st_mtime_ns, status.st_size
        return None

    def _read(self) -> None:
        document = v4.new_notebook(cells=[v4.new_markdown_cell(self._heading)], metadata={"kernelspec": KERNELSPEC})
        try:
            if self._stat() and (text := self._file.read_text("utf-8-sig")).strip():
                document = v4.upgrade(nbformat.reads(text, 4))
        except Exception as error:
            raise ConfigError(f"{self._file} is not a notebook ({error}); choose another file") from None
        self._cells, self._rest = [json.dumps(cell, indent=1) for cell in document.pop("cells")], document
