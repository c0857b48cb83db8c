"""The way of one request through the provider: key, validation, context, limits, the script, the cache, the bill."""

import asyncio
import contextlib
import inspect
import itertools
import json
import time

from . import transport
from .anthropic_messages import Messages
from .billing import Bill
from .caching import Cache
from .dialects import Dialect
from .generation import write
from .limits import Limits
from .models import model_named
from .openai_chat import Chat
from .openai_responses import Responses
from .script import Refuse, Say

KEY = "sk-scripted-0123456789"
_JSON = {"content-type": "application/json"}


class ModelServer:
    """`script` is a list of replies, or a function of each `Asked`. A reply is a text, a `Say` or a `Refuse`.

    A request that the provider turns away by itself goes to `rejected`, and never reaches the script.
    """

    def __init__(self, script=None, delay_s=0, limits=None, dialect=None):
        self.script = script
        self.delay_s = delay_s  # before a reply begins
        self.piece_delay_s = 0  # between the events of a stream
        self.limits = limits or Limits()
        self.dialect = dialect or Dialect()  # of the chat format
        self.context_tokens = None  # in place of the model's own
        self.listed = None  # what the list of models says of the one model, if there is such a list
        self.keyless = []  # the paths that ask for no key, like a local server's
        self.clock = time.monotonic  # of limits, caches and overloads
        self.requests = []
        self.rejected = []
        self.bill = Bill()  # of every reply that was begun
        self.input_tokens = self.output_tokens = 0  # of those that were sent whole, with their counts
        self.connections = self.in_flight = self.most_in_flight = 0
        self._cache = Cache(lambda: self.clock())
        self._overloaded_until = None
        self._serials = itertools.count(1)
        self._serving = set()

    def environment(self):
        return {
            "OPENAI_BASE_URL": f"{self.url}/v1",
            "OPENAI_API_KEY": KEY,
            "ANTHROPIC_BASE_URL": self.url,
            "ANTHROPIC_API_KEY": KEY,
            "OLLAMA_BASE_URL": f"{self.url}/v1",
            "VLLM_BASE_URL": f"{self.url}/v1",
        }

    def overload(self, seconds):
        self._overloaded_until = self.clock() + seconds

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._serve, "127.0.0.1", 0, backlog=2048)
        self.url = f"http://127.0.0.1:{self._server.sockets[0].getsockname()[1]}"
        return self

    async def __aexit__(self, *exception):
        self._server.close()
        for task in self._serving:
            task.cancel()
        await asyncio.gather(*self._serving, return_exceptions=True)

    async def _serve(self, reader, writer):
        self.connections += 1
        self._serving.add(asyncio.current_task())
        with contextlib.suppress(asyncio.CancelledError):
            await transport.serve(reader, writer, self._answer)
        self._serving.discard(asyncio.current_task())

    async def _answer(self, request):
        apis = {"/v1/messages": Messages(), "/v1/responses": Responses(), "/v1/chat/completions": Chat(self.dialect)}
        if request.path == "/v1/models" and self.listed:
            model = {"id": "scripted", "object": "model", "created": 1, "owned_by": "tests"} | self.listed
            return transport.Response(200, _JSON, [json.dumps({"object": "list", "data": [model]})])
        if not (api := apis.get(request.path)):
            return transport.Response(404, {}, ["404 page not found"])
        try:
            asked, window_left, lookup = self._admit(api, request)
        except Refuse as refuse:
            self.rejected.append(refuse)
            return self._refusal(api, refuse)
        say = await self._ask_script(asked)
        if isinstance(say, Refuse):
            return self._refusal(api, say)
        if say.error and not asked.body.get("stream"):
            return self._refusal(api, say.error)
        written, bill = write(say, next(self._serials), asked.max_tokens, window_left), lookup.bill
        bill.output_tokens = written.tokens
        bill.price(model_named(asked.model))
        self.bill += bill
        self._cache.store(lookup)
        self.limits.spend("output_tokens", bill.output_tokens - 1)  # one was taken on admission
        return self._reply(api, asked, written, bill)

    def _admit(self, api, request):
        if request.path not in self.keyless:
            api.authenticate(request.headers, KEY)
        if self._overloaded_until is not None and self.clock() < self._overloaded_until:
            raise api.overloaded()
        asked = api.read(_parse(request.body, api.strict))
        if window := self.context_tokens or api.context_tokens or model_named(asked.model).context_tokens:
            api.fit(asked, window)
        lookup = api.look_up(self._cache, asked)
        wanted = api.wanted(asked, lookup.bill)
        if short := self.limits.take(wanted, self.clock()):
            name, wait_s = short
            refuse = api.limited(name, self.limits.buckets[name], wanted[name], wait_s)
            refuse.headers = refuse.headers if self.limits.headers else {}
            raise refuse
        return asked, window and window - asked.tokens, lookup

    async def _ask_script(self, asked):
        self.requests.append(asked)
        self.in_flight += 1
        self.most_in_flight = max(self.most_in_flight, self.in_flight)
        try:
            await asyncio.sleep(self.delay_s)
            reply = self.script(asked) if callable(self.script) else self.script.pop(0)
            reply = await reply if inspect.isawaitable(reply) else reply
        finally:
            self.in_flight -= 1
        return Say(reply) if isinstance(reply, str) else reply

    def _reply(self, api, asked, written, bill):
        say, headers = written.say, self._limit_headers(api)
        broken = say.cut or say.reset or say.error
        if not broken:
            self.input_tokens += bill.input_tokens
            self.output_tokens += bill.output_tokens
        if not asked.body.get("stream"):
            data = json.dumps(api.whole(asked, written, bill))
            return transport.Response(200, headers | _JSON, [data[: len(data) // 2] if broken else data], 0, say.reset)
        events = list(api.events(asked, written, bill))
        if broken:
            del events[max(1, min(len(events) // 2, len(events) - 3)) :]
        if say.error:
            events.append(api.error_event(say.error, asked, written, bill))
        headers["content-type"] = "text/event-stream"
        return transport.Response(200, headers, list(map(_server_sent, events)), self.piece_delay_s, say.reset)

    def _refusal(self, api, refuse):
        headers = self._limit_headers(api) | _JSON | refuse.headers
        return transport.Response(refuse.status, headers, [json.dumps(refuse.body or api.error(refuse))])

    def _limit_headers(self, api):
        return api.limit_headers(self.limits.buckets) if self.limits.headers else {}


def _parse(data, strict):
    try:
        body = json.loads(data)
        if strict and b"\\ud" in data.lower():
            json.dumps(body, ensure_ascii=False).encode()
    except ValueError as error:
        raise Refuse(400, f"The request body is not valid JSON: {error}") from None
    if "model" not in body:
        raise Refuse(400, "model: Field required")
    return body


def _server_sent(event):
    if isinstance(event, str):
        return f"data: {event}\n\n"
    return (f"event: {event['type']}\n" if "type" in event else "") + f"data: {json.dumps(event)}\n\n"
