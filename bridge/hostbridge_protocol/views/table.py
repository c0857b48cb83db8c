"""What a session offers, as `%host` shows it."""

import itertools
from typing import Any

from ..schemas import signature_text
from ..text import one_line, plain
from .markup import (
    CLIPPED,
    MONO,
    QUIET,
    ROW,
    Bundle,
    Html,
    badge,
    block,
    card,
    count,
    fold,
    quiet,
    tag,
    usage_text,
)


def summary(entry: dict[str, Any]) -> str:
    """The first paragraph of a handler's description."""
    return one_line(entry["description"].partition("\n\n")[0], 240)


def table_bundle(types: dict[str, dict[str, Any]], status: dict[str, Any]) -> Bundle:
    model = f"Model: {status['model'] or 'none set'} · runtime: {status['runtime']}"
    budget = ", ".join(f"{limit:,} {name}" for name, limit in status["budget"].items() if limit is not None)
    usage = f"{usage_text(status['usage'])} (budget: {budget})"
    skills = [f"{skill['name']}: {one_line(skill['description'], 120)}" for skill in status["skills"]]
    lines = [model, f"Used: {usage}", *(signature_text(name, entry) for name, entry in types.items())]
    families = [(family, list(names)) for family, names in itertools.groupby(types, lambda name: name.split(".")[0])]
    families.sort(key=lambda family: family[1][0] not in status["own_handlers"])
    html = card(
        tag("div", tag("b", model, style=CLIPPED), quiet(usage), style=ROW),
        [block(problem, "error") for problem in status["problems"]],
        [
            fold(
                [
                    tag("b", family),
                    " ",
                    quiet(one_line(", ".join(name.partition(".")[2] for name in names), 100)),
                ],
                [_entry(name, types[name]) for name in names],
                is_open=len(families) == 1 or any(name in status["own_handlers"] for name in names),
            )
            for family, names in families
        ],
        bool(skills) and fold(tag("b", count(len(skills), "skill")), block("\n".join(skills)), is_open=True),
    )
    return {"text/plain": plain("\n".join([*lines, *skills, *status["problems"]])), "text/html": html}


def _entry(name: str, entry: dict[str, Any]) -> Html:
    signature = tag("span", signature_text(name, entry), style=f"{MONO};flex:1")
    head = tag("div", signature, entry.get("approval") and badge("approval"), badge(entry["effect"]), style=ROW)
    return tag("div", head, tag("div", summary(entry), style=QUIET), style="margin:0 0 6px 16px")
