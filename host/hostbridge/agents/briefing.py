"""What an agent is told before its first step: the facts that `system.j2` and `task.j2` put into words."""

import contextlib
import csv
import functools
import importlib.util
import json
import re
import sys
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from hostbridge_protocol.errors import HostError
from hostbridge_protocol.schemas import signature_text
from hostbridge_protocol.views.table import summary

from ..broker.plan import Plan
from ..broker.table import Table
from ..config import MB, Config
from ..models.catalog import Catalog
from ..processes import confinement
from ..records.agents import AgentSpec, ContextRef
from ..records.messages import Thinking
from ..skills.catalog import Skills
from .prompting import Prompts

_SMALL_WINDOW_TOKENS = 8192
_SHORT_PREVIEW_CHARS, _SHORT_PREVIEW_LINES = 300, 3
_CHARS_PER_TOKEN = 2  # low, so that logs and tables fit too, with room for the reply
# Whether these are there decides how a model goes about a task.
_WELL_KNOWN = "numpy pandas polars pyarrow scipy sklearn statsmodels matplotlib sympy networkx PIL bs4 yaml openpyxl"


class Briefing(NamedTuple):
    system: str
    task: str
    shared: str = ""  # the start of `task` that other agents may have too
    fenced: bool = False  # code is asked for in fences, and not as tool calls
    thinking: Thinking | None = None
    context_bytes: int | None = None
    shows_all: bool = True  # of the context, if there is one
    context_tokens: int | None = None  # the model's window
    opens_with_a_message: bool = False  # a conversation's first message takes the place of a prompt in `task`
    request: str = ""  # the message that it is answering, if that is not its task
    here: bool = False  # its cells run in the person's kernel
    may_not_fit: bool = False  # its context, into its runtime
    temperature: float | None = None
    max_turns: int | None = None  # in place of the configuration's


class Briefings(NamedTuple):
    config: Config
    catalog: Catalog
    table: Table
    skills: Skills
    prompts: Prompts

    async def of(
        self, spec: AgentSpec, depth: int, has_parent: bool, plan: Plan, here: bool = False, gone: Sequence[str] = ()
    ) -> Briefing:
        """`gone` names those of its tools that cannot be called."""
        config = self.config.agents
        window = await self._window(spec.model)
        local = self.catalog.is_local(spec.model)
        small = local or (window is not None and window <= _SMALL_WINDOW_TOKENS)
        short = config.prompt == "short" if config.prompt else small
        action = config.action or ("fence" if local or config.prompt == "short" else "tool")
        about = await self._facts(spec, depth, plan, here)
        system = self.prompts.render("system", action=action, compact=short, has_parent=has_parent, **about)
        options = {"instructions": spec.instructions, "budget": spec.budget, "tools": None if here else spec.tools}
        if any(option is not None for option in options.values()):  # a template of the user's need not know of them
            system += "\n\n" + self.prompts.render("options", gone=gone, can_recurse=about["can_recurse"], **options)
        shown = _shown(spec.context, short, config.max_output_chars)
        schema = spec.output_schema is not None and json.dumps(spec.output_schema)
        prompt = "" if spec.conversation else spec.prompt
        text = self.prompts.render("task", prompt=prompt, output_schema=schema, compact=short, action=action, **shown)
        # A template of the user's may leave the preview out.
        shows_all = spec.context is None or (shown["whole"] and shown["preview"] in text)
        size = spec.context.size if spec.context else None
        facts = action == "fence", spec.thinking, size, shows_all, window, spec.conversation, "", here
        may_not_fit = _may_not_fit(spec.context, about["memory_mb"])
        return Briefing(system, text, prompt, *facts, may_not_fit, spec.temperature, spec.max_turns)

    async def of_an_interpreter(
        self, spec: AgentSpec, plan: Plan, tools: Mapping[str, dict[str, Any]], files: list[str]
    ) -> str:
        """`tools` holds the `Tool.facts` of each."""
        others = plan.narrow(plan.handlers.keys() - {entry["type"] for entry in tools.values()})
        about = await self._facts(spec, 0, others, False) | {"lasting": True, "sub_model": False}
        return re.sub(r"\n{3,}", "\n\n", self.prompts.render("interpreter", tools=tools.values(), files=files, **about))

    def message(
        self, prompt: str, variables: Mapping[str, ContextRef | str], output_schema: Any, cells: str = ""
    ) -> str:
        """A variable that is only described, and not sent, is the person's own."""
        room = self.config.agents.max_output_chars // max(1, len(variables))
        shown = [
            {"name": name, "is_copy": False, "context": about, "preview": "", "whole": False}
            if isinstance(about, str)
            else {"name": name, "is_copy": True, **_shown(about, False, room)}
            for name, about in variables.items()
        ]
        schema = output_schema is not None and json.dumps(output_schema)
        return self.prompts.render("message", prompt=prompt, variables=shown, output_schema=schema, cells=cells)

    async def _window(self, model: str) -> int | None:
        with contextlib.suppress(HostError):  # the first call reports it, unless that call is replayed
            return await self.catalog.context_tokens(model)
        return None

    async def _facts(self, spec: AgentSpec, depth: int, plan: Plan, here: bool) -> dict[str, Any]:
        config, in_kernel = self.config.agents, spec.runtime == "kernel" or here
        sub_model = spec.model and self.catalog.for_callee(None, spec)
        sub_window = await self._window(sub_model) if sub_model else None
        described = self.table.built_in.keys() | {tool.type for tool in spec.tools or ()}
        granted = {name: entry.describe() for name, entry in plan.handlers.items() if name not in described}
        return {
            "runtime": "here" if here else spec.runtime,
            "conversation": spec.conversation,
            "lasting": spec.conversation,
            "python": "{}.{}".format(*sys.version_info) if in_kernel else "3.14",
            "depth": depth,
            "has_context": spec.context is not None,
            "can_recurse": depth < config.max_depth and spec.max_depth != 0 and "rlm.ask" in plan.handlers,
            "can_call_models": "rlm.llm" in plan.handlers,
            "model": spec.model,
            "sub_model": sub_model != spec.model and sub_model,
            "call_chars": sub_window and sub_window * _CHARS_PER_TOKEN // 1000 * 1000,
            "max_turns": spec.max_turns or config.max_turns,
            "max_output_chars": config.max_output_chars,
            "cell_timeout_s": config.cell_timeout_s,
            "memory_mb": config.memory_mb if in_kernel else self.config.sandbox.memory_mb,
            "scratch_mb": config.scratch_mb if in_kernel else self.config.sandbox.files.max_mb,
            "network": config.network,
            "read": config.read,
            "write": config.write,
            "lacks": confinement.shortcomings(config.network) if in_kernel else [],
            "packages": _installed() if in_kernel else self.config.sandbox.packages,
            "skills": self.skills.index(spec.skills) if "skills.read" in plan.handlers else [],
            "handlers": [
                f"await host.{signature_text(name, entry)}  # {summary(entry)}" for name, entry in granted.items()
            ],
            "guidance": {
                start: text
                for start, text in self.table.guidance.items()
                if any(name.startswith(start) for name in granted)
            },
            "built_in": [name for name in plan.handlers if name in self.table.built_in],
        }


def _may_not_fit(context: ContextRef | None, memory_mb: int) -> bool:
    """A text takes at most five times its size while it is read. Objects can take any amount."""
    if context and context.kind in ("text", "bytes"):
        return context.size * 10 > memory_mb * MB
    return context is not None and context.size > 8 * MB


def _shown(context: ContextRef | None, short: bool, most_chars: int) -> dict[str, Any]:
    if context is None:
        return {"context": None, "preview": "", "whole": False, "is_text": False, "is_csv": False}
    preview = context.preview[: _SHORT_PREVIEW_CHARS if short else most_chars]
    whole = context.whole and preview == context.preview
    if short:  # on one line: a small model would take a block of data for a part of the task
        lines = preview.split("\n")[: None if whole else _SHORT_PREVIEW_LINES]
        preview = json.dumps("\n".join(lines), ensure_ascii=False) if context.kind == "text" else "; ".join(lines)
    return {
        "context": context.description,
        "preview": preview,
        "whole": whole,
        "is_text": context.kind == "text",
        "is_csv": _is_csv(context),
    }


def _is_csv(context: ContextRef) -> bool:
    """A small model copies whatever example it is given, so it is given one only if it fits the data."""
    lines = context.preview.split("\n")[:_SHORT_PREVIEW_LINES]
    if context.kind != "text" or len(lines) < 2 or ", " in lines[0]:
        return False
    widths = {len(row) for row in csv.reader(lines)}
    return len(widths) == 1 and widths.pop() > 1


@functools.cache
def _installed() -> list[str]:
    return [name for name in _WELL_KNOWN.split() if importlib.util.find_spec(name)]
