"""Gives the notebook of an exported agent what that agent had: its data, an empty working folder, and `finish`."""

import functools
import os
import sys
import tempfile
from pathlib import Path
from typing import Any, NoReturn, cast

from IPython.core.getipython import get_ipython
from IPython.display import display

from hostbridge_protocol import contexts
from hostbridge_protocol.client import CellApi, Finished

from .agent import allow_nested_loops


class Exported:
    """`answer` is the last value that `finish` was given."""

    def __init__(self) -> None:
        self.answer: Any = None
        self._shell = cast(Any, get_ipython())
        self._api: CellApi | None = getattr(self._shell.kernel, "api", None)  # a stock kernel has no `rlm` or `host`
        self._beside = self._data = Path.cwd()
        self._finished = False
        show = self._shell.showtraceback

        def show_unless_finished(*arguments: Any, **options: Any) -> None:
            if not ((error := sys.exception()) and Finished.within(error)):
                show(*arguments, **options)

        self._shell.showtraceback = show_unless_finished
        self._shell.events.register("post_run_cell", self._after_cell)
        allow_nested_loops()

    def begin(self, data: str, context: str | None = None) -> None:
        """`data` is the export's folder of that name, from the notebook's own."""
        self._data = self._beside / data
        given = {"finish": self.finish, "context": context and self.load(context)}
        self._shell.user_ns.update(given)
        if self._api:
            self._api.given.update(given)
        os.chdir(tempfile.mkdtemp(prefix="exported-"))

    def load(self, handle: str) -> Any:
        """A new copy of a value that the agent was sent."""
        kind = cast(contexts.Kind, handle.partition("-")[0])
        if kind == "dataframe":
            raise ValueError("version 0.1 stored this DataFrame as a pickle, which is not safe to read")
        if not (file := self._data / handle).is_file():
            raise FileNotFoundError(f"{file} is missing; keep the export's folders together, and start in this one's")
        return contexts.decode(kind, bytearray(file.read_bytes()))

    def finish(self, value: Any = None) -> NoReturn:
        """Show the answer, and end the cell."""
        if not self._finished:
            self.answer, self._finished = value, True
            display(value)
        raise Finished

    def _after_cell(self, result: Any) -> None:
        self._finished = False
        if result and result.error_in_exec and Finished.within(result.error_in_exec):
            result.error_in_exec = None
        if result and self._api:
            self._api.restore_names(self._shell.user_ns, result.info.raw_cell)


_of_this_kernel = functools.cache(Exported)


def begin(data: str, context: str | None = None) -> Exported:
    """Bind `context` and `finish`, and move to a new working folder. Calling it again starts over."""
    (exported := _of_this_kernel()).begin(data, context)
    return exported
