"""All that the host says to a model comes from the templates in `prompts/`, or from the user's own."""

from pathlib import Path
from typing import Any

import jinja2

from hostbridge_protocol.errors import HostError
from hostbridge_protocol.schemas import signature_text
from hostbridge_protocol.views.table import summary

from ..plan import Plan

# The prompt teaches these as `rlm` and `finish`, or the runtime uses them unseen.
_TAUGHT_OTHERWISE = ("rlm.", "agent.", "context.", "host.", "skills.", "model.")


class Prompts:
    def __init__(self, own: Path | None) -> None:
        folders = [*([own] if own else []), Path(__file__).with_name("prompts")]
        self._templates = jinja2.Environment(
            loader=jinja2.FileSystemLoader(folders, encoding="utf-8-sig"),
            undefined=jinja2.StrictUndefined,
            trim_blocks=True,
            lstrip_blocks=True,
            auto_reload=False,
        )

    def render(self, name: str, /, **facts: Any) -> str:
        try:
            return self._templates.get_template(f"{name}.j2").render(facts).strip()
        except (jinja2.TemplateError, UnicodeDecodeError) as error:
            raise HostError(f"the prompt template {name}.j2 is broken: {error}", "config_error") from None

    def notice(self, name: str, /, **facts: Any) -> str:
        """One of the short messages in `notices.j2`."""
        return self.render("notices", notice=name, **facts)

    def offers(self, plan: Plan, built_in: set[str]) -> dict[str, list[str]]:
        """The agent's own table as prompt lines: the user's handlers in full, the built-in ones by name."""
        granted = {name: entry.describe() for name, entry in plan.handlers.items() if name not in built_in}
        return {
            "handlers": [
                f"await host.{signature_text(name, entry)}  # {summary(entry)}" for name, entry in granted.items()
            ],
            "built_in": [name for name in plan.handlers if name in built_in and not name.startswith(_TAUGHT_OTHERWISE)],
        }
