"""What an agent is told before its first step: the facts that `system.j2` and `task.j2` put into words."""

import contextlib
import csv
import functools
import importlib.util
import json
import sys
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from hostbridge_protocol.errors import HostError
from hostbridge_protocol.schemas import signature_text
from hostbridge_protocol.views.table import summary

from ..models.catalog import LOCAL
from ..processes import confinement
from .agent import Agent, ContextRef, Task

if TYPE_CHECKING:
    from ..app.host import Host

_SMALL_WINDOW_TOKENS = 8192
_SHORT_PREVIEW_CHARS, _SHORT_PREVIEW_LINES = 300, 3
_CHARS_PER_TOKEN = 2  # low, so that logs and tables fit too, with room for the reply
# Whether these are there decides how a model goes about a task.
_WELL_KNOWN = "numpy pandas polars pyarrow scipy sklearn statsmodels matplotlib sympy networkx PIL bs4 yaml openpyxl"


class Briefing(NamedTuple):
    system: str
    task: str
    fenced: bool  # code is asked for in fences, and not as tool calls
    shows_all: bool  # of the context, if there is one
    context_tokens: int | None

    @classmethod
    async def of(cls, host: "Host", agent: Agent, task: Task) -> Self:
        config, plan = host.config.agents, agent.broker.plan
        window = None
        with contextlib.suppress(HostError):  # the first call reports it, unless that call is replayed
            window = await host.catalog.context_tokens(task.model)
        local = task.model.startswith(LOCAL)
        small = local or (window is not None and window <= _SMALL_WINDOW_TOKENS)
        short = config.prompt == "short" if config.prompt else small
        action = config.action or ("fence" if local or config.prompt == "short" else "tool")
        in_kernel = task.runtime == "kernel"
        granted = {name: entry.describe() for name, entry in plan.handlers.items() if name not in host.built_in}
        system = host.prompts.render(
            "system",
            action=action,
            compact=short,
            runtime=task.runtime,
            python="3.14" if task.runtime == "sandbox" else "{}.{}".format(*sys.version_info),
            depth=agent.depth,
            has_context=task.context is not None,
            has_parent=agent.parent is not None,
            can_recurse=agent.depth < config.max_depth and "rlm.ask" in plan.handlers,
            can_call_models="rlm.llm" in plan.handlers,
            call_chars=window and window * _CHARS_PER_TOKEN // 1000 * 1000,
            max_turns=config.max_turns,
            max_output_chars=config.max_output_chars,
            cell_timeout_s=config.cell_timeout_s,
            memory_mb=config.memory_mb if in_kernel else host.config.sandbox.memory_mb,
            scratch_mb=config.scratch_mb if in_kernel else host.config.sandbox.files.max_mb,
            network=config.network,
            read=config.read,
            write=config.write,
            lacks=confinement.shortcomings(config.network) if in_kernel else [],
            packages=_installed() if in_kernel else host.config.sandbox.packages,
            skills=host.skills.index() if "skills.read" in plan.handlers else [],
            handlers=[
                f"await host.{signature_text(name, entry)}  # {summary(entry)}" for name, entry in granted.items()
            ],
            built_in=[name for name in plan.handlers if name in host.built_in],
        )
        shown = _shown(task.context, short, config.max_output_chars)
        schema = task.output_schema is not None and json.dumps(task.output_schema)
        text = host.prompts.render(
            "task", prompt=task.prompt, output_schema=schema, compact=short, action=action, **shown
        )
        # A template of the user's may leave the preview out.
        shows_all = task.context is None or (shown["whole"] and shown["preview"] in text)
        return cls(system, text, action == "fence", shows_all, window)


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
