"""An agent's variables and files, as the host reaches them: it gives, gets, saves and loads them unread."""

import asyncio
import contextlib
import weakref
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from typing import Any, Literal, NamedTuple

from pydantic import ValidationError

from hostbridge_protocol import contexts
from hostbridge_protocol.data import trees
from hostbridge_protocol.data.writing import Writer
from hostbridge_protocol.errors import HostError

from ..broker.signatures import explain
from ..config import MB, AgentsConfig
from ..processes.confinement import Policy
from ..records.agents import ContextRef
from ..runtimes.authority import Authority
from ..runtimes.runner import CellRunner
from ..store.contexts import MAX_SESSION_BYTES, Contexts
from ..store.locks import session_folder
from ..store.saves import Checked, Contents, Digest, Draft, Reasons, Shelf
from ..util.threads import in_thread, to_the_end
from .agent import Agent

_STALL_S = 30  # a save that has not been heard from for this long is stuck in some object's own code
_RETRY_S = 0.05
_MOST_INTERRUPTIONS = 3  # after each, a kernel leaves out the variable that it was stuck in
_LEAST_TIMEOUT_S = 120  # short cells are no reason to cut off an import or a large copy
_NOT_KEPT = "FILES_NOT_KEPT.txt"

_Attempt = Literal["done", "gave way", "interrupted"]


class Loaded(NamedTuple):
    names: list[str]
    lost: dict[str, str]  # each variable or file, with the reason
    after_cell: int


class _Step(Checked):
    pieces: dict[Digest, bytes]
    dropped: list[Digest]


class _Saved(Checked):
    saved: Contents
    pieces: dict[Digest, bytes]


class _Restored(Checked):
    names: list[str]
    lost: Reasons
    lost_files: Reasons


class Keeper:
    def __init__(self, config: AgentsConfig, policy: Policy, stored: Contexts, session_id: str) -> None:
        self._config = config
        self._policy = policy
        self._begun_under: dict[str, Policy] = {}
        self._contexts = stored
        self._folder = session_folder(session_id)
        self._timeout_s = max(config.cell_timeout_s, _LEAST_TIMEOUT_S)
        self._sizes: dict[str, int] = {}  # of the saves that are large enough to count
        self._locks: weakref.WeakValueDictionary[str, asyncio.Lock] = weakref.WeakValueDictionary()

    def configure(self, policy: Policy, agent_ids: Iterable[str]) -> None:
        """Those agents' runtimes stay confined as they were, and their saves must say so."""
        self._begun_under = dict.fromkeys(agent_ids, self._policy) | self._begun_under
        self._policy, self._timeout_s = policy, max(self._config.cell_timeout_s, _LEAST_TIMEOUT_S)

    async def give(self, agent: Agent, runner: CellRunner, variables: Mapping[str, ContextRef]) -> None:
        """Copies become variables of those names: all of them, or none."""
        assert agent.spec is not None
        for name, reference in variables.items():
            try:
                self._contexts.check_fits(reference.handle, agent.spec.runtime)
                self._contexts.lend(agent.id, reference.handle)
            except HostError as error:
                raise HostError(f"the agent cannot take `{name}`: {error}", error.code) from None
        handles = {name: reference.handle for name, reference in variables.items()}
        async with runner.reserved():
            runner.unsaved = runner.holds_anything = True
            await runner.operate("give", self._timeout_s, handles=handles)

    async def furnish(self, agent: Agent, runner: CellRunner) -> None:
        """Put the files that it starts with into its working folder."""
        if agent.spec and agent.spec.files:
            handles = {name: reference.handle for name, reference in agent.spec.files.items()}
            for handle in handles.values():
                self._contexts.lend(agent.id, handle)
            async with runner.reserved():
                await runner.operate("write", self._timeout_s, handles=handles)

    async def get(self, agent: Agent, runner: CellRunner, name: str) -> Any:
        """A copy of one variable, as `contexts.sendable` makes it."""
        async with runner.reserved():
            reply = await runner.operate("get", self._timeout_s, name=name)
        if (found := contexts.marker(reply)) is None:
            return reply
        if not (found.handle.startswith("data-") and self._contexts.holds(agent.id, found.handle)):
            raise HostError("the runtime's reply names a value that is not its own", "invalid_result")
        return found.to_reply()

    async def save(self, agent: Agent, runner: CellRunner, most_bytes: int) -> None:
        """It gives way to whatever else wants the runtime, and then begins again. If it fails, the last save stays."""
        interruptions = 0
        while runner.unsaved and (attempt := await self._try_to_save(agent, runner, most_bytes)) != "done":
            if (interruptions := interruptions + (attempt == "interrupted")) > _MOST_INTERRUPTIONS:
                raise HostError("the runtime's save keeps getting stuck; delete what it cannot pickle", "timeout")
            await asyncio.sleep(_RETRY_S)

    async def load(self, agent: Agent, runner: CellRunner) -> Loaded | None:
        """Into a new runtime. None if there is no save. Telling the model what is gone is now up to the caller."""
        shelf = self._shelf(agent)
        async with runner.reserved(), self._lock(agent):
            await runner.accept_loss()
            if (last := shelf.last()) is None:
                return None
            saved = last.contents
            lost = saved.lost | _as_files(saved.left_out)
            self._begun_under.pop(agent.id, None)  # the runtime that is to load it is a new one
            if wider := self._authority(agent).beyond(Authority(**last.authority)):
                why = f"a runtime with less authority saved it: {wider}"
                return Loaded([], lost | _all_of(saved, why), last.after_cell)

            async def serve(payload: Any) -> bytes:
                if payload["piece"] not in needed:
                    raise HostError("the save has no such piece", "not_found")
                return await in_thread(partial(shelf.piece, last, payload["piece"]))

            needed, timeout_s = saved.pieces(), self._timeout_s
            try:
                reply = await runner.operate("load", timeout_s, serve, saved=saved.model_dump(), pieces=last.inline)
                with _checking():
                    restored = _Restored.model_validate(reply)
            except HostError as error:
                if error.code == "start_failed":
                    raise
                await runner.close()  # it may hold any part of them
                await runner.accept_loss()
                await runner.ready()
                return Loaded([], lost | _all_of(saved, f"the save could not be loaded: {error}"), last.after_cell)
        names = list(filter(set(restored.names).__contains__, saved.variables))
        return Loaded(names, lost | restored.lost | _as_files(restored.lost_files), last.after_cell)

    def has_files(self, session_id: str, agent_id: str) -> bool:
        last = Shelf(session_folder(session_id), agent_id).last()
        return bool(last and (last.contents.files or last.contents.left_out))

    async def files(self, agent: Agent, of: tuple[str, str] | None = None) -> Any:
        """A reply that `contexts.received` turns into a list of Paths. A last file names any that were left out.

        They are its own, or those `of` a session and an agent there.
        """
        shelf = Shelf(session_folder(of[0]), of[1]) if of else self._shelf(agent)
        async with self._lock(agent):
            if (last := shelf.last()) is None or not (last.contents.files or last.contents.left_out):
                return []
            found = await in_thread(partial(shelf.files, last, self._config.saved_files_mb * MB))
        if left_out := last.contents.left_out:
            found[_NOT_KEPT] = ["".join(f"{name}: {why}\n" for name, why in left_out.items()).encode(errors="replace")]
        writer = Writer(None, "its files", up=True)
        writer.tree, description = trees.encode(found), f"{len(found):,} files"
        upload = None
        for chunk in writer.chunks():
            upload = await self._contexts.take("data", bytes(chunk), description, more=True, upload=upload)
        handle = await self._contexts.take("data", b"", description, upload=upload, sender=agent.id)
        return contexts.Marker(handle, description).to_reply()

    async def adopt(self, agent: Agent, session_id: str, agent_id: str) -> None:
        """The last save of another session's agent becomes this one's own."""
        async with self._lock(agent):
            await to_the_end(partial(self._shelf(agent).copy_from, Shelf(session_folder(session_id), agent_id)))

    async def _try_to_save(self, agent: Agent, runner: CellRunner, most_bytes: int) -> _Attempt:
        shelf = self._shelf(agent)
        # The runtime is let go first: nobody waits for superseded pieces to be removed.
        async with contextlib.AsyncExitStack() as afterwards, runner.reserved(urgent=False) as is_free:
            if not (is_free and runner.alive and runner.unsaved):
                return "done"
            await afterwards.enter_async_context(self._lock(agent))
            last = shelf.last()
            if not (runner.holds_anything or last or agent.converses):
                return "done"

            async def sweep() -> None:
                if shelf.has_pieces():
                    self._sizes[agent.id] = await to_the_end(partial(shelf.sweep, last))

            afterwards.push_async_callback(sweep)
            room = min(most_bytes + self._config.saved_files_mb * MB, MAX_SESSION_BYTES - sum(self._sizes.values()))
            draft, report = Draft(last, room), _Saved(saved=Contents(), pieces={})
            if runner.holds_anything:
                if (sent := await self._receive(agent, runner, draft, most_bytes)) is None:
                    return "gave way" if runner.wanted else "interrupted"
                report = sent
            shelf.write(*draft.take(report.pieces))
            shelf.commit(save := draft.finish(report.saved, self._authority(agent)._asdict(), runner.count))
            last, runner.unsaved = save, False
        return "done"

    async def _receive(self, agent: Agent, runner: CellRunner, draft: Draft, most_bytes: int) -> _Saved | None:
        """The runtime's save, or None if it stopped short."""
        shelf, failures = self._shelf(agent), list[HostError]()

        async def serve(payload: Any) -> bool:
            """Whether it may go on."""
            if not (runner.wanted or failures):
                try:
                    with _checking():
                        step = _Step.model_validate(payload)
                    if any(changes := draft.take(step.pieces, step.dropped)):
                        await to_the_end(partial(shelf.write, *changes))
                except HostError as error:
                    failures.append(error)
            return not (runner.wanted or failures)

        cell_s, is_guest = self._config.cell_timeout_s, agent.spec and agent.spec.runtime == "sandbox"
        reply = await runner.operate(
            "save",
            self._timeout_s,
            serve,
            min(_STALL_S, cell_s),
            known=list(draft.known),
            most_bytes=most_bytes,
            most_file_bytes=self._config.saved_files_mb * MB,
            most_s=(cell_s if is_guest else self._timeout_s) / 2,  # a guest's CPU time is bounded as for a cell
        )
        if failures:
            raise failures[0]
        with _checking():
            return None if reply is None else _Saved.model_validate(reply)

    def _shelf(self, agent: Agent) -> Shelf:
        return Shelf(self._folder, agent.id)

    def _lock(self, agent: Agent) -> asyncio.Lock:
        """Of its shelf. Whoever needs the runtime too reserves that first."""
        return self._locks.setdefault(agent.id, asyncio.Lock())

    def _authority(self, agent: Agent) -> Authority:
        spec, policy = agent.spec, self._begun_under.get(agent.id, self._policy)
        assert spec is not None
        reach = policy.read, policy.write, policy.hidden, policy.network
        return Authority(
            spec.runtime, self._config.grants, spec.ceiling, *reach, [tool.type for tool in spec.tools or ()]
        )


def _as_files(reasons: dict[str, str]) -> dict[str, str]:
    return {f"the file {name}": why for name, why in reasons.items()}


def _all_of(saved: Contents, why: str) -> dict[str, str]:
    return dict.fromkeys([*saved.variables, *["the files in the working folder"] * bool(saved.files)], why)


@contextlib.contextmanager
def _checking() -> Iterator[None]:
    try:
        yield
    except ValidationError as error:
        raise HostError(f"the runtime's report is malformed: {explain(error.errors())}", "protocol_error") from None
