"""An interpreter's cells as a notebook that runs, written as they end."""

import contextlib
import json
import os
from pathlib import Path
from typing import Any

import nbformat
from nbformat import v4

from ..config import ConfigError
from ..records.cells import Cell
from ..store.blobs import each_text
from ..util.files import PRIVATE, write_whole
from ..util.secrets import redact
from .export import KERNELSPEC, harmless, quotation

_HEADING = "An agent wrote these cells in a confined interpreter. Here they run unconfined, so read them first."


class Journal:
    """It adds to the file as that is on disk, so an earlier day's work and a person's edits stay."""

    def __init__(self, file: Path) -> None:
        self.problem: str | None = None  # why the file lacks the last cells
        self._file = file
        self._stamps: tuple[int, int] | None = None  # of the file as it was last read or written
        self._cells: list[str] = []  # as JSON, so that a long notebook is not encoded again for each cell
        self._rest: dict[str, Any] = {}
        self._unwritten: list[Any] = []
        self._read()
        self._must_reset = len(self._cells) > 1
        if not os.access(file.absolute().parent, os.W_OK):
            raise ConfigError(f"cannot write the notebook {file}: its folder is missing or read-only")

    def reset(self) -> None:
        self._must_reset = True

    def add(self, code: str, cell: Cell) -> None:
        if self._must_reset:
            self._unwritten.append(v4.new_code_cell("%reset -f"))
        if cell.status in ("ok", "error"):
            outputs = nbformat.from_dict(each_text(list(map(harmless, cell.outputs)), redact))
            may_fail = {"tags": ["raises-exception"]} if cell.status == "error" or cell.finished else {}
            self._unwritten.append(v4.new_code_cell(redact(code), outputs=outputs, metadata=may_fail))
        else:  # it might never end, or end the kernel
            self._unwritten.append(quotation(f"A cell that did not end ({cell.status})", redact(code)))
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
        document = v4.new_notebook(cells=[v4.new_markdown_cell(_HEADING)], metadata={"kernelspec": KERNELSPEC})
        try:
            if self._stat() and (text := self._file.read_text("utf-8-sig")).strip():
                document = v4.upgrade(nbformat.reads(text, 4))
        except Exception as error:
            raise ConfigError(f"{self._file} is not a notebook ({error}); choose another file") from None
        self._cells, self._rest = [json.dumps(cell, indent=1) for cell in document.pop("cells")], document
