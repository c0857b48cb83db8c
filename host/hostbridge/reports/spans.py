"""A session's events as OpenTelemetry spans, by the GenAI conventions. They hold no prompt, reply, code or argument."""

import contextvars
from collections.abc import Callable
from importlib.metadata import version
from typing import Any
from urllib.parse import urlsplit

from opentelemetry import context, trace
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace import INVALID_SPAN, Span, SpanKind, StatusCode

from hostbridge_protocol.text import one_line

from ..config import Config, NamedModel
from ..records import events
from ..records.agents import UNFINISHED
from ..records.usage import Usage
from ..util.secrets import redact
from ..util.threads import in_thread

Attributes = dict[str, Any]

_NAME_CHARS = 200
_CARRY_TOOLS = ("tools.serve", "tools.done")  # the call of the tool has the span
# Where the conventions have another name for a provider than a model's prefix.
_PROVIDERS = {
    "azure": "azure.ai.openai",
    "bedrock": "aws.bedrock",
    "google": "gcp.gemini",
    "google-cloud": "gcp.vertex_ai",
    "mistral": "mistral_ai",
    "openai-chat": "openai",
    "openai-responses": "openai",
    "xai": "x_ai",
}
_TOKENS = {
    "input_tokens": "gen_ai.usage.input_tokens",
    "output_tokens": "gen_ai.usage.output_tokens",
    "cache_read_tokens": "gen_ai.usage.cache_read.input_tokens",
    "cache_write_tokens": "gen_ai.usage.cache_creation.input_tokens",
}

# The request that a task serves, and whose it is. An agent's tasks inherit that of its parent which started it.
_request = contextvars.ContextVar[tuple[str | None, Span] | None]("request", default=None)


class Spans:
    """The `config` may change, and it may begin to listen while work is under way."""

    def __init__(
        self, config: Config, stream: events.Events, session_id: str, models: Callable[[str], NamedModel]
    ) -> None:
        self._config = config
        self._own: TracerProvider | None = None
        self._tracers: dict[str, trace.Tracer] = {"off": trace.NoOpTracer()}
        self._tracer()
        self._session_id = session_id
        self._models = models
        self._agents: dict[str | None, tuple[Span, Usage]] = {}  # with what it had used before this turn
        self._cells: dict[str | None, Span] = {}
        self._model_calls: dict[str, Span] = {}
        self._requests: dict[int, Span] = {}
        self._latest: dict[str | None, Span] = {}  # each agent's last request, which is the tool's while one runs
        stream.listen(events.AgentChanged, self._agent)
        stream.listen(events.CellStarted, self._cell_started)
        stream.listen(events.CellEnded, self._cell_ended)
        stream.listen(events.ModelCallStarted, self._model_call_started)
        stream.listen(events.ModelCallEnded, self._model_call_ended)
        stream.listen(events.CallDispatching, self._dispatching)
        stream.listen(events.CallSettled, self._settled)

    async def close(self) -> None:
        if self._own:
            await in_thread(self._own.shutdown)

    def _agent(self, event: events.AgentChanged) -> None:
        agent = event.agent
        if agent.spec and agent.status in UNFINISHED and agent.id not in self._agents:
            name = _label(agent.name)
            attributes = self._model(agent.spec.model) | {"gen_ai.agent.name": name, "gen_ai.conversation.id": agent.id}
            span = self._start("invoke_agent", name, agent.id, self._within(agent.parent_id), attributes)
            self._agents[agent.id] = span, agent.usage
        elif agent.status not in UNFINISHED and agent.id in self._agents:
            span, before = self._agents.pop(agent.id)
            self._latest.pop(agent.id, None)
            _end(span, agent.error and agent.error.code, _usage(agent.usage - before))

    def _cell_started(self, event: events.CellStarted) -> None:
        attributes = {
            "gen_ai.tool.name": "python",
            "gen_ai.tool.call.id": event.call_id,
            "hostbridge.cell": event.number,
        }
        parent = self._of_agent(event.agent_id)
        self._cells[event.agent_id] = self._start("execute_tool", "python", event.agent_id, parent, attributes)

    def _cell_ended(self, event: events.CellEnded) -> None:
        cell = event.cell
        error = _label(cell.error.type) if cell.status == "error" and cell.error else cell.status
        _end(self._cells.pop(event.agent_id, INVALID_SPAN), None if cell.status == "ok" else error)

    def _model_call_started(self, event: events.ModelCallStarted) -> None:
        prompt, attributes = event.prompt, self._model(event.model) | self._server(event.model)
        attributes |= {
            "gen_ai.request.temperature": None if prompt.temperature is None else float(prompt.temperature),
            "gen_ai.request.max_tokens": prompt.max_tokens,
            "gen_ai.output.type": None if prompt.output_schema is None else "json",
            "gen_ai.conversation.id": event.agent_id if event.in_conversation else None,
            "hostbridge.replayed": bool(event.reserved.replayed_calls) or None,
        }
        parent = self._of_agent(event.agent_id) if event.in_conversation else self._within(event.agent_id)
        is_here = event.reserved.replayed_calls or attributes["gen_ai.provider.name"] == "local"
        model, kind = attributes["gen_ai.request.model"], SpanKind.INTERNAL if is_here else SpanKind.CLIENT
        self._model_calls[event.id] = self._start("chat", model, event.agent_id, parent, attributes, kind)

    def _model_call_ended(self, event: events.ModelCallEnded) -> None:
        attributes = _usage(event.usage)
        if message := event.reply and event.reply.message:
            reason = "length" if message.truncated else "tool_call" if message.calls and not message.fenced else "stop"
            attributes["gen_ai.response.finish_reasons"] = [reason]
        _end(self._model_calls.pop(event.id, INVALID_SPAN), event.error and event.error.code, attributes)

    def _dispatching(self, event: events.CallDispatching) -> None:
        if event.receipt.capability in _CARRY_TOOLS:
            return
        for_whom = event.agent_id
        if tool_call := self._latest.get(event.payer_id):
            _request.set((for_whom := event.payer_id, tool_call))
        self._requests[id(event.receipt)] = span = self._of_request(event, for_whom)
        if not tool_call and for_whom in self._agents:
            self._latest[for_whom] = span
        # This is the handler's own task, so neither needs undoing. Spans that the handler makes go below this one.
        _request.set((for_whom, span))
        context.attach(trace.set_span_in_context(span))

    def _settled(self, event: events.CallSettled) -> None:
        if (receipt := event.receipt).capability not in _CARRY_TOOLS:
            span = self._requests.pop(id(receipt), None) or self._of_request(event, event.agent_id)
            _end(span, receipt.code, {"hostbridge.outcome": receipt.outcome})

    def _of_request(self, event: events.CallDispatching | events.CallSettled, for_whom: str | None) -> Span:
        name, call_id = _label(event.receipt.capability), event.receipt.call_id[:_NAME_CHARS]
        attributes = {"gen_ai.tool.name": name, "gen_ai.tool.call.id": call_id, "hostbridge.run.id": event.run_id}
        return self._start("execute_tool", name, event.agent_id, self._within(for_whom), attributes)

    def _of_agent(self, agent_id: str | None) -> Span | None:
        return self._agents[agent_id][0] if agent_id in self._agents else None

    def _within(self, agent_id: str | None) -> Span | None:
        """The innermost of that agent's that is open: this task's request, its cell, or its own."""
        if (request := _request.get()) and request[0] == agent_id and request[1].is_recording():
            return request[1]
        return self._cells.get(agent_id) or self._of_agent(agent_id)

    def _start(
        self,
        operation: str,
        subject: str,
        agent_id: str | None,
        parent: Span | None,
        attributes: Attributes,
        kind: SpanKind = SpanKind.INTERNAL,
    ) -> Span:
        """With no `parent`, it goes below the program's current span."""
        common = {"gen_ai.operation.name": operation, "gen_ai.agent.id": agent_id, "session.id": self._session_id}
        given = {key: value for key, value in (common | attributes).items() if value is not None}
        within = trace.set_span_in_context(parent) if parent else None
        return self._tracer().start_span(f"{operation} {subject}", within, kind, given)

    def _model(self, name: str) -> Attributes:
        prefix, colon, model = self._models(name).model.partition(":")
        provider = _PROVIDERS.get(prefix, prefix) if colon else "custom"
        return {"gen_ai.provider.name": provider, "gen_ai.request.model": model or prefix}

    def _server(self, name: str) -> Attributes:
        if not (url := urlsplit(self._models(name).base_url or "")).hostname:
            return {}
        return {"server.address": url.hostname, "server.port": url.port or (443 if url.scheme == "https" else 80)}

    def _tracer(self) -> trace.Tracer:
        if (to := self._config.telemetry.spans) not in self._tracers:
            if to == "otlp":
                self._own = _exporting()
            provider = self._own if to == "otlp" else None
            self._tracers[to] = trace.get_tracer("hostbridge", version("hostbridge"), provider)
        return self._tracers[to]


def _label(text: str) -> str:
    """An agent may have chosen it."""
    return one_line(redact(text), _NAME_CHARS)


def _exporting() -> TracerProvider:
    """The standard OTEL_* variables say where to, and may name the service otherwise."""
    provider = TracerProvider(
        resource=Resource.create({"service.name": "hostbridge"}).merge(OTELResourceDetector().detect())
    )
    provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
    return provider


def _usage(usage: Usage) -> Attributes:
    """Only what a provider has counted."""
    counts = {name: tokens for key, name in _TOKENS.items() if (tokens := getattr(usage, key))}
    return counts | ({"hostbridge.usage.usd": usage.usd} if usage.usd else {})


def _end(span: Span, error: str | None, attributes: Attributes | None = None) -> None:
    span.set_attributes(attributes or {})
    if error:
        span.set_attribute("error.type", str(error))
        span.set_status(StatusCode.ERROR)
    span.end()
