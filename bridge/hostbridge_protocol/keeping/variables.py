"""The host's operations on the variables of one runtime. None of them goes by a name that a cell can rebind."""

import builtins
import contextlib
import importlib.util
import io
import os
import re
import sys
import types
import warnings
from typing import IO, Any

from .. import contexts, envelopes
from ..client import CellApi
from ..client.blocking import outcome
from ..client.tools import as_function
from ..errors import HostError, describe
from ..text import one_line, without_surrogates
from . import LONGEST_NAME, MOST_VARIABLES, STEP
from .files import Files
from .folder import Folder
from .original import Original
from .pieces import TOO_SLOW, GiveWay, NoRoom, Outbox, Reader, Writer

_OF_THE_SHELL = re.compile(r"_{1,3}|_i{1,3}|_i?\d+|__\w+__|_exit_code")
_SUBMODULES = re.compile(r"\bimport +([\w., ]*\.[\w., ]*)")
_SOURCES = re.compile(r"\bfrom +([\w.]+) +import\b")
_PYTHON = importlib.util.MAGIC_NUMBER.hex()
_SMALL = 1 << 16
_MOST_LISTED = 50
_ABSENT = object()


class Variables:
    def __init__(self, api: CellApi, namespace: dict[str, Any]) -> None:
        """What `namespace` holds by now is the runtime's own, and the next one will have it too."""
        self._api = api
        self._namespace = namespace
        self._at_first = dict(namespace)
        self._path_at_first = list(sys.path)
        self._folder = Folder(os.getcwd())
        self._files = Files(self._folder)
        self._original = Original()
        self._imports: set[str] = set()  # the modules of `import a.b` and `from a import b`, which bind no name
        self._stuck: dict[str, int] = {}  # the objects that a save had to be interrupted in

    def take_context(self, handle: str | None) -> None:
        self._api.take_context(handle, self._namespace)
        self._original = Original(self._namespace["context"], handle)

    def note(self, source: str) -> None:
        """Before each cell."""
        self._original.note(source)
        self._api.skills.before_cell(source)
        if "import" in source:
            self._imports.update(_SOURCES.findall(source))
            for names in _SUBMODULES.findall(source):
                self._imports.update(name for name in re.split(r"[, ]+", names) if "." in name)

    def after_cell(self) -> dict[str, Any]:
        """The files that it changed, and whether a save could have anything in it."""
        files = self._files.changed()
        holds = self._files.has_any or bool(self._own()) or not self._original.surely_intact()
        return {"holds_anything": holds, "files": files}

    def operate(self, request: dict[str, Any]) -> envelopes.Envelope:
        operations: dict[str, Any] = {"give": self._give, "get": self._get, "save": self._save, "load": self._load}
        operations |= {"define": self._define, "read": self._files.read, "write": self._write}
        try:
            with warnings.catch_warnings(action="ignore"):
                return envelopes.success(operations[request["operation"]](**request["arguments"]))
        except HostError as error:
            return envelopes.failure(error)
        except KeyboardInterrupt:
            return envelopes.failure(HostError("it took longer than agents.cell_timeout_s", "timeout"))
        except BaseException as error:
            return envelopes.failure(HostError(describe(error)))

    def _own(self) -> dict[str, Any]:
        given = self._at_first | self._api.given | {"context": self._original.value}
        return {
            name: value
            for name, value in list(self._namespace.items())
            if given.get(name, _ABSENT) is not value and _is_a_cells(name)
        }

    def _given(self) -> dict[str, Any]:
        given = {name: value for name, value in (self._at_first | self._api.given).items() if name != "context"}
        return given | {"the globals": self._namespace, "the client": self._api.client, "the API": self._api}

    def _set(self, name: str, value: Any) -> None:
        self._namespace[name] = value
        if name == "context":  # or it would be put back after the next cell
            self._api.given[name] = value

    def _give(self, handles: dict[str, str]) -> None:
        """All of them or none."""
        copies = {}
        for name, handle in handles.items():
            if name != "context" and name in self._api.given:
                raise HostError(f"`{name}` is reserved in an agent; give it another name", "invalid_arguments")
            try:
                copies[name] = outcome(contexts.download(self._api.request, handle))
            except Exception as error:
                raise HostError(f"the agent could not take `{name}`: {_why(error)}", "invalid_arguments") from None
        for name, value in copies.items():
            self._set(name, value)

    def _define(self, tools: dict[str, dict[str, Any]]) -> None:
        """One that is named as a builtin must not take its place in libraries too."""
        for name, entry in tools.items():
            place = self._namespace if hasattr(builtins, name) else vars(builtins)
            place[name] = as_function(self._api.client, name, entry)

    def _write(self, handles: dict[str, str]) -> None:
        for name, handle in handles.items():
            self._files.write(name, outcome(contexts.download(self._api.request, handle)))
        self._files.changed()  # by no cell

    def _get(self, name: str) -> Any:
        if name not in self._namespace:
            names = sorted(name for name, value in self._own().items() if not isinstance(value, types.ModuleType))
            listed = ", ".join(names[:_MOST_LISTED]) + ", ..." * (len(names) > _MOST_LISTED)
            raise HostError(f"the agent has no variable `{name}`; it has {listed or 'none'}", "not_found")
        try:
            return outcome(contexts.sendable(self._api.request, self._namespace[name], name))
        except (TypeError, ValueError, OSError) as error:
            raise HostError(str(error), "invalid_result") from None

    def _save(self, most_bytes: int, most_file_bytes: int, most_s: float, known: list[str]) -> dict[str, Any] | None:
        """None if it gave way."""
        outbox = Outbox(self._step, known, most_s)
        try:
            saved = self._save_variables(outbox, most_bytes) | self._folder.save(outbox, most_file_bytes)
        except GiveWay:
            return None
        imports = sorted(self._imports & sys.modules.keys())
        path = [self._portable(entry) for entry in sys.path if type(entry) is str and entry not in self._path_at_first]
        state = {"python": _PYTHON, "context": self._original.handle, "imports": imports, "path": path}
        if self._api.skills.fetched:
            state["skills"] = self._api.skills.fetched
        with contextlib.suppress(OSError):
            state["cwd"] = self._portable(os.getcwd())
        return {"saved": saved | {"state": state}, "pieces": outbox.unsent}

    def _save_variables(self, outbox: Outbox, room: int) -> dict[str, Any]:
        def fetch(handle: str) -> Any:
            async def request(type: str, payload: dict[str, Any]) -> Any:
                outbox.pause()
                return await self._api.request(type, payload)

            return outcome(contexts.download(request, handle, own_context=True))

        own, given, original = self._own(), self._given(), self._original
        too_large = f"the variables that are saved may take {room / (1 << 20):,g} MB"
        saved: dict[str, list[str]] = {}
        lost = dict.fromkeys(list(own)[MOST_VARIABLES:][:_MOST_LISTED], f"only {MOST_VARIABLES:,} variables are saved")
        if (intact := original.intact(outbox, room, fetch)) is False:
            own.setdefault("context", original.value)
        else:
            given["context"] = original.value
            if intact is None and original.seems_changed:
                lost["the changes to context"] = too_large
        if not own:
            return {"variables": saved, "lost": lost}
        from .pickling import Shared

        shared = Shared(self._namespace, given, list(own.values()), self._folder.path)
        for module in self._imports:
            shared.refer_to(module)
        # Definitions first, so that none is lost with a value that holds it. Then the small, so that they all fit.
        waiting = sorted(list(own)[:MOST_VARIABLES], key=lambda name: not callable(own[name]))
        for most in (_SMALL, room):
            names, waiting = waiting, []
            for name in names:
                writer = Writer(outbox, min(most, room))
                try:
                    if self._stuck.get(name) == id(own[name]):
                        raise TimeoutError(TOO_SLOW)
                    keep = shared.dump(name, own[name], writer)
                    saved[name] = writer.finish()
                except KeyboardInterrupt:
                    self._stuck[name] = id(own[name])
                    raise GiveWay from None
                except NoRoom:
                    writer.discard()
                    waiting.append(name)
                except (Exception, SystemExit) as error:
                    writer.discard()
                    lost[name] = f"it could not be saved: {_why(error)}"
                else:
                    keep()
                    room -= writer.size
        return {"variables": saved, "lost": lost | dict.fromkeys(waiting, too_large)}

    def _load(self, saved: dict[str, Any], pieces: dict[str, bytes]) -> dict[str, Any]:
        from .pickling import Unpickler

        def read(digests: list[str]) -> IO[bytes]:
            return io.BufferedReader(Reader(self._step, digests, pieces))

        state, given = saved["state"], self._given()
        lost_files = self._folder.load(saved, read)
        self._files.changed()
        self._restore(state)
        if state.get("context") == self._original.handle:
            given["context"] = self._original.value
        lost: dict[str, str] = {}
        parts: dict[str, list[Any]] = {}
        for name, digests in saved["variables"].items():
            try:
                if state.get("python") != _PYTHON:
                    raise ValueError("another version of Python saved it")
                unpickler = Unpickler(read(digests), given, parts, self._folder.path)
                value, parts[name] = unpickler.load(), unpickler.load()
            except (Exception, SystemExit) as error:
                lost[name] = f"it could not be loaded: {_why(error)}"
            else:
                self._set(name, value)
        self._original.note("context")  # a variable may be another name for it
        return {"names": list(parts), "lost": lost, "lost_files": lost_files}

    def _restore(self, state: dict[str, Any]) -> None:
        self._api.skills.fetch(state.get("skills", ()))
        sys.path[:0] = [one for one in dict.fromkeys(map(self._local, state.get("path", ()))) if one not in sys.path]
        importlib.invalidate_caches()
        with contextlib.suppress(OSError):
            os.chdir(self._local(state.get("cwd", "~")))
        if os.getcwd() != self._folder.path:  # it may have imported a module of its own before it left
            sys.path.append(self._folder.path)
        self._imports.update(state.get("imports", ()))
        for name in sorted(self._imports):
            with contextlib.suppress(Exception):  # its first use says what is missing
                importlib.import_module(name)

    def _portable(self, path: str) -> str:
        folder = self._folder.path
        return f"~{path[len(folder) :]}" if f"{path}/".startswith(f"{folder}/") else path

    def _local(self, path: str) -> str:
        return self._folder.path + path[1:] if f"{path}/".startswith("~/") else path

    def _step(self, payload: dict[str, Any]) -> Any:
        try:
            return self._api.client.host_request_sync(STEP, payload)
        except HostError:
            if "piece" in payload:
                raise
            raise GiveWay from None  # the host has given up this save, and knows why


def _is_a_cells(name: object) -> bool:
    return type(name) is str and name.isidentifier() and len(name) <= LONGEST_NAME and not _OF_THE_SHELL.fullmatch(name)


def _why(error: BaseException) -> str:
    return without_surrogates(one_line(str(error) or describe(error), 300))
