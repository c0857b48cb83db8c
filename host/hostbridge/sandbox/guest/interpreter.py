"""Runs the user's code: a whole program, one cell of many, or source that is still arriving."""

import asyncio
import atexit
import builtins
import gc
import inspect
import io
import linecache
import sys
import types
from typing import Any

from hostbridge_protocol import tracebacks, values
from hostbridge_protocol.client import CellApi, Finished
from hostbridge_protocol.client.requests import Transport
from hostbridge_protocol.errors import HostError
from hostbridge_protocol.keeping.variables import Variables
from hostbridge_protocol.text import clip, without_surrogates

from . import compiling, displays, results
from .statements import StatementBuffer

_PROGRAM, _SETUP = "<sandbox>", "<setup>"
_MAX_ERROR_CHARS = 20_000


class Interpreter:
    def __init__(self, transport: Transport) -> None:
        self._api = CellApi(transport)
        # As builtins, the API is there for imported modules too and stays out of the user's globals.
        vars(builtins).update(self._api.names)
        self._loop: asyncio.AbstractEventLoop | None = None
        self._variables: Variables | None = None  # of an agent
        self._begin()

    def _begin(self) -> None:
        sys.modules["__main__"] = main = types.ModuleType("__main__")
        self._namespace = vars(main)
        self._cells = 0
        self._last: Any = None
        self._arriving = StatementBuffer()

    def execute(self, request: dict[str, Any]) -> values.Packed:
        """`mode` is `program`, `part` (with more to come), `setup` (of an image) or `rehearsal`.

        After `agent` it is `cell` or `operation`.
        """
        mode = request["mode"]
        if self._variables and mode == "operation":
            return values.pack(self._variables.operate(request))
        if "inputs" in request:
            self._namespace["inputs"] = request.pop("inputs")
        try:
            try:
                if mode == "agent":
                    self._api.skills.install(request["skills"])
                    displays.install(request["image_bytes"])
                    self._variables = Variables(self._api, self._namespace)
                    self._variables.take_context(request["context"])
                elif mode == "setup":
                    self._setup(request["code"])
                elif mode == "cell":
                    return self._pack({"result": self._cell(request["code"])})
                else:
                    self._program(request["code"], complete=mode != "part")
            except (SystemExit, Finished) as stop:
                if getattr(stop, "code", None) not in (None, 0):
                    raise
                self._last = None
                self._arriving.discard_the_rest()
            return self._finish(request) if mode in ("program", "rehearsal") else self._pack({"result": None})
        except BaseException as error:
            return self._pack({"error": _report(error)})
        finally:
            if mode == "rehearsal":
                self._begin()
            elif "close_files" in request:
                # As an exiting interpreter does, so that a file left open loses nothing.
                self._last = None
                self._namespace.clear()
                gc.collect()

    def _pack(self, report: dict[str, Any]) -> values.Packed:
        if self._variables:
            report |= self._variables.after_cell()
            report["displays"] = displays.take()
        return values.pack(report)

    def _program(self, code: str, complete: bool) -> None:
        if complete and not self._arriving.begun:
            self._last = self._run_source(code, _PROGRAM)
            return
        ready = self._arriving.take(code, complete)
        linecache.cache[_PROGRAM] = (0, None, self._arriving.lines, _PROGRAM)
        for tree in ready:
            self._last = self._run(compiling.from_tree(tree, _PROGRAM))

    def _cell(self, code: str) -> str | None:
        self._cells += 1
        if self._variables:
            self._variables.note(code)
        try:
            value = self._run_source(code, f"<cell {self._cells}>")
        except BaseExceptionGroup as group:
            raise Finished if Finished.within(group) else group from None
        finally:
            self._api.restore_names(self._namespace, code)
        return None if value is None or displays.show_if_image(value) else clip(repr(value), 1 << 20)

    def _setup(self, code: str) -> None:
        try:
            self._run_source(code, _SETUP)
        finally:
            self._namespace.pop("result", None)
            gc.collect()
            gc.freeze()  # a collection in a Run would otherwise copy every page of the image

    def _run_source(self, code: str, name: str) -> Any:
        lines = io.StringIO(code, newline="").readlines()
        linecache.cache[name] = (0, None, lines, name)
        return self._run(compiling.from_lines(lines, name))

    def _run(self, parts: list[types.CodeType]) -> Any:
        """The value of the last part."""
        if any(code.co_flags & inspect.CO_COROUTINE for code in parts):
            self._loop = self._loop or asyncio.new_event_loop()
            return self._loop.run_until_complete(self._run_awaiting(parts))
        value = None
        for code in parts:
            value = eval(code, self._namespace)
        return value

    async def _run_awaiting(self, parts: list[types.CodeType]) -> Any:
        value = None
        for code in parts:
            value = eval(code, self._namespace)
            if code.co_flags & inspect.CO_COROUTINE:
                value = await value
        return value

    def _finish(self, request: dict[str, Any]) -> values.Packed:
        atexit._run_exitfuncs()
        if "print_above" in request and "result" not in self._namespace:
            return results.send_or_print(self._last, request["print_above"])
        try:
            return values.pack({"result": self._namespace.get("result", self._last)})
        except values.UnsendableError as error:
            report = {"code": "invalid_result", "type": "TypeError", "message": str(error), "traceback": ""}
            return values.pack({"error": report})


def _report(error: BaseException) -> dict[str, str]:
    summary = tracebacks.own_frames(error, lambda file: file if file.startswith((_PROGRAM, _SETUP, "<cell ")) else None)
    return {
        "code": error.code if isinstance(error, HostError) else "exception",
        "type": type(error).__name__,
        "message": _short(str(error) if isinstance(error, SyntaxError) else str(summary)),
        "traceback": _short("".join(summary.format())),
    }


def _short(text: str) -> str:
    return without_surrogates(clip(text, _MAX_ERROR_CHARS))
