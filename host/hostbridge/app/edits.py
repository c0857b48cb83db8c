"""What becomes of a handler file that is saved while its host runs."""

from pathlib import Path

from hostbridge_protocol.errors import HostError

from ..config import Config, ConfigError
from .own import Own

_A_PROGRAMS = "a command or a Session keeps the handlers that it has loaded"


class Edits:
    """The host runs an edit unconfined, so it takes one unasked only if no agent or Run can have made it."""

    def __init__(self, own: Own, config: Config) -> None:
        self._own = own
        self._config = config
        self._writable: set[Path] = set()
        self._mistake = ""
        self.note_grants()

    def note_grants(self) -> None:
        """What was granted once still counts: an agent may have used it, or have it still."""
        self._writable.update(folder.resolve() for folder in self._config.agents.write)
        table = self._own.table
        for entry in table.plan.narrow([*self._config.agents.grants, *self._config.sandbox.grants]).handlers.values():
            if entry.audience != "person":
                table.note_lent(entry)

    def are_current(self) -> bool:
        return not self._own.watch.changed()

    def problems(self) -> list[str]:
        return [self._mistake] if self._mistake and not self.are_current() else []

    def follow(self, may_take: bool) -> list[str]:
        """Take the edits if that is safe. Returns what the person should know, and raises if a file is broken."""
        self._mistake = ""
        if not (changed := ", ".join(map(str, self._own.watch.changed()))):
            return []
        if why := self._why_not() if may_take else _A_PROGRAMS:
            return [f"The edit to {changed} is not in use: {why}. Read it, then run %reload_skills."]
        try:
            return self._own.reload_handlers()
        except ConfigError as error:
            self._mistake = str(error)
            raise HostError(f"{error}\nMend it, and run the cell again", "config_error") from None

    def _why_not(self) -> str:
        self.note_grants()
        for file in self._own.watch.files if self._writable else ():
            if not self._writable.isdisjoint(
                [*file.resolve().parents, *(up.resolve() for up in (file, *file.parents))]
            ):
                return f"agents.write has let agents change {file}"
        if lent := self._own.table.lent_writers:
            return f'an agent or a Run could have made it through "{min(lent)}", which writes'
        return ""
