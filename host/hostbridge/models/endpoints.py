"""A provider's client, at its own address and with its own key."""

import inspect
import os
from typing import Any

import httpx2
from pydantic_ai.models import create_async_httpx2_client
from pydantic_ai.providers import Provider, infer_provider, infer_provider_class

from ..config import NamedModel
from . import progress
from .base import ModelError

_NO_KEY = "no-key"
_OLLAMA = "http://localhost:11434/v1"  # where it listens unless it is told otherwise


class Endpoint:
    def __init__(self, name: str, settings: NamedModel) -> None:
        self._name = name
        self._settings = settings
        self._http: httpx2.AsyncClient | None = None

    def provider(self, kind: str) -> Provider[Any]:
        """For `infer_model`."""
        settings, options = self._settings, dict[str, Any]()
        if settings.base_url:  # the provider's usual key is not for another server
            options |= {"base_url": settings.base_url, "api_key": _NO_KEY}
        elif kind == "ollama" and not os.environ.get("OLLAMA_BASE_URL"):
            options["base_url"] = _OLLAMA
        if variable := settings.api_key_env:
            options["api_key"] = os.environ[variable]
        if kind.startswith("gateway/") and not options:
            return infer_provider(kind)
        provider_class: Any = infer_provider_class(kind)
        accepted = inspect.signature(provider_class).parameters
        for option in options.keys() - accepted.keys():
            raise ValueError(f'the provider {kind} takes no {option}; for a compatible server use "openai-chat:NAME"')
        if "http_client" in accepted and any(sdk in str(accepted["http_client"]) for sdk in ("httpx2", "OpenAI")):
            options["http_client"] = self._http = create_async_httpx2_client()
            self._http.event_hooks["response"].append(_note_response)
        provider: Provider[Any] = provider_class(**options)
        return provider

    def check_address(self, address: str | None) -> None:
        if address and not address.lower().startswith(("http://", "https://")) and self._http:
            raise ModelError(f"{self.setting('address')} must begin with http:// or https://")

    def setting(self, what: str) -> str:
        """Where the user gives this model's `key` or `address`."""
        named, prefix = f"models.named.{self._name}", self._settings.model.partition(":")[0].split("-")[0].upper()
        if what == "key":
            own = f"the variable that {named}.api_key_env names" if self._settings.base_url else f"{prefix}_API_KEY"
            return self._settings.api_key_env or own
        if address := self._settings.base_url:
            ending = "" if address.rstrip("/").endswith("/v1") or prefix == "ANTHROPIC" else "; most end in /v1"
            return f"its address {address} (--base-url, or {named}.base_url{ending})"
        return f"{prefix}_BASE_URL"

    async def close(self) -> None:
        if self._http:
            await self._http.aclose()


async def _note_response(response: httpx2.Response) -> None:
    if (seen := progress.current.get()) and response.is_success and response.request.method == "POST":
        seen.on_taken(response.headers)
