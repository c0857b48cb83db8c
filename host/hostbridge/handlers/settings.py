"""`host.trust` and `model.set`: the configuration in force follows its file and the person, with no restart."""

import asyncio
import contextlib
import os
import re
from collections.abc import Awaitable, Callable, Mapping
from pathlib import Path
from typing import Any, Protocol

from hostbridge_protocol.errors import HostError
from hostbridge_protocol.text import spelled_out
from hostbridge_protocol.views.approvals import is_yes

from ..agents.agent import Agent
from ..agents.family import Family
from ..broker.context import Context
from ..broker.handler import handler
from ..config import Config, ConfigError, sources
from ..config.sources import LOCAL_FILE, Found, Loaded
from ..models.catalog import Catalog

_TRUST = f"Trust and apply {LOCAL_FILE}? [y/N] "
_SPEAKS_TO_SERVERS = re.compile(r"(?:openai(?:-chat|-responses)?|anthropic|ollama):")
_KEY_VARIABLE = re.compile(r"\b[A-Z][A-Z0-9_]*_(?:KEY|TOKEN)\b")


class Ask(Protocol):
    async def __call__(self, cell_id: str | None, prompt: str, shown: str = "", hidden: bool = False) -> str | None: ...


async def _nobody(cell_id: str | None, prompt: str, shown: str = "", hidden: bool = False) -> None:
    return None


class Settings(Family):
    """`apply` puts a configuration in force and returns what the person should know, or raises and changes nothing."""

    def __init__(
        self,
        agents: Mapping[str, Agent],
        loaded: Loaded,
        catalog: Catalog,
        apply: Callable[[Loaded], Awaitable[list[str]]],
        on_hint: Callable[[str], None],
    ) -> None:
        super().__init__(agents)
        self.ask: Ask = _nobody
        self.loaded = loaded
        self._catalog = catalog
        self._apply = apply
        self._on_hint = on_hint
        self._hint = loaded.hint
        self._chosen: dict[str, Any] = {}  # by `%model`; it lies over every other layer
        self._files_model = loaded.config.model
        self._variables: dict[str, str] = {}  # where each provider has said that it looks for its key
        self._declined: bytes | None = None
        self._mistake = ""
        self._hinted: str | None = None  # the cell that was last told
        self._turn = asyncio.Lock()

    def problems(self) -> list[str]:
        return list(filter(None, [self._mistake, self.loaded.hint]))

    def hint_for(self, cell_id: str | None) -> str:
        """Why an expected setting may be missing, unless this cell has just been told."""
        is_told, self._hinted = cell_id == self._hinted, cell_id
        return "" if is_told else self._hint

    def note_an_edit(self) -> None:
        """Where the file is not followed, have the errors that it may explain say that it has changed."""
        with contextlib.suppress(ConfigError):
            if (found := self._find()) == self.loaded.found:
                self._tell(self.loaded.hint)
            elif found.untrusted is not None:
                self._tell(f"{sources.hint(self.loaded.search.local, found)} Then start again.")
            elif found.file:
                self._tell(f"{found.file.absolute()} has changed since the start; start again, or run %trust.")

    def are_current(self) -> bool:
        """Whether `follow` would have nothing to do."""
        try:
            found = self._find()
        except ConfigError:
            return False
        return found == self.loaded.found and found.untrusted in (None, self._declined) and not self._mistake

    async def follow(self, cell_id: str | None, again: bool = False) -> list[str]:
        """Put the file in force as it is now, after a yes if it needs one. A no holds until `again`, or an edit."""
        async with self._turn:
            try:
                notes, self._mistake = await self._follow(cell_id, again), ""
            except (ConfigError, OSError) as error:
                self._mistake = str(error)
                raise HostError(f"{error}. Mend it, and run the cell again", "config_error") from None
            return notes

    @handler("host.trust", effect="workspace_read", audience="person", timeout_s=None)
    async def trust(self, ctx: Context) -> dict[str, list[str]]:
        """Ask the person about a new or edited hostbridge.toml, and apply it. `%trust` calls this."""
        notes = [*await self.follow(ctx.cell_id, again=True), *self.problems()]
        return {"files": list(map(str, self.loaded.files)), "problems": list(dict.fromkeys(notes))}

    @handler("model.set", effect="workspace_read", audience="person", timeout_s=None)
    async def set_model(
        self, ctx: Context, name: str | None = None, base_url: str | None = None, key: bool = False
    ) -> str:
        """Make `name` the default model. The person is asked for a key if it is missing or refused, or with `key`.

        `%model` calls this. It returns the model's name in this session.
        """
        async with self._turn:
            try:
                chosen = self._layer(name, base_url, key)
                if self._catalog.has_refused_its_key(chosen["model"]) and self._is_at(chosen["model"], base_url):
                    chosen = self._layer(name, base_url, key := True)
                loaded = self._build(self.loaded.found or Found(), chosen)
                await self._try_out(loaded.config, ctx.cell_id, key)
                await self._apply(loaded)
            except ConfigError as error:
                raise HostError(str(error), "config_error") from None
            self.loaded, self._chosen = loaded, chosen
            return str(chosen["model"])

    def _tell(self, hint: str) -> None:
        self._hint = hint
        self._on_hint(hint)

    def _find(self) -> Found:
        found, last = sources.find(self.loaded.search), self.loaded.found
        if found.untrusted is not None and last and last.file == self.loaded.search.local:
            return last._replace(untrusted=found.untrusted)  # what was trusted holds until the edit is
        return found

    async def _follow(self, cell_id: str | None, again: bool) -> list[str]:
        found, last, local = self._find(), self.loaded.found, self.loaded.search.local
        if (data := found.untrusted) is not None and (again or data != self._declined):
            sources.check(local, data)
            answer = await self.ask(cell_id, _TRUST, _shown(local, data, edited=found.file == local))
            if is_yes(answer or ""):
                sources.trust(local, data)
                found = Found(local, data)
            elif answer is not None:
                self._declined = data
        files_model = self._build(found, {}).config.model
        chosen = self._chosen if files_model == self._files_model else {}  # the later choice wins
        loaded = self._build(found, chosen)
        is_applied = last is not None and (last.file, last.data) == (found.file, found.data)
        notes = [] if is_applied else await self._apply(loaded)
        self.loaded, self._chosen, self._files_model = loaded, chosen, files_model
        self._tell(loaded.hint)
        return [*filter(None, [loaded.hint]), *notes]

    def _build(self, found: Found, chosen: dict[str, Any]) -> Loaded:
        search = self.loaded.search
        return sources.build(search._replace(overrides=[*search.overrides, chosen]), found)._replace(search=search)

    def _is_at(self, name: str, base_url: str | None) -> bool:
        return base_url in (None, self._catalog.settings(name).base_url)

    def _layer(self, name: str | None, base_url: str | None, key: bool) -> dict[str, Any]:
        named: dict[str, Any] = dict(self._chosen.get("models", {}).get("named", {}))
        is_typed, name = name is not None, self._catalog.choose(None) if name is None else name
        if base_url:
            model = self._catalog.settings(name).model
            if is_typed and name in named:  # the provider of an earlier `%model` does not stick to the name
                in_file = self._build(self.loaded.found or Found(), {}).config.models.named.get(name)
                model = in_file.model if in_file else f"openai-chat:{model.partition(':')[2]}"
            model = model if _SPEAKS_TO_SERVERS.match(model) else f"openai-chat:{model}"
            name = name if name in self.loaded.config.models.named else model.partition(":")[2].replace(":", "-")
            named[name] = {"model": model, "base_url": base_url, "api_key_env": None}  # no key was meant for it yet
        else:
            with contextlib.suppress(HostError):
                name = self._catalog.choose(name)
        known = self.loaded.config.models.named.get(name)
        if key and (base_url or (known and known.base_url and not known.api_key_env)):
            variable = re.sub(r"[^A-Z0-9]", "_", f"SERVER_{name}_API_KEY".upper())
            named[name] = {**named.get(name, {}), "api_key_env": variable}
        return {"model": name, "models": {"named": named}}

    async def _try_out(self, config: Config, cell_id: str | None, new_key: bool) -> None:
        """Make its client, which calls nobody. What that lacks tells which variable holds this provider's key."""
        async with contextlib.AsyncExitStack() as exits:
            exits.push_async_callback((trial := Catalog(config, None, "")).close)
            name = trial.choose(None)
            if trial.is_local(name):
                return
            settings = trial.settings(name)
            variable = settings.api_key_env
            try:
                await trial.open(name)
            except HostError as error:
                if not (lacking := _KEY_VARIABLE.search(str(error))) and (not variable or os.environ.get(variable)):
                    raise
                variable, new_key = variable or (lacking and lacking[0]), True
            if new_key:
                provider = re.split("[-:]", settings.model)[0]
                variable = variable or self._variables.get(provider, f"{provider.upper()}_API_KEY")
                if not settings.api_key_env:
                    self._variables[provider] = variable
                await self._take_key(settings.base_url or provider, variable, cell_id)
                await trial.open(name)

    async def _take_key(self, owner: str, variable: str, cell_id: str | None) -> None:
        """It comes as the answer to a question, so it is in no request, no receipt and no variable of the kernel's."""
        key = await self.ask(cell_id, spelled_out(f"Key for {owner} ({variable}): "), hidden=True)
        if key is None:
            raise HostError(f"nobody can be asked for a key here; export {variable} where the host starts", "no_model")
        if not re.fullmatch(r"[!-~]+", key := key.strip().strip("'\"")):
            what = "a key has no spaces, and only ASCII characters" if key else "no key was given"
            raise HostError(f"{what}, so nothing has changed. Run the cell again", "no_model")
        os.environ[variable] = key  # as if it had been exported: errors are redacted of it, and no kernel gets it
        self._catalog.reopen()


def _shown(file: Path, data: bytes, edited: bool) -> str:
    """No line of the file can pass for one of the question's, or hide another."""
    lines = spelled_out(data.decode("utf-8-sig")).rstrip("\n").split("\n")
    state = "An edited configuration" if edited else "A new configuration"
    first = spelled_out(f"{state}, which can name code to run as you: {file.absolute()}").replace("\n", r"\n")
    return "\n".join([first, *(f"| {line}" for line in lines)])
