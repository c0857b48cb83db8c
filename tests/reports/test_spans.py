"""OpenTelemetry spans, as a collector of our own on the loopback gets them."""

import http.server
import sys
import threading
from types import SimpleNamespace

import pytest
from opentelemetry import trace
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.semconv._incubating.attributes import gen_ai_attributes

from hostbridge import ConfigError, HostError, ModelError, Session, handler
from hostbridge.testing import Code, ScriptedModel
from support import chatty, value

pytestmark = pytest.mark.usefixtures("guest")

CONVENTIONAL = {name for key, name in vars(gen_ai_attributes).items() if key.startswith("GEN_AI_")}
SANDBOXED = {"kernel": False, "agents": {"runtime": "sandbox", "grants": ["shop.*"]}}
OTLP = {"telemetry": {"spans": "otlp"}}


@pytest.fixture
def collector(monkeypatch):
    bodies = []

    class Collect(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            bodies.append(self.rfile.read(int(self.headers["Content-Length"])))
            self.send_response(200)
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Collect) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", f"http://127.0.0.1:{server.server_port}/v1/traces")
        yield bodies
        server.shutdown()


def received(bodies):
    """Each span, by the names from its trace's root down to it."""
    resources = (one for body in bodies for one in ExportTraceServiceRequest.FromString(body).resource_spans)
    spans = {span.span_id: span for one in resources for scope in one.scope_spans for span in scope.spans}

    def path(span):
        return (*(path(spans[span.parent_span_id]) if span.parent_span_id else ()), span.name)

    def facts(span):
        attributes = {one.key: getattr(one.value, one.value.WhichOneof("value")) for one in span.attributes}
        return SimpleNamespace(path=path(span), attributes=attributes, failed=span.status.code == 2)

    return list(map(facts, sorted(spans.values(), key=lambda span: span.start_time_unix_nano)))


@handler("shop.price")
def price(item: str) -> int:
    with trace.get_tracer("shop").start_as_current_span("look it up"):
        if item != "tea":
            raise HostError(f"no {item}", "not_found")
        return 3


def script(prompt):
    task, step = prompt.messages[0].text, len(prompt.messages) // 2
    if not prompt.with_tool:
        return "Private reply"
    if task.startswith("Private child"):
        raise ModelError("Private refusal", "refused")
    steps = [
        "await rlm.llm('Private prompt', temperature=1); await host.shop.price('Private item')",
        "await rlm.ask('Private child', name='child')",
        "await host_request('shop.absent', {})",
        "finish('Private answer')",
    ]
    return Code(steps[step])


async def test_spans_nest_as_the_work_did_and_hold_none_of_its_text(collector):
    async with Session(model=ScriptedModel(script), handlers=[price], **SANDBOXED, **OTLP) as session:
        await session.ask("Private task")
    spans, root, cell = received(collector), "invoke_agent root", "execute_tool python"
    assert {span.path: span.attributes["error.type"] for span in spans if span.failed} == {
        (root, cell): "HostError",
        (root, cell, "execute_tool shop.price"): "not_found",
        (root, cell, "execute_tool shop.absent"): "not_available",
        (root, cell, "execute_tool rlm.ask"): "refused",
        (root, cell, "execute_tool rlm.ask", "invoke_agent child"): "refused",
        (root, cell, "execute_tool rlm.ask", "invoke_agent child", "chat model"): "refused",
    }
    assert [span.path[1] for span in spans if len(span.path) == 2] == ["chat model", cell] * 4
    (plain,) = (span for span in spans if span.path == (root, cell, "execute_tool rlm.llm", "chat model"))
    assert plain.attributes["gen_ai.request.temperature"] == 1
    calls = [span.attributes for span in spans if span.attributes["gen_ai.operation.name"] == "chat"]
    assert sum(call.get("gen_ai.usage.input_tokens", 0) for call in calls) == session.usage.input_tokens > 0
    assert {key for span in spans for key in span.attributes if key.startswith("gen_ai.")} <= CONVENTIONAL
    assert b"Private" not in b"".join(collector)


async def test_each_turn_is_a_span_with_its_own_tokens_and_the_real_model(collector, server):
    server.script, address = lambda asked: "Done.", server.environment()["OPENAI_BASE_URL"]
    named = {"cheap": {"model": "openai-chat:scripted", "base_url": address, "api_key_env": "OPENAI_API_KEY"}}
    async with Session(model="cheap", models={"named": named}, **SANDBOXED, **OTLP) as session:
        agent = await session.agent(name="talk")
        await agent.send("One.")
        await agent.send("Two.")
    spans = received(collector)
    turns, calls = ([one.attributes for one in spans if one.path[-1] == name] for name in ("invoke_agent talk", "chat scripted"))  # fmt: skip
    assert len(turns) == 2
    assert [one["gen_ai.usage.input_tokens"] for one in turns] == [one["gen_ai.usage.input_tokens"] for one in calls]
    assert [calls[0][key] for key in ("gen_ai.provider.name", "server.address")] == ["openai", "127.0.0.1"]


async def test_they_join_the_programs_trace_only_if_asked_to(collector, monkeypatch):
    (provider := TracerProvider()).add_span_processor(SimpleSpanProcessor(kept := InMemorySpanExporter()))
    monkeypatch.setattr(trace, "get_tracer_provider", lambda: provider)
    async with Session(model=chatty(), **SANDBOXED) as session:
        await session.ask("Say: a")
    assert (collector, kept.get_finished_spans()) == ([], ())

    model = ScriptedModel(lambda prompt: Code("finish(await host.shop.price('tea'))"))
    async with Session(model=model, handlers=[price], telemetry={"spans": "global"}, **SANDBOXED) as session:
        with provider.get_tracer("program").start_as_current_span("job"):
            await session.ask("Go.")
    names = {span.context.span_id: span.name for span in kept.get_finished_spans()}
    parents = {span.name: span.parent and names[span.parent.span_id] for span in kept.get_finished_spans()}
    assert (parents["invoke_agent root"], parents["look it up"]) == ("job", "execute_tool shop.price")
    assert collector == []


async def test_an_edit_of_the_file_switches_them_on_and_off(collector, tmp_path):
    (file := tmp_path / "c.toml").touch()
    async with Session(model=chatty(), config=file, agents={"runtime": "sandbox"}) as session:
        for name, to in (("heard", "otlp"), ("unheard", "off")):
            file.write_text(f'telemetry.spans = "{to}"')
            await value(session, f"await host_request('host.trust', {{}}); await rlm.ask('Say: a', name={name!r})")
    agents = [span.path for span in received(collector) if span.path[-1].startswith("invoke_agent")]
    assert agents == [("execute_tool rlm.ask", "invoke_agent heard")]


def test_without_the_extra_the_error_names_it(monkeypatch):
    monkeypatch.delitem(sys.modules, "hostbridge.reports.spans", raising=False)
    monkeypatch.setitem(sys.modules, "opentelemetry.sdk.trace", None)
    with pytest.raises(ConfigError, match=r"hostbridge\[otel\]"):
        Session(**OTLP)


@pytest.mark.slow
async def test_what_a_cells_tool_asks_of_the_host_lies_below_the_agent_that_called_it(collector):
    model = ScriptedModel(lambda prompt: Code("finish(rate())") if prompt.with_tool else "High.")
    async with Session(model=model, agents={"runtime": "sandbox"}, **OTLP) as session:
        await value(
            session, "async def rate(): return await rlm.llm('Rate?')\nawait rlm.map('Go.', [0, 1], tools=[rate])"
        )
    paths = [span.path for span in received(collector)]
    below = ("execute_tool python", "execute_tool rate", "execute_tool rlm.llm", "chat model")
    assert sorted(path[-5:] for path in paths if "execute_tool rlm.llm" in path[:-1]) == [
        (f"invoke_agent item-{n}", *below) for n in range(2)
    ]
    assert [path for path in paths if "tools." in path[-1]] == []
