"""What a call counts for against the budget: at worst, by its provider's counts, or when its outcome is not known."""

from ..records.messages import Message, Prompt, Reply
from ..records.usage import Usage
from .base import Model
from .catalog import Catalog
from .prefixes import Prefixes
from .progress import tokens_in

_NOTHING = Message("assistant")


class Charges:
    """Of one model."""

    def __init__(self, name: str, model: Model, catalog: Catalog, prefixes: Prefixes) -> None:
        self._name = name
        self._model = model
        self._catalog = catalog
        self._prefixes = prefixes
        self._caches = getattr(model, "caches", False)

    def worst_usd(self, input_tokens: int, output_tokens: int) -> float:
        """Writing to a cache costs more than plain input."""
        return self._usd(Reply(_NOTHING, input_tokens, output_tokens, 0, input_tokens if self._caches else 0))

    def counted(self, counts: Reply | None) -> Usage | None:
        if counts is None or counts.input_tokens is None or counts.output_tokens is None:
            return None
        cached = {"cache_read_tokens": counts.cache_read_tokens, "cache_write_tokens": counts.cache_write_tokens}
        return Usage(1, counts.input_tokens, counts.output_tokens, self._usd(counts), **cached)

    def unconfirmed(self, prompt: Prompt, inputs: Reply, output_tokens: int) -> Usage:
        count, outputs = inputs.input_tokens or 0, min(output_tokens, prompt.max_tokens or output_tokens)
        usd = self._usd(Reply(_NOTHING, count, outputs, inputs.cache_read_tokens, inputs.cache_write_tokens))
        return Usage(1, unconfirmed_tokens=count + outputs, unconfirmed_usd=usd)

    def likely_inputs(self, prompt: Prompt, size: int, bound: int) -> Reply:
        """Before the provider has counted them: what it is known to hold is read, and the rest is written or plain."""
        if not (self._caches and prompt.cache):
            return Reply(_NOTHING, min(bound, tokens_in(size)))
        held = self._prefixes.held(self._name, prompt)
        count = min(bound, held.tokens + tokens_in(max(0, size - held.size)))
        read = min(count, held.tokens)
        to_cache = count if prompt.cache == "all" else 0 if read else min(count, tokens_in(prompt.shared_size()))
        return Reply(_NOTHING, count, None, read, max(0, to_cache - read))

    def _usd(self, counts: Reply) -> float:
        return self._catalog.cost(self._name, self._model, counts) or 0.0
