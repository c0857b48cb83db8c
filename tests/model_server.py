"""A scripted model behind OpenAI's and Anthropic's wire formats, on loopback. It is not a real model."""

import asyncio
import contextlib
import inspect
import json
from dataclasses import dataclass

KEY = "sk-scripted-0123456789"


@dataclass
class Say:
    text: str = ""
    code: str | None = None
    cut: bool = False  # the stream stops halfway, and ends as if all were well
    reset: bool = False  # the connection drops halfway
    length: bool = False


@dataclass
class Refuse:
    status: int
    message: str = "scripted refusal"
    code: str | None = None


class Asked:
    """One request, the same for either format."""

    def __init__(self, body):
        self.body = body
        self.messages = [message for message in body["messages"] if message["role"] != "system"]
        system = [message["content"] for message in body["messages"] if message["role"] == "system"]
        self.system = _text(body.get("system") or system)
        self.task, self.last = _text(self.messages[0]["content"]), _text(self.messages[-1]["content"])
        self.step = sum(message["role"] == "assistant" for message in self.messages)


def _text(content):
    if isinstance(content, list):
        return "\n".join(map(_text, content))
    return _text(content.get("text") or content.get("content")) if isinstance(content, dict) else content or ""


class ModelServer:
    def __init__(self, script=None, delay_s=0):
        self.script = script
        self.delay_s = delay_s
        self.requests = []
        self.input_tokens = self.output_tokens = self.connections = self.in_flight = self.most_in_flight = 0
        self._serving = set()

    def environment(self):
        return {
            "OPENAI_BASE_URL": f"{self.url}/v1",
            "OPENAI_API_KEY": KEY,
            "ANTHROPIC_BASE_URL": self.url,
            "ANTHROPIC_API_KEY": KEY,
        }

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
        with contextlib.closing(writer), contextlib.suppress(EOFError, ConnectionError, asyncio.CancelledError):
            while True:
                head = (await reader.readuntil(b"\r\n\r\n")).decode().lower()
                body = json.loads(await reader.readexactly(int(head.split("content-length:")[1].split()[0])))
                if not await self._answer(Asked(body), "/messages" in head.split()[1], writer):
                    break
        self._serving.discard(asyncio.current_task())

    async def _answer(self, asked, anthropic, writer):
        self.requests.append(asked)
        self.in_flight += 1
        self.most_in_flight = max(self.most_in_flight, self.in_flight)
        try:
            await asyncio.sleep(self.delay_s)
            reply = self.script(asked) if callable(self.script) else self.script.pop(0)
            reply = await reply if inspect.isawaitable(reply) else reply
        finally:
            self.in_flight -= 1
        reply = Say(reply) if isinstance(reply, str) else reply
        status, kind = 200, "application/json"
        if isinstance(reply, Refuse):
            error = {"type": "invalid_request_error", "message": reply.message, "code": reply.code}
            status, data = reply.status, json.dumps({"type": "error", "error": error})
        else:
            usage = len(json.dumps(asked.body)) // 6, len(reply.text + (reply.code or "")) // 4 + 1
            if not reply.cut and not reply.reset:
                self.input_tokens += usage[0]
                self.output_tokens += usage[1]
            whole, events = (_anthropic if anthropic else _openai)(
                reply, usage, f"call_{asked.step}", asked.body["model"]
            )
            data = json.dumps(whole)
            if asked.body.get("stream"):
                kind, data = "text/event-stream", "".join(events[:3] if reply.cut else events)
        head = f"HTTP/1.1 {status} X\r\nContent-Type: {kind}\r\nContent-Length: {len(data)}\r\n\r\n"
        reset = getattr(reply, "reset", False)
        writer.write((head + (data[: len(data) // 2] if reset else data)).encode())
        await writer.drain()
        return not reset


def _halves(text):
    return [text[: len(text) // 2], text[len(text) // 2 :]]


def _openai(reply, usage, call_id, model):
    arguments = json.dumps({"code": reply.code})
    call = {"id": call_id, "type": "function", "function": {"name": "python", "arguments": arguments}}
    reason = "length" if reply.length else "tool_calls" if reply.code else "stop"
    counts = {"prompt_tokens": usage[0], "completion_tokens": usage[1], "total_tokens": sum(usage)}
    base = {"id": "scripted", "created": 1, "model": model}
    message = {"role": "assistant", "content": reply.text or None} | ({"tool_calls": [call]} if reply.code else {})
    choice = {"index": 0, "message": message, "finish_reason": reason}
    if reply.code:
        deltas = [{"tool_calls": [{**call, "index": 0, "function": {"name": "python", "arguments": ""}}]}]
        deltas += [{"tool_calls": [{"index": 0, "function": {"arguments": half}}]} for half in _halves(arguments)]
    else:
        deltas = [{"role": "assistant"}, *({"content": half} for half in _halves(reply.text))]
    chunks = [{"choices": [{"index": 0, "delta": delta, "finish_reason": None}]} for delta in deltas]
    chunks += [{"choices": [{"index": 0, "delta": {}, "finish_reason": reason}]}, {"choices": [], "usage": counts}]
    events = [f"data: {json.dumps({**base, 'object': 'chat.completion.chunk', **chunk})}\n\n" for chunk in chunks]
    return {**base, "object": "chat.completion", "choices": [choice], "usage": counts}, [*events, "data: [DONE]\n\n"]


def _anthropic(reply, usage, call_id, model):
    reason = "max_tokens" if reply.length else "tool_use" if reply.code else "end_turn"
    base = {"id": "scripted", "type": "message", "role": "assistant", "model": model, "stop_sequence": None}
    if reply.code:
        block = {"type": "tool_use", "id": call_id, "name": "python", "input": {"code": reply.code}}
        empty, delta = {**block, "input": {}}, {"type": "input_json_delta", "partial_json": json.dumps(block["input"])}
    else:
        block = {"type": "text", "text": reply.text}
        empty, delta = {**block, "text": ""}, {"type": "text_delta", "text": reply.text}
    opening = {**base, "content": [], "stop_reason": None, "usage": {"input_tokens": usage[0], "output_tokens": 0}}
    events = [
        {"type": "message_start", "message": opening},
        {"type": "content_block_start", "index": 0, "content_block": empty},
        {"type": "content_block_delta", "index": 0, "delta": delta},
        {"type": "content_block_stop", "index": 0},
        {"type": "message_delta", "delta": {"stop_reason": reason}, "usage": {"output_tokens": usage[1]}},
        {"type": "message_stop"},
    ]
    counts = {"input_tokens": usage[0], "output_tokens": usage[1]}
    whole = {**base, "content": [block], "stop_reason": reason, "usage": counts}
    return whole, [f"event: {event['type']}\ndata: {json.dumps(event)}\n\n" for event in events]
