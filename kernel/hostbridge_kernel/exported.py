"""Gives an exported notebook what its agent had: data, skills, answers, an empty working folder, and `finish`."""

import copy
import functools
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn, cast

from IPython.core.getipython import get_ipython
from IPython.display import display

from hostbridge_protocol import contexts
from hostbridge_protocol.client import CellApi, Finished
from hostbridge_protocol.client.skills import COPIES
from hostbridge_protocol.data import reading

from .agent import allow_nested_loops
from .replaying import Replaying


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

    def begin(self, data: str, context: str | None, replies: str | None, skills: Sequence[dict[str, Any]]) -> None:
        self._data, api = self._beside / data, self._api
        given = {"finish": self.finish, "context": context and self.load(context)}
        os.chdir(tempfile.mkdtemp(prefix="exported-"))
        if api:
            given["rlm"] = rlm = api.names["rlm"]
            if replies:
                given["rlm"] = rlm = Replaying(api.client, self.load(replies), self._received)
                vars(rlm).update(api.names | {"rlm": rlm})
            sys.modules["rlm"] = rlm
            api.given.update(given)
            if skills:
                self._install(api, skills)
        self._shell.user_ns.update(given)

    def load(self, handle: str) -> Any:
        """A new copy of a value that the agent was sent."""
        kind = cast(contexts.Kind, handle.partition("-")[0])
        if kind == "dataframe":
            raise ValueError("version 0.1 stored this DataFrame as a pickle, which is not safe to read")
        if not (file := self._data / handle).is_file():
            raise FileNotFoundError(f"{file} is missing; keep the export's folders together, and start in this one's")
        blob = bytearray(file.read_bytes())
        return (
            reading.decode(memoryview(blob), Path("received").absolute())
            if kind == "data"
            else contexts.decode(kind, blob)
        )

    def finish(self, value: Any = None) -> NoReturn:
        """Show the answer, and end the cell."""
        if not self._finished:
            self.answer, self._finished = value, True
            display(value)
        raise Finished

    def _received(self, answer: Any) -> Any:
        found = contexts.marker(answer)
        return self.load(found.handle) if found else copy.deepcopy(answer)

    def _install(self, api: CellApi, skills: Sequence[dict[str, Any]]) -> None:
        """The very versions that the agent had, where it had them."""
        folders = {one["name"]: Path(COPIES, one["name"]).absolute() for one in skills}
        for one in skills:
            shutil.copytree(self._data / "skills" / one["sha256"], folders[one["name"]])
        for file in Path(COPIES).rglob("*"):
            file.chmod(0o700)  # it may be a script
        sys.path.extend(map(str, folders.values()))
        api.skills.install([one | {"folder": str(folders[one["name"]])} for one in skills])

        async def read(name: str, file: str | None = None) -> str:
            folder = folders[next((one["name"] for one in skills if one["module"] == name), name)]
            path = folder / file if file else min(one for one in folder.iterdir() if one.name.lower() == "skill.md")
            text = path.read_text("utf-8-sig")
            return text if file else re.sub(r"(?s)\A\s*---.*?\n---[^\n]*", "", text).strip()  # its front matter

        vars(api.names["host"].skills)["read"] = read

    def _after_cell(self, result: Any) -> None:
        self._finished = False
        if result and result.error_in_exec and Finished.within(result.error_in_exec):
            result.error_in_exec = None
        if result and self._api:
            self._api.restore_names(self._shell.user_ns, result.info.raw_cell)


_of_this_kernel = functools.cache(Exported)


def begin(
    data: str, context: str | None = None, replies: str | None = None, skills: Sequence[dict[str, Any]] = ()
) -> Exported:
    """Bind `context` and `finish`, and move to a new working folder. Calling it again starts over.

    `data` leads from the notebook's folder to the export's files, which the other arguments name. Without `replies`,
    every call of `rlm` is made anew.
    """
    (exported := _of_this_kernel()).begin(data, context, replies, skills)
    return exported
