"""All that the host says to a model comes from the templates in `prompts/`, or from the user's own."""

import hashlib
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

    def configure(self, own: Path | None) -> None:
        self._own = own
        vars(self).pop("_templates", None)

    @cached_property
    def hashes(self) -> dict[str, str]:
        """The SHA-256 of each template in force, by its name."""
        return {name: hashlib.sha256(data).hexdigest() for name, data in self._files.items()}

    @cached_property
    def _files(self) -> dict[str, bytes]:
        """Read together and once, so that `hashes` stay true of what is rendered after an edit."""
        files = (file for folder in (_OURS, self._own) if folder for file in sorted(folder.glob("*.j2")))
        return {file.name: file.read_bytes() for file in files if file.is_file()}

    @cached_property
    def _templates(self) -> "jinja2.Environment":
        import jinja2  # a host with no agents does without it

        ours, theirs = jinja2.FileSystemLoader(_OURS), jinja2.FileSystemLoader(self._own or [], encoding="utf-8-sig")
        files = self._files
        read = jinja2.FunctionLoader(lambda name: files[name].decode("utf-8-sig") if name in files else None)
        return jinja2.Environment(
            loader=jinja2.ChoiceLoader([read, theirs, jinja2.PrefixLoader({"default": ours})]),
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
        except (TemplateError, UnicodeDecodeError, OSError) as error:
            raise HostError(f"the prompt template {name}.j2 is broken: {error}", "config_error") from None

    def notice(self, name: str, /, **facts: Any) -> str:
        """One of the short messages in `notices.j2`. The user's file need not word them all."""
        return self.render("notices", notice=name, **facts) or self.render("default/notices", notice=name, **facts)
