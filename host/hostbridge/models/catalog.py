"""Which models a session may use, and the clients for them."""

import asyncio
from functools import partial

from hostbridge_protocol.errors import HostError, describe

from ..config import Config
from ..records.messages import Message, Reply
from ..util.tasks import Tasks
from ..util.threads import in_thread
from .base import NAMING, Model

LOCAL = "local:"


class Catalog:
    def __init__(self, config: Config, given: Model | None, hint: str) -> None:
        self.default = given.name if given else config.model
        self.names = list(dict.fromkeys(filter(None, [self.default, *config.models.allowed])))
        self._config = config
        self._hint = hint
        self._given = given
        self._opening: dict[str, asyncio.Task[Model]] = {}
        self._tasks = Tasks()
        self._windows: dict[str, asyncio.Task[int | None]] = {}

    def choose(self, wanted: str | None) -> str:
        """The full name of an allowed model. `wanted` may leave out the provider."""
        if wanted is None and self.default:
            return self.default
        if not self.names or wanted is None:
            raise HostError(
                'no model is set. Put model = "anthropic:NAME", "openai:NAME", "ollama:NAME", "openai-chat:NAME" (a '
                'compatible server) or "local:ID" in hostbridge.toml, or set HOSTBRIDGE_MODEL; export the provider\'s '
                f"key, such as OPENAI_API_KEY; then restart the kernel. {self._hint}".strip(),
                "no_model",
            )
        matches = (
            [wanted] if wanted in self.names else [name for name in self.names if name.partition(":")[2] == wanted]
        )
        if len(matches) != 1:
            choices = ", ".join(self.names)
            raise HostError(
                f"the model {wanted!r} is not allowed; use {choices}, or add it to models.allowed", "denied"
            )
        return matches[0]

    def prepare(self) -> None:
        """Open the default model's client in the background. A local one waits until it is needed."""
        if self.default and not self.default.startswith(LOCAL):
            self._start(self.default)

    async def open(self, name: str) -> Model:
        opening = self._start(name)
        model = opening.result() if opening.done() else await asyncio.shield(opening)
        if self._config.budget.usd is not None and self.cost(model, 1, 1) is None:
            raise HostError(
                f"budget.usd is set, but the price of {name} is not known; add it in dollars per million tokens, "
                f'as in [models.prices] "{name}" = {{ input = 1.0, output = 4.0 }}',
                "price_unknown",
            )
        return model

    async def context_tokens(self, name: str) -> int | None:
        """The model's window: as configured, as known for its name, or as its server says."""
        if self._config.models.context_tokens:
            return self._config.models.context_tokens
        model = await self.open(name)
        if model.context_tokens or not hasattr(model, "ask_context_tokens"):
            return model.context_tokens
        if name not in self._windows:
            self._windows[name] = self._tasks.spawn(model.ask_context_tokens())
        return await asyncio.shield(self._windows[name])

    def cost(self, model: Model, input_tokens: int, output_tokens: int, reply: Reply | None = None) -> float | None:
        prices = self._config.models.prices
        if price := prices.get(model.name) or prices.get(model.name.partition(":")[2]):
            return (input_tokens * price.input + output_tokens * price.output) / 1e6
        return model.cost(reply or Reply(Message("assistant", ""), input_tokens, output_tokens))

    async def close(self) -> None:
        await self._tasks.close()
        for opening in list(self._opening.values()):
            if not opening.cancelled() and not opening.exception():
                await opening.result().close()

    def _start(self, name: str) -> asyncio.Task[Model]:
        opening = self._opening.get(name)
        if opening is None or (opening.done() and opening.exception()):
            opening = self._opening[name] = self._tasks.spawn(self._load(name))
        return opening

    async def _load(self, name: str) -> Model:
        if self._given and name == self._given.name:
            return self._given
        try:
            return await in_thread(partial(_client, name))
        except Exception as error:
            naming = NAMING if name.startswith(("openai", "ollama")) or ":" not in name else ""
            raise HostError(
                f"cannot use the model {name}: {describe(error)} {naming}".strip(), "model_error"
            ) from error


def _client(name: str) -> Model:
    if name.startswith(LOCAL):
        from .local import LocalModel

        return LocalModel(name)
    from .provider import ProviderModel

    return ProviderModel(name)
