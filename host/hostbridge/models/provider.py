"""Hosted models and compatible servers, through pydantic-ai. Importing this takes over a second."""

import asyncio
import contextlib
import re
import warnings
from typing import Any

from pydantic_ai import messages
from pydantic_ai.direct import model_request, model_request_stream
from pydantic_ai.models import ModelRequestParameters, infer_model
from pydantic_ai.output import OutputObjectDefinition
from pydantic_ai.settings import ModelSettings
from pydantic_ai.tools import ToolDefinition

from ..config import NamedModel
from ..records.messages import TOOL_NAME, Prompt, Reply
from . import progress
from .base import TOOL_DESCRIPTION, TOOL_SCHEMA, ModelError, OnText
from .compatible import ChatRepairs, listed_context_tokens
from .drafts import Arguments, Thought
from .endpoints import Endpoint
from .failures import about_images, explain
from .history import Form, history
from .prices import ListPrice
from .responses import counts_of, reply_of

_TOOLS = [ToolDefinition(name=TOOL_NAME, description=TOOL_DESCRIPTION, parameters_json_schema=TOOL_SCHEMA)]
_ABOUT_SCHEMAS = re.compile(r"schema|response_format|output_config|output_format|structured", re.IGNORECASE)
_USER_AFTER_TOOL = re.compile(r"role\W+user\W+after role\W+tool")  # Mistral's templates
_DEAR_IMAGE_TOKENS = 48_169  # gpt-4o-mini counts 33 times the usual, up to these

# Dropping old images does this. pydantic-ai sends the request again, and its advice is for whoever built the prompt.
warnings.filterwarnings("ignore", ".* rejected a replayed thinking block")


class ProviderModel:
    def __init__(self, name: str, settings: NamedModel | None = None) -> None:
        self.name = name
        settings = settings or NamedModel(model=name)
        self._endpoint = Endpoint(name, settings)
        self._model = model = infer_model(settings.model, self._endpoint.provider)
        self._endpoint.check_address(model.base_url)
        self.endpoint = f"{model.base_url} {settings.api_key_env or ''}"  # limits are those of a key there
        self._takes_markers = bool(model.profile.get("supports_cache"))
        self._takes_schemas = bool(model.profile.get("supports_json_schema_output"))
        self._repairs = ChatRepairs(model) if hasattr(model, "validate_completion") else None
        self._form = Form(self._takes_markers, model.system in ("anthropic", "openai") and not self._repairs)
        self.takes_images = model.profile.get("supports_image_input", True)
        self.extra_image_tokens = _DEAR_IMAGE_TOKENS if "gpt-4o-mini" in model.model_name else 0
        self.context_tokens = model.context_window
        self._price = ListPrice(model.model_name, model.system)
        self.caches = self._takes_markers or self._price.is_known  # a hosted model does, with or without markers
        # The SDK's own retries would be hidden from the ledger. As a setting, this copies the client for each request.
        self._settings = ModelSettings(max_retries=0)
        if isinstance(getattr(client := getattr(model, "client", None), "max_retries", None), int):
            client.max_retries, self._settings = 0, ModelSettings()  # type: ignore[union-attr]
        self.is_key_refused = False  # at its last call
        self._exits = contextlib.AsyncExitStack()
        self._entered = False
        self._starting = asyncio.Lock()

    async def complete(self, prompt: Prompt, on_text: OnText | None) -> Reply:
        form = self._form
        try:
            return await self._complete(prompt, on_text)
        except ModelError as error:
            if error.billed or not form.user_after_results or not _USER_AFTER_TOOL.search(str(error)):
                raise
        self._form = form._replace(user_after_results=False)
        return await self._complete(prompt, on_text)

    async def _complete(self, prompt: Prompt, on_text: OnText | None) -> Reply:
        schema = prompt.output_schema
        if self._takes_schemas and isinstance(schema, dict) and schema.get("type") == "object":
            try:
                return await self._request(prompt, on_text, OutputObjectDefinition(schema, "answer"))
            except ModelError as error:
                # Each provider holds to only some schemas. The prompt states it too, and the reply is checked.
                if error.billed or error.retry_after is not None or not _ABOUT_SCHEMAS.search(str(error)):
                    raise
        return await self._request(prompt, on_text, None)

    async def _request(self, prompt: Prompt, on_text: OnText | None, output: OutputObjectDefinition | None) -> Reply:
        if not self._entered:
            self._entered = True
            await self._exits.enter_async_context(self._model)
        # One at a time. Begun in one turn of the loop, a batch's requests would advance in step, and all leave as
        # late as the last; so would each later wave, and the CPU would never work while the model does.
        async with self._starting:
            await asyncio.sleep(0)
        settings = self._settings.copy()
        for key in ("max_tokens", "temperature", "thinking"):
            if (value := getattr(prompt, key)) is not None:
                settings[key] = value
        if prompt.temperature is not None and self._model.system == "anthropic":
            settings["extra_headers"] = {"anthropic-version": "2023-06-01"}  # later versions take no temperature
        if prompt.cache and self._takes_markers:
            settings["cache"] = True if prompt.cache == "all" else {"messages": False}
        parameters = ModelRequestParameters(
            function_tools=_TOOLS if prompt.with_tool else [],
            output_mode="native" if output else "text",
            output_object=output,
        )
        options: dict[str, Any] = {
            "model_settings": settings,
            "model_request_parameters": parameters,
            "instrument": False,
        }
        said, seen = history(prompt, self._form), progress.current.get()
        if seen and self._repairs and (prompt.thinking or self._model.profile.get("thinking_always_enabled")):
            seen.thinks()  # a chat stream gives no sign of that
        repairs, stream = self._repairs, None
        try:
            if on_text is None:
                response = await model_request(repairs.unstreamed if repairs else self._model, said, **options)
            else:
                model = repairs.streamed if repairs else self._model
                async with model_request_stream(model, said, **options) as stream:
                    uncounted = seen
                    async for event in stream:
                        if uncounted and stream.usage.input_tokens:
                            uncounted.on_counted(counts_of(stream.get()))
                            uncounted = None
                        if seen and isinstance(getattr(event, "part", None), messages.ThinkingPart):
                            seen.thinks()
                        on_text(_fragment(event))
                response = stream.get()
        except Exception as error:
            # Of the streams that fail, only those of OpenAI's Responses end with their counts.
            counted = stream is not None and getattr(stream, "_status", None) == "failed"
            counts = counts_of(stream.get()) if stream and counted else None
            self.is_key_refused = getattr(error, "status_code", None) == 401
            failure = explain(self.name, error, counts, self._endpoint.setting)
            raise (about_images(self.name, error, failure) if prompt.images else failure) from error
        self.is_key_refused = False
        reply = reply_of(self.name, response, streamed=stream is not None)
        if repairs:
            repairs.check_for_overflow(self.name, prompt, reply)
        return reply

    async def ask_context_tokens(self) -> int | None:
        return await listed_context_tokens(self._model) if self._repairs else None

    def cost(self, reply: Reply) -> float | None:
        return self._price.usd(reply)

    async def close(self) -> None:
        await self._exits.aclose()
        await self._endpoint.close()


def _fragment(event: object) -> str:
    part = getattr(event, "delta", None) or (event.part if isinstance(event, messages.PartStartEvent) else None)
    pieces = (getattr(part, name, None) for name in ("content", "content_delta", "args", "args_delta"))
    piece = next((piece for piece in pieces if isinstance(piece, str)), "")
    if isinstance(part, messages.ThinkingPart | messages.ThinkingPartDelta):
        return Thought(piece)
    return Arguments(piece) if isinstance(part, messages.ToolCallPart | messages.ToolCallPartDelta) else piece
