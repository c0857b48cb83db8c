"""Which models a session may use, and the clients for them."""

import asyncio
import os
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from functools import partial
from typing import Any

from hostbridge_protocol.errors import HostError, describe

from ..config import Config, NamedModel
from ..records.agents import AgentSpec
from ..records.messages import Message, Reply
from ..util.courtesy import giving_way
from ..util.tasks import Tasks
from ..util.threads import in_thread
from .base import NAMING, Model
from .vision import Vision

_LOCAL = "local:"
_CACHE_WRITE = 1.25
_COMMON = ("temperature", "max_output_tokens", "context_tokens", "images")


class Catalog:
    def __init__(self, config: Config, given: Model | None, hint: str) -> None:
        self._settings: dict[str, NamedModel] = {}
        self._visions: dict[str, Vision] = {}
        self._config = config
        self.hint = hint
        self._given = given
        self._opening: dict[str, asyncio.Task[Model]] = {}
        self._activity: Callable[[], object] | None = None
        self._tasks = Tasks()
        self._windows: dict[str, asyncio.Task[int | None]] = {}
        self._replaced: list[asyncio.Task[Model]] = []  # calls in flight may still be using them
        self._former: set[str] = set()
        self._name_models(given.name if given else config.model)

    def configure(self, new_default: bool) -> None:
        """The configuration has changed. An agent that has a model keeps it, even if it is no longer named."""
        self._former.update(self.names)
        earlier, self._settings = self._settings, {}
        self._name_models(self._config.model if new_default else self.default)
        self.reopen([name for name in self.names if earlier.get(name) != self.settings(name)])
        self._settings = earlier | self._settings

    def reopen(self, names: Iterable[str] | None = None) -> None:
        """Later calls get new clients, which read their keys anew."""
        for name in list(self._opening if names is None else names):
            self._replaced += filter(None, [self._opening.pop(name, None)])
            self._visions.pop(name, None)
            self._windows.pop(name, None)

    def has_refused_its_key(self, name: str) -> bool:
        opening = self._opening.get(name)
        if opening is None or not opening.done() or opening.cancelled() or opening.exception():
            return False
        return getattr(opening.result(), "is_key_refused", False)

    def choose(self, wanted: str | None) -> str:
        """The full name of an allowed model. `wanted` may leave out the provider."""
        if wanted is None and self.default:
            return self.default
        if not self.names or wanted is None:
            raise HostError(
                'no model is set. Run `%model anthropic:NAME` in a cell, or put model = "anthropic:NAME" in '
                "hostbridge.toml or HOSTBRIDGE_MODEL and export its key. Others are openai:NAME, ollama:NAME, "
                f"openai-chat:NAME (a compatible server) and local:ID. {self.hint}".strip(),
                "no_model",
            )
        if len(matches := self._matches(wanted)) != 1:
            choices = ", ".join(self.names)
            raise HostError(
                f"the model {wanted!r} is not allowed; use {choices}, or add it to models.allowed", "denied"
            )
        return matches[0]

    def allow(self, name: str) -> None:
        if len(self._matches(name)) != 1:
            self.names.append(name)

    def problems(self) -> list[str]:
        """What is wrong with the models' settings, as far as shows with no client."""
        return list(filter(None, map(self._problem, self.names)))

    def prepare(self, activity: Callable[[], object] | None = None) -> None:
        """Open the default model's client in the background. A local one waits until it is needed.

        Until someone needs a model, its import stands still while what `activity` returns keeps changing.
        """
        if self.default and not self.is_local(self.default):
            self._activity = activity
            self._start(self.default)

    def settings(self, name: str) -> NamedModel:
        if name not in self._settings:
            models = self._config.models
            named = models.named.get(name) or NamedModel(model=name)
            price = next(filter(None, map(models.prices.get, (name, named.model, named.model.partition(":")[2]))), None)
            common = {key: getattr(models, key) for key in _COMMON}
            missing = {key: value for key, value in (common | {"price": price}).items() if getattr(named, key) is None}
            self._settings[name] = named.model_copy(update=missing)
        return self._settings[name]

    def identity(self, name: str) -> dict[str, Any]:
        """The settings that decide what it answers."""
        return self.settings(name).model_dump(include={"model", "base_url", "temperature", "thinking"})

    def is_local(self, name: str) -> bool:
        return self.settings(name).model.startswith(_LOCAL)

    def vision(self, name: str) -> Vision:
        if name not in self._visions:
            self._visions[name] = Vision(bool(self.settings(name).images) and not self.is_local(name))
        return self._visions[name]

    def takes_images(self, name: str) -> bool:
        """As far as is known: most servers tell only by refusing one."""
        return self.vision(name).takes_images

    def for_callee(self, wanted: str | None, caller: AgentSpec | None) -> str:
        """The model of a child or a plain call. The person has no spec."""
        default = (caller.sub_model or self._config.agents.sub_model or caller.model) if caller else None
        return default if default and not wanted and default in self._former else self.choose(wanted or default)

    async def open(self, name: str, priced: bool = False) -> Model:
        opening, self._activity = self._start(name), None
        model = opening.result() if opening.done() else await asyncio.shield(opening)
        if priced and self.cost(name, model, Reply(Message("assistant"), 1, 1)) is None:
            raise HostError(
                f"budget.usd is set, but the price of {name} is not known; add it in dollars per million tokens, "
                f'as in [models.prices] "{name}" = {{ input = 1.0, output = 4.0 }}',
                "price_unknown",
            )
        return model

    async def context_tokens(self, name: str) -> int | None:
        """The model's window: as configured, as known for its name, or as its server says."""
        if configured := self.settings(name).context_tokens:
            return configured
        model = await self.open(name)
        if model.context_tokens or not hasattr(model, "ask_context_tokens"):
            return model.context_tokens
        if name not in self._windows:
            self._windows[name] = self._tasks.spawn(model.ask_context_tokens())
        return await asyncio.shield(self._windows[name])

    def cost(self, name: str, model: Model, counts: Reply) -> float | None:
        if (price := self.settings(name).price) is None:
            return model.cost(counts)
        read, written = counts.cache_read_tokens, counts.cache_write_tokens
        usd = ((counts.input_tokens or 0) - read - written) * price.input + (counts.output_tokens or 0) * price.output
        usd += read * (price.input if price.cache_read is None else price.cache_read)
        usd += written * (_CACHE_WRITE * price.input if price.cache_write is None else price.cache_write)
        return usd / 1e6

    async def close(self) -> None:
        await self._tasks.close()
        for opening in [*self._replaced, *self._opening.values()]:
            if not opening.cancelled() and not opening.exception():
                await opening.result().close()

    def _name_models(self, default: str | None) -> None:
        config, self.default = self._config, default
        self.names = list(dict.fromkeys(filter(None, [default, *config.models.named, *config.models.allowed])))
        if config.agents.sub_model:
            self.allow(config.agents.sub_model)

    def _matches(self, wanted: str) -> list[str]:
        return [wanted] if wanted in self.names else [name for name in self.names if name.partition(":")[2] == wanted]

    def _problem(self, name: str) -> str | None:
        if self._given and name == self._given.name:
            return None
        settings, named = self.settings(name), self._config.models.named
        if ":" not in settings.model:
            if name in named:
                kind = "openai-chat" if settings.base_url else "PROVIDER"
                return f'{self._setting(name)} names no provider; write it as "{kind}:{settings.model}"'
            choices = "".join(f'"{one}", ' for one in self.names if one in named or ":" in one)
            return (
                f'{self._setting(name)} has "{name}", which is no model; use {choices and choices + "or "}a name '
                'with its provider, such as "anthropic:NAME", "openai:NAME" or "ollama:NAME"'
            )
        if (variable := settings.api_key_env) and not os.environ.get(variable):
            return (
                f"models.named.{name}.api_key_env names {variable}, which is not set; export it where the host "
                f"starts, or run `%model {name}` to be asked for it"
            )
        return None

    def _setting(self, name: str) -> str:
        """Where the user chose this model."""
        if name in self._config.models.named:
            return f"models.named.{name}.model"
        if name == self.default:
            return "the setting `model`"
        return "models.allowed" if name in self._config.models.allowed else "agents.sub_model"

    def _start(self, name: str) -> asyncio.Task[Model]:
        opening = self._opening.get(name)
        if opening is None or (opening.done() and opening.exception()):
            opening = self._opening[name] = self._tasks.spawn(self._load(name))
        return opening

    async def _load(self, name: str) -> Model:
        model = self._given if self._given and name == self._given.name else await self._new_client(name)
        self.vision(name).takes_images &= getattr(model, "takes_images", True)
        return model

    async def _new_client(self, name: str) -> Model:
        if problem := self._problem(name):
            raise HostError(problem, "model_error")
        try:
            return await in_thread(partial(self._client_in_spare_time, name, self.settings(name)))
        except HostError:
            raise
        except Exception as error:
            naming = NAMING if name.startswith(("openai", "ollama")) and ":" in name else ""
            message = f"cannot use the model {name} ({self._setting(name)}): {describe(error)} {naming}"
            raise HostError(message.strip(), "model_error") from error

    def _client_in_spare_time(self, name: str, settings: NamedModel) -> Model:
        with giving_way(lambda: (activity := self._activity) and activity()) if self._activity else nullcontext():
            return _client(name, settings)


def _client(name: str, settings: NamedModel) -> Model:
    if settings.model.startswith(_LOCAL):
        from .local import LocalModel

        return LocalModel(settings.model)
    from .provider import ProviderModel

    return ProviderModel(name, settings)
