"""A recorded session as one page that needs no network. `viewer/` holds what draws it, from the data written here."""

import base64
import collections
import hashlib
import html
import json
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from hostbridge_protocol.text import clip, one_line, plain
from hostbridge_protocol.views.agents import output_text, picture
from hostbridge_protocol.views.markup import usage_text

from ..agents.code import message_text
from ..records.messages import Message, Text
from ..records.rows import AgentRow
from ..store import locks
from ..store.history import History
from ..util import paths
from ..util.files import PRIVATE, write_whole
from . import troubles
from .outline import in_tree_order
from .record import Data, Record, is_step, score_text, settings, setup

_VIEWER = Path(__file__).with_name("viewer")
_TEXT_CHARS = 400_000
_ALL_CHARS, _TEXT_CHARS_AFTERWARDS = 100_000_000, 2000  # a browser holds a few times that
_LINE_CHARS, _SHARED_CHARS = 200, 12
_PAGE = """<!doctype html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; base-uri 'none'; form-action 'none'; \
img-src data:; style-src '{style_hash}'; script-src '{script_hash}'">
<title>hostbridge {title}</title><style>{style}</style></head>
<body><noscript>This page is drawn by a script of its own. It loads nothing.</noscript>
<script type="application/json" id="record">{data}</script>
<script>{script}</script></body></html>
"""


def write(
    history: History, session_id: str, path: Path | None = None, agent_id: str | None = None, **how: bool
) -> Path:
    """By default into the session's own folder. It opens on `agent_id`. `how` is for the `Record`."""
    record = Record(history, session_id, None, **{"own_cells": False} | how)
    if path is None:
        path = paths.private_folder(*locks.session_folder(session_id).relative_to(paths.home()).parts) / "page.html"
    style = (_VIEWER / "page.css").read_text("utf-8")
    script = "\n".join((_VIEWER / f"{name}.js").read_text("utf-8") for name in ("common", "agent", "session"))
    data = json.dumps(_Data(record).whole() | {"opens": agent_id}, ensure_ascii=False, separators=(",", ":"))
    parts = {"style": style, "script": script, "style_hash": _hash(style), "script_hash": _hash(script)}
    write_whole(path, _PAGE.format(title=html.escape(session_id), data=data.replace("<", "\\u003c"), **parts), PRIVATE)
    return path


def _hash(text: str) -> str:
    return f"sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}"


class _Data:
    """Each long text and each image is in `texts` once, and stands elsewhere as its position there."""

    def __init__(self, record: Record) -> None:
        self._record = record
        self._positions: dict[bytes, int] = {}
        self._texts: list[str] = []
        self._room = _ALL_CHARS
        self._cut = 0
        self._is_live = locks.is_live(record.session_id)
        self._requests = troubles.of_requests(record)
        self._items = {key: item for some in record.children.values() for key, item in _items(some, record.redact)}

    def whole(self) -> Data:
        record, session = self._record, self._record.summary()
        # Those that failed have the first claim to the page's room.
        shown = {agent.id: self._agent(agent) for agent in sorted(record.agents, key=lambda agent: not agent.error)}
        parents = {agent.parent_id for agent in record.agents}
        agents = [
            shown[agent.id] | {"depth": depth}
            for depth, agent in in_tree_order(record.agents)
            if agent.spec or agent.id in parents or shown[agent.id]["steps"] or shown[agent.id]["troubles"]
        ]
        session |= {"settings": _indented(session["settings"]), "exported": time.time(), "live": self._is_live}
        return {"session": session, "agents": agents, "texts": self._texts, "cut": self._cut}

    def _agent(self, agent: AgentRow) -> Data:
        record = self._record
        facts, calls = record.agent(agent, apart=True), list(record.model_calls(agent.id, apart=True))
        task, outcome = facts["task"] or {}, record.outcome(agent) if agent.spec else ""
        times, context = record.history.message_times(agent.id), task.get("context")
        messages = [self._message(said) | {"started": at} for said, at in zip(facts["messages"], times, strict=False)]
        own = list(filter(is_step, calls))
        steps = [
            *(self._call(number, call) for number, call in enumerate(calls, 1)),
            *map(self._cell, facts["cells"]),
            *(self._unanswered(number, one) for number, one in enumerate(facts.get("failed_prompts", ()), 1)),
        ]
        unfinished = agent.ended is None and not self._is_live
        return {
            **{key: facts[key] for key in ("id", "parent_id", "started", "ended")},
            "name": plain(facts["name"]),
            "status": "" if not task else "interrupted" if unfinished else agent.status,
            "model": task.get("model"),
            "usage": usage_text(facts["usage"]),
            "tokens": agent.usage.tokens,
            "item": self._items.get(agent.id, ""),
            "gist": one_line(outcome, _LINE_CHARS),
            "prompt": self._text(task.get("prompt", "")),
            "context": context and {key: self._text(context.get(key, "")) for key in ("description", "preview")},
            "outcome": self._text(outcome),
            "score": self._text(score_text(facts["scored"]) if "scored" in facts else ""),
            "origin": self._text(task.get("cell_source") or ""),
            "system": self._text(own[-1]["prompt"]["system"] if own else ""),
            "setup": self._text(_indented(setup(facts, calls)) if task else ""),
            "messages": messages,
            "steps": steps,
            "troubles": [*troubles.of_agent(facts, calls, self._is_live), *self._requests.get(agent.id, ())],
        }

    def _message(self, data: Data) -> Data:
        """Its parts stay apart, so that what the items of a batch share is kept once."""
        message = Message.from_dict(data)
        parts = [part.text for part in message.parts if isinstance(part, Text)]
        shown: Data = {"role": message.role, "texts": list(map(self._text, parts))}
        if message.calls and not message.fenced:
            shown["calls"] = self._text(message_text(Message("assistant", calls=message.calls)))
        if message.images:
            shown["images"] = [self._image(*part) for part in data["parts"] if not isinstance(part, str)]
        # In the transcript, a cell stands for the message that holds its code and for the one that holds its output.
        if message.ran or (message.calls and (message.fenced or not message.text.strip())):
            shown["hidden"] = True
        return shown

    def _call(self, number: int, call: Data) -> Data:
        prompt, error = call.get("prompt", {}), troubles.error_of(call)
        return {
            "key": f"call/{number}",
            **{key: call[key] for key in ("model", "started", "ended")},
            "usage": usage_text(call["usage"]).removeprefix("1 call · "),
            "settings": self._text(json.dumps(settings(call), ensure_ascii=False)),
            "system": self._text(prompt.get("system", "")),
            "sent": prompt.get("message_count") or [self._message(said) for said in prompt.get("messages", ())],
            "reply": call.get("reply") and self._message(call["reply"]),
            "error": error and self._text(f"{error['code']}: {error['message']}"),
        }

    def _cell(self, cell: Data) -> Data:
        facts = {key: cell[key] for key in ("status", "started", "ended")}
        outputs = list(self._outputs(cell["outputs"]))
        return {"key": f"cell/{cell['number']}", **facts, "code": self._text(cell["code"]), "outputs": outputs}

    def _outputs(self, outputs: list[Data]) -> Iterator[tuple[str, int]]:
        """An agent's HTML is never passed on; its plain text stands in for it."""
        for output in outputs:
            if figure := picture(output):
                yield "image", self._image(*figure)
            else:
                yield "error" if output["output_type"] == "error" else "text", self._text(output_text(output))

    def _unanswered(self, number: int, failed: Data) -> Data:
        return {
            "key": f"prompt/{number}",
            "started": failed["time"],
            "ended": failed["time"],
            "position": failed["position"],
            "prompt": self._text(failed["prompt"]),
            "error": self._text(f"{failed['code']}: {failed['message']}"),
        }

    def _image(self, media_type: str, data: str) -> int:
        if len(data) > self._room:
            self._cut += 1
            return self._text("[An image is left out, as the page is full.]")
        return self._text(f"data:{media_type};base64,{data}", is_image=True)

    def _text(self, text: str, is_image: bool = False) -> int:
        key = hashlib.sha256(text.encode(errors="surrogatepass")).digest()
        if key not in self._positions:
            limit = _TEXT_CHARS if self._room > 0 else _TEXT_CHARS_AFTERWARDS
            self._cut += len(text) > limit and not is_image
            self._positions[key] = len(self._texts)
            self._texts.append(text if is_image else plain(clip(text, limit)))
            self._room -= len(self._texts[-1])
        return self._positions[key]


def _items(siblings: list[AgentRow], redact: Callable[[str], str]) -> Iterator[tuple[str, str]]:
    """For each, what tells it from the others: its context, its prompt from where those differ, or both."""
    specs = {agent.id: agent.spec for agent in siblings if agent.spec}
    contexts = collections.Counter(spec.context and spec.context.handle for spec in specs.values())
    prompts = collections.Counter(spec.prompt for spec in specs.values())
    shown = {prompt: redact(prompt) for prompt in prompts}
    shared = os.path.commonprefix(list(shown.values())) if len(shown) > 1 else ""  # noqa: RUF071
    start = shared[:-_SHARED_CHARS].replace("\n", " ").rfind(" ") + 1  # a few words lead up to the difference
    for agent_id, spec in specs.items():
        item = "…" * bool(start) + one_line(shown[spec.prompt][start:], _LINE_CHARS)
        if spec.context and contexts[spec.context.handle] <= prompts[spec.prompt]:
            about = redact(spec.context.preview or spec.context.description)
            item = about if prompts[spec.prompt] > 1 else f"{one_line(item, _LINE_CHARS // 3)} · {about}"
        yield agent_id, one_line(item, _LINE_CHARS)


def _indented(data: Any) -> str:
    return json.dumps(data, indent=2, ensure_ascii=False)
