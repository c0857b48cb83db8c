"""All that the host says to a model comes from the templates in `prompts/`, or from the user's own."""

from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hostbridge_protocol.errors import HostError

if TYPE_CHECKING:
    import jinja2

_OURS = Path(__file__).with_name("prompts")


class Prompts:
    def __init__(self, own: Path | None) -> None:
        self._own = own

    @cached_property
    def _templates(self) -> "jinja2.Environment":
        import jinja2  # a host with no agents does without it

        ours, theirs = jinja2.FileSystemLoader(_OURS), jinja2.FileSystemLoader(self._own or [], encoding="utf-8-sig")
        return jinja2.Environment(
            loader=jinja2.ChoiceLoader([theirs, ours, jinja2.PrefixLoader({"default": ours})]),
            undefined=jinja2.StrictUndefined,
            trim_blocks=True,
            lstrip_blocks=True,
            keep_trailing_newline=True,  # of a template that another includes
            auto_reload=False,
        )

    def render(self, name: str, /, **facts: Any) -> str:
        from jinja2 import TemplateError

        try:
            # Spaces at the start stay: they put a table's header over its columns.
            return self._templates.get_template(f"{name}.j2").render(facts).lstrip("\n").rstrip()
        except (TemplateError, UnicodeDecodeError) as error:
            raise HostError(f"the prompt template {name}.j2 is broken: {error}", "config_error") from None

    def notice(self, name: str, /, **facts: Any) -> str:
        """One of the short messages in `notices.j2`. The user's file need not word them all."""
        return self.render("notices", notice=name, **facts) or self.render("default/notices", notice=name, **facts)
